"""The stream and the listener, which put anyrdma's into trio's words."""

from __future__ import annotations

import math
import socket
from types import TracebackType
from typing import TYPE_CHECKING, Any, final

import anyio
import trio
from anyio.abc import SocketAttribute

from .. import RdmaListener, RdmaStream
from ._closing import Closer

if TYPE_CHECKING:
    from .._util.buffers import Buffer

_DEFAULT_RECEIVE_SIZE = 65536


class _TrioErrors:
    """Turns anyio's errors into trio's. Every message passes here, so it is no generator."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, anyio.BrokenResourceError):
            raise trio.BrokenResourceError(str(error)) from error.__cause__ or error
        if isinstance(error, anyio.ClosedResourceError):
            raise trio.ClosedResourceError(str(error)) from None
        if isinstance(error, anyio.BusyResourceError):
            raise trio.BusyResourceError(str(error)) from None


trio_errors = _TrioErrors()


class _SocketView:
    """What programs ask of a ``SocketStream``'s or a ``SocketListener``'s socket."""

    type = socket.SOCK_STREAM

    def __init__(self, owner: RdmaStream | RdmaListener) -> None:
        self._owner = owner

    @property
    def family(self) -> socket.AddressFamily:
        return self._owner.extra(SocketAttribute.family)

    def getsockname(self) -> Any:
        return self._owner.extra(SocketAttribute.local_address)

    def getpeername(self) -> Any:
        return self._owner.extra(SocketAttribute.remote_address)


@final
class Stream(trio.abc.HalfCloseableStream):
    """A stream that behaves as a :class:`trio.SocketStream` does, with trio's exceptions.

    :func:`connect` and :meth:`Listener.accept` make it.
    """

    def __init__(self, transport_stream: RdmaStream, closer: Closer) -> None:
        #: The stream beneath, for its ``extra()`` and ``statistics()``.
        self.transport_stream: RdmaStream = transport_stream
        #: A stand-in with ``family``, ``type``, ``getsockname()`` and ``getpeername()``.
        self.socket: Any = _SocketView(transport_stream)
        self._closer = closer
        self._closed = False
        self._sends_under_way = 0
        self._last_send_was_cut_short = False

    def _check_open(self) -> None:
        if self._closed:
            raise trio.ClosedResourceError("the stream is closed")

    @trio.lowlevel.enable_ki_protection
    async def send_all(self, data: Buffer) -> None:
        """Send any contiguous buffer. If this is cancelled, part of it may have been sent."""
        self._sends_under_way += 1
        try:
            self._check_open()
            with trio_errors:
                await self.transport_stream.send(data)
            self._last_send_was_cut_short = False
        except (trio.Cancelled, KeyboardInterrupt):
            self._last_send_was_cut_short = True
            raise
        finally:
            self._sends_under_way -= 1
            del data  # A traceback would keep a view alive, and so its buffer from being resized.

    async def wait_send_all_might_not_block(self) -> None:
        """Wait until the stream can take at least one byte."""
        self._check_open()
        with trio_errors:
            await self.transport_stream.wait_send_might_not_block()

    async def send_eof(self) -> None:
        """Tell the peer that no more will be sent. The other direction stays open."""
        self._check_open()
        with trio_errors:
            await self.transport_stream.send_eof()
        self._last_send_was_cut_short = False  # The program has said that this is the end.

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        """Return some bytes, or ``b""`` at the end. Cancelling loses nothing."""
        self._check_open()
        with trio_errors:
            try:
                return await self.transport_stream.receive(
                    _DEFAULT_RECEIVE_SIZE if max_bytes is None else max_bytes
                )
            except anyio.EndOfStream:
                return b""

    @trio.lowlevel.enable_ki_protection
    async def aclose(self) -> None:
        """Close the stream, and wait for the peer to get all that was sent.

        If this is cancelled, as by :func:`trio.aclose_forcefully`, delivery goes on in the
        background. But if the last :meth:`send_all` was cancelled too, or is still under way, the
        stream is aborted, so that the peer does not take part of a message for the whole. An
        exception that leaves ``async with stream`` does the same.

        :raises trio.BrokenResourceError: if bytes may have been lost, and no call has said so
        """
        was_closed, self._closed = self._closed, True
        with trio_errors:
            if was_closed:
                await trio.lowlevel.checkpoint()
            elif self._is_mid_message() and trio.current_effective_deadline() == -math.inf:
                await self.transport_stream.aclose()
            else:
                await self._closer.close(self.transport_stream)

    def _is_mid_message(self) -> bool:
        # One cancellation can hit a sender and a closer, and trio wakes them in either order.
        return self._last_send_was_cut_short or self._sends_under_way > 0

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(exc_value, KeyboardInterrupt) or (exc_type and self._is_mid_message()):
            await trio.aclose_forcefully(self)
            return
        try:
            await self.aclose()
        except trio.BrokenResourceError as loss:
            if exc_value is None:
                raise
            exc_value.add_note(f"Closing then failed too: {loss}")

    def __repr__(self) -> str:
        return f"<anyrdma.trio.Stream over {self.transport_stream!r}>"


@final
class Listener(trio.abc.Listener[Stream]):
    """Accepts streams, as a :class:`trio.SocketListener` does. :func:`listen` makes it."""

    def __init__(self, transport_listener: RdmaListener, closer: Closer) -> None:
        #: The listener beneath, for its ``extra()``.
        self.transport_listener: RdmaListener = transport_listener
        #: A stand-in with ``family``, ``type`` and ``getsockname()``.
        self.socket: Any = _SocketView(transport_listener)
        #: The port that it listens on.
        self.port: int = transport_listener.extra(SocketAttribute.local_port)
        self._closer = closer

    async def accept(self) -> Stream:
        """Return the next stream. Cancelling loses none, and no failed handshake shows here."""
        with trio_errors:
            return Stream(await self.transport_listener.accept(), self._closer)

    async def aclose(self) -> None:
        """Stop accepting. Streams that were handed out stay open."""
        await self.transport_listener.aclose()

    def __repr__(self) -> str:
        return f"<anyrdma.trio.Listener over {self.transport_listener!r}>"
