"""The WRITE cases with rdma-core's pyverbs, made async as a careful user would."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

import lab_work as work
from anyio import wait_readable
from anyio.lowlevel import checkpoint
from pyverbs import enums
from pyverbs.addr import AHAttr, GlobalRoute
from pyverbs.cq import CQ, CompChannel
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, SendWR

WRITE = int(enums.IBV_WR_RDMA_WRITE)
SIGNALED = int(enums.IBV_SEND_SIGNALED)
INLINE = int(enums.IBV_SEND_INLINE)
ACCESS = enums.IBV_ACCESS_LOCAL_WRITE | enums.IBV_ACCESS_REMOTE_WRITE


def event_descriptors() -> set[int]:
    links = Path("/proc/self/fd").iterdir()
    return {int(link.name) for link in links if "infinibandevent" in link.resolve().name}


class End:
    """A queue pair and one region on a device. Closing the context closes them."""

    def __init__(self, context: Context, address: int) -> None:
        self.domain = PD(context)
        self.region = MR(self.domain, work.SIZE, ACCESS, address=address)
        # pyverbs does not tell a channel's descriptor.
        before = event_descriptors()
        self.channel = CompChannel(context)
        (self.descriptor,) = event_descriptors() - before
        self.queue = CQ(context, work.DEPTH, None, self.channel, 0)
        limits = QPCap(max_send_wr=work.DEPTH, max_inline_data=64)
        attributes = QPInitAttr(
            qp_type=enums.IBV_QPT_RC, scq=self.queue, rcq=self.queue, cap=limits, sq_sig_all=0
        )
        self.pair = QP(self.domain, attributes)
        self.gid = context.query_gid(1, work.GID_INDEX)
        self.armed = False

    def connect(self, peer: "End") -> None:
        route = GlobalRoute(dgid=peer.gid, sgid_index=work.GID_INDEX)
        attributes = QPAttr()
        attributes.ah_attr = AHAttr(port_num=1, is_global=1, gr=route)
        attributes.dest_qp_num = peer.pair.qp_num
        attributes.path_mtu = enums.IBV_MTU_1024
        attributes.qp_access_flags = ACCESS
        attributes.timeout = 14
        attributes.retry_cnt = 7
        self.pair.to_rts(attributes)

    async def execute(self, chains: list[list[SendWR]]) -> None:
        await checkpoint()
        queue = self.queue
        for chain in chains:
            self.pair.post_send(chain[0])
            while not (completions := queue.poll(1)[1]):
                if self.armed:
                    await wait_readable(self.descriptor)
                    self.channel.get_cq_event(queue)
                    queue.ack_events(1)
                    self.armed = False
                else:
                    # Poll again before sleeping: a completion from before this raises no event.
                    queue.req_notify()
                    self.armed = True
            if completions[0].status:
                raise RuntimeError(f"a WRITE failed with status {completions[0].status}")


@asynccontextmanager
async def open_runs(memory: work.Memory, spin: float | None) -> AsyncIterator[work.Runs]:
    with closing(Context(name="rxe0")) as first, closing(Context(name="rxe1")) as second:
        local, remote = work.address_of(memory.source), work.address_of(memory.target)
        near, far = End(first, local), End(second, remote)
        near.connect(far)
        far.connect(near)
        lkey, rkey = near.region.lkey, far.region.rkey
        word = work.WORD

        def build(case: work.Case) -> list[list[SendWR]]:
            length = case.length
            flags = INLINE if length == word else 0
            requests: list[SendWR] = []
            # Backwards, because a request is given its successor when it is made.
            pairs = zip(reversed(case.offsets), reversed(case.remote_offsets), strict=True)
            for index, (offset, to) in enumerate(pairs):
                elements = [SGE(local + offset, length, lkey)]
                if index % work.DEPTH:
                    request = SendWR(0, WRITE, 1, 0, elements, flags, requests[-1])
                else:
                    request = SendWR(0, WRITE, 1, 0, elements, flags | SIGNALED)
                request.set_wr_rdma(rkey, remote + to)
                requests.append(request)
            requests.reverse()
            return [requests[i : i + work.DEPTH] for i in range(0, len(requests), work.DEPTH)]

        async def single() -> None:
            flags = INLINE | SIGNALED
            for offset in work.SINGLE_OFFSETS:
                request = SendWR(0, WRITE, 1, 0, [SGE(local + offset, word, lkey)], flags)
                request.set_wr_rdma(rkey, remote + offset)
                await near.execute([[request]])

        built = build(work.CASES["reused"])
        yield {
            "single": single,
            "fresh": lambda: near.execute(build(work.CASES["fresh"])),
            "reused": lambda: near.execute(built),
            "pages": lambda: near.execute(build(work.CASES["pages"])),
        }
