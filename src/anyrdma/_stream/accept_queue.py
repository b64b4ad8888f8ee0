"""A listener's backlog: the streams that are being set up, and those that wait to be accepted."""

from __future__ import annotations

from collections import deque
from functools import cached_property, partial
from logging import ERROR, INFO, WARNING
from weakref import WeakSet

from anyio import ClosedResourceError

from .._core.connections.settings import queue_shape
from .._core.memory.domain import Domain, is_closed
from .._core.running.reactor import Reactor
from .._core.running.runtime import Runtime
from .._core.setup.listening import ListeningPort, Request, descriptor_share
from .._model.addresses import Address
from .._model.errors import RdmaError
from .._model.options import Options
from .._util.interrupts import defers_ctrl_c
from .._util.peer_log import logger
from .._util.signals import WaitingLine
from .driver import StreamDriver
from .handshake import Handshake
from .sizes import queue_depths
from .wire import UPGRADE, Greeting, ProtocolError, VersionError

#: After this many seconds without a hello, a handshake gives up its place in the backlog.
_PROMPTLY = 0.2
#: The most handshakes at once, unless the backlog is longer.
_MOST_HANDSHAKES = 1024
#: About what a new stream and its queues pin.
_STREAM_MEMORY = 256 * 1024


class AcceptQueue:
    """Turns a port's requests into streams that have said hello, and holds them until taken."""

    def __init__(
        self,
        runtime: Runtime,
        places: list[tuple[Reactor, Address]],
        options: Options,
        domain: Domain | None,
    ) -> None:
        self._runtime = runtime
        self._options = options
        self._domain = domain
        self._takers = WaitingLine()
        self._pump = places[0][0].pump
        self._handshakes: dict[Handshake, None] = {}
        #: Those of the handshakes whose peers are busy or silent. Only time tells which.
        self._slow: set[Handshake] = set()
        self._ready: deque[StreamDriver] = deque()
        self._admitting = False
        self.listening = ListeningPort(runtime, places, options, domain, self._admit)
        try:
            # Options beyond the device would turn every peer away. This comes second, since
            # listening is better at explaining a device that cannot be used at all.
            if (device := self.listening.sole_device) is not None:
                queue_shape(options, device, queue_depths(options))
        except BaseException:
            self.listening.abort()
            raise

    @defers_ctrl_c
    async def take(self) -> StreamDriver:
        self.listening.check_open()
        while not self._ready:
            await self._takers.wait(self._pump.wait)
            self.listening.check_open()
        driver = self._ready.popleft()
        self._admit()
        return driver

    def _admit(self) -> None:
        """Start as many handshakes as the backlog has room for."""
        listening = self.listening
        if self._admitting:
            return
        self._admitting = True
        try:
            if listening.closed:
                for stream in [*self._ready, *(each.driver for each in self._handshakes)]:
                    stream.abort()
                self._ready.clear()
                self._takers.notify_all()
            while listening.has_requests and self._has_room():
                request = listening.take()
                try:
                    self._begin_handshake(request)
                except Exception:
                    # Whoever made the room, by accepting or saying hello, must not get the error.
                    logger.exception("setting up a stream failed unexpectedly")
                    request.reactor.end_link(request.link, RdmaError("its set-up failed"))
        finally:
            self._admitting = False

    def _has_room(self) -> bool:
        backlog, handshakes, slow = self._options.backlog, len(self._handshakes), len(self._slow)
        ready = len(self._ready)
        if ready >= backlog or (self._domain is not None and is_closed(self._domain)):
            return False
        if ready + handshakes < backlog:
            return True
        # Each slow peer makes room for another, so a short backlog soon gets past a silent crowd.
        if ready + handshakes - slow >= max(backlog, slow):
            return False
        if handshakes >= descriptor_share(_MOST_HANDSHAKES):
            return False
        # Without locked memory the next peer would be turned away, where it could have waited.
        pins = next(iter(self._slow)).qp.device.pins_memory
        return not pins or self._runtime.buffer_budget.room(pinned=True) >= _STREAM_MEMORY

    def _set_aside(self, handshake: Handshake) -> None:
        self._slow.add(handshake)
        self._admit()

    def _begin_handshake(self, request: Request) -> None:
        try:
            greeting = Greeting.from_bytes(request.private_data, is_reply=False)
            handshake = Handshake(
                self._runtime, request, greeting, self._options, self._domain, self._end_handshake
            )
        except ProtocolError as error:
            self.listening.log_refusal(WARNING, request.link, error)
            request.reject(UPGRADE if isinstance(error, VersionError) else b"")
            return
        except (OSError, ValueError, ClosedResourceError) as error:
            peer_left = isinstance(error, ConnectionResetError)
            self.listening.log_refusal(INFO if peer_left else ERROR, request.link, error)
            return
        self._handshakes[handshake] = None
        handshake.answer(_PROMPTLY, partial(self._set_aside, handshake))

    def _end_handshake(self, handshake: Handshake) -> None:
        del self._handshakes[handshake]
        self._slow.discard(handshake)
        qp = handshake.qp
        if not qp.state.ended:
            self._ready.append(handshake.driver)
            self._takers.notify_one()
            self._admit()
        elif not qp.state.closed:
            self.listening.log_refusal(INFO, qp.link, qp.reason)
            qp.abort()
            self._admit()


class RememberingAcceptQueue(AcceptQueue):
    @cached_property
    def taken(self) -> WeakSet[StreamDriver]:
        """The streams that were handed out. The runtime keeps alive those that are open."""
        return WeakSet()

    async def take(self) -> StreamDriver:
        driver = await super().take()
        self.taken.add(driver)
        return driver
