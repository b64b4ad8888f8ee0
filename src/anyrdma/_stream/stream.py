"""The byte stream."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from operator import index
from types import TracebackType
from typing import TYPE_CHECKING, Any, final

from anyio.abc import ByteStream

from .._core.connections.connection import RdmaAttribute
from .._core.memory.regions import MemoryRegion
from .._core.running.runtime import Stage, close_after_block
from .._util.buffers import flat_view
from .._util.interrupts import defers_ctrl_c
from .._util.scopes import close_all
from .._util.tensors import check_in_place, mark_written, tensor_of
from .driver import StreamDriver

if TYPE_CHECKING:
    from .._util.buffers import Buffer


def _view_of(buffer: Buffer) -> memoryview:
    try:
        return buffer.buffer if type(buffer) is MemoryRegion else flat_view(buffer)
    finally:
        del buffer  # See flat_view.


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamStatistics:
    """What :meth:`RdmaStream.statistics` returns."""

    #: Taken by ``send``, in total.
    bytes_sent: int
    #: Returned by ``receive``, in total.
    bytes_received: int
    #: Arrived, and waiting for ``receive``.
    bytes_buffered: int
    #: Whether no more will arrive: the peer sent EOF, closed or was lost, or this end is closed.
    input_ended: bool
    #: The bytes that may still be sent. Zero means that the peer's program is not reading.
    send_window: int
    #: The messages that may still be sent. It stays below two only if the network or the peer's
    #: event loop is slow.
    send_slots: int
    #: The bytes that ``send`` has taken, and that wait here for the peer to have room.
    bytes_unsent: int


@final
class RdmaStream(ByteStream):
    """A byte stream over RDMA that behaves as a socket does.

    One task may send while another receives. What was sent before a graceful close arrives, and
    then :exc:`~anyio.EndOfStream`. A lost or aborted peer is :exc:`~anyio.BrokenResourceError`.
    """

    def __init__(self, driver: StreamDriver) -> None:
        self._driver = driver
        self._protocol = driver.protocol
        self._qp = qp = driver.qp
        self._loop = qp.runtime.loop
        qp.runtime.own(driver, Stage.STREAMS, driver.abort)

    @defers_ctrl_c
    async def receive(self, max_bytes: int = 65536) -> bytes:
        """Return from 1 to ``max_bytes`` bytes. Cancelling loses nothing.

        :raises ~anyio.EndOfStream: once all that the peer sent before its EOF or close is read
        :raises ~anyio.BrokenResourceError: if the peer was lost, or aborted the stream
        """
        if (max_bytes := index(max_bytes)) < 1:
            raise ValueError("max_bytes must be a positive integer")
        await self._driver.wait_for_input()
        return self._driver.read(max_bytes)

    @defers_ctrl_c
    async def receive_into(self, buffer: Buffer) -> int:
        """Receive into the start of any writable, contiguous buffer, and return the count.

        That is at least 1, and need not fill the buffer. Otherwise this is like :meth:`receive`,
        and so ends with :exc:`~anyio.EndOfStream`, not with 0.
        """
        try:
            with _view_of(buffer) as view:
                if view.readonly:
                    raise ValueError("receive_into: the buffer is read-only; pass a bytearray, say")
                if not view:
                    raise ValueError("receive_into: the buffer is empty")
                await self._driver.wait_for_input()
                if type(buffer) is not bytearray and (tensor := tensor_of(view)):
                    try:
                        # This comes first, so that the bytes stay in the stream if it raises.
                        check_in_place([tensor])
                        mark_written([tensor])
                    finally:
                        del tensor
                return self._driver.read_into(view)
        finally:
            del buffer  # See flat_view.

    @defers_ctrl_c
    async def send(self, item: Buffer) -> None:
        """Send any contiguous buffer, and return once the stream has taken all its bytes.

        If this is cancelled, some or all of them may have been sent.

        :raises ~anyio.BrokenResourceError: if the peer has closed the stream, or was lost
        :raises ~anyio.ClosedResourceError: after :meth:`send_eof` or :meth:`aclose`
        """
        try:
            if type(item) is bytes:
                await self._driver.send(item)
            else:
                with _view_of(item) as view:
                    await self._driver.send(view)
        finally:
            del item  # See flat_view.

    @defers_ctrl_c
    def send_nowait(self, data: Buffer) -> int:
        """Send as much of a contiguous buffer as the stream can take now, and return the count.

        That is 0 only if ``data`` is empty. Other errors are those of :meth:`send`.

        :raises ~anyio.WouldBlock: if it can take none; see :meth:`wait_send_might_not_block`
        """
        try:
            if type(data) is bytes:
                return self._driver.send_nowait(data)
            with _view_of(data) as view:
                return self._driver.send_nowait(view)
        finally:
            del data  # See flat_view.

    @defers_ctrl_c
    async def wait_send_might_not_block(self) -> None:
        """Wait until :meth:`send_nowait` would take at least one byte."""
        self._qp.runtime.check_caller()
        with self._driver.sending:
            await self._loop.checkpoint()
            self._driver.check_writable()
            while not self._driver.sender.queue_room():
                await self._driver.wait_for_room()

    async def flush(self) -> None:
        """Wait until all that was sent has left this end, or the stream has ended.

        Aborting the stream then takes none of it back. A graceful close needs no flush.
        """
        self._qp.runtime.check_caller()
        with self._driver.sending:
            await self._loop.checkpoint()
            await self._driver.flush()

    @defers_ctrl_c
    async def send_eof(self) -> None:
        """Tell the peer that no more will be sent. The other direction stays open."""
        self._qp.runtime.check_caller()
        with self._driver.sending:
            await self._loop.checkpoint()
            if self._driver.closed or not (self._protocol.eof_sent or self._protocol.peer_closed):
                self._driver.check_writable()
            self._driver.send_eof()

    async def aclose(self) -> None:
        """Discard input, and wait up to ``close_timeout`` for the peer to get all that was sent.

        If that expires or is cancelled, the stream is aborted. Either way it ends up closed.

        :raises ~anyio.BrokenResourceError: if bytes may have been lost, and no call has said so
        """
        self._qp.runtime.check_closer()
        await self._driver.aclose()

    def statistics(self) -> StreamStatistics:
        """Return a snapshot of the stream's counters."""
        protocol = self._protocol
        return StreamStatistics(
            bytes_sent=protocol.total_sent,
            bytes_received=protocol.total_read,
            bytes_buffered=protocol.buffered,
            input_ended=self._driver.input_ended,
            send_window=protocol.window,
            send_slots=protocol.slots,
            bytes_unsent=protocol.unsent,
        )

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        self._qp.runtime.check_closer()
        await close_after_block(self, self._driver.abort, exc_val)

    def __del__(self) -> None:
        if not self._driver.closed:
            self._qp.runtime.note_dropped(self._driver)

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        """Those of :attr:`Connection.extra_attributes`, and :attr:`RdmaAttribute.connection`."""
        connection = self._driver.connection
        return {**connection.extra_attributes, RdmaAttribute.connection: lambda: connection}

    def __repr__(self) -> str:
        return f"<RdmaStream {self._qp.describe()}>"


def closing(stream: RdmaStream) -> AbstractAsyncContextManager[None]:
    return closing_all([stream._driver])


@asynccontextmanager
async def closing_all(drivers: Collection[StreamDriver]) -> AsyncIterator[None]:
    """Close as a fabric does: gracefully if the block ends normally, and otherwise at once."""
    try:
        yield
        await close_all(drivers)
    finally:
        for driver in list(drivers):
            driver.abort()
