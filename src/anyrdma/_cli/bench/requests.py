"""The workloads for SEND, WRITE and READ.

Each end has one slot for each message in flight. The slots are split into two lanes, each a
batch, so that one is on the wire while the other is reaped and posted again.
"""

from collections import deque
from collections.abc import Callable, Sequence

from anyrdma import (
    Access,
    Batch,
    Capability,
    Connection,
    MemoryRegion,
    Options,
    PendingWork,
    ReadWorkRequest,
    ReceiveWorkRequest,
    RemoteMemoryRegion,
    SendWorkRequest,
    WorkRequest,
    WriteWorkRequest,
)

from .protocol import Trial, Workload, pattern

_RIGHTS = {
    "send": Access.NONE,
    "write": Access.REMOTE_WRITE | Access.REMOTE_READ,
    "read": Access.REMOTE_READ,
}


def options(trial: Trial) -> Options:
    usual, needed = Options(), trial.depth + 2
    return Options(
        send_depth=max(usual.send_depth, needed), receive_depth=max(usual.receive_depth, needed)
    )


async def register_slots(connection: Connection, trial: Trial, *, serving: bool) -> MemoryRegion:
    rights = _RIGHTS[trial.test] if serving else Access.NONE
    return await connection.register(bytearray(trial.cycle_bytes), rights)


async def request_workload(
    connection: Connection, trial: Trial, slots: MemoryRegion, remote: RemoteMemoryRegion | None
) -> Workload:
    """Make the client's end, given the server's slots as ``remote``, or else the server's."""
    echo = (trial.test, trial.mode) == ("send", "latency")
    spare = await connection.register(bytearray(trial.size if echo else 1))
    kind = _Sends if trial.test == "send" else _OneSided
    return kind(connection, trial, slots, spare, remote)


class _Slots(Workload):
    def __init__(
        self,
        connection: Connection,
        trial: Trial,
        slots: MemoryRegion,
        spare: MemoryRegion,
        remote: RemoteMemoryRegion | None,
    ) -> None:
        self._connection = connection
        self._trial = trial
        self._slots = slots
        self._spare = spare
        self._remote = remote
        self._is_source = (remote is None) == (trial.test == "read")

    def _batches(self, request_at: Callable[[int], WorkRequest]) -> list[Batch]:
        offsets = range(0, self._trial.cycle_bytes, self._trial.size)
        lanes = offsets[: len(offsets) // 2], offsets[len(offsets) // 2 :]
        return [self._connection.batch(map(request_at, lane)) for lane in lanes if lane]

    async def prepare(self, seed: int) -> None:
        self._expected = pattern(seed, self._trial.cycle_bytes)
        self._slots.buffer[:] = self._expected if self._is_source else bytes(len(self._expected))

    def intact(self) -> bool:
        return self._expected.startswith(self._slots.buffer)


class _OneSided(_Slots):
    _lanes: Sequence[Batch] = ()
    _fence: ReadWorkRequest | None = None

    async def prepare(self, seed: int) -> None:
        await super().prepare(seed)
        remote, slots, size = self._remote, self._slots, self._trial.size
        if remote is None:
            return
        if self._trial.test == "read":
            self._lanes = self._batches(
                lambda at: ReadWorkRequest(slots.scatter(at, size), remote.sub_region(at, size))
            )
            return
        self._lanes = self._batches(
            lambda at: WriteWorkRequest(slots.gather(at, size), remote.sub_region(at, size))
        )
        # Kernel iWARP, known by its lack of immediates, completes a WRITE once TCP has taken it.
        if not self._connection.supports(Capability.IMMEDIATE):
            self._fence = ReadWorkRequest(self._spare.scatter(), remote.sub_region(0, 1))

    async def drive(self, cycles: int) -> None:
        connection, lanes = self._connection, self._lanes
        if len(lanes) == 1:
            for _ in range(cycles):
                await connection.execute(lanes[0])
        else:
            flying = deque([await connection.post(lane) for lane in lanes])
            for _ in range(cycles - 1):
                for lane in lanes:
                    await flying.popleft().wait()
                    flying.append(await connection.post(lane))
            for work in flying:
                await work.wait()
        if self._fence is not None:
            await connection.execute(self._fence)

    async def answer(self, cycles: int) -> None:
        """Do nothing, since the device answers without the program."""


class _Sends(_Slots):
    """The server replies to a lane only after posting its next receives, as iWARP demands.

    For latency the reply is the message itself, and otherwise one byte.
    """

    async def prepare(self, seed: int) -> None:
        await super().prepare(seed)
        slots, size = self._slots, self._trial.size
        self._spare.buffer[:] = bytes(len(self._spare.buffer))
        self._reply: WorkRequest
        if self._is_source:
            self._lanes = self._batches(lambda at: SendWorkRequest(slots.gather(at, size)))
            self._reply = ReceiveWorkRequest(self._spare.scatter())
        else:
            self._lanes = self._batches(lambda at: ReceiveWorkRequest(slots.scatter(at, size)))
            self._reply = SendWorkRequest(slots.gather(0, len(self._spare.buffer)))
            self._receives = deque([await self._connection.post(lane) for lane in self._lanes])

    async def drive(self, cycles: int) -> None:
        post = self._connection.post
        flying: deque[PendingWork] = deque()
        for cycle in range(cycles):
            for lane in self._lanes:
                if cycle:
                    await flying.popleft().wait()
                    await flying.popleft().wait()
                flying.append(await post(self._reply))
                flying.append(await post(lane))
        for work in flying:
            await work.wait()

    async def answer(self, cycles: int) -> None:
        post = self._connection.post
        replies: deque[PendingWork] = deque()
        for left in reversed(range(cycles)):
            for lane in self._lanes:
                await self._receives.popleft().wait()
                if left:
                    self._receives.append(await post(lane))
                replies.append(await post(self._reply))
                while replies and replies[0].done:
                    replies.popleft()
        for reply in replies:
            await reply.wait()

    def intact(self) -> bool:
        replied = not self._is_source or self._expected.startswith(self._spare.buffer)
        return replied and super().intact()
