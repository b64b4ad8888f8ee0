"""Random lives of a connection end the same way on a stream as on TCP, and as a model says."""

from contextlib import asynccontextmanager
from random import Random

import anyio
import pytest
from anyio.abc import SocketAttribute
from stream_helpers import open_pair

pytestmark = [pytest.mark.anyio, pytest.mark.host]

SIZES = [1, 100, 100, 100, 5000, 70_000, 1 << 20]


@asynccontextmanager
async def tcp_pair():
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        port = listener.extra(SocketAttribute.local_port)
        async with (
            await anyio.connect_tcp("127.0.0.1", port) as near,
            await listener.listeners[0].accept() as far,
        ):
            yield near, far


def make_script(random):
    """Each end sends pieces and reads at its own pace. One may close without waiting for EOF."""
    pieces = [[random.randbytes(random.choice(SIZES)) for _ in range(random.randrange(30))], []]
    is_one_way = random.random() < 0.5
    if not is_one_way:
        pieces[1] = [random.randbytes(random.choice(SIZES)) for _ in range(random.randrange(30))]
    return pieces, is_one_way, random.random() < 0.5


async def play(pair, script, random):
    pieces, is_one_way, sends_eof = script
    heard = [bytearray(), bytearray()]

    async def dawdle():
        for _ in range(random.choice([0, 0, 0, 1, 20])):
            await anyio.lowlevel.checkpoint()

    async def write(side):
        for piece in pieces[side]:
            await dawdle()
            await pair[side].send(piece)
        if sends_eof or not is_one_way:
            await pair[side].send_eof()

    async def read(side):
        with pytest.raises(anyio.EndOfStream):  # noqa: PT012
            while True:
                await dawdle()
                heard[side] += await pair[side].receive(random.choice(SIZES[2:]))

    async def live(side):
        async with pair[side], anyio.create_task_group() as tasks:
            if side == 0 or not is_one_way:
                tasks.start_soon(write, side)
            if side == 1 or not is_one_way:
                tasks.start_soon(read, side)
        with pytest.raises(anyio.ClosedResourceError):
            await pair[side].send(b"x")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(live, 0)
        tasks.start_soon(live, 1)
    return heard


@pytest.mark.parametrize("seed", range(8))
async def test_all_that_was_sent_arrives_and_then_the_end(target, seed):
    script = make_script(Random(seed))
    expected = [b"".join(pieces) for pieces in reversed(script[0])]
    for opening in tcp_pair(), open_pair(target):
        async with opening as pair:
            assert await play(pair, script, Random(seed)) == expected
