"""The accepting side of a stream."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from logging import ERROR, INFO, WARNING
from typing import Any, final

import anyio
from anyio import BrokenResourceError, ClosedResourceError, EndOfStream
from anyio.abc import Listener, TaskGroup
from anyio.lowlevel import checkpoint

from .._core.backend import Backend
from .._core.domain import Domain
from .._core.lobby import Lobby, Request
from .._core.pump import Signal
from .._core.scope import Scope, Stage
from .._model.addresses import Address
from .._model.options import Options
from .pipe import Pipe
from .protocol import Greeting, ProtocolError
from .stream import RdmaStream

Handler = Callable[[RdmaStream], Awaitable[object]]

#: While peers wait for their turn, a handshake gets only this part of its time.
_CROWDED_SHARE = 0.1


@final
class RdmaListener(Listener[RdmaStream]):
    """Accepts streams. :func:`listen` and :meth:`Fabric.listen` make it.

    Handshakes go on in the background, so peers connect before :meth:`accept` is called, and no
    failed handshake shows here. ``async for`` yields streams until the listener is closed.
    """

    def __init__(
        self,
        scope: Scope,
        places: list[tuple[Backend, Address]],
        options: Options,
        domain: Domain | None,
    ) -> None:
        self._scope = scope
        self._options = options
        self._domain = domain
        self._signal = Signal()
        #: The pipes that wait for their peer's hello, each with what ends that wait.
        self._handshakes: dict[Pipe, Callable[[], None]] = {}
        self._ready: deque[Pipe] = deque()
        self._admitting = False
        self._crowded = False
        self._lobby = Lobby(scope, places, options, self._admit)
        scope.own(self, Stage.LISTENERS)

    async def accept(self) -> RdmaStream:
        """Return the next stream, which the caller closes. Cancelling loses none."""
        self._scope.warn_of_leaks()
        await checkpoint()
        self._lobby.check_open()
        while not self._ready:
            await self._signal.wait()
            self._lobby.check_open()
        stream = RdmaStream(self._ready.popleft())
        self._admit()
        return stream

    async def serve(self, handler: Handler, task_group: TaskGroup | None = None) -> None:
        """Run ``handler`` in a new task for each stream, until the listener is closed.

        Each stream is closed after its handler: gracefully if that returned or reached the end of
        the stream, and otherwise by aborting. A handler's :exc:`~anyio.BrokenResourceError` or
        :exc:`~anyio.EndOfStream` is logged and survived. Other exceptions propagate.

        :param task_group: where handlers run, to outlive this call. Without one, this returns
            once its handlers have.
        """
        async with AsyncExitStack() as stack:
            if task_group is None:
                task_group = await stack.enter_async_context(anyio.create_task_group())
            async for stream in self:
                task_group.start_soon(_handle, handler, stream)

    def __aiter__(self) -> RdmaListener:
        return self

    async def __anext__(self) -> RdmaStream:
        try:
            return await self.accept()
        except ClosedResourceError:
            raise StopAsyncIteration from None

    async def aclose(self) -> None:
        """Stop accepting. Streams that were handed out stay open."""
        self._abort()
        await checkpoint()

    def _abort(self) -> None:
        self._lobby.close()
        self._scope.disown(self)

    def _admit(self) -> None:
        """Start as many handshakes as the backlog has room for."""
        lobby = self._lobby
        if self._admitting:
            return
        self._admitting = True
        try:
            if lobby.closed:
                for pipe in [*self._handshakes, *self._ready]:
                    pipe.connection._abort()
                self._ready.clear()
                self._signal.notify()
            while lobby.has_requests and self._held() < self._options.backlog:
                # One host's silent connections must not all go ahead of another host's.
                hosts = {pipe.circuit.remote_address.host for pipe in self._handshakes}
                self._begin_handshake(lobby.take(hosts))
        finally:
            self._admitting = False

        # Silent peers must not keep the others waiting for the whole of their time.
        if lobby.has_requests and not self._crowded:
            for give_up in self._handshakes.values():
                self._scope.timers.call_sooner(self._patience(), give_up)
        self._crowded = lobby.has_requests

    def _held(self) -> int:
        return len(self._handshakes) + len(self._ready)

    def _patience(self) -> float:
        return self._options.handshake_timeout * (_CROWDED_SHARE if self._lobby.has_requests else 1)

    def _begin_handshake(self, request: Request) -> None:
        try:
            greeting = Greeting.from_bytes(request.private_data, is_reply=False)
            pipe = Pipe(self._scope, request.backend, request.link, self._options, self._domain)
        except ProtocolError as error:
            self._lobby.log_refusal(WARNING, request.link, error)
            request.reject()
            return
        except (OSError, ValueError, ClosedResourceError) as error:
            peer_left = isinstance(error, ConnectionResetError)
            self._lobby.log_refusal(INFO if peer_left else ERROR, request.link, error)
            return

        circuit = pipe.circuit
        circuit.peer_private_data = request.private_data
        give_up = partial(circuit.end, TimeoutError("it did not say hello in time"))
        self._handshakes[pipe] = give_up
        self._scope.timers.call_later(self._patience(), give_up)
        circuit.on_end.append(partial(self._end_handshake, pipe))
        pipe.start(greeting, on_hello=partial(self._end_handshake, pipe))
        try:
            request.link.accept(pipe.greeting.to_bytes())
        except OSError as error:
            circuit.end(error)

    def _end_handshake(self, pipe: Pipe) -> None:
        if pipe not in self._handshakes:
            return
        self._scope.timers.cancel(self._handshakes.pop(pipe))
        circuit = pipe.circuit
        if not circuit.ended:
            self._ready.append(pipe)
            self._signal.notify()
        elif not circuit.closed:
            self._lobby.log_refusal(INFO, circuit.link, circuit.reason)
            pipe.connection._abort()
            self._admit()

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return self._lobby.attributes

    def __repr__(self) -> str:
        lobby = self._lobby
        return f"<RdmaListener on {lobby.address} ({'closed' if lobby.closed else lobby.provider})>"


async def _handle(handler: Handler, stream: RdmaStream) -> None:
    log = stream._circuit.scope.peer_log.log
    try:
        try:
            await handler(stream)
        except* EndOfStream:
            log(INFO, "the handler of %r reached the end of a stream", stream)
        await stream.aclose()
    except* BrokenResourceError as broken:
        log(INFO, "the handler of %r lost its peer: %s", stream, broken.exceptions[0])
    finally:
        stream._abort()
