"""The byte stream."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import index
from types import TracebackType
from typing import TYPE_CHECKING, Any, final

from anyio import BrokenResourceError, ClosedResourceError, EndOfStream, ResourceGuard
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from .._core.attributes import RdmaAttribute
from .._core.scope import Stage, close_after_block
from .._model.buffers import flat_view
from .._model.statistics import StreamStatistics
from .pipe import Pipe

if TYPE_CHECKING:
    from .._model.buffers import Buffer


@final
class RdmaStream(ByteStream):
    """A byte stream over RDMA that behaves as a socket does.

    One task may send while another receives. What was sent before a graceful close arrives, and
    then :exc:`~anyio.EndOfStream`. A lost or aborted peer is :exc:`~anyio.BrokenResourceError`.
    """

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._protocol = pipe.protocol
        self._circuit = pipe.circuit
        self._receive_guard = ResourceGuard("reading from")
        self._send_guard = ResourceGuard("writing to")
        pipe.circuit.scope.own(pipe, Stage.STREAMS)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        """Return from 1 to ``max_bytes`` bytes. Cancelling loses nothing.

        :raises ~anyio.EndOfStream: once all that the peer sent before its EOF or close is read
        :raises ~anyio.BrokenResourceError: if the peer was lost, or aborted the stream
        """
        if index(max_bytes) < 1:
            raise ValueError("max_bytes must be a positive integer")
        pipe, protocol, circuit = self._pipe, self._protocol, self._circuit
        with self._receive_guard:
            if protocol.buffered or protocol.eof_received or circuit.ended or pipe.closed:
                await circuit.pump.checkpoint()
            while not (protocol.buffered or protocol.eof_received or circuit.ended or pipe.closed):
                await circuit.pump.wait(pipe.readable, circuit)
            if pipe.closed or circuit.closed:
                raise ClosedResourceError("the stream is closed")
            if protocol.buffered:
                data = protocol.read(max_bytes)
                pipe.flush()
                return data
            raise EndOfStream if protocol.eof_received else circuit.unusable()

    async def send(self, item: Buffer) -> None:
        """Send any contiguous buffer, and return once its bytes are posted.

        If this is cancelled, some or all of them may have been sent.

        :raises ~anyio.BrokenResourceError: if the peer has closed the stream, or was lost
        :raises ~anyio.ClosedResourceError: after :meth:`send_eof` or :meth:`aclose`
        """
        pipe, circuit = self._pipe, self._circuit
        data = item if type(item) is bytes else flat_view(item)
        with self._send_guard:
            await checkpoint_if_cancelled()
            self._check_writable()
            if len(data) <= pipe.sendable():
                if data:
                    pipe.send(data)
                # Yielding last lets the peer work on the message meanwhile.
                await checkpoint()
                return

            await circuit.pump.checkpoint()
            rest = memoryview(data)
            while rest:
                self._check_writable()
                if size := pipe.sendable():
                    pipe.send(rest[:size])
                    rest = rest[size:]
                else:
                    await circuit.pump.wait(pipe.writable, circuit)

    async def wait_send_might_not_block(self) -> None:
        """Wait until :meth:`send` could take at least one byte at once."""
        with self._send_guard:
            await checkpoint()
            self._check_writable()
            while not self._pipe.sendable():
                await self._circuit.pump.wait(self._pipe.writable, self._circuit)
                self._check_writable()

    async def send_eof(self) -> None:
        """Tell the peer that no more will be sent. The other direction stays open."""
        with self._send_guard:
            await checkpoint()
            if self._pipe.closed or not (self._protocol.eof_sent or self._protocol.peer_closed):
                self._check_writable()
            self._protocol.send_eof()
            self._pipe.flush()

    def _check_writable(self) -> None:
        protocol, circuit = self._protocol, self._circuit
        if self._pipe.closed or circuit.closed:
            raise ClosedResourceError("the stream is closed")
        if protocol.eof_sent:
            raise ClosedResourceError("send_eof() has been called")
        if protocol.peer_closed:
            raise BrokenResourceError(
                f"the peer at {circuit.remote_address} has closed the stream"
            ) from BrokenPipeError()
        if circuit.ended:
            raise circuit.unusable()

    async def aclose(self) -> None:
        """Discard input, and wait up to ``close_timeout`` for the peer to get all that was sent.

        If that expires or is cancelled, the stream is aborted. Either way it ends up closed.
        """
        await self._pipe.aclose()

    def statistics(self) -> StreamStatistics:
        """Return a snapshot of the stream's counters."""
        protocol = self._protocol
        return StreamStatistics(
            bytes_sent=protocol.total_sent,
            bytes_received=protocol.total_read,
            bytes_buffered=protocol.buffered,
            input_ended=protocol.eof_received or self._circuit.ended or self._pipe.closed,
            send_window=protocol.window,
            send_slots=protocol.slots,
        )

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        await close_after_block(self, exc_val)

    def _abort(self) -> None:
        self._pipe._abort()

    def __del__(self) -> None:
        if not (self._pipe.closed or self._circuit.closed):
            self._circuit.scope.note_dropped(self._pipe)

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        """Those of :attr:`Connection.extra_attributes`, and :attr:`RdmaAttribute.connection`."""
        connection = self._pipe.connection
        return {**connection.extra_attributes, RdmaAttribute.connection: lambda: connection}

    def __repr__(self) -> str:
        return f"<RdmaStream {self._circuit}>"
