"""Tasks that no scope owns."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import anyio

#: An event loop holds its tasks only weakly.
_running: set[asyncio.Task[None]] = set()


def spawn(coroutine: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
    task = asyncio.create_task(coroutine, name=f"anyrdma {name}")
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


async def stop(task: asyncio.Task[None], how: Callable[[], object]) -> None:
    """End ``task`` promptly by calling ``how``, and wait for that even in a cancelled scope."""
    if not task.done():
        how()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([task])
