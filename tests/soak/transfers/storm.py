"""Two agents in this process, and a third that is frozen, killed and started again.

Each transfer is drawn from the seed and its own number, so a seed repeats the transfers, though not
their interleaving.
"""

import itertools
import os
import random
import signal
import subprocess
from collections import Counter
from collections.abc import Callable, Sequence

import anyio

from anyrdma import transfer

from .meddling import drop_a_rail
from .party import Party, Settings, TransferError
from .plans import CANCELLATIONS
from .stranger import open_launcher

#: For the lab, with headers on loopback. One rail connects out of band, and one by RDMA CM.
LAB_RAILS = ("rxe1,203.0.113.2", "rxe0,203.0.113.1")
LAB_CABLES = (("rxe0-eth", "rxe1-eth"), ("rxe2-eth", "rxe3-eth"))
SOFT_RAILS = ("127.0.0.1,127.0.0.2", "127.0.0.3,127.0.0.4")


class Storm:
    def __init__(
        self, settings: Settings, *, strangers: bool = True, cables: Sequence[Sequence[str]] = ()
    ) -> None:
        self.settings = settings
        self.strangers = strangers
        self.cables = cables
        self.dice = random.Random(settings.seed)
        self.tally: Counter[str] = Counter()
        self.is_over = False

    def rarest(self) -> tuple[int, str]:
        """Return the count and the name of what has happened least, of all that has to."""
        events = ["read succeeded", "read was cancelled", "read WithdrawnError"]
        events += ["send succeeded", "send was cancelled", "send DeclinedError", "outsider refused"]
        events += ["peer frozen", "peer killed"] * self.strangers
        events += ["rail dropped"] * (not self.settings.shared_memory)
        events += ["cable pulled"] * bool(self.cables)
        return min((self.tally[event], event) for event in events)

    async def run(self, is_enough: Callable[[], bool]) -> None:
        settings = self.settings
        self.pair = [Party(name, settings, self.tally) for name in ("near", "far")]
        async with (
            settings.open_agent(0) as near,
            settings.open_agent(1) as far,
            anyio.create_task_group() as parties,
        ):
            peers = await far.connect(settings.host, near.port), await near.accept()
            for party, agent, peer in zip(self.pair, (near, far), peers[::-1], strict=True):
                parties.start_soon(party.run, agent, peer)
            async with anyio.create_task_group() as faults:
                if not settings.shared_memory:
                    faults.start_soon(self._drop_rails, peers)
                faults.start_soon(self._knock, near.port)
                if self.strangers:
                    faults.start_soon(self._meet_strangers, near)
                if self.cables:
                    faults.start_soon(self._pull_cables)
                while not is_enough():  # noqa: ASYNC110 (nothing signals it)
                    await anyio.sleep(0.05)
                self.is_over = True
            for party in self.pair:
                party.is_stopping = True

    async def _until(self, condition: Callable[[], bool], complaint: str) -> None:
        with anyio.move_on_after(self.settings.patience):
            while not condition():  # noqa: ASYNC110 (nothing signals it)
                await anyio.sleep(0.005)
            return
        raise TransferError(complaint)

    async def _some_reads(self, parties: Sequence[Party], most: int) -> None:
        goal = sum(party.reads for party in parties) + self.dice.randint(1, most)
        await self._until(lambda: sum(each.reads for each in parties) >= goal, "no read succeeds")

    async def _drop_rails(self, peers: Sequence[transfer.Peer]) -> None:
        while not self.is_over:
            # Each direction recovers first, since failures in a row would rightly lose a rail.
            for party in self.pair:
                await self._some_reads([party], 2 * self.settings.lanes)
            self.tally["rail dropped"] += await drop_a_rail(self.dice.choice(peers), self.dice)

    async def _knock(self, port: int) -> None:
        """Connect with another secret, while the transfers go on."""
        async with self.settings.open_agent(1, "outsider") as outsider:
            while not self.is_over:
                try:
                    await outsider.connect(self.settings.host, port)
                except PermissionError:
                    self.tally["outsider refused"] += 1
                else:
                    raise TransferError("an agent with another secret was admitted")
                await self._some_reads(self.pair, 50)

    async def _pull_cables(self) -> None:
        def tc(action: str, *rest: str) -> None:
            for interface in cable:
                subprocess.run(["tc", "qdisc", action, "dev", interface, "root", *rest], check=True)

        while not self.is_over:
            await self._some_reads(self.pair, 20)
            cable = self.dice.choice(self.cables)
            tc("add", "netem", "loss", "100%")
            try:
                await self._some_reads(self.pair, 20)
            finally:
                tc("delete")
            self.tally["cable pulled"] += 1

    async def _meet_strangers(self, agent: transfer.Agent) -> None:
        async with open_launcher(self.settings) as launcher:
            for number in itertools.count():
                if self.is_over:
                    break
                with anyio.fail_after(self.settings.patience):
                    pid = await launcher.start(f"stranger{number}", agent.port)
                    peer = await agent.accept()
                party = Party(f"host{number}", self.settings, self.tally)
                async with peer, anyio.create_task_group() as tasks:
                    tasks.start_soon(party.run, agent, peer)
                    await self._harm(party, pid)
                    # An end that goes unnoticed must not hang the run.
                    tasks.cancel_scope.deadline = anyio.current_time() + self.settings.patience
                if tasks.cancel_scope.cancel_called:
                    raise TransferError("a killed peer was not missed")
                await launcher.reap()
                self.tally["peer killed"] += 1

    async def _harm(self, party: Party, pid: int) -> None:
        await self._some_reads([party], 3 * self.settings.lanes)
        os.kill(pid, signal.SIGSTOP)
        # Whatever is cancelled has to end without the frozen peer's help, and others go on.
        while (plan := party.draw()).sender.fate not in CANCELLATIONS:
            pass
        await party.send(plan, (bytearray(self.settings.room),) * 2)
        await self._until(lambda: not party.doomed, "a cancelled call waits for a frozen peer")
        await self._some_reads(self.pair, self.settings.lanes)
        self.tally["peer frozen"] += 1
        if self.dice.random() < 0.7:
            os.kill(pid, signal.SIGCONT)
            await self._some_reads([party], 3 * self.settings.lanes)
        party.may_lose_peer = True
        os.kill(pid, signal.SIGKILL)
