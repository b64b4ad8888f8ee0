"""The benchmark's control messages: a printable BenchError, or a trial within the limits."""

from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from anyio import EndOfStream
from anyio.abc import ByteStream

from anyrdma._cli.bench.protocol import MAX_DEPTH, MAX_SIZE, BenchError, Control, Trial

SEEDS = [
    b'{"version": 1}\n{"test": "write", "mode": "throughput", "size": 64, "depth": 8}\n',
    b'{"version": 1}\n{"test": ["tcp"], "mode": {}, "size": 1e999, "depth": null}\n',
    b'{"error": "no \\u001b[0m"}\n',
]


class Recording(ByteStream):
    def __init__(self, data: bytes) -> None:
        self._data = data

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if not self._data:
            raise EndOfStream
        count = min(max_bytes, 1000)
        chunk, self._data = self._data[:count], self._data[count:]
        return chunk

    async def send(self, item: bytes) -> None:
        pass

    async def send_eof(self) -> None:
        pass

    async def aclose(self) -> None:
        pass


async def _serve(data: bytes) -> None:
    control = Control(Recording(data))
    try:
        await control.expect_version()
        for _ in data:
            trial = Trial.parse(await control.receive())
            assert 0 < trial.cycle_bytes <= MAX_SIZE * MAX_DEPTH
    except BenchError as error:
        message = str(error)
    except EndOfStream:
        return
    else:
        raise AssertionError("more messages than bytes")
    assert message.isprintable()


def check(data: bytes) -> None:
    # Nothing here waits, so it needs no event loop.
    serving: Coroutine[Any, Any, None] = _serve(data)
    with suppress(StopIteration):
        serving.send(None)
        raise AssertionError("it waited")
