"""The WRITE cases with PyPI's ibverbs, made async as a careful user would."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing

import ibverbs
import lab_work as work
from anyio import wait_readable
from anyio.lowlevel import checkpoint
from ibverbs import SGE, SendWR

# Plain integers, because arithmetic on enum flags is slow.
WRITE = int(ibverbs.WROpcode.RDMA_WRITE)
SIGNALED = int(ibverbs.SendFlags.SIGNALED)
INLINE = int(ibverbs.SendFlags.INLINE)
ACCESS = ibverbs.AccessFlags.LOCAL_WRITE | ibverbs.AccessFlags.REMOTE_WRITE


class End:
    """A queue pair and one region on a device."""

    def __init__(self, stack: ExitStack, name: str, address: int) -> None:
        own = stack.enter_context
        device = next(device for device in ibverbs.get_device_list() if device.name == name)
        context = own(closing(device.open()))
        domain = own(closing(context.alloc_pd()))
        self.region = own(closing(domain.reg_mr(address, work.SIZE, ACCESS)))
        self.channel = own(closing(context.create_comp_channel()))
        self.queue = own(closing(context.create_cq(work.DEPTH, self.channel)))
        attributes = ibverbs.QPInitAttr(
            send_cq=self.queue, recv_cq=self.queue, max_send_wr=work.DEPTH, max_inline_data=64
        )
        self.pair = own(closing(domain.create_qp(attributes)))
        gid = context.query_gid(1, work.GID_INDEX)
        self.info = ibverbs.local_qp_info(self.pair, context.query_port(1), gid, port=1)
        self.armed = False

    def connect(self, peer: "End") -> None:
        ibverbs.connect_rc(self.pair, peer.info, port=1, sgid_index=work.GID_INDEX, access=ACCESS)

    async def execute(self, chains: list[list[SendWR]]) -> None:
        await checkpoint()
        queue = self.queue
        for chain in chains:
            self.pair.post_send(chain)
            while not (completions := queue.poll(1)):
                if self.armed:
                    await wait_readable(self.channel.fd)
                    self.channel.get_cq_event().ack_events(1)
                    self.armed = False
                else:
                    # Poll again before sleeping: a completion from before this raises no event.
                    queue.req_notify()
                    self.armed = True
            completions[0].raise_for_status()


@asynccontextmanager
async def open_runs(memory: work.Memory, spin: float | None) -> AsyncIterator[work.Runs]:
    with ExitStack() as stack:
        near = End(stack, "rxe0", work.address_of(memory.source))
        far = End(stack, "rxe1", work.address_of(memory.target))
        near.connect(far)
        far.connect(near)
        local, lkey = near.region.addr, near.region.lkey
        remote, rkey = far.region.addr, far.region.rkey
        word = work.WORD

        def build(case: work.Case) -> list[list[SendWR]]:
            length = case.length
            flags = INLINE if length == word else 0
            requests = [
                SendWR(0, [SGE(local + offset, length, lkey)], WRITE, flags, remote + to, rkey)
                for offset, to in zip(case.offsets, case.remote_offsets, strict=True)
            ]
            chains = [requests[i : i + work.DEPTH] for i in range(0, len(requests), work.DEPTH)]
            for chain in chains:
                chain[-1].send_flags = flags | SIGNALED
            return chains

        async def single() -> None:
            flags = INLINE | SIGNALED
            for offset in work.SINGLE_OFFSETS:
                elements = [SGE(local + offset, word, lkey)]
                await near.execute([[SendWR(0, elements, WRITE, flags, remote + offset, rkey)]])

        built = build(work.CASES["reused"])
        yield {
            "single": single,
            "fresh": lambda: near.execute(build(work.CASES["fresh"])),
            "reused": lambda: near.execute(built),
            "pages": lambda: near.execute(build(work.CASES["pages"])),
        }
