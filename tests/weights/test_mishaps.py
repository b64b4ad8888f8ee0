"""The blocking forms, and peers that freeze or die."""

import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anyio
import numpy as np
import pytest
from weights_helpers import blank, model, rows, same

from anyrdma import weights

#: In seconds, for what must not take for ever.
LONG = 60

#: It takes rank 1's part, and is killed when it has copied one tensor of version 3.
DYING_RANK = """
import os, signal, sys
import numpy as np
from weights_helpers import rows
from anyrdma import weights

def copy_and_die(target, source, casting):
    target[...] = source
    os.kill(os.getpid(), signal.SIGKILL)

with weights.open_blocking_publisher(sys.argv[1], provider=sys.argv[2]) as publisher:
    for version in map(int, sys.stdin):
        if version == 3:
            np.copyto = copy_and_die
        publisher.publish(rows(version, 1, 2), version)
        print(publisher.port, flush=True)
"""

DYING_REPLICA = """
import os, signal, sys
from weights_helpers import blank
from anyrdma import weights

with weights.open_blocking_subscriber(sys.argv[3:], provider=sys.argv[2]) as subscriber:
    subscriber.pull_into(blank(), progress=lambda _: os.kill(os.getpid(), signal.SIGKILL))
"""


class Job(ExitStack):
    def __init__(self, target):
        super().__init__()
        self.host, self.provider = target.host, target.provider

    def publisher(self):
        return self.enter_context(
            weights.open_blocking_publisher(self.host, provider=self.provider)
        )

    def subscriber(self, *ports):
        sources = [(self.host, port) for port in ports]
        return self.enter_context(weights.open_blocking_subscriber(sources, provider=self.provider))

    def process(self, program, *arguments):
        program = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n{program}"
        command = [sys.executable, "-c", program, self.host, self.provider, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.enter_context(subprocess.Popen(command, text=True, bufsize=1, **pipes))
        self.callback(process.kill)
        return process


@pytest.fixture
def job(target):
    with Job(target) as job:
        yield job


@contextmanager
def frozen_in_a_pull(subscriber, tensors, counts):
    """Hold up the subscriber's thread at its first bytes, and yield the pull's future."""
    frozen, thawed = threading.Event(), threading.Event()

    def progress(count):
        counts.append(count)
        frozen.set()
        thawed.wait()

    try:
        future = subscriber.start_pull_into(tensors, progress=progress)
        assert frozen.wait(LONG)
        yield future
    finally:
        thawed.set()


def test_the_blocking_forms(job):
    publisher = job.publisher()
    subscriber, whole = job.subscriber(publisher.port), blank()
    assert subscriber.start_pull_into(whole).cancel()
    future = subscriber.start_pull_into(whole, atomic=True)
    publisher.publish(model(1), 1)
    assert future.result(LONG) == subscriber.version == 1
    assert same(whole, model(1))
    publisher.publish(model(2), np.int64(2), snapshot=False)
    assert same(dict(subscriber.pull(newer_than=1, like="numpy")), model(2))
    publisher.withdraw()
    with pytest.raises(TimeoutError, match="a version to be published"):
        next(subscriber.pull(timeout=0.1))
    future = subscriber.start_pull_into(whole)
    subscriber.close()
    assert isinstance(future.exception(LONG), anyio.ClosedResourceError)


def test_frozen_subscribers_hold_up_nothing_and_get_no_mixture(job):
    ranks = [job.publisher(), job.publisher()]
    first, second, live = [job.subscriber(*[each.port for each in ranks]) for _ in range(3)]

    def step(version):
        for rank, publisher in enumerate(ranks):
            publisher.publish(rows(version, rank, 2), version)
            assert len(publisher.statistics().publications) <= 2
        assert live.pull_into(whole := blank(), timeout=LONG) == version
        assert same(whole, model(version))

    wholes, counts, futures = [blank(), blank()], [[], []], []
    with ExitStack() as stack:
        for number, subscriber in enumerate([first, second]):
            step(number)
            pull = frozen_in_a_pull(subscriber, wholes[number], counts[number])
            futures.append(stack.enter_context(pull))
        for version in 2, 3, 4:
            step(version)
    for future, whole, count in zip(futures, wholes, counts, strict=True):
        assert same(whole, model(future.result(LONG)))
        assert sum(count) == sum(each.nbytes for each in whole.values())


@pytest.mark.timeout(180)
@pytest.mark.usefixtures("needs_second_process")
@pytest.mark.carrier("rails", "shortcuts")
def test_a_replica_is_killed_and_a_rank_freezes_and_then_dies_in_mid_publish(job):
    rank, other_rank, replica = job.publisher(), job.process(DYING_RANK), job.publisher()

    def step(version):
        rank.publish(rows(version, 0, 2), version)
        print(version, file=other_rank.stdin)
        return other_rank.stdout.readline()

    ports = rank.port, int(step(1))
    killed = job.process(DYING_REPLICA, *[f"{job.host}:{port}" for port in ports])
    assert killed.wait() == -signal.SIGKILL
    step(2)
    subscriber, whole = job.subscriber(*ports), blank()
    assert subscriber.pull_into(whole) == 2
    replica.publish(whole, 2)

    other_rank.send_signal(signal.SIGSTOP)
    late, pulled = job.subscriber(*ports, replica.port), blank()
    assert late.pull_into(pulled, timeout=LONG) == 2
    assert same(pulled, model(2))
    other_rank.send_signal(signal.SIGCONT)

    future = subscriber.start_pull_into(whole, newer_than=2)
    assert not step(3)
    with pytest.raises(anyio.BrokenResourceError, match=rf"of 'embed'.*{ports[1]}"):
        future.result(LONG)
    assert late.pull_into(pulled := blank(), timeout=LONG) == subscriber.version == 2
    assert same(whole, model(2))
    assert same(pulled, model(2))
