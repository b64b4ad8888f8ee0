"""What a program sees is the same whether or not the hot path was compiled."""

import copy
import os
import pickle
import pydoc
import signal
import threading
import traceback

import numpy as np
import pytest
import trio

from anyrdma import (
    Access,
    CompareSwapWorkRequest,
    FetchAddWorkRequest,
    RemoteMemoryRegion,
    WriteWorkRequest,
)
from anyrdma.testing import connection_pair

OUTSIDE = [-1, 65, 2**31, 2**63, 2**64, -(2**64), np.int8(-1), np.uint64(2**64 - 1)]
NO_INTEGERS = [1.0, np.float32(1), "1"]


@pytest.fixture
async def region():
    async with connection_pair() as (connection, _):
        yield await connection.register(bytearray(64), Access.REMOTE_WRITE)


@pytest.fixture
def cuts(region):
    return region.gather, region.scatter, region.remote.sub_region


@pytest.mark.anyio
async def test_a_part_must_lie_within_its_region(cuts):
    for cut in cuts:
        for number in OUTSIDE:
            with pytest.raises(ValueError, match=f"offset {number} lies outside"):
                cut(number)
            with pytest.raises(ValueError, match=f"with length {number} lies outside"):
                cut(1, number)


@pytest.mark.anyio
async def test_offsets_and_lengths_are_integers_of_any_kind(cuts):
    for cut in cuts:
        assert cut(np.int8(3)).length == 61
        assert cut(np.uint64(60), np.int16(4)).length == 4
        for other in NO_INTEGERS:
            with pytest.raises(TypeError, match="integer"):
                cut(other)
            with pytest.raises(TypeError, match="integer"):
                cut(0, other)


@pytest.mark.anyio
async def test_the_numbers_of_requests_and_remote_regions_must_fit(region):
    word, remote = region.scatter(0, 8), RemoteMemoryRegion(0, 8, 1)
    write = WriteWorkRequest(region.gather(0, 8), remote)
    for make, least, most in [
        (write.with_immediate, 0, 2**32 - 1),
        (lambda add: FetchAddWorkRequest(word, remote, add), -(2**63), 2**64 - 1),
        (lambda expected: CompareSwapWorkRequest(word, remote, expected, 0), 0, 2**64 - 1),
        (lambda desired: CompareSwapWorkRequest(word, remote, 0, desired), 0, 2**64 - 1),
        (lambda address: RemoteMemoryRegion(address, 0, 0), 0, 2**64 - 1),
        (lambda length: RemoteMemoryRegion(0, length, 0), 0, 2**64 - 1),
        (lambda rkey: RemoteMemoryRegion(0, 0, rkey), 0, 2**32 - 1),
    ]:
        make(least)
        assert repr(make(np.uint64(most))) == repr(make(most))
        for number in least - 1, most + 1:
            with pytest.raises(ValueError, match=str(number)):
                make(number)
        for other in [*NO_INTEGERS, None]:
            with pytest.raises(TypeError, match="integer"):
                make(other)


def test_a_remote_region_keeps_all_64_bits():
    part = RemoteMemoryRegion(2**63, 2**63 - 1, 2**32 - 1).sub_region(2**63 - 2)
    assert (part.address, part.length, part.rkey) == (2**64 - 2, 1, 2**32 - 1)
    assert pickle.loads(pickle.dumps(part)) == part
    with pytest.raises(ValueError, match="past the end"):
        RemoteMemoryRegion(2**63, 2**63, 0)


@pytest.mark.anyio
async def test_none_is_no_element_and_no_remote_region(region):
    with pytest.raises(TypeError, match="expected a GatherElement"):
        WriteWorkRequest(None, region.remote)
    with pytest.raises(TypeError, match="expected a RemoteMemoryRegion"):
        WriteWorkRequest(region.gather(), None)


@pytest.mark.anyio
async def test_values_can_be_copied(region):
    element, remote = region.gather(8, 16), region.remote
    for value in element, region.scatter(), remote, WriteWorkRequest(element, remote):
        assert repr(copy.copy(value)) == repr(value)


def test_help_names_the_arguments_of_a_class():
    assert "desired: " in pydoc.render_doc(CompareSwapWorkRequest)


def test_a_traceback_shows_the_file_and_the_line():
    with pytest.raises(ValueError, match="outside") as caught:
        RemoteMemoryRegion(0, 8, 1).sub_region(9)
    frame = traceback.extract_tb(caught.tb)[-1]
    assert frame.filename.endswith("anyrdma/_model/remote_region.py")
    assert frame.line.startswith("raise ValueError(")


@pytest.mark.parametrize("spin", [None, 0])
@pytest.mark.parametrize("delay", [0, 0.003, 0.01])
def test_ctrl_c_in_a_busy_loop_on_trio_is_a_plain_keyboard_interrupt(spin, delay):
    press = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))

    async def main():
        async with connection_pair(spin=spin) as (near, far):
            source = await near.register(bytearray(64))
            sink = await far.register(bytearray(64), Access.REMOTE_WRITE)
            with trio.fail_after(30):
                press.start()
                while True:
                    await near.execute(WriteWorkRequest(source.gather(), sink.remote))

    # A shell has its background jobs ignore the signal, and trio would leave it so.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trio.run(main)
    finally:
        press.cancel()
        press.join()
        signal.signal(signal.SIGINT, previous)
