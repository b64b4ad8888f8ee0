"""Connecting through the connection manager and by hand, and what each refuses."""

import select

import pytest

from anyrdma import Access, Endpoint, RdmaError, UnsupportedError
from anyrdma import lowlevel as ll

pytestmark = pytest.mark.lab


def expect(channel, kind):
    while (event := channel.get_event()) is None:
        assert select.select([channel], [], [], 10)[0]
    assert event.type is kind
    return event


def test_cm_ids_connect_carry_a_message_and_disconnect(target, own, ends):
    def equip(cm_id):
        domain = own(ll.ProtectionDomain(cm_id.context))
        cq = own(ll.CompletionQueue(cm_id.context, 8))
        options = {"cm_id": cm_id, "max_inline": 16, "extended": not target.is_iwarp}
        return own(ll.QueuePair(domain, cq, **options))

    passive, active = own(ll.CmChannel()), own(ll.CmChannel())
    listener, client = own(ll.CmId(passive)), own(ll.CmId(active))
    listener.bind((target.host, 0))
    listener.listen()
    client.resolve_address(listener.local_address)
    expect(active, ll.CmEventType.ADDR_RESOLVED)
    client.resolve_route()
    expect(active, ll.CmEventType.ROUTE_RESOLVED)
    ours = equip(client)
    client.connect(b"knock")
    request = expect(passive, ll.CmEventType.CONNECT_REQUEST)
    assert (request.listener, request.private_data[:5]) == (listener, b"knock")
    theirs = equip(own(request.id))
    inbox = own(theirs.domain.register(bytearray(5)))
    theirs.post_receive(inbox)
    request.id.accept()
    expect(active, ll.CmEventType.ESTABLISHED)
    expect(passive, ll.CmEventType.ESTABLISHED)
    ours.post_send(b"hello")
    ends[0].next(theirs.receive_cq).check()
    assert inbox.buffer == b"hello"
    client.disconnect()
    expect(passive, ll.CmEventType.DISCONNECTED)


def test_query_reports_what_was_set_and_a_reset_starts_again(ends):
    a, b = ends
    ours, theirs = a.connect(b)
    found = ours.query()
    assert (found.state, found.peer_qp_number) == (ll.QueuePairState.RTS, theirs.number)
    assert (found.mtu, found.send_psn, found.reads, found.timeout) == (1024, 77, 4, 14)
    theirs.post_receive(b.region, wr_id=1)
    ours.to_reset()
    theirs.to_reset()
    a.connect(b, ours, theirs)
    theirs.post_receive(b.region, wr_id=2)
    ours.post_send(b"again")
    assert b.next().check().wr_id == 2


def test_a_failed_state_change_names_the_attribute(ends):
    a, b = ends
    qp = a.queue_pair()
    peer = Endpoint(qp_number=5, psn=0, gid=b.gid)
    with pytest.raises(ValueError, match="state is RESET, and must be RTR"):
        qp.to_rts()
    with pytest.raises(ValueError, match="port 9"):
        qp.to_init(9)
    qp.to_init()
    for message, arguments in [
        ("gid_index is needed", {}),
        ("gid_index 200 is not in use", {"gid_index": 200}),
        ("both must be IPv4", {"gid_index": 0}),
        ("mtu must be", {"gid_index": 1, "mtu": 1500}),
        ("reads must be", {"gid_index": 1, "reads": 300}),
    ]:
        with pytest.raises(ValueError, match=message):
            qp.to_rtr(peer, **arguments)
    with pytest.raises(ValueError, match="state is INIT"):
        qp.post_send()
    qp.to_rtr(peer, gid_index=1)
    with pytest.raises(ValueError, match="retry must fit"):
        qp.to_rts(retry=8)


def test_iwarp_has_no_manual_states_or_windows(own):
    context = ll.Context.open("siw0")
    domain = own(ll.ProtectionDomain(context))
    with pytest.raises(UnsupportedError, match="iWARP"):
        own(ll.QueuePair(domain, own(ll.CompletionQueue(context, 8)))).to_init()
    with pytest.raises(UnsupportedError):
        ll.MemoryWindow(domain)


def test_mistakes_are_caught_before_posting(ends, own):
    a, b = ends
    ours, _ = a.connect(b, send_depth=2)
    remote, frozen = b.region.remote, own(a.domain.register(b"frozen", Access.NONE))
    for message, call in [
        ("another protection domain", lambda: ours.post_send(b.region)),
        ("LOCAL_WRITE", lambda: ours.post_read(frozen, remote)),
        ("exceed the remote", lambda: ours.post_write(a.region, remote.sub_region(1))),
        ("exceed max_inline", lambda: ours.post_send(bytes(4096))),
        ("elements=2", lambda: ours.post_send([frozen] * 3)),
        ("aligned", lambda: ours.post_fetch_add(a.region.span(0, 8), remote.sub_region(1), 1)),
        ("outside the region", lambda: a.region.span(4090, 7)),
        ("UD needs", lambda: a.datagram_queue_pair().post_send()),
        ("cannot do", lambda: a.datagram_queue_pair().post_write(b"x", remote)),
        ("without a completion channel", a.cq.arm),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    ours.post_write(frozen, remote, signalled=False)
    ours.post_write(frozen, remote)
    with pytest.raises(RdmaError, match="poll for completions"):
        ours.post_write(frozen, remote)
    a.next().check()
    ours.post_write(frozen, remote, signalled=False)
    ours.post_write(frozen, remote)
    a.next().check()
    assert b.memory[:6] == b"frozen"
