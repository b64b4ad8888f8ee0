"""Buffers as users have them."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.anyio

CYCLE = """
import gc, anyio, anyrdma, numpy

async def main():
    async with anyrdma.testing.stream_pair() as (stream, _):
        await stream.aclose()
        try:
            await stream.send(memoryview(numpy.zeros((3, 5), order="{order}")))
        except anyio.ClosedResourceError as error:
            error.cycle = error

anyio.run(main)
gc.collect()
"""


@pytest.mark.parametrize("order", "CF")
def test_a_memoryview_in_a_garbage_cycle_does_not_crash_the_interpreter(order):
    ended = subprocess.run([sys.executable, "-c", CYCLE.format(order=order)], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")
