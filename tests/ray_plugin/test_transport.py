"""The tensor transport, between real actors."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import ray
import torch
from ray.exceptions import GetTimeoutError, RayDirectTransportError
from ray.experimental import set_target_device_for_ref, set_target_for_ref, wait_tensor_freed
from ray.experimental.rdt.util import get_tensor_transport_manager

import anyrdma.ray

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.timeout(120)]

# Workers then import neither this module nor anyrdma.ray, as with a program's main script.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

LARGE = 1 << 20


@ray.remote(num_cpus=0)
class Actor:
    @ray.method(tensor_transport="anyrdma")
    def make(self, function, *arguments):
        return function(*arguments)

    def run(self, function, *arguments):
        return function(*arguments)


def numbers(start=0, count=LARGE):
    return torch.arange(start, start + count)


def total(tensor):
    return tensor.sum().item()


def run(actor, function, *arguments):
    return ray.get(actor.run.remote(function, *arguments), timeout=60)


def ready(ref):
    """Wait until the source has made the object, without reading it."""
    assert ray.wait([ref], timeout=60, fetch_local=False)[0]
    return ref


def agents():
    """Return the statistics of this process's agents: the lending one, then the reading one."""
    transport = get_tensor_transport_manager("ANYRDMA")
    lender = transport._lender()[0].statistics()
    return lender, transport._sources and transport._sources._agent.statistics()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        if psutil.pid_exists(pid):
            os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def actors(cluster):
    actors = Actor.remote(), Actor.remote()
    # Ray registers the transport in the background, and only such a call waits for that.
    ray.get([actor.make.remote(list) for actor in actors])
    return actors


@pytest.fixture
def source(actors):
    return actors[0]


@pytest.fixture
def receiver(actors):
    return actors[1]


def test_a_tensor_goes_from_actor_to_actor_through_anyrdma(source, receiver):
    before = run(source, agents)[0].bytes_sent
    assert run(receiver, total, source.make.remote(numbers)) == total(numbers())
    until(lambda: run(source, agents)[0].bytes_sent == before + numbers().nbytes)


def assorted():
    grid = numbers(count=1 << 18).reshape(8, 16, 32, 64)
    return {
        "bfloat16": grid.bfloat16(),
        "bool": grid % 3 == 0,
        "channels last": grid.contiguous(memory_format=torch.channels_last),
        "sliced": grid[1:, ::2, 5],
        "expanded": grid[0, 0, 0].expand(300, 64),
        "conjugate": (grid[0] * 1j).conj(),
        "scalar": torch.tensor(1.5),
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(grid.float()),
        "result": torch.ones(5, requires_grad=True) * 2,
    }


def check_assorted(value):
    tensors, text = value
    torch.testing.assert_close(tensors, assorted(), rtol=0, atol=0)
    assert tensors["channels last"].is_contiguous(memory_format=torch.channels_last)
    assert type(tensors["parameter"]) is torch.nn.Parameter
    assert [name for name in tensors if tensors[name].requires_grad] == ["parameter", "result"]
    return text


def test_tensors_of_every_kind_arrive_among_other_values(source, receiver):
    ref = source.make.remote(lambda: (assorted(), "text"))
    assert run(receiver, check_assorted, ref) == check_assorted(ray.get(ref)) == "text"


@pytest.mark.parametrize("value", [None, [], {"step": 1}])
def test_an_object_may_have_no_tensors(source, receiver, value):
    ref = source.make.remote(lambda: value)
    assert ray.get(ref) == run(receiver, lambda value: value, ref) == value


def test_a_tensor_that_cannot_be_lent_fails_its_call_alone(source, receiver):
    ref = source.make.remote(lambda: torch.eye(3).to_sparse())
    with pytest.raises(ValueError, match="sparse"):
        ray.get(ref, timeout=60)
    with pytest.raises(ValueError, match="sparse"):
        run(receiver, total, ref)
    assert run(receiver, total, source.make.remote(numbers)) == total(numbers())


def test_put_works_in_the_driver_and_in_an_actor(source, receiver):
    ref = ray.put(numbers(1), _tensor_transport="anyrdma")
    assert run(receiver, total, ref) == total(numbers(1))
    ref = run(source, lambda: ray.put(numbers(2), _tensor_transport="anyrdma"))
    assert torch.equal(ray.get(ref), numbers(2))
    assert run(receiver, total, ref) == total(numbers(2))
    assert run(receiver, lambda refs: total(ray.get(refs[0])), [ref]) == total(numbers(2))


def test_a_target_is_filled_in_place(source):
    ref = source.make.remote(lambda: [numbers(1), numbers(2, 10)])
    set_target_for_ref(ref, targets := [numbers(), numbers(0, 10)])
    assert [id(tensor) for tensor in ray.get(ref)] == [id(tensor) for tensor in targets]
    torch.testing.assert_close(targets, [numbers(1), numbers(2, 10)])
    set_target_device_for_ref(ref, "cpu")
    torch.testing.assert_close(ray.get(ref), targets)


def test_an_unfit_target_is_not_blamed_on_the_source(source):
    ref = source.make.remote(lambda: [numbers(1), numbers(2)])
    set_target_for_ref(ref, [target := numbers(), target])
    with pytest.raises(ValueError, match="share memory in the destination") as refusal:
        ray.get(ref)
    assert "died" not in str(refusal.value)
    assert torch.equal(target, numbers())
    set_target_for_ref(ref, targets := [target, numbers()])
    ray.get(ref)
    torch.testing.assert_close(targets, [numbers(1), numbers(2)])


def test_many_threads_share_one_connection(source):
    refs = [source.make.remote(numbers, start, 50_000) for start in range(32)]
    with ThreadPoolExecutor(8) as pool:
        tensors = list(pool.map(ray.get, refs))
    torch.testing.assert_close(tensors, [numbers(start, 50_000) for start in range(32)])
    port = run(source, lambda: get_tensor_transport_manager("ANYRDMA")._lender()[1].port)
    assert [peer.address for peer in agents()[1].peers].count(f"127.0.0.1 port {port}") == 1


def test_an_actor_frees_what_ray_collects(source, receiver):
    def watched():
        sys.watched = weakref.ref((tensor := numbers()).untyped_storage())
        return tensor

    ref = source.make.remote(watched)
    name = ref.hex()
    assert run(receiver, total, ref) == total(numbers())
    assert name in run(source, agents)[0].publications
    assert run(source, lambda: sys.watched() is not None)
    del ref
    until(lambda: run(source, lambda: sys.watched() is None))
    assert name not in run(source, agents)[0].publications


def test_the_driver_frees_what_ray_collects(receiver):
    ref = ray.put(tensor := numbers(), _tensor_transport="anyrdma")
    name = ref.hex()
    assert run(receiver, total, ref) == total(tensor)
    del ref
    wait_tensor_freed(tensor, 30)
    assert name not in agents()[0].publications
    # PyTorch refuses this while the memory is lent.
    tensor.resize_(2 * LARGE)


def test_a_receiver_keeps_nothing(source):
    storage = weakref.ref(ray.get(ready(source.make.remote(numbers))).untyped_storage())
    until(lambda: storage() is None)


def test_ray_aborts_reads_from_a_frozen_source(source, receiver, monkeypatch):
    refs = [ready(source.make.remote(numbers, start)) for start in range(3)]
    assert run(receiver, total, refs[0]) == total(numbers())
    with frozen(run(source, os.getpid)), monkeypatch.context() as patch:
        # This is the driver's limit, after which it aborts. The receiver's own stays at a minute.
        patch.setattr("ray._private.ray_constants.RDT_FETCH_FAIL_TIMEOUT_SECONDS", 0.5)
        for result in [receiver.run.remote(total, ref) for ref in refs]:
            with pytest.raises(RayDirectTransportError, match="aborted by Ray"):
                ray.get(result, timeout=30)
        assert not any(peer.transfers for peer in run(receiver, agents)[1].peers)
    assert run(receiver, total, refs[1]) == total(numbers(1))


def test_nothing_is_written_after_a_get_has_timed_out(source):
    refs = [ready(source.make.remote(numbers, start)) for start in (1, 2)]
    ray.get(refs)
    targets = [numbers(), numbers()]
    for ref, target in zip(refs, targets, strict=True):
        set_target_for_ref(ref, [target])
    with frozen(run(source, os.getpid)):
        with pytest.raises(GetTimeoutError) as _kept:
            ray.get(refs, timeout=0.5)
        assert not any(peer.transfers for peer in agents()[1].peers)
    ray.get(source.make.remote(numbers))
    torch.testing.assert_close(targets, [numbers(), numbers()])
    torch.testing.assert_close(ray.get(refs), [numbers(1), numbers(2)])


def test_a_killed_source_gives_an_error_and_leaves_no_peer(source, receiver):
    def peers():
        return len(run(source, agents)[0].peers), len(run(receiver, agents)[1].peers)

    assert run(receiver, total, source.make.remote(numbers)) == total(numbers())
    before, pid, victim = peers(), run(receiver, os.getpid), Actor.remote()
    ref = victim.make.remote(lambda tensor: tensor + 1, source.make.remote(numbers))
    assert run(receiver, total, ref) == total(numbers(1))
    assert peers() == (before[0] + 1, before[1] + 1)

    def is_reading():
        return any(peer.transfers for peer in agents()[1].peers)

    ray.get(ref)
    with frozen(victims_pid := run(victim, os.getpid)), ThreadPoolExecutor(1) as pool:
        in_actor, in_driver = receiver.run.remote(total, ref), pool.submit(ray.get, ref)
        until(is_reading)
        os.kill(victims_pid, signal.SIGKILL)
    with pytest.raises(RayDirectTransportError, match="source may have died"):
        in_driver.result()
    with pytest.raises(RayDirectTransportError, match="source may have died"):
        ray.get(in_actor, timeout=30)
    until(lambda: peers() == before)
    with pytest.raises(RayDirectTransportError, match="ConnectionRefusedError"):
        run(receiver, total, ref)
    assert run(receiver, total, source.make.remote(numbers)) == total(numbers())
    assert run(receiver, os.getpid) == pid


def lend(transport, name="object"):
    return transport.extract_tensor_transport_metadata(name, [numbers()])


def read(transport, location, ticket=None, name="object"):
    ticket = ticket or transport.get_communicator_metadata(None, None)
    return transport.recv_multiple_tensors(name, location, ticket)[0]


def test_an_abort_that_comes_early_stops_that_transfer_alone():
    transport = anyrdma.ray.Transport()
    location, ticket = lend(transport), transport.get_communicator_metadata(None, None)
    transport.abort_transport("object", ticket)
    assert torch.equal(read(transport, location), numbers())
    with pytest.raises(RayDirectTransportError, match="aborted"):
        read(transport, location, ticket)


def test_a_retried_task_is_published_once():
    transport = anyrdma.ray.Transport()
    first, second = lend(transport), lend(transport)
    assert torch.equal(read(transport, first), read(transport, second))
    transport.garbage_collect("object", second, [])
    with pytest.raises(RayDirectTransportError, match="nothing is published"):
        read(transport, first)


def test_only_the_latest_connections_are_kept(monkeypatch):
    monkeypatch.setattr("anyrdma.ray._sources._MOST_IDLE", 2)
    reader, *lenders = (anyrdma.ray.Transport() for _ in range(5))
    locations = [lend(lender) for lender in lenders]
    for index in 0, 1, 2, 0, 3, 0, 1:
        assert torch.equal(read(reader, locations[index]), numbers())
    agents = [lender._lender()[0] for lender in lenders]
    until(lambda: [len(agent.statistics().peers) for agent in agents] == [1, 1, 0, 0])
    until(lambda: len(reader._sources._agent.statistics().peers) == 2)


def test_each_source_has_a_fresh_secret_that_is_never_shown(cluster, source, receiver, caplog):
    caplog.set_level(logging.DEBUG)
    theirs = run(source, lambda: get_tensor_transport_manager("ANYRDMA")._lender()[1])
    assert run(receiver, total, source.make.remote(numbers)) == total(numbers())
    location = lend(transport := anyrdma.ray.Transport())
    secrets = [theirs.secret, location.source.secret]
    assert len(set(secrets)) == 2
    stranger = pickle.loads(pickle.dumps(location).replace(*map(str.encode, secrets[::-1])))
    with pytest.raises(RayDirectTransportError, match="the secrets differ") as refusal:
        read(transport, stranger)
    logs = [path for path in cluster.glob("session_2*/logs/**/*") if path.is_file()]
    assert logs
    shown = [caplog.text, repr(location), str(refusal.getrepr(funcargs=False))]
    shown += [path.read_text(errors="replace") for path in logs]
    assert not [secret for secret in secrets for text in shown if secret in text]
    assert not (cluster / ".config" / "anyrdma").exists()


READER = """
import os, pickle, signal, sys
import anyrdma.ray

location, pid = pickle.load(sys.stdin.buffer)
transport = anyrdma.ray.Transport()
ticket = transport.get_communicator_metadata(None, None)
print(transport.recv_multiple_tensors("object", location, ticket)[0][7].item())
os.kill(pid, signal.SIGSTOP)
"""


def test_a_program_ends_quietly_though_its_source_is_frozen(source):
    location, pid = run(
        source, lambda: (lend(get_tensor_transport_manager("ANYRDMA")), os.getpid())
    )
    try:
        command, data = [sys.executable, "-c", READER], pickle.dumps((location, pid))
        done = subprocess.run(command, input=data, capture_output=True, timeout=60)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"7\n", b"")
