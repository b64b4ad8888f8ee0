"""Agents admit only those who know the secret."""

import logging
import os
import stat
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import anyio
import pytest
from anyio.abc import SocketAttribute
from scripted_peer import (
    FOR_ACCEPT,
    FOR_CONNECT,
    FOR_JOIN,
    FOR_JOINING,
    FOR_STREAM,
    HELLO,
    HOST,
    JOIN,
    JOINING,
    PROOF,
    Scripted,
    greeted,
    message,
    offer,
    open_agent,
    scripted,
    serving,
    spec,
)
from transfer_helpers import started

import anyrdma
from anyrdma import transfer

pytestmark = pytest.mark.anyio

REFUSAL = 1, bytes(32)
HELLO_OF_VERSION_1 = bytes.fromhex("41525452 01 01 01010080")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def secret_file(monkeypatch, tmp_path):
    monkeypatch.delenv("ANYRDMA_SECRET")
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".config" / "anyrdma" / "secret"


async def assert_is_next(agent, client, host=HOST):
    """The client gets in, and nobody has got in before it."""
    await (await client.connect(host, agent.port)).send(b"honest")
    assert (await (await agent.accept()).receive()).header == b"honest"


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.sink, self.lines = anyio.create_memory_object_stream(100)

    def emit(self, record):
        self.sink.send_nowait(record.getMessage())


@pytest.fixture
async def next_warning():
    handler, logger = Warnings(), logging.getLogger("anyrdma")
    with handler.sink, handler.lines:
        logger.addHandler(handler)
        yield handler.lines.receive
        logger.removeHandler(handler)


@pytest.mark.parametrize("pair", [("hunter2", "hunter3"), (None, False), (False, "hunter2")])
async def test_both_ends_say_that_the_secrets_differ(target, caplog, next_warning, pair):
    def opened(secret):
        return transfer.open_agent(target.host, secret=secret, provider=target.provider)

    caplog.set_level(logging.DEBUG, "anyrdma")
    advice = "the secrets differ: .* the same .*at both ends"
    async with opened(pair[0]) as agent, opened(pair[1]) as stranger, opened(pair[0]) as friend:
        with pytest.raises(PermissionError, match=f"port {agent.port}: {advice}") as refusal:
            await stranger.connect(target.host, agent.port)
        line = await next_warning()
        assert "the secrets differ" in line
        assert line.endswith("at both ends")
        await assert_is_next(agent, friend, target.host)
        shown = f"{caplog.text} {refusal.value!r} {vars(agent)} {vars(stranger)}"
    assert "hunter" not in shown
    assert os.environ["ANYRDMA_SECRET"] not in shown


async def test_connect_takes_a_secret_for_one_peer(target):
    def opened(secret):
        return transfer.open_agent(target.host, secret=secret, provider=target.provider)

    # This is too long to go along with a header, so a rail has to prove the secret too.
    data = os.urandom(1 << 17)
    async with opened("one") as one, opened("two") as two, opened("own") as client:
        for agent, secret in (one, "one"), (two, "two"):
            await agent.publish("data", data)
            peer = await client.connect(target.host, agent.port, secret=secret)
            assert (await (await peer.fetch("data")).read()).tobytes() == data
        with pytest.raises(PermissionError):
            await client.connect(target.host, two.port)
        with pytest.raises(PermissionError):
            await two.connect(target.host, client.port)
        with pytest.raises(PermissionError):
            await two.connect(target.host, two.port, secret="one")


async def test_an_argument_beats_the_variable_and_that_the_file(monkeypatch, secret_file):
    async with open_agent() as from_file:
        text = secret_file.read_text()
        monkeypatch.setenv("ANYRDMA_SECRET", "another")
        async with open_agent() as from_variable, open_agent(text) as from_argument:
            await assert_is_next(from_file, from_argument)
            with pytest.raises(PermissionError, match="this end's is from ANYRDMA_SECRET"):
                await from_variable.connect(HOST, from_file.port)
            with pytest.raises(PermissionError, match=f"this end's is in {secret_file}; set ANY"):
                await from_file.connect(HOST, from_variable.port)


@pytest.mark.parametrize("typed", ["sésame", " sésame\r\n", '"sésame"'])
async def test_a_secret_survives_being_copied(monkeypatch, typed):
    monkeypatch.setenv("ANYRDMA_SECRET", typed)
    async with open_agent() as agent, open_agent("sésame".encode()) as friend:
        await assert_is_next(agent, friend)


@pytest.mark.parametrize(
    ("secret", "error"), [("", ValueError), (b"\n", ValueError), (True, TypeError), (0, TypeError)]
)
def test_what_is_no_secret_does_not_open_the_door(secret, error):
    with pytest.raises(error, match="secret"):
        transfer.open_blocking_agent(HOST, secret=secret, provider="soft")


def test_agents_that_start_together_make_one_private_file(monkeypatch, secret_file):
    all_have_drafts, link = threading.Barrier(4), os.link

    def racing_link(*paths):
        all_have_drafts.wait(30)
        link(*paths)

    monkeypatch.setenv("ANYRDMA_SECRET", "")
    monkeypatch.setattr(os, "link", racing_link)
    with ThreadPoolExecutor(4) as pool:
        opening = [pool.submit(transfer.open_blocking_agent, HOST, provider="soft") for _ in "1234"]
    first, *others = [each.result() for each in opening]
    with first:
        for other in others:
            with other:
                other.connect(HOST, first.port).send(b"one of us")
                assert first.accept().receive().header == b"one of us"
    assert list(secret_file.parent.iterdir()) == [secret_file]
    assert stat.S_IMODE(secret_file.stat().st_mode) == 0o600
    assert len(bytes.fromhex(secret_file.read_text())) == 32


async def test_the_file_is_made_off_the_loop_where_xdg_says(monkeypatch, secret_file, tmp_path):
    threads = []
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other"))
    monkeypatch.setattr(os, "fsync", lambda _: threads.append(threading.current_thread()))
    async with open_agent():
        assert (tmp_path / "other" / "anyrdma" / "secret").exists()
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()
    assert not secret_file.exists()


@pytest.mark.parametrize(
    ("text", "mode", "remedy"), [("known", 0o644, "chmod 600"), ("\n", 0o600, "delete it")]
)
def test_a_file_that_keeps_no_secret_is_refused(secret_file, text, mode, remedy):
    secret_file.parent.mkdir(parents=True)
    secret_file.write_text(text)
    secret_file.chmod(mode)
    with pytest.raises((PermissionError, ValueError), match=remedy):
        transfer.open_blocking_agent(HOST, provider="soft")


def test_without_a_place_for_the_file_the_error_gives_the_other_way(secret_file):
    secret_file.parent.parent.touch()
    with pytest.raises(OSError, match=r"cannot keep a secret in .*; set ANYRDMA_SECRET"):
        transfer.open_blocking_agent(HOST, provider="soft")


async def test_a_stranger_gets_only_a_challenge_and_a_refusal():
    async with open_agent() as agent, open_agent() as friend, scripted(agent) as script:
        await script.swap_hellos(secret=b"a guess")
        await script.send(script.proof_message() + offer(1, header=b"unwanted"))
        assert await script.expect(PROOF) == REFUSAL
        assert [data async for data in script.stream] == []
        await assert_is_next(agent, friend)


async def test_a_replayed_greeting_is_refused():
    async with open_agent() as agent, scripted(agent) as first, scripted(agent) as second:
        hello = await first.swap_hellos()
        await first.send(proof := first.proof_message())
        assert await first.expect(PROOF) != REFUSAL
        await second.send(hello + proof)
        await second.expect(HELLO)
        assert await second.expect(PROOF) == REFUSAL


async def test_a_server_that_reflects_the_greeting_is_refused():
    async def mirror(stream):
        script = Scripted(None, stream)
        for kind in HELLO, PROOF:
            await script.send(message(kind, 1, (await script.expect(kind))[1]))

    async with serving(mirror) as port, open_agent() as agent:
        with pytest.raises(PermissionError, match="the secrets differ"):
            await agent.connect(HOST, port)


async def test_an_old_peer_is_told_the_version_and_an_old_server_is_named(next_warning):
    async def old_server(stream):
        await stream.send(message(HELLO, 1, HELLO_OF_VERSION_1))
        await stream.receive()

    async with serving(old_server) as port, open_agent() as agent, scripted(agent) as old:
        with pytest.raises(ConnectionRefusedError, match=r"version 1 .* upgrade anyrdma there"):
            await agent.connect(HOST, port)
        await old.send(message(HELLO, 0, HELLO_OF_VERSION_1))
        # Version 1 refuses this with "its greeting has version 2 and 0 NICs".
        assert (await old.expect(HELLO))[1][4:6] == b"\2\0"
        assert "upgrade anyrdma there" in await next_warning()


async def test_a_silent_crowd_is_bounded_and_keeps_nobody_out():
    async with (
        open_agent(handshake_timeout=3600) as agent,
        open_agent() as friend,
        anyrdma.open_fabric("soft", 0) as fabric,
        AsyncExitStack() as stack,
    ):
        crowd = []
        for _ in range(130):
            crowd.append(script := Scripted(fabric, await fabric.connect(HOST, agent.port)))
            stack.push_async_callback(anyio.aclose_forcefully, script.stream)
            await script.expect(HELLO)
        await assert_is_next(agent, friend)
        for script in crowd[:3]:
            await script.wait_until_dropped()


async def test_an_agent_that_is_dropped_while_it_greets_tries_again():
    async def impatient(stream):
        script = Scripted(None, stream)
        if not dropped:
            dropped.append(await script.swap_hellos(end=1))
            await anyio.aclose_forcefully(stream)
        else:
            await script.greet(end=1)
            await script.send(offer(1, header=b"now"))

    dropped = []
    async with serving(impatient) as port, open_agent() as agent:
        assert (await (await agent.connect(HOST, port)).receive()).header == b"now"


async def test_a_rail_admits_only_the_proof_for_its_own_invitation():
    async with open_agent() as agent, greeted(agent) as (script, peer):
        await script.send(offer(1, spec(100)))
        async with started((await peer.receive()).read) as reading:
            _, invitation = await script.expect(JOIN)
            await script.send(message(JOINING, 0, b"\0"))
            challenge, port, _ = struct.unpack(">16sH16s", invitation)
            for false in (
                b"",
                challenge,
                script.own_proof(FOR_CONNECT, bytes(16) + invitation[16:]),
                script.own_proof(FOR_STREAM, invitation),
                script.agents_proof(FOR_CONNECT, invitation),
            ):
                async with await script.fabric.prepare_connect(HOST, port) as outgoing:
                    with pytest.raises(anyrdma.ConnectionRejectedError):
                        await outgoing.connect(false)
            await script.join(invitation)
            await reading.cancel()


@pytest.mark.parametrize("knows", [True, False])
async def test_a_rail_is_kept_only_if_the_end_that_accepts_proves_itself(knows):
    async def invite(stream):
        script = Scripted(fabric, stream)
        await script.greet(end=1)
        async with await fabric.create_acceptor(HOST, 0) as acceptor:
            port = acceptor.extra(SocketAttribute.local_port)
            address = bytes(10) + b"\xff\xff\x7f\0\0\1"
            invitation = struct.pack(">16sH16s", os.urandom(16), port, address)
            await script.send(offer(1, spec(100)))
            await script.expect(JOIN)
            await script.send(message(JOINING, 0, b"\0" + invitation))
            incoming = await acceptor.next_incoming()
            assert incoming.private_data == script.agents_proof(FOR_CONNECT, invitation)
            answer = script.own_proof(FOR_ACCEPT, invitation) if knows else incoming.private_data
            async with await incoming.accept(answer):
                await script.send(message(JOINING, 0, b"\2"))
                kinds.append((await script.next())[0])

    kinds = []
    async with (
        anyrdma.open_fabric("soft", 0) as fabric,
        serving(invite) as port,
        open_agent() as agent,
    ):
        unread = await (await agent.connect(HOST, port)).receive()
        with pytest.raises(anyio.BrokenResourceError):
            await unread.read()
    # The agent asks for the bytes only once it has a rail, and otherwise for another rail.
    assert (kinds == [JOIN]) != knows


async def test_out_of_band_only_a_proven_endpoint_is_joined():
    async with open_agent() as agent, greeted(agent, nics=[(1, 0, 16)]) as (script, peer):
        async with await script.fabric.prepare_handshake(address=HOST) as prepared:
            own = prepared.endpoint.to_bytes()
            await script.send(message(JOIN, 0, script.agents_proof(FOR_JOIN, own) + own))
            assert b"did not prove the secret" in (await script.expect(JOINING))[1]

            await script.send(message(JOIN, 0, request := script.own_proof(FOR_JOIN, own) + own))
            _, answer = await script.expect(JOINING)
            assert answer[:33] == b"\0" + script.agents_proof(FOR_JOINING, request + answer[33:])
            assert await script.expect(JOINING) == (0, b"\2")

        await script.send(offer(1, spec(100)))
        async with started((await peer.receive()).read) as reading:
            for _ in range(3):
                await script.expect(JOIN)
                replayed = script.own_proof(FOR_JOINING, request + own) + own
                await script.send(message(JOINING, 0, b"\0" + replayed))
        assert "did not prove the secret" in str(reading.error)
