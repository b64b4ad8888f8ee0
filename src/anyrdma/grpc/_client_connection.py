"""The client's end of an HTTP/2 connection."""

from __future__ import annotations

import math
from collections.abc import Callable

import anyio
from anyio.abc import ByteStream
from grpc import StatusCode
from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes

from ._connection import BaseConnection
from ._frames import LAST_STREAM_ID, GoAway
from ._headers import (
    Headers,
    check_response,
    decode_metadata,
    decode_status,
    encode_timeout,
    is_well_formed,
)
from ._messages import Metadatum, Status, StatusError
from ._settings import Limits
from ._stream import DEADLINE_EXCEEDED, Stream

_RESET_CODES: dict[int, StatusCode] = {
    ErrorCodes.CANCEL: StatusCode.CANCELLED,
    ErrorCodes.ENHANCE_YOUR_CALM: StatusCode.RESOURCE_EXHAUSTED,
    ErrorCodes.INADEQUATE_SECURITY: StatusCode.PERMISSION_DENIED,
}
_OF_RESPONSES = frozenset([b":status"])


class ClientStream(Stream):
    def __init__(
        self,
        limits: Limits,
        target: Headers,
        fields: Headers,
        encoding: bytes | None,
        *,
        wait_for_ready: bool,
    ) -> None:
        super().__init__(limits)
        #: The request's pseudo-headers, which must come first, and its other fields.
        self.target, self.fields = target, fields
        self.encoding = encoding
        self.wait_for_ready = wait_for_ready
        self.initial_metadata: tuple[Metadatum, ...] | None = None
        #: A call's only request, kept so that it can be sent once more if the server refuses it.
        self.spare_request: bytes | None = None


class ClientConnection(BaseConnection[ClientStream]):
    def __init__(
        self,
        transport: ByteStream,
        limits: Limits,
        on_change: Callable[[], None],
        on_refusal: Callable[[ClientStream], None],
    ) -> None:
        super().__init__(transport, limits, {SettingCodes.ENABLE_PUSH: 0}, is_client=True)
        self._on_change = on_change
        self._on_refusal = on_refusal
        self._start = [(b":method", b"POST"), (b":scheme", b"https" if self._secure else b"http")]

    @property
    def has_room(self) -> bool:
        limit: int = self.h2.remote_settings.max_concurrent_streams
        return self.ready and not self.draining and len(self.streams) < limit

    def open(self, stream: ClientStream) -> None:
        headers = self._start + stream.target
        if stream.deadline != math.inf:
            if (remaining := stream.deadline - anyio.current_time()) <= 0:
                stream.abort(DEADLINE_EXCEEDED)
                return
            headers.append((b"grpc-timeout", encode_timeout(remaining)))
        stream_id = self.h2.get_next_available_stream_id()
        try:
            self.send_headers(stream_id, headers + stream.fields)
        except StatusError as error:
            stream.abort(error.status)
            return
        stream.id = stream_id
        stream.carrier = self
        self.streams[stream_id] = stream
        self.schedule(stream)
        stream.changes.notify()
        if stream_id == LAST_STREAM_ID:
            self.draining = True
            self._on_change()

    def abort(self, stream: ClientStream, status: Status) -> None:
        self._release(stream, ErrorCodes.CANCEL)
        stream.finish(status)
        self._on_change()

    def _send_last(self, stream: ClientStream, data: bytes) -> None:
        if data:
            self.h2.send_data(stream.id, data, end_stream=True)
        else:
            self.h2.end_stream(stream.id)  # Unlike send_data, it works when the window is negative.
        stream.sent_end = True

    def _after_input(self) -> None:
        self._on_change()

    def _on_event(self, event: events.Event | GoAway) -> None:
        if isinstance(event, GoAway):
            self.draining = True
            for refused in [s for s in self.streams.values() if s.id > event.last_stream_id]:
                if refused.carrier is not None:
                    self._refused(refused)
            self._end_if_drained()
        elif isinstance(event, events.RequestReceived):
            raise ProtocolError("it sent a request to a client")
        elif (stream := self.streams.get(getattr(event, "stream_id", 0))) is None:
            return
        elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
            stream.received_end = event.stream_ended is not None
            try:
                self._on_headers(stream, event.headers)
            except StatusError as error:
                stream.abort(error.status)
        elif isinstance(event, events.StreamEnded):
            self.abort(stream, Status(StatusCode.INTERNAL, "the response had no trailers"))
        elif isinstance(event, events.StreamReset):
            stream.sent_end = stream.received_end = True
            self._on_reset(stream, event.error_code)

    def _on_headers(self, stream: ClientStream, headers: Headers) -> None:
        if not is_well_formed(
            headers, _OF_RESPONSES if stream.initial_metadata is None else frozenset()
        ):
            raise StatusError(StatusCode.INTERNAL, "the server sent malformed headers")
        if stream.initial_metadata is None:
            stream.spare_request = None
            fields = dict(headers)
            check_response(fields)
            stream.incoming.encoding = fields.get(b"grpc-encoding")
            if not stream.received_end:
                stream.initial_metadata = decode_metadata(headers)
                stream.changes.notify()
                return
        self.abort(stream, decode_status(headers))

    def _on_reset(self, stream: ClientStream, error_code: int) -> None:
        if error_code == ErrorCodes.REFUSED_STREAM:
            self._refused(stream)
        elif stream.time_remaining() == 0:
            self.abort(stream, DEADLINE_EXCEEDED)
        else:
            name = getattr(error_code, "name", error_code)
            code = _RESET_CODES.get(error_code, StatusCode.INTERNAL)
            self.abort(stream, Status(code, f"the server reset the call with {name}"))

    def _refused(self, stream: ClientStream) -> None:
        """The server promises that it has not begun the call, so sending it again is safe."""
        request, stream.spare_request = stream.spare_request, None
        if request is None:
            self.abort(stream, Status(StatusCode.UNAVAILABLE, "the server refused the call"))
            return
        self._release(stream, ErrorCodes.CANCEL)
        stream.sent_end = stream.received_end = False
        stream.outgoing.clear()
        stream.put(request, stream.encoding)
        self._on_refusal(stream)
