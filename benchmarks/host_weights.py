"""Weights in the shapes of SmolLM2-135M, from ranks that hold rows to one that wants columns."""

import math
import re
from contextlib import AsyncExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, Literal

import anyio
import numpy
from host_trial import HOST, Figures, TwoProcesses, report

from anyrdma import Options, weights
from anyrdma.weights._planning import Manifest, Need, plan
from anyrdma.weights._shards import Shards

_LAYER = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
#: In 16 bits, these make 269 MB.
SHAPES = [(49152, 576), *[*_LAYER, (576,), (576,)] * 30, (576,)]
HALF_OF_THE_BYTES = sum(map(math.prod, SHAPES))


def _model(dtype: str, value: int) -> dict[str, Any]:
    return {f"layers.{n}.weight": numpy.full(shape, value, dtype) for n, shape in enumerate(SHAPES)}


def _shard(shape: tuple[int, ...], rank: int, size: int, axis: int, new: Any) -> weights.Shard:
    local, offset = list(shape), [0] * len(shape)
    local[axis] //= size
    offset[axis] = rank * local[axis]
    return weights.Shard(new(local), shape, offset)


def _part(rank: int, size: int, axis: int, dtype: str, value: int) -> dict[str, weights.Shard]:
    def new(local: list[int]) -> Any:
        return numpy.full(local, value, dtype)

    return {str(n): _shard(shape, rank, size, axis, new) for n, shape in enumerate(SHAPES)}


def _mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _bytes_on_loopback() -> int:
    return int(re.findall(r"\blo:\s*(\d+)", Path("/proc/net/dev").read_text())[0])


@dataclass(frozen=True)
class Sync(TwoProcesses):
    """One process has all the trainer's ranks, and the other is one rank of a replica."""

    #: For "bytes", all goes over loopback, and nothing else may use that.
    measure: Literal["time", "bytes", "memory"]
    trainers: int = 2
    replicas: int = 1
    #: The replica has float16.
    dtype: str = "float16"

    async def _serve(self, pipe: Pipe) -> None:
        async with AsyncExitStack() as stack:
            ports, seconds = [], 0.0
            for rank in range(self.trainers):
                publisher = await stack.enter_async_context(
                    weights.open_publisher(HOST, provider="soft")
                )
                part = _part(rank, self.trainers, 0, self.dtype, 7)
                # The first version makes the buffers, so the second is the one that counts.
                await publisher.publish(part, 1)
                start = perf_counter()
                await publisher.publish(part, 2)
                seconds += perf_counter() - start
                ports.append(publisher.port)
            pipe.send((ports, seconds))
            await anyio.sleep_forever()

    async def _drive(self, pipe: Pipe, server: tuple[list[int], float]) -> None:
        ports, publishing = server
        own = _part(0, self.replicas, -1, "float16", 1)
        sources = [(HOST, port) for port in ports]
        options = Options(shared_memory=self.measure != "bytes")
        resident, moved = _mebibytes("VmRSS"), _bytes_on_loopback()
        async with weights.open_subscriber(sources, provider="soft", options=options) as source:
            await source.pull_into(own)
            moved = _bytes_on_loopback() - moved
            start = perf_counter()
            await source.pull_into(own)
            figures = {
                "time": ((publishing + perf_counter() - start) * 1e3,),
                "bytes": (moved / 1e6,),
                "memory": (_mebibytes("VmHWM") - resident,),
            }
            if not all((shard.local == 7).all() for shard in own.values()):
                raise RuntimeError("the destination differs from the source")
            report(pipe, figures[self.measure])


@dataclass(frozen=True)
class OneCopy:
    def run(self, backend: str) -> Figures:
        source, copy = _model("float16", 7), _model("float16", 1)
        start = perf_counter()
        for name, array in source.items():
            copy[name][...] = array
        return ((perf_counter() - start) * 1e3,)


class Given:
    """Figures that are known, such as limits."""

    def __init__(self, *figures: float) -> None:
        self._figures = figures

    def run(self, backend: str) -> Figures:
        return self._figures


@dataclass(frozen=True)
class Planning:
    """CPU time to plan half of the columns of each tensor, from 64 sources that have its rows."""

    tensors: int

    def _shards(self, rank: int, size: int, axis: int) -> Shards:
        def new(local: list[int]) -> Any:
            return numpy.empty(local, "float16")

        return Shards({str(s): _shard(s, rank, size, axis, new) for s in SHAPES})

    def run(self, backend: str) -> Figures:
        names = [f"layers.{n}.weight" for n in range(self.tensors)]

        def boxes(rank: int, size: int, axis: int) -> list[Any]:
            with self._shards(rank, size, axis) as shards:
                kinds = shards.boxes
            return [kinds[n % len(kinds)] for n in range(self.tensors)]

        # Each source's names arrive as strings of their own, which are dearer to compare.
        manifests = [
            Manifest.of([name.encode().decode() for name in names], boxes(rank, 64, 0), {})
            for rank in range(64)
        ]
        needs = [Need((name,), box) for name, box in zip(names, boxes(0, 2, -1), strict=True)]
        start = process_time()
        if gap := plan(needs, manifests).gap:
            raise RuntimeError(gap)
        return ((process_time() - start) * 1e3,)
