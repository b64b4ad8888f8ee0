"""One Dask comm, on ``rdma://`` with the soft provider or on ``tcp://``."""

from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe

import anyio
import numpy
from distributed.comm import Comm, connect, listen
from distributed.protocol import to_serialize
from host_trial import HOST, TwoProcesses, report
from host_workloads import seconds_per_call


@dataclass(frozen=True)
class DaskComm(TwoProcesses):
    """Sends an array and waits for a reply: in GB/s, or for an empty array in microseconds."""

    scheme: str
    size: int

    async def _serve(self, pipe: Pipe) -> None:
        async def acknowledge(comm: Comm) -> None:
            while True:
                await comm.write(len(await comm.read()))

        async with listen(f"{self.scheme}://{HOST}", acknowledge) as listener:
            pipe.send(listener.get_host_port()[1])
            await anyio.sleep_forever()

    async def _drive(self, pipe: Pipe, port: int) -> None:
        comm = await connect(f"{self.scheme}://{HOST}:{port}")
        array = numpy.random.default_rng(0).integers(0, 256, self.size, dtype="u1")

        async def step() -> None:
            await comm.write(to_serialize(array) if self.size else ())
            if await comm.read() != self.size:
                raise RuntimeError("the array did not arrive whole")

        seconds = await seconds_per_call(step)
        report(pipe, (self.size / 1e9 / seconds if self.size else seconds * 1e6,))
