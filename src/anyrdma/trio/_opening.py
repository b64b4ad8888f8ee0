"""Connecting, listening and serving. Streams need tasks, so each lives in a block."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace

import trio

import anyrdma

from .. import Domain, Options
from .._util.interfaces import Host
from .._util.scopes import scope
from ._closing import open_closer
from ._streams import Listener, Stream, trio_errors


def _check_on_trio() -> None:
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "anyrdma.trio works only under trio; on asyncio, use anyrdma.connect and "
            "anyrdma.listen, or anyrdma.asyncio"
        )


@scope("anyrdma.trio")
async def connect(
    host: Host,
    port: int,
    *,
    provider: str | None = None,
    spin: float | None = None,
    options: Options | None = None,
    domain: Domain | None = None,
    local_host: Host | None = None,
) -> AsyncIterator[Stream]:
    """Connect a stream, which ends with the block. See :func:`anyrdma.connect` for the arguments.

    A block that ends normally closes the stream gracefully, and any other aborts it.

    :raises ConnectionRefusedError: if nothing listens there
    """
    _check_on_trio()
    async with AsyncExitStack() as stack:
        connecting = anyrdma.connect(
            host,
            port,
            provider=provider,
            spin=spin,
            options=options,
            domain=domain,
            local_host=local_host,
        )
        with trio_errors:
            transport_stream = await stack.enter_async_context(connecting)
        async with open_closer() as closer:
            stream = Stream(transport_stream, closer)
            yield stream
            await stream.aclose()
            # A client that forced the close has said that it will not wait for a frozen peer.
            await closer.wait(for_abandoned=False)


@scope("anyrdma.trio")
async def listen(
    host: Host | None,
    port: int,
    *,
    provider: str | None = None,
    spin: float | None = None,
    options: Options | None = None,
    domain: Domain | None = None,
) -> AsyncIterator[Listener]:
    """Listen for streams, which end with the block. See :func:`anyrdma.listen` for the arguments.

    A block that ends normally closes them gracefully, and any other aborts those that are open.
    """
    _check_on_trio()
    async with AsyncExitStack() as stack:
        listening = anyrdma.listen(
            host, port, provider=provider, spin=spin, options=options, domain=domain
        )
        with trio_errors:
            transport_listener = await stack.enter_async_context(listening)
        async with open_closer() as closer:
            yield Listener(transport_listener, closer)
            await transport_listener.aclose()
            await closer.wait(for_abandoned=True)
        # Only the errors of closing are translated. Those of the block come out as they are.
        with trio_errors:
            await stack.aclose()


async def serve(
    handler: Callable[[Stream], Awaitable[object]],
    port: int,
    *,
    host: Host | None = None,
    backlog: int | None = None,
    handler_nursery: trio.Nursery | None = None,
    provider: str | None = None,
    spin: float | None = None,
    options: Options | None = None,
    domain: Domain | None = None,
    task_status: trio.TaskStatus[list[Listener]] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Run ``handler`` in a new task for each stream until cancelled, as :func:`trio.serve_tcp`.

    ``nursery.start`` returns a list of one :class:`Listener`. As in trio, any exception from a
    handler ends the server, so catch :exc:`trio.BrokenResourceError` there.

    :param host: by default, every address
    :param backlog: replaces that of ``options``
    :param handler_nursery: where handlers run, so that they and their streams outlive this call
    """
    if backlog is not None:
        options = replace(options or Options(), backlog=backlog)
    listening = listen(host, port, provider=provider, spin=spin, options=options, domain=domain)
    if handler_nursery is None:
        async with listening as listener:
            await trio.serve_listeners(handler, [listener], task_status=task_status)
    else:
        await _serve_in(handler_nursery, handler, listening, task_status)


async def _serve_in(
    nursery: trio.Nursery,
    handler: Callable[[Stream], Awaitable[object]],
    listening: AbstractAsyncContextManager[Listener],
    task_status: trio.TaskStatus[list[Listener]],
) -> None:
    """Serve with the listener's block in ``nursery``, where it lasts as long as any handler."""
    # Nothing is sent here. Whoever needs the block holds a clone, so the last to leave ends it.
    in_use, until_unused = trio.open_memory_channel[None](0)

    async def hold_open(task_status: trio.TaskStatus[Listener]) -> None:
        async with until_unused, listening as listener:
            task_status.started(listener)
            await anext(until_unused, None)

    async def handle(stream: Stream, use: trio.MemorySendChannel[None]) -> None:
        with use:
            try:
                await handler(stream)
            finally:
                await trio.aclose_forcefully(stream)

    with in_use:
        async with await nursery.start(hold_open) as listener:
            task_status.started([listener])
            while True:
                nursery.start_soon(handle, await listener.accept(), in_use.clone())
