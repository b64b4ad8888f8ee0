"""Cancelling a call at a random point."""

import asyncio
import random
from collections.abc import Awaitable, Callable

import anyio
from anyio.lowlevel import checkpoint

from .plans import Fate


async def some_time(dice: random.Random, typical: float) -> None:
    """Wait for some turns of the loop, or for part of the time that a call typically takes."""
    if dice.random() < 0.4:
        for _ in range(int(40 ** dice.random()) - 1):
            await checkpoint()
    else:
        await anyio.sleep(typical * dice.uniform(0, 1.2))


async def cancel_part_way(
    call: Callable[[], Awaitable[None]], fate: Fate, dice: random.Random, typical: float
) -> None:
    """Run ``call``, and cancel it unless it ends first."""
    if fate is Fate.TASK and anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        task = asyncio.ensure_future(call())
        try:
            await some_time(dice, typical)
            # Later ones interrupt the cleaning up, since they go through shields.
            for _ in range(dice.choice([0, 0, 1, 8])):
                task.cancel()
                await checkpoint()
        finally:
            task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        return

    async def cancel() -> None:
        await some_time(dice, typical)
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel)
        await call()
        tasks.cancel_scope.cancel()
