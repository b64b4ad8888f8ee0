"""One rank gives another scattered pages: by a broadcast, or by a transfer between the two.

Both ranks are in one process, so that its CPU time is that of both ends.
"""

from dataclasses import dataclass
from time import process_time

import anyio
import numpy
from host_transfer import DESTINATION, SOURCE, Layout
from host_trial import HOST, Figures

from anyrdma.group import Group, open_group
from anyrdma.transfer import Pages


class _Store(dict[str, bytes]):
    def set(self, key: str, value: bytes) -> None:
        self[key] = value


@dataclass(frozen=True)
class MovingPages:
    layout: Layout
    by_broadcast: bool

    def run(self, backend: str) -> Figures:
        return anyio.run(self._measure, backend=backend)

    async def _move(self, group: Group, pages: Pages) -> None:
        if self.by_broadcast:
            await group.broadcast(pages, SOURCE)
        elif group.rank == SOURCE:
            await (await group.peer(DESTINATION)).send(b"", pages)
        else:
            await (await (await group.peer(SOURCE)).receive()).read_into(pages)

    async def _measure(self) -> Figures:
        layout, store, ends = self.layout, _Store(), (SOURCE, DESTINATION)
        arrays = [layout.array(end) for end in ends]
        indices = [layout.indices(end) for end in ends]
        pages = [Pages(arrays[end], indices[end], layout.page_bytes) for end in ends]
        seconds = []

        async def run(rank: int) -> None:
            async with open_group(rank, 2, host=HOST, store=store, provider="soft") as group:
                # The first move makes connections, so the second is the one that counts.
                for _ in range(2):
                    await group.barrier()
                    start = process_time()
                    await self._move(group, pages[rank])
                    seconds.append(process_time() - start)

        async with anyio.create_task_group() as tasks:
            for end in ends:
                tasks.start_soon(run, end)
        if not numpy.array_equal(*(arrays[end][indices[end]] for end in ends)):
            raise RuntimeError("the destination differs from the source")
        return (max(seconds[-2:]) * 1e3,)
