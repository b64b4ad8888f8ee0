"""What it costs to register an array, send it and unpin it, beside all else that an agent holds."""

import gc
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from statistics import median
from time import process_time

import anyio
import numpy
from host_trial import HOST, TwoProcesses, report
from host_workloads import PAGE

from anyrdma import transfer

ROUNDS = 400


@dataclass(frozen=True, kw_only=True)
class Holding(TwoProcesses):
    """CPU microseconds of both ends, which share a process so that neither ever sleeps."""

    #: Other arrays that each end has registered, with a call for each.
    registrations: int = 0
    #: Offers to the same peer that it has received, and neither read nor declined.
    offers: int = 0
    #: Other peers, each of which has made one transfer.
    peers: int = 0

    async def _serve(self, pipe: Pipe) -> None:
        pipe.send(None)

    async def _drive(self, pipe: Pipe, _: None) -> None:
        source, destination = numpy.zeros(PAGE, "u1"), numpy.zeros(PAGE, "u1")
        async with (
            transfer.open_agent(HOST, provider="soft", secret=False) as sending,
            transfer.open_agent(HOST, provider="soft", secret=False) as receiving,
            anyio.create_task_group() as tasks,
        ):

            async def move(sender: transfer.Peer, receiver: transfer.Peer) -> None:
                async with anyio.create_task_group() as both:
                    both.start_soon(sender.send, b"", source)
                    await (await receiver.receive()).read_into(destination)

            held: list[object] = []
            for _ in range(self.peers + 1):
                receiver = await receiving.connect(HOST, sending.port)
                sender = await sending.accept()
                await move(sender, receiver)
                held += sender, receiver
            for row in numpy.zeros((self.registrations, PAGE), "u1"):
                held += await sending.register(row), await receiving.register(row)
            for _ in range(self.offers):
                tasks.start_soon(sender.send, b"", numpy.zeros(8))
                held.append(await receiver.receive())
            gc.collect()

            costs = []
            for number in range(ROUNDS):
                source[:] = number % 251
                start = process_time()
                async with await sending.register(source), await receiving.register(destination):
                    await move(sender, receiver)
                costs.append(process_time() - start)
                if not numpy.array_equal(source, destination):
                    raise RuntimeError("the destination differs from the source")
            report(pipe, (median(costs) * 1e6,))
