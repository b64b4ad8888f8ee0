"""The workload for byte streams, the same on RDMA and on TCP."""

import itertools

from anyio.abc import ByteStream

from .protocol import Trial, Workload, pattern, repeat

_CHUNK = 2**20
_MOST_MESSAGES = 251


class StreamWorkload(Workload):
    """Sends a ring of different messages over and over, and compares every byte that arrives."""

    def __init__(self, stream: ByteStream, trial: Trial) -> None:
        self._stream = stream
        self._size = trial.size
        self._echo = trial.mode == "latency"
        self._ring = trial.size * max(2, min(_MOST_MESSAGES, _CHUNK // trial.size))

    async def prepare(self, seed: int) -> None:
        ring, size = pattern(seed, self._ring), self._size
        self._messages = itertools.cycle([ring[i : i + size] for i in range(0, len(ring), size)])
        # The ring's start is repeated at its end, so a chunk that wraps is compared without a copy.
        self._expected = repeat(ring, len(ring) + _CHUNK)
        self._position = 0
        self._intact = True

    async def drive(self, cycles: int) -> None:
        for _ in range(cycles):
            await self._stream.send(next(self._messages))
            if self._echo:
                await self._take(self._size)
        if not self._echo:
            await self._stream.receive(1)

    async def answer(self, cycles: int) -> None:
        if self._echo:
            for _ in range(cycles):
                await self._take(self._size)
                await self._stream.send(next(self._messages))
        else:
            await self._take(cycles * self._size)
            await self._stream.send(b"\0")

    async def _take(self, length: int) -> None:
        while length:
            chunk = await self._stream.receive(min(length, _CHUNK))
            self._intact &= self._expected.startswith(chunk, self._position)
            self._position = (self._position + len(chunk)) % self._ring
            length -= len(chunk)

    def intact(self) -> bool:
        return self._intact
