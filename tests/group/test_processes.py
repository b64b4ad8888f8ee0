"""Ranks in processes of their own, which can die or freeze."""

import signal
import socket
import subprocess
import sys

import anyio
import numpy
import pytest

from anyrdma.group import GroupError, open_group

pytestmark = pytest.mark.anyio

OTHER = """
import os, sys, anyio, numpy
from anyrdma.group import open_group

async def main(rank, port, signal):
    async with open_group(rank, 4, host="127.0.0.1", port=port, provider="soft") as group:
        await group.all_reduce(numpy.zeros(100_000))
        await (await group.peer(2)).receive()
        os.kill(os.getpid(), signal)

anyio.run(main, *map(int, sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("anyio_backend", "culprit", "fate", "words"),
    [
        ("asyncio", 3, signal.SIGKILL, "was lost"),
        ("trio", 0, signal.SIGKILL, "was lost"),
        ("trio", 3, signal.SIGSTOP, "has been silent"),
    ],
)
async def test_a_rank_that_dies_or_freezes_is_named(anyio_backend, culprit, fate, words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    errors = []

    async def run(rank):
        async with open_group(rank, 4, host="127.0.0.1", port=port, provider="soft") as group:
            await group.all_reduce(numpy.zeros(100_000))
            if rank == 2:
                await (await group.peer(culprit)).send(b"now")
            if fate == signal.SIGSTOP:
                # Starting the other process may take longer than this.
                group.timeout = 1
            with pytest.raises(GroupError) as caught:
                await group.all_reduce(numpy.zeros(100_000))
            errors.append(caught.value)

    command = [sys.executable, "-c", OTHER, str(culprit), str(port), str(fate.value)]
    with subprocess.Popen(command) as other:  # noqa: ASYNC220
        try:
            async with anyio.create_task_group() as tasks:
                for rank in {0, 1, 2, 3} - {culprit}:
                    tasks.start_soon(run, rank)
        finally:
            other.kill()
    assert [(error.ranks, words in str(error)) for error in errors] == [((culprit,), True)] * 3
