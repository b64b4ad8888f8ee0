"""Agents with rails of their own, and a view of what each rail carries."""

import subprocess
from contextlib import asynccontextmanager, contextmanager

import anyio
import numpy
from transfer_helpers import MIB, Ends, noise

from anyrdma import Connection, transfer

#: Headers stay off the rails, so that they outlast them.
LOOPBACK = "127.0.0.1"
PATIENCE = 40


@asynccontextmanager
async def open_railed(sending_rails, receiving_rails, *, sender_dials=False, **keywords):
    keywords = {"provider": "auto", "spin": 0, **keywords}
    async with (
        transfer.open_agent(LOOPBACK, rails=sending_rails, **keywords) as sending,
        transfer.open_agent(LOOPBACK, rails=receiving_rails, **keywords) as receiving,
    ):
        if sender_dials:
            sender = await sending.connect(LOOPBACK, receiving.port)
            yield Ends(sender, await receiving.accept(), sending, receiving)
        else:
            receiver = await receiving.connect(LOOPBACK, sending.port)
            yield Ends(await sending.accept(), receiver, sending, receiving)


@contextmanager
def management_network():
    """In the lab, yield an address without a device. Streams to it leave from another."""
    near, far = "203.0.113.129", "203.0.113.130"
    commands = f"""
        link add management type veth
        address add {near}/32 dev management
        address add {far}/32 dev management
        link set management up
        route replace table local local {far} dev management src {near}
    """
    try:
        subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
        yield far
    finally:
        subprocess.run(["ip", "link", "delete", "management"], check=True)


async def move_intact(ends, size=4 * MIB):
    source = noise(size)
    assert (await ends.move(source, numpy.zeros_like(source))).tobytes() == source.tobytes()


class Traffic:
    """Watches ``Connection.execute``, through which every piece goes."""

    def __init__(self, monkeypatch):
        #: The connection of each call that has succeeded.
        self.carriers = []
        #: Awaited with the connection before each call.
        self.before = None
        execute = Connection.execute

        async def watched(connection, work):
            if self.before is not None:
                await self.before(connection)
            result = await execute(connection, work)
            self.carriers.append(connection)
            return result

        monkeypatch.setattr(Connection, "execute", watched)

    async def warm_up(self, ends, rails):
        """Return once so many rails are connected. A transfer does not wait for them all."""
        with anyio.fail_after(PATIENCE):
            while len(set(self.carriers)) < rails:
                self.carriers.clear()
                await move_intact(ends, rails * MIB)
        self.carriers.clear()
