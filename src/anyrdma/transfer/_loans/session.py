"""What the lending and the reading halves of one peer share, and the errors that they raise."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence

import anyio

from ... import RdmaError, RdmaStream
from ..._util.event_loop import Owner
from ..._util.signals import Signal
from ..._util.timers import Timers
from .._protocol import wire
from .._protocol.header_stream import HeaderStream
from .._rails.devices import Devices
from .._rails.joining import Route
from .._rails.rails import Rails
from .._rails.sharing import Rings
from .pins import Pins
from .watching import Watch


class DeclinedError(RdmaError):
    """The peer declined the arrays, or its read failed or was cancelled."""


class RemoteError(RdmaError):
    """The peer's handler raised. The message has the exception's type and text."""


class WithdrawnError(RdmaError):
    """The sender took its arrays back before the read had ended, or has cancelled its call."""


class Session:
    def __init__(
        self,
        stream: RdmaStream,
        routes: Sequence[Route],
        devices: Devices,
        pins: Pins,
        timers: Timers,
        owner: Owner,
        name: str,
    ) -> None:
        self.headers = HeaderStream(stream)
        self.rails = Rails(devices, self.headers, routes)
        #: If the two agents share memory, which then carries the arrays in place of the rails.
        self.rings: Rings | None = None
        self.devices = devices
        self.pins = pins
        self.name = name
        self.owner = owner
        self.loop = owner.loop
        self.watch = Watch(timers, name)
        self.bytes_sent = self.bytes_read = self.bytes_read_shared = 0
        self.has_ended = False
        #: Whether a call has raised because the peer was lost.
        self.has_reported = False
        #: Whether this end has closed it.
        self.is_closed = False
        #: Why it ended, unless either end closed it.
        self.cause: BaseException | None = None

    def sleep_on(self, signal: Signal) -> Awaitable[object]:
        return signal.wait(self.loop.new_event)

    def close_rings(self) -> None:
        if self.rings is not None:
            self.rings.close()

    def refusal(self, body: bytes, what: str) -> Exception:
        """Return what to raise for a DECLINE or a REFUSE. ``what`` serves if it gives no reason."""
        reason, has_raised = wire.decode_reason(body)
        if has_raised:
            return RemoteError(f"the handler at {self.name} raised {reason}")
        return DeclinedError(f"the peer declined: {reason}" if reason else what)

    def error(self) -> Exception:
        """Return what to raise once the session has ended."""
        if self.is_closed:
            return anyio.ClosedResourceError("the peer has been closed")
        if self.cause is None:
            return anyio.BrokenResourceError(f"the peer at {self.name} has disconnected")
        self.has_reported = True
        error = anyio.BrokenResourceError(f"the peer at {self.name} was lost: {self.cause}")
        error.__cause__ = self.cause
        return error
