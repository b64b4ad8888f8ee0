"""A link and its queue pair, from creation to destruction."""

from __future__ import annotations

import errno
from collections.abc import Callable
from logging import ERROR, INFO, WARNING
from typing import TypeAlias

from anyio import BrokenResourceError, ClosedResourceError
from anyio.lowlevel import checkpoint

from ..._model.completions import WorkStatus
from ..._model.errors import RdmaError, WorkError, unexpected
from ..._model.operations import Completion
from ..._model.options import Options
from ..._model.provider import Link, LinkChange, LinkEvent
from ..._util.interrupts import defers_ctrl_c
from ..._util.peer_log import logger
from ..._util.signals import WaitingLine
from ..memory.domain import Domain
from ..running.reactor import Reactor
from ..running.runtime import Runtime, Stage
from .dispatching import Dispatcher, Handler
from .settings import queue_shape
from .states import TRANSITIONS, State, Trigger

Observer: TypeAlias = Callable[[State], None]


class ManagedQueuePair(Dispatcher):
    """A queue pair that ends at its first fault.

    ``states.py`` has its states. Ending destroys the queue pair *before* any observer is told, so
    whoever learns of the end also knows that the device is done with every buffer.
    """

    def __init__(
        self,
        runtime: Runtime,
        reactor: Reactor,
        link: Link,
        options: Options,
        domain: Domain | None,
        *,
        depths: tuple[int, int] | None = None,
        peer_private_data: bytes = b"",
    ) -> None:
        """Take over ``link``, even on failure. ``depths`` overrides the send and receive depth."""
        self.reactor = reactor
        self.link = link
        self.options = options
        self.peer_private_data = peer_private_data
        self._owns_domain = domain is None
        try:
            runtime.check_open()
            self.device = device = link.device
            self.local_address = link.local_address
            self.remote_address = link.remote_address
            self.shape = queue_shape(options, device, depths)
            pump = reactor.pump_for(device.channel)
            self.domain = domain = domain or Domain(runtime, reactor, device)
            domain._check_open()
            if domain._device is not device:
                raise ValueError(
                    f"the domain is on {domain._device.name}, but the connection with "
                    f"{self.remote_address} goes through {device.name}; open a domain there"
                )
            queue = link.create_queue_pair(domain._protection, self.shape)
        except BaseException:
            reactor.release(link)
            if self._owns_domain and domain is not None:
                domain._abort()
            raise

        super().__init__(runtime, pump, device, queue, options.send_depth)
        self.poller = pump.poller
        #: Why it ended, unless one side simply disconnected.
        self.cause: BaseException | None = None
        #: The id of the request whose failure is the cause.
        self.failed_id: int | None = None
        #: The handlers of the requests that failed or were flushed. An unsignalled one has None.
        self.unserved: frozenset[Handler | None] = frozenset()
        self._waiters = waiters = WaitingLine()
        self._observers: list[Observer] = [lambda state: waiters.notify_all()]
        self._was_established = False
        #: What the link or a post reported. It is the cause unless the queue pair has a better.
        self._reported: OSError | None = None
        reactor.routes[link] = self._on_link_event
        domain._users.add(self)
        self.poller.add(self)
        runtime.own(self, Stage.CONNECTIONS, self.abort)

    def observe(self, observer: Observer) -> None:
        """Call ``observer`` with each new state. It sees up to two in which ``ended`` is true."""
        self._observers.append(observer)

    def stop_observing(self, observer: Observer) -> None:
        if observer in self._observers:
            self._observers.remove(observer)

    @defers_ctrl_c
    async def wait_until(self, condition: Callable[[State], bool]) -> None:
        """Wait for a state that meets ``condition``, as every ended one must."""
        while not condition(self.state):
            await self._waiters.wait(self.reactor.pump.wait)

    def _advance(self, trigger: Trigger) -> None:
        if (state := TRANSITIONS[self.state].get(trigger)) is not None:
            self.set_state(state)
            # Completions may have landed between the latest poll and the fault. If sends have a
            # queue of their own, the failure that caused a flush of the receives is also there.
            self.poll_again |= state.failing
            self._tell_observers()

    def _tell_observers(self) -> None:
        for observer in tuple(self._observers):
            try:
                observer(self.state)
            except Exception:
                logger.exception("cleaning up the %s failed unexpectedly", self)
        if self.state is State.CLOSED:
            self._observers.clear()

    def _end_after_failure(self) -> None:
        self.end(self.cause or self.queue.failure() or self._reported)

    def _note_failure(self, completion: Completion) -> None:
        wr_id, code, vendor_error, _, _ = completion
        status = WorkStatus(code)
        if (handler := self.expected.get(wr_id)) not in self.unserved:
            self.unserved |= {handler}
        if status is WorkStatus.WR_FLUSH_ERR:
            # A flush only shows that something else went wrong, so it is never the cause.
            self._advance(Trigger.FLUSH)
            return
        if self.cause is None and not self.state.ended:
            self.cause = WorkError(
                f"{status.name}: {status.explanation}", status, vendor_error=vendor_error
            )
            self.failed_id = wr_id
        self._advance(Trigger.FAIL)

    def _on_link_event(self, event: LinkEvent) -> None:
        try:
            if event.change is LinkChange.ESTABLISHED:
                self.peer_private_data = self.peer_private_data or event.private_data
                self.establish()
            elif event.change is LinkChange.ENDED:
                if self.state.connecting and event.error is not None:
                    self.end(event.error)
                else:
                    self.fail(event.error)
        except BaseException as error:
            self.contain(error)

    def establish(self) -> None:
        if self.state.connecting:
            flushed = self.state is State.FLUSHED
            self._was_established = True
            self.local_address = self.link.local_address
            self.remote_address = self.link.remote_address
            self._advance(Trigger.ESTABLISH)
            if flushed:
                self.fail(None)

    async def wait_established(self) -> None:
        await self.wait_until(lambda state: not state.connecting)
        if self.state.closed:
            raise self.unusable()
        if not self._was_established:
            raise self.connection_error()

    def fail(self, error: OSError | None) -> None:
        """End, but only after dispatching all that has completed: it may be the peer's last."""
        if not self.state.failing and error is not None and error.errno != errno.ENOTCONN:
            self._reported = error
        self._advance(Trigger.FAIL)
        self.reap()

    @defers_ctrl_c
    def end(self, cause: BaseException | None = None) -> None:
        """Destroy the queue pair now, with whatever it has not dispatched."""
        if self.state.ended:
            return
        # The state changes first, so that nothing is posted again even if Ctrl-C strikes below.
        self.set_state(TRANSITIONS[self.state][Trigger.DESTROY])
        self.cause = cause
        if cause is not None and self._was_established and not self.state.closed:
            level = WARNING if getattr(cause, "errno", None) == errno.EPROTO else INFO
            self.runtime.peer_log.log(
                level, "the connection with %s broke: %s", self.remote_address, str(cause)
            )
        self.poller.remove(self)
        self.domain._users.discard(self)
        self.expected.clear()
        try:
            self.reactor.release(self.link)
        finally:
            self._tell_observers()

    def interrupt(self, error: BaseException) -> None:
        """End, because Ctrl-C or the like has left us unsure of what is in flight."""
        self.end(RdmaError(f"{type(error).__name__} interrupted its work"))

    def contain(self, error: BaseException) -> None:
        """End because serving this queue pair raised ``error``, which goes no further if it can.

        The caller may be working for other connections too. Only the likes of Ctrl-C are raised.
        """
        if not isinstance(error, Exception):
            self.interrupt(error)
            raise error
        cause = unexpected(error)
        self.runtime.peer_log.log(ERROR, "the %s failed: %s", str(self), str(cause), error=error)
        self.end(cause)

    def begin_closing(self) -> None:
        self._advance(Trigger.CLOSE)

    def catch_up(self, moment: float) -> None:
        """Dispatch all the news and completions that had arrived by ``moment``."""
        self.reactor.catch_up(moment)
        self.reap()

    def give_up_closing(self) -> None:
        """End, and say so in the log, since closing does not always raise."""
        self.begin_closing()
        if not self.state.ended:
            self.runtime.peer_log.log(
                WARNING,
                "aborted the connection with %s, which did not confirm the last data within "
                "Options.close_timeout, or the 10 s that a stream gives if its peer has it all",
                self.remote_address,
            )
            self.end()

    async def aclose(self) -> None:
        """Close at once, as ``abort`` does, but unpin large regions without blocking."""
        try:
            self.begin_closing()
            self.end()
            await (self.domain.aclose() if self._owns_domain else checkpoint())
        finally:
            self.abort()

    @defers_ctrl_c
    def abort(self) -> None:
        self.begin_closing()
        self.end()
        if self._owns_domain:
            self.domain._abort()
        self.runtime.disown(self)

    def after_fork(self) -> None:
        """Count as ended, without touching the queue pair, which is the parent's."""
        self._observers.clear()
        self._advance(Trigger.DESTROY)

    @property
    def reason(self) -> str:
        return "the peer disconnected" if self.cause is None else str(self.cause)

    def connection_error(self) -> BaseException:
        """Return why it ended, as a socket would report it."""
        return self.cause or ConnectionResetError(errno.ECONNRESET, self.reason)

    def check_usable(self) -> None:
        self.check_caller()
        if self.state.closed or self.state.ended:
            raise self.unusable()

    def unusable(self) -> Exception:
        """Return the error for a call that finds the queue pair closed or ended."""
        self.check_caller()
        if self.state.closed:
            return ClosedResourceError("the connection is closed")
        error = BrokenResourceError(
            f"the connection with {self.remote_address} is broken: {self.reason}"
        )
        error.__cause__ = self.connection_error()
        return error

    def describe(self) -> str:
        state = self.state
        text = "closed" if state.closed else state.value
        if state is State.BROKEN:
            text += f" ({self.reason})"
        return f"with {self.remote_address} on {self.device.name}, {text}"

    def __str__(self) -> str:
        return f"connection {self.describe()}"
