"""The WRITE cases with anyrdma."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import lab_work as work
import numpy

from anyrdma import Access, Options, WriteWorkRequest
from anyrdma.testing import connection_pair

LOCAL_ARRAY = numpy.array(work.LOCAL_PAGES)
REMOTE_ARRAY = numpy.array(work.REMOTE_PAGES)


@asynccontextmanager
async def open_runs(memory: work.Memory, spin: float | None) -> AsyncIterator[work.Runs]:
    options = Options(send_depth=work.DEPTH)
    async with connection_pair("verbs", host=work.HOST, options=options, spin=spin) as ends:
        near, far = ends
        region = await near.register(memory.source)
        remote = (await far.register(memory.target, Access.REMOTE_WRITE)).remote
        word = work.WORD

        def requests() -> list[WriteWorkRequest]:
            return [
                WriteWorkRequest(region.gather(offset, word), remote.sub_region(offset, word))
                for offset in work.CHAIN_OFFSETS
            ]

        async def single() -> None:
            for offset in work.SINGLE_OFFSETS:
                await near.execute(
                    WriteWorkRequest(region.gather(offset, word), remote.sub_region(offset, word))
                )

        batch = near.batch(requests())
        yield {
            "single": single,
            "fresh": lambda: near.execute(requests()),
            "reused": lambda: near.execute(batch),
            "pages": lambda: near.execute(
                near.write_batch(region, work.LOCAL_PAGES, remote, work.REMOTE_PAGES, work.PAGE)
            ),
            "numpy": lambda: near.execute(
                near.write_batch(region, LOCAL_ARRAY, remote, REMOTE_ARRAY, work.PAGE)
            ),
        }
