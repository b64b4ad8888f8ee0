"""The faults that no public call can cause. Only this file looks inside a peer."""

import random
from typing import Any, cast

import anyio

from anyrdma import RdmaStream, transfer


class _Lagging:
    def __init__(self, stream: RdmaStream, dice: random.Random) -> None:
        self._stream = stream
        self._dice = dice

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def receive(self, max_bytes: int) -> bytes:
        data = await self._stream.receive(max_bytes)
        if self._dice.random() < 0.1:
            await anyio.sleep(self._dice.uniform(0, 0.03))
        return data


def delay_notices(peer: transfer.Peer, dice: random.Random) -> None:
    """Let READs overtake the news of a withdrawal, as they do beside a slow management network."""
    headers = peer._session.headers
    headers.stream = cast(RdmaStream, _Lagging(headers.stream, dice))


async def drop_a_rail(peer: transfer.Peer, dice: random.Random) -> bool:
    """Abort one end of a rail's connection, if it has one, and say whether it had."""
    rail = dice.choice(peer._session.rails.all)
    if rail.serving is not None and rail.has_answered and dice.random() < 0.5:
        was_live = not rail.serving.cancel_called
        rail.serving.cancel()
        return was_live
    # Several failures in a row would rightly lose the rail.
    if rail.connection is None or rail.failures:
        return False
    await anyio.aclose_forcefully(rail.connection)
    return True
