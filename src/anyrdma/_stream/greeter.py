"""The handshakes of a listener's streams."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from logging import ERROR, INFO, WARNING

from anyio import ClosedResourceError

from .._core.addressing import sole_device
from .._core.backend import Backend
from .._core.domain import Domain
from .._core.lobby import Lobby, Request
from .._core.pump import Signal
from .._core.scope import Scope
from .._core.settings import queue_shape
from .._model.addresses import Address
from .._model.options import Options
from .pipe import Pipe, queue_depths
from .protocol import Greeting, ProtocolError

#: While peers wait for their turn, a handshake gets only this part of its time.
_CROWDED_SHARE = 0.1


class Greeter:
    """Turns a lobby's requests into pipes that have said hello, and holds them until taken."""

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
        self.lobby = Lobby(scope, places, options, self._admit)
        try:
            # Options beyond the device would turn every peer away. This comes second, since
            # listening is better at explaining a device that cannot be used at all.
            if (device := sole_device(places, domain)) is not None:
                queue_shape(options, device, queue_depths(options, device))
        except BaseException:
            self.lobby._abort()
            raise

    async def take(self) -> Pipe:
        self.lobby.check_open()
        while not self._ready:
            await self._signal.wait()
            self.lobby.check_open()
        pipe = self._ready.popleft()
        self._admit()
        return pipe

    def _admit(self) -> None:
        """Start as many handshakes as the backlog has room for."""
        lobby = self.lobby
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
        return self._options.handshake_timeout * (_CROWDED_SHARE if self.lobby.has_requests else 1)

    def _begin_handshake(self, request: Request) -> None:
        try:
            greeting = Greeting.from_bytes(request.private_data, is_reply=False)
            pipe = Pipe(self._scope, request.backend, request.link, self._options, self._domain)
        except ProtocolError as error:
            self.lobby.log_refusal(WARNING, request.link, error)
            request.reject()
            return
        except (OSError, ValueError, ClosedResourceError) as error:
            peer_left = isinstance(error, ConnectionResetError)
            self.lobby.log_refusal(INFO if peer_left else ERROR, request.link, error)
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
            self.lobby.log_refusal(INFO, circuit.link, circuit.reason)
            pipe.connection._abort()
            self._admit()
