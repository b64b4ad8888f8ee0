"""An HTTP/2 connection: one task reads, one writes, and calls never touch the transport.

So a call that is cancelled cannot leave half a frame on the wire, and the frames of many calls
leave in one send.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Generic, TypeVar

import anyio
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint
from anyio.streams.tls import TLSAttribute
from grpc import StatusCode
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings

from .._util.scopes import open_task_group
from .._util.signals import Signal
from ._frames import MAX_FRAME, MAX_HEADERS, FrameSplitter, GoAway
from ._headers import Headers, header_size
from ._hpack import Decoder, Encoder
from ._messages import Status, StatusError
from ._settings import Limits
from ._stream import Stream, logger

_S = TypeVar("_S", bound=Stream)

#: Seconds for a peer to send its settings, and for a connection that is over to close politely.
SETUP_TIMEOUT = 20
_CLOSE_TIMEOUT = 2
#: Closing TLS waits for the peer's close_notify, which a grpcio server never sends.
_CLOSE_NOTIFY_TIMEOUT = 0.1
#: This window is renewed as data arrives, not as it is read, so that one stalled call cannot hold
#: up the others. The streams' own windows are what bound memory.
_CONNECTION_WINDOW = 1 << 30
#: Reading pauses above this, or a peer that never reads could have us queue replies without end.
_MAX_BACKLOG = 4 << 20
#: The reader yields after this many frames, so that responses start to leave early. Otherwise the
#: client and the server would each sit idle while the other worked through a whole batch.
_FRAMES_PER_TURN = 16

TRANSPORT_ERRORS = (
    anyio.EndOfStream,
    anyio.BrokenResourceError,
    anyio.ClosedResourceError,
    OSError,
)


def describe(error: BaseException) -> str:
    """Return a message for ``error``. anyio's errors often have none, but their causes do."""
    if isinstance(error, anyio.EndOfStream):
        return "the peer closed the connection"
    while error.__cause__ is not None and not str(error):
        error = error.__cause__
    lost = isinstance(error, anyio.BrokenResourceError)
    return str(error) or ("the connection was lost" if lost else type(error).__name__)


class BaseConnection(ABC, Generic[_S]):
    """What the client's and the server's ends have in common."""

    def __init__(
        self,
        transport: ByteStream,
        limits: Limits,
        role_settings: dict[SettingCodes, int],
        *,
        is_client: bool,
    ) -> None:
        self.transport = transport
        self.streams: dict[int, _S] = {}
        #: The peer's settings have come.
        self.ready = False
        #: No call will be added, and the connection ends with the last one.
        self.draining = False
        #: Why it ended, once it has.
        self.ended: str | None = None
        self._is_client = is_client
        self._secure = transport.extra(TLSAttribute.ssl_object, None) is not None
        self._splitter = FrameSplitter(expects_preface=not is_client)
        self._sending: dict[int, _S] = {}
        self._output: list[bytes] = []
        self._backlog = 0
        # The writer waits for the first, and the reader for the second.
        self._has_work, self._has_room = Signal(), Signal()
        self._timeout = anyio.CancelScope(deadline=anyio.current_time() + SETUP_TIMEOUT)
        self._closing = False

        # h2's checks of headers are off, because a bad header would end the whole connection.
        # _headers.py makes the checks that gRPC needs, and fails only the one call.
        self.h2 = H2Connection(
            H2Configuration(
                client_side=is_client,
                validate_inbound_headers=False,
                validate_outbound_headers=False,
                normalize_inbound_headers=False,
                normalize_outbound_headers=False,
            )
        )
        self.h2.local_settings = Settings(
            is_client,
            {
                SettingCodes.INITIAL_WINDOW_SIZE: limits.window,
                SettingCodes.MAX_FRAME_SIZE: MAX_FRAME,
                SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEADERS,
                **role_settings,
            },
        )
        self.h2.encoder, self.h2.decoder = Encoder(), Decoder()
        self.h2.max_inbound_frame_size = MAX_FRAME
        self.h2.initiate_connection()
        self._renew_window()

    @abstractmethod
    def abort(self, stream: _S, status: Status) -> None:
        """Tell the peer that the call is over, and retire it."""

    @abstractmethod
    def _send_last(self, stream: _S, data: bytes) -> None:
        """Send the last of a stream's data, which may be none, and end its direction."""

    @abstractmethod
    def _on_event(self, event: events.Event | GoAway) -> None:
        """Handle what differs between a client and a server."""

    @abstractmethod
    def _after_input(self) -> None:
        """Act on all the events that one read brought."""

    async def run(self) -> None:
        """Carry calls until the connection ends, and close the transport."""
        try:
            with self._timeout:
                async with open_task_group() as tasks:
                    tasks.start_soon(self._read)
                    await self._write()
                    self._start_close_timeout()
                    # A server reads on until the client closes. Closing TCP with input unread
                    # would reset it, and could destroy the last response.
                    if self._is_client and self.ended:
                        tasks.cancel_scope.cancel()
                    elif self.ended and not self._secure:
                        # An idle grpcio client ignores GOAWAY, but answers this by closing.
                        with suppress(RuntimeError, *TRANSPORT_ERRORS):  # Unsupported, or gone.
                            await self.transport.send_eof()
                if self._is_client and self._secure:
                    self._timeout.deadline = anyio.current_time() + _CLOSE_NOTIFY_TIMEOUT
                with suppress(*TRANSPORT_ERRORS):
                    await self.transport.aclose()
        except* Exception as group:
            # Whatever a peer provokes in h2 or in the transport must not reach other connections.
            logger.exception("a connection failed unexpectedly")
            self._end(f"the connection failed: {group.exceptions[0]!r}")
        finally:
            timed_out = self._timeout.cancelled_caught and not self.ready
            self._end("the peer sent no HTTP/2 settings" if timed_out else "the connection closed")
            with suppress(*TRANSPORT_ERRORS):
                await anyio.aclose_forcefully(self.transport)

    async def _read(self) -> None:
        try:
            while True:
                data = await self.transport.receive(MAX_FRAME)
                if not self.ended:
                    await self._feed(data)
                while self._backlog > _MAX_BACKLOG:
                    await self._has_room.wait()
        except TRANSPORT_ERRORS as error:
            self._end(describe(error))
        except ProtocolError as error:
            logger.info("the peer of %r broke HTTP/2: %s", self.transport, error)
            self.go_away(self.h2.highest_inbound_stream_id, error.error_code)
            self._end(f"the peer broke HTTP/2: {error}")
        self._start_close_timeout()

    async def _feed(self, data: bytes) -> None:
        # h2 gets one frame at a time. Given more, it could close a stream before the handlers had
        # seen that stream's earlier events.
        for count, piece in enumerate(self._splitter.split(data), 1):
            if isinstance(piece, GoAway):
                self._on_event(piece)
            else:
                for event in self.h2.receive_data(piece):
                    self._handle(event)
            if not count % _FRAMES_PER_TURN and not self.ended:
                self._act_on_input()
                await checkpoint()
            if self.ended:
                return
        self._act_on_input()

    def _act_on_input(self) -> None:
        self._renew_window()
        self._after_input()
        if self._collect():
            self._has_work.notify()

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            if stream := self.streams.get(event.stream_id):
                stream.received_end = event.stream_ended is not None
                stream.deliver(event.data, event.flow_controlled_length)
        elif isinstance(event, events.WindowUpdated) and event.stream_id:
            if stream := self.streams.get(event.stream_id):
                self._resume(stream)
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            if not self.ready and not self._closing:
                self._timeout.deadline = math.inf
            self.ready = True
            for stream in self.streams.values():
                self._resume(stream)
        else:
            self._on_event(event)

    def _resume(self, stream: _S) -> None:
        if stream.outgoing.size:
            self.schedule(stream)

    def _renew_window(self) -> None:
        if (window := self.h2.inbound_flow_control_window) < _CONNECTION_WINDOW // 2:
            self.h2.increment_flow_control_window(_CONNECTION_WINDOW - window)

    async def _write(self) -> None:
        while True:
            self._frame_data()
            self._collect()
            if self._output:
                data = b"".join(self._output)
                self._output.clear()
                self._backlog = 0
                self._has_room.notify()
                try:
                    await self.transport.send(data)
                except TRANSPORT_ERRORS:
                    # The reader ends the calls, once it has read the responses that did arrive.
                    self.draining = True
                    return
            elif self.ended:
                return
            else:
                await self._has_work.wait()

    def _frame_data(self) -> None:
        """Take one frame from each stream in turn, until there is enough for a send."""
        h2, sending = self.h2, self._sending
        budget = MAX_FRAME
        while sending and budget > 0:
            stream = sending.pop(next(iter(sending)))
            window = max(0, h2.local_flow_control_window(stream.id))
            data = stream.take_output(min(window, h2.max_outbound_frame_size, MAX_FRAME))
            budget -= len(data)
            if stream.ending and not stream.outgoing.size:
                self._send_last(stream, data)
            elif data:
                h2.send_data(stream.id, data)
                if stream.outgoing.size:
                    sending[stream.id] = stream

    def _collect(self) -> bool:
        if data := self.h2.data_to_send():
            self._output.append(data)
            self._backlog += len(data)
        return bool(data)

    def schedule(self, stream: _S) -> None:
        self._sending[stream.id] = stream
        self._has_work.notify()

    def grant(self, stream: _S, size: int) -> None:
        self.h2.increment_flow_control_window(size, stream.id)
        self._has_work.notify()

    def send_headers(self, stream_id: int, headers: Headers, *, end: bool = False) -> None:
        limit = self.h2.remote_settings.max_header_list_size or MAX_HEADERS
        if (size := header_size(headers)) > limit:
            raise StatusError(
                StatusCode.RESOURCE_EXHAUSTED,
                f"{size} bytes of metadata and details are over the peer's limit ({limit})",
            )
        self.h2.send_headers(stream_id, headers, end)
        self._has_work.notify()

    def go_away(self, last_stream_id: int, error_code: int = ErrorCodes.NO_ERROR) -> None:
        self._send_frame(GoAway(last_stream_id, error_code).to_bytes())

    def _send_frame(self, frame: bytes) -> None:
        """Send a frame that h2 must not know of."""
        self._collect()
        self._output.append(frame)
        self._has_work.notify()

    def _release(self, stream: _S, error_code: ErrorCodes) -> None:
        """Forget a stream, and reset it if either direction is still open."""
        if not (stream.sent_end and stream.received_end):
            self.h2.reset_stream(stream.id, error_code)
            self._has_work.notify()
        del self.streams[stream.id]
        self._sending.pop(stream.id, None)
        stream.carrier = None
        self._end_if_drained()

    def _end_if_drained(self) -> None:
        if self.draining and not self.streams:
            self._end("the connection was shut down")

    def close(self, status: Status) -> None:
        """End every call with ``status``, and the connection soon after."""
        for stream in list(self.streams.values()):
            stream.abort(status)
        if not self.ended:
            self.go_away(self.h2.highest_inbound_stream_id)
            self._end(status.details)
        self._start_close_timeout()

    def _start_close_timeout(self) -> None:
        if not self._closing:
            self._closing = True
            self._timeout.deadline = anyio.current_time() + _CLOSE_TIMEOUT

    def _end(self, reason: str) -> None:
        if self.ended:
            return
        self.ended = reason
        self.draining = True
        self._sending.clear()
        lost = list(self.streams.values())
        self.streams.clear()
        for stream in lost:
            stream.carrier = None  # Before any callback runs, since one may cancel another call.
        for stream in lost:
            if stream.status is None:
                stream.finish(Status(StatusCode.UNAVAILABLE, reason))
        self._has_work.notify()
        self._after_input()
