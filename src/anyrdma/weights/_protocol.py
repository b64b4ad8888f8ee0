"""What publishers and subscribers say to each other, and the agent through which they do.

A subscriber *calls* each publisher for news, with the generation of the last news that it had and
the manifests that it knows. The reply waits for a later generation. It lists the versions on offer,
each with its manifest's number, and has the manifests that the subscriber lacks. Each version is a
publication. A subscriber *holds* a version to say that its buffers had better not be reused yet.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Final

import anyio

from .._util.interfaces import Host
from ..transfer import Agent, open_agent

NEWS: Final = b"anyrdma.weights 1: news"
#: It is followed by a version, or by nothing to hold none.
HOLDING: Final = b"anyrdma.weights 1: holding "

#: In seconds. A subscriber that makes progress says so this often.
HOLDING_PERIOD: Final = 1.0
#: In seconds. Nothing that is said here is worth waiting longer for at the end.
_CLOSE_TIMEOUT = 2.0


def publication_of(version: int) -> str:
    return f"anyrdma.weights 1: version {version}"


@asynccontextmanager
async def open_own_agent(
    host: Host | None, port: int | None, keywords: dict[str, Any]
) -> AsyncIterator[Agent]:
    """Yield an agent whose peers come and go freely, so that none can delay or spoil its end."""
    is_ending = False
    try:
        with anyio.CancelScope() as closing:
            async with open_agent(host, port, **keywords) as agent:
                yield agent
                is_ending, closing.deadline = True, anyio.current_time() + _CLOSE_TIMEOUT
    except anyio.BrokenResourceError:
        if not is_ending:
            raise
