"""The server's end of an HTTP/2 connection."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import ByteStream, TaskGroup
from grpc import StatusCode
from h2 import events
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from ._connection import BaseConnection
from ._frames import LAST_STREAM_ID, GoAway, settings_frame
from ._headers import (
    ACCEPT_ENCODING,
    CONTENT_TYPE,
    Headers,
    encode_status,
    is_valid_request,
    is_well_formed,
)
from ._messages import Status, StatusError
from ._settings import Limits
from ._stream import Stream

_RESPONSE = [(b":status", b"200"), CONTENT_TYPE, ACCEPT_ENCODING]
#: The ping that follows the first GOAWAY of a graceful shutdown.
_DRAIN_PING = b"farewell"
#: Seconds to wait for the answer to that ping.
_DRAIN_PING_TIMEOUT = 1
#: The ping that follows the last response. Its answer shows that the client has read them all.
_RECEIPT_PING = b"receipt?"
_RECEIPT_TIMEOUT = 120
#: With no limit given, a connection starts with this one, so that a burst of short calls queues at
#: the client. It doubles whenever the connection is full and admits nothing for so many seconds.
_FIRST_LIMIT = 256
_STALL = 0.05
#: Calls beyond this many fail. The limit passes it, so the connection is never full again.
_MOST_STREAMS = 16_000


class ServerStream(Stream):
    def __init__(self, connection: ServerConnection, limits: Limits, request: Headers) -> None:
        super().__init__(limits)
        self.connection = connection
        self.request = request
        self.response = _RESPONSE
        self.responded = False
        #: The status to send after the queued messages.
        self.outcome: Status | None = None
        #: What to call if the call ends before its servicer has given a status.
        self.interruptions: list[Callable[[], object]] = []

    def respond(self, fields: Headers) -> None:
        self.connection.send_headers(self.id, self.response + fields)
        self.responded = True

    def conclude(self, status: Status) -> None:
        if not self.ending and self.status is None:
            self.outcome = status
            self.end()

    def finish(self, status: Status) -> None:
        super().finish(status)
        if not self.ending:
            for interrupt in self.interruptions:
                interrupt()


class ServerConnection(BaseConnection[ServerStream]):
    def __init__(
        self,
        transport: ByteStream,
        limits: Limits,
        max_streams: int | None,
        tasks: TaskGroup,
        handler: Callable[[ServerStream], Awaitable[None]],
    ) -> None:
        self._grows = max_streams is None
        max_streams = max_streams or _FIRST_LIMIT
        settings = {SettingCodes.MAX_CONCURRENT_STREAMS: max_streams}
        super().__init__(transport, limits, settings, is_client=False)
        # A client may exceed the limit before it hears of it. h2 would then end the connection, so
        # the limit is advertised, taken away from h2, and enforced in _admit.
        del self.h2.local_settings[SettingCodes.MAX_CONCURRENT_STREAMS]
        self._limits = limits
        self._max_streams = max_streams
        self._tasks = tasks
        self._handler = handler
        self._arrived: list[ServerStream] = []
        self._running = 0
        self._drain_ping_wait: anyio.CancelScope | None = None
        self._awaits_receipt = False
        self._watching: anyio.CancelScope | None = None
        self._window_when_counted = 0

    def drain(self) -> None:
        """Have the client make no more calls here, and end with the last of those it has made."""
        if self._drain_ping_wait is None and not self.ended:
            self._drain_ping_wait = anyio.move_on_after(_DRAIN_PING_TIMEOUT)
            self._tasks.start_soon(self._announce_shutdown, self._drain_ping_wait)

    async def _announce_shutdown(self, waiting: anyio.CancelScope) -> None:
        # Calls may be on their way. Once the ping is answered, all of those have arrived.
        if not self.ended:
            self.go_away(LAST_STREAM_ID)
            self.h2.ping(_DRAIN_PING)
            with waiting:
                await anyio.sleep_forever()
        if not self.ended:
            self.go_away(self.h2.highest_inbound_stream_id)
            self.draining = True
            self._end_if_drained()

    def _end_if_drained(self) -> None:
        if self._closing or not self.h2.highest_inbound_stream_id:
            super()._end_if_drained()
        elif self.draining and not (self.streams or self._awaits_receipt):
            # A busy client may not have read the last responses, and closing could destroy them.
            self._awaits_receipt = True
            self.h2.ping(_RECEIPT_PING)
            self._has_work.notify()
            self._timeout.deadline = anyio.current_time() + _RECEIPT_TIMEOUT

    def abort(self, stream: ServerStream, status: Status) -> None:
        start = [] if stream.responded else stream.response
        try:
            self.send_headers(stream.id, start + encode_status(status), end=True)
        except StatusError as error:
            status = error.status
            self.h2.send_headers(stream.id, start + encode_status(status), end_stream=True)
            self._has_work.notify()
        stream.sent_end = True
        self._release(stream, ErrorCodes.NO_ERROR)
        stream.finish(status)

    def _send_last(self, stream: ServerStream, data: bytes) -> None:
        if data:
            self.h2.send_data(stream.id, data)
        assert stream.outcome is not None
        self.abort(stream, stream.outcome)

    def _on_event(self, event: events.Event | GoAway) -> None:
        if isinstance(event, events.RequestReceived):
            self._admit(event.stream_id, event.headers)
        elif isinstance(event, events.PingAckReceived):
            if self._drain_ping_wait is not None and event.ping_data == _DRAIN_PING:
                self._drain_ping_wait.cancel()
            elif event.ping_data == _RECEIPT_PING:
                super()._end_if_drained()
        elif (stream := self.streams.get(getattr(event, "stream_id", 0))) is None:
            return
        elif isinstance(event, events.TrailersReceived):
            if not is_well_formed(event.headers):
                self._release(stream, ErrorCodes.PROTOCOL_ERROR)
                stream.finish(Status(StatusCode.CANCELLED, "the client sent malformed trailers"))
        elif isinstance(event, events.StreamEnded):
            stream.received_end = True
            stream.changes.notify()
        elif isinstance(event, events.StreamReset):
            stream.sent_end = stream.received_end = True
            self._release(stream, ErrorCodes.CANCEL)
            stream.finish(Status(StatusCode.CANCELLED, "the client cancelled the call"))

    def _admit(self, stream_id: int, request: Headers) -> None:
        if not is_valid_request(request):
            self.h2.reset_stream(stream_id, ErrorCodes.PROTOCOL_ERROR)
            return
        # Handlers are counted too, since one may be slow to notice that its call was cancelled.
        limit = self._max_streams
        if self.draining or len(self.streams) >= limit or self._running >= 2 * limit:
            self.h2.reset_stream(stream_id, ErrorCodes.REFUSED_STREAM)
            return
        stream = self.streams[stream_id] = ServerStream(self, self._limits, request)
        stream.id = stream_id
        stream.carrier = self
        self._arrived.append(stream)
        if self._grows and len(self.streams) > _MOST_STREAMS:
            details = f"the connection has {_MOST_STREAMS} calls: set max_concurrent_streams"
            stream.abort(Status(StatusCode.RESOURCE_EXHAUSTED, details))
        elif self._grows and len(self.streams) == limit and self._watching is None:
            self._watching = anyio.CancelScope()
            self._tasks.start_soon(self._grow_when_stalled, self._watching)

    async def _grow_when_stalled(self, watching: anyio.CancelScope) -> None:
        with watching:
            newest = 0
            while len(self.streams) == self._max_streams:
                if newest == self.h2.highest_inbound_stream_id:
                    self._max_streams *= 2
                    code = SettingCodes.MAX_CONCURRENT_STREAMS
                    self._send_frame(settings_frame(code, self._max_streams))
                else:
                    newest = self.h2.highest_inbound_stream_id
                    await anyio.sleep(_STALL)
        self._watching = None

    def _bound_input(self) -> None:
        """Hold no more unread input than the first limit allowed, by failing the fullest calls."""
        # Counting visits every call, so it is done once for each window of input.
        window = self.h2.inbound_flow_control_window
        if abs(window - self._window_when_counted) < self._limits.window:
            return
        self._window_when_counted = window
        most = _FIRST_LIMIT * (self._limits.max_receive + self._limits.window)
        held = sum([len(stream.incoming.data) for stream in self.streams.values()])
        while held > most and self.streams:
            fullest = max(self.streams.values(), key=lambda stream: len(stream.incoming.data))
            held -= len(fullest.incoming.data)
            details = f"the connection has over {most} bytes of requests that are not yet read"
            fullest.abort(Status(StatusCode.RESOURCE_EXHAUSTED, details))

    def _after_input(self) -> None:
        # Handlers start only now, so that a call which was reset in the same read costs no task.
        for stream in self._arrived:
            if stream.status is None:
                self._running += 1
                self._tasks.start_soon(self._run_handler, stream)
        self._arrived.clear()
        if self.ended:
            for waiting in self._drain_ping_wait, self._watching:
                if waiting is not None:
                    waiting.cancel()
        elif self._grows and len(self.streams) > _FIRST_LIMIT:
            self._bound_input()

    async def _run_handler(self, stream: ServerStream) -> None:
        try:
            await self._handler(stream)
        finally:
            self._running -= 1
