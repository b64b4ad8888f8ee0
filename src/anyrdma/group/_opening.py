"""Opening a group, and leaving it."""

from __future__ import annotations

import errno
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack
from typing import NamedTuple, cast

import anyio

from .. import Options
from .._util.interfaces import Host, is_loopback
from .._util.scopes import background_tasks, scope
from .._util.secret import SecretArgument
from ..transfer import open_agent
from . import _launcher as launcher
from . import _network as network
from ._collective import Contexts
from ._group import Group, checked_timeout
from ._node import Node
from ._rendezvous import Address, Meeting, Store, host_meeting, join_meeting
from ._secret import GroupSecret, group_secret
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
    place = launcher.find_place(rank, size)
    rank, size = place.rank, place.size
    patience = checked_timeout(timeout)
    names = Names(name, ranks, size)
    plan = await _plan(place, None if host is None else str(host), port, store, secret, patience)
    shared, store = plan.secret, plan.store

    async with AsyncExitStack() as stack:
        closing = stack.enter_context(anyio.CancelScope())
        opening = open_agent(
            plan.own_host,
            0 if rank else plan.port,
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
                f"rank {names[0]}'s port, {plan.port}, is in use: by a second rank {names[0]}, or "
                "another program. Choose another with port= or ANYRDMA_GROUP_PORT"
            )
            raise names.failure(message, 0).error() from error
        own = plan.own_host, agent.port
        if size == 1:
            meeting = Meeting([own], {})
        elif rank == 0:
            meeting = await host_meeting(
                agent, shared, size, own, store, patience, names, is_hidden=plan.is_hidden
            )
        else:
            meeting = await join_meeting(
                agent, shared, rank, size, own, plan.first, store, patience, names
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
                    await node.leave(contexts.goodbye())
                # This aborts the agent, whose graceful close would wait for ranks that are frozen.
                raise
            with anyio.move_on_after(patience):
                await node.leave(contexts.goodbye())
            node.raise_unseen_disagreement()
            if node.failure is not None:
                closing.deadline = anyio.current_time() + _BROKEN_CLOSE_TIMEOUT


class _Plan(NamedTuple):
    #: Where this rank listens.
    own_host: str
    #: Rank 0's, or 0 for any free one.
    port: int
    #: Rank 0's address, unless the store carries that.
    first: Address | None
    store: Store | None
    secret: GroupSecret
    #: Whether this rank is on loopback, although nobody has asked for that.
    is_hidden: bool


async def _plan(
    place: launcher.Place,
    host: str | None,
    port: int | None,
    store: Store | None,
    secret: SecretArgument,
    seconds: float,
) -> _Plan:
    """Settle how the ranks meet, from the arguments and then from the launcher."""
    is_given, job = host is not None, place.job
    host = place.host if host is None else host
    # Nobody has to reach a lone rank, so its token need go nowhere.
    has_token = store is not None or place.size == 1
    if place.size == 1:
        host, port, store = host or "127.0.0.1", 0, None
    elif store is None and port is None and not is_given and launcher.has_store():
        # Anyone who can reach this store can read it, so the user's secret is still needed.
        connect = launcher.connect_to_store
        store = await anyio.to_thread.run_sync(connect, seconds, abandon_on_cancel=True)
    if store is not None or place.size == 1:
        shared = await group_secret(secret, job, has_token=has_token)
        own_host = await network.published_address(host, is_given=is_given)
        return _Plan(own_host, port or 0, None, store, shared, _is_hidden(own_host, host))

    if host is None:
        raise ValueError("open_group: pass rank 0's host or a store, or set MASTER_ADDR")
    if port is None:
        # The port after one job's MASTER_PORT may be the very port that another job was given.
        port, setting = launcher.first_port()
        job = job or setting
    if not port:
        raise ValueError("open_group: without a store, the other ranks cannot find port 0")
    shared = await group_secret(secret, job, has_token=False)
    own_host = await network.dialing_address(host)
    is_hidden = _is_hidden(own_host, host) and host not in ("0.0.0.0", "::")
    return _Plan(own_host if place.rank else host, port, (host, port), None, shared, is_hidden)


def _is_hidden(address: str, host: str | None) -> bool:
    """Debian, for one, lists a machine's own name as 127.0.1.1."""
    return is_loopback(address) and not is_loopback(host or "")
