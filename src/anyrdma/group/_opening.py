"""Opening a group, and leaving it."""

from __future__ import annotations

import errno
import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack
from typing import cast

import anyio

from .. import Options
from .._util.interfaces import Host
from .._util.scopes import background_tasks, scope
from .._util.secret import SecretArgument
from ..transfer import open_agent
from . import _launcher as launcher
from ._collective import Contexts
from ._group import Group, checked_timeout
from ._node import Node
from ._rendezvous import Meeting, Store, host_meeting, join_meeting
from ._secret import group_secret
from ._wire import Names

#: In seconds. A rank that fails has this long to tell the others why.
_FAILURE_NOTICE_TIMEOUT = 1.0
#: A broken group has raised already, and the rank at fault may never confirm what it was sent.
_BROKEN_CLOSE_TIMEOUT = 10.0


@scope("anyrdma.group")
async def open_group(
    rank: int | None = None,
    size: int | None = None,
    *,
    host: Host | None = None,
    port: int | None = None,
    store: Store | None = None,
    timeout: float | None = 600,  # noqa: ASYNC109 (it limits silence, not the call)
    name: str | None = None,
    ranks: Iterable[int] | None = None,
    secret: SecretArgument = None,
    rails: Host | Iterable[Host] | None = None,
    provider: str | None = None,
    options: Options | None = None,
    spin: float | None = None,
) -> AsyncIterator[Group]:
    """Join a group once all its ranks have come, for the length of an ``async with`` block.

    What is left out comes from the launcher's environment. The last five arguments are those of
    :func:`anyrdma.transfer.open_agent`.

    :param host: rank 0's
    :param port: rank 0's. With a store it is any free one.
    :param store: anything with ``set(key, value)`` and ``get(key)``, to carry rank 0's address
        and a fresh secret
    :param timeout: how many seconds to wait for a rank that is missing or silent
    :param name: what errors call the group, for a program that has several
    :param ranks: each rank's global number, by which errors name it. Calls still take ranks from 0.
    :raises GroupError: if a rank is missing, has joined twice, or differs in size or secret
    """
    rank, size = launcher.rank_and_size(rank, size)
    patience = checked_timeout(timeout)
    names = Names(name, ranks, size)
    name = launcher.first_host() if host is None else str(host)
    if size == 1:
        name, port, store = name or "127.0.0.1", 0, None
    elif name is None and store is None:
        raise ValueError("open_group: pass rank 0's host or a store, or set MASTER_ADDR")
    elif port is None:
        port = 0 if store is not None else launcher.first_port()
    elif not port and store is None:
        raise ValueError("open_group: without a store, the other ranks cannot find port 0")
    # Nobody has to reach a lone rank, so its token need go nowhere.
    shared = await group_secret(secret, has_token=store is not None or size == 1)
    name = name or socket.gethostname()
    own_host = await launcher.address_towards(name)
    if launcher.is_alias(name, own_host):
        # The name is this machine's own. It means loopback here, but not to the other ranks.
        own_host, listen_on = name, None
    elif rank == 0 and store is None and size > 1:
        # A lone rank is left out, since the launcher's host may be another machine.
        own_host = listen_on = name
    else:
        listen_on = own_host

    async with AsyncExitStack() as stack:
        closing = stack.enter_context(anyio.CancelScope())
        opening = open_agent(
            listen_on,
            0 if rank else port,
            # An agent also takes this private type, to which a store can add once it is open.
            secret=cast(SecretArgument, shared),
            rails=rails,
            provider=provider,
            options=options,
            spin=spin,
        )
        try:
            agent = await stack.enter_async_context(opening)
        except OSError as error:
            if rank or error.errno != errno.EADDRINUSE:
                raise
            message = (
                f"rank {names[0]}'s port, {port}, is in use: by a second rank {names[0]}, or "
                "another program"
            )
            raise names.failure(message, 0).error() from error
        own = own_host, agent.port
        if size == 1:
            meeting = Meeting([own], {})
        elif rank == 0:
            meeting = await host_meeting(agent, shared, size, own, store, patience, names)
        else:
            first = (name, port) if store is None else None
            meeting = await join_meeting(
                agent, shared, rank, size, own, first, store, patience, names
            )

        async with background_tasks() as tasks:
            contexts = Contexts(node := Node(agent, rank, names, meeting, tasks))
            node.start()
            tasks.start_soon(contexts.timers.run)
            try:
                yield Group(contexts, bytes(8), range(size), patience)
            except anyio.get_cancelled_exc_class():
                node.is_closed = True
                node.changes.notify()
                raise
            except BaseException as error:
                node.fail(names.blame(rank, f"raised {error!r}"))
                with anyio.move_on_after(_FAILURE_NOTICE_TIMEOUT):
                    await node.leave(contexts.counts())
                # This aborts the agent, whose graceful close would wait for ranks that are frozen.
                raise
            with anyio.move_on_after(patience):
                await node.leave(contexts.counts())
            if node.failure is not None:
                closing.deadline = anyio.current_time() + _BROKEN_CLOSE_TIMEOUT
