"""The byte stream."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import index
from types import TracebackType
from typing import TYPE_CHECKING, Any, final

from anyio import (
    BrokenResourceError,
    BusyResourceError,
    ClosedResourceError,
    EndOfStream,
    WouldBlock,
)
from anyio.abc import ByteStream

from .._core.connections.connection import RdmaAttribute
from .._core.memory.regions import MemoryRegion
from .._core.running.runtime import Stage, close_after_block
from .._model.statistics import StreamStatistics
from .._util.buffers import flat_view
from .driver import StreamDriver
from .flushing import flush

if TYPE_CHECKING:
    from .._util.buffers import Buffer


def _view_of(buffer: Buffer) -> memoryview:
    try:
        return buffer.buffer if type(buffer) is MemoryRegion else flat_view(buffer)
    finally:
        del buffer  # See flat_view.


@final
class RdmaStream(ByteStream):
    """A byte stream over RDMA that behaves as a socket does.

    One task may send while another receives. What was sent before a graceful close arrives, and
    then :exc:`~anyio.EndOfStream`. A lost or aborted peer is :exc:`~anyio.BrokenResourceError`.
    """

    def __init__(self, driver: StreamDriver) -> None:
        self._driver = driver
        self._protocol = driver.protocol
        self._sender = driver.sender
        self._receiver = driver.receiver
        self._qp = qp = driver.qp
        self._loop = qp.runtime.loop
        # These do the job of anyio's ResourceGuard, without its two calls for each message.
        self._receiving = False
        self._sending = False
        qp.runtime.own(driver, Stage.STREAMS)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        """Return from 1 to ``max_bytes`` bytes. Cancelling loses nothing.

        :raises ~anyio.EndOfStream: once all that the peer sent before its EOF or close is read
        :raises ~anyio.BrokenResourceError: if the peer was lost, or aborted the stream
        """
        if (max_bytes := index(max_bytes)) < 1:
            raise ValueError("max_bytes must be a positive integer")
        if self._loop.identify() != self._loop.identity:
            self._qp.runtime.check_caller()
        # This is _wait_for_input, written out because a second coroutine costs every message.
        if self._receiving:
            raise BusyResourceError("reading from")
        driver, protocol, qp = self._driver, self._protocol, self._qp
        self._receiving = True
        try:
            if protocol.buffered or driver.input_ended:
                await qp.pump.checkpoint()
            while not (protocol.buffered or driver.input_ended):
                await qp.pump.wait(driver.readable, qp)
        finally:
            self._receiving = False
        if driver.closed or not protocol.buffered:
            raise self._end_of_input()
        data = self._receiver.read(max_bytes)
        if protocol.needs_flush:
            self._sender.flush()
        return data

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
                await self._wait_for_input()
                count = self._receiver.read_into(view)
        finally:
            del buffer  # See flat_view.
        if self._protocol.needs_flush:
            self._sender.flush()
        return count

    async def _wait_for_input(self) -> None:
        """Be a checkpoint, and return once there are bytes to read."""
        self._qp.runtime.check_caller()
        if self._receiving:
            raise BusyResourceError("reading from")
        driver, protocol, qp = self._driver, self._protocol, self._qp
        self._receiving = True
        try:
            if protocol.buffered or driver.input_ended:
                await qp.pump.checkpoint()
            while not (protocol.buffered or driver.input_ended):
                await qp.pump.wait(driver.readable, qp)
        finally:
            self._receiving = False
        if driver.closed or not protocol.buffered:
            raise self._end_of_input()

    def _end_of_input(self) -> Exception:
        if self._driver.closed:
            return ClosedResourceError("the stream is closed")
        return EndOfStream() if self._protocol.eof_received else self._qp.unusable()

    async def send(self, item: Buffer) -> None:
        """Send any contiguous buffer, and return once the stream has taken all its bytes.

        If this is cancelled, some or all of them may have been sent.

        :raises ~anyio.BrokenResourceError: if the peer has closed the stream, or was lost
        :raises ~anyio.ClosedResourceError: after :meth:`send_eof` or :meth:`aclose`
        """
        loop = self._loop
        if self._sending or loop.identify() != loop.identity:
            try:
                self._qp.runtime.check_caller()
                if self._sending:
                    raise BusyResourceError("writing to")
            except BaseException:
                del item  # See flat_view.
                raise
        view = None
        self._sending = True
        try:
            if type(item) is not bytes:
                item = view = _view_of(item)
            await loop.checkpoint_if_cancelled()
            if self._driver.output_ended:
                self._check_writable()
            done = self._sender.write(item) if item else 0
            if done == len(item):
                # Yielding last lets the peer work on the message meanwhile.
                await loop.let_others_run()
                return
            while done < len(item):
                await self._wait_for_room()
                done = self._sender.write(item, done)
        except BaseException:
            del item
            raise
        finally:
            self._sending = False
            if view is not None:
                view.release()

    def send_nowait(self, data: Buffer) -> int:
        """Send as much of a contiguous buffer as the stream can take now, and return the count.

        That is 0 only if ``data`` is empty. Other errors are those of :meth:`send`.

        :raises ~anyio.WouldBlock: if it can take none; see :meth:`wait_send_might_not_block`
        """
        try:
            if self._loop.identify() != self._loop.identity:
                self._qp.runtime.check_caller()
            if self._sending:
                raise BusyResourceError("writing to")
            is_plain = type(data) is bytes and data and not self._driver.output_ended
            if is_plain and (count := self._sender.write(data)):  # type: ignore[arg-type]
                return count
            with _view_of(data) as view:
                self._check_writable()
                if not view:
                    return 0
                if count := self._sender.write(view) or self._sender.enqueue(view):
                    return count
        finally:
            del data  # See flat_view.
        raise WouldBlock

    async def wait_send_might_not_block(self) -> None:
        """Wait until :meth:`send_nowait` would take at least one byte."""
        with self._only_sender():
            await self._loop.checkpoint()
            self._check_writable()
            while not self._sender.queue_room:
                await self._wait_for_room()

    async def flush(self) -> None:
        """Wait until all that was sent has left this end, or the stream has ended.

        Aborting the stream then takes none of it back. A graceful close needs no flush.
        """
        with self._only_sender():
            await self._loop.checkpoint()
            await flush(self._driver)

    async def send_eof(self) -> None:
        """Tell the peer that no more will be sent. The other direction stays open."""
        with self._only_sender():
            await self._loop.checkpoint()
            if self._driver.closed or not (self._protocol.eof_sent or self._protocol.peer_closed):
                self._check_writable()
            self._driver.send_eof()

    @contextmanager
    def _only_sender(self) -> Iterator[None]:
        self._qp.runtime.check_caller()
        if self._sending:
            raise BusyResourceError("writing to")
        self._sending = True
        try:
            yield
        finally:
            self._sending = False

    async def _wait_for_room(self) -> None:
        # Writing may have reaped the end just now, and then no signal is still to come.
        if not self._driver.output_ended:
            await self._driver.wait_for_progress()
        self._check_writable()

    def _check_writable(self) -> None:
        protocol, qp = self._protocol, self._qp
        if self._driver.closed:
            raise ClosedResourceError("the stream is closed")
        if protocol.eof_sent:
            raise ClosedResourceError("send_eof() has been called")
        if protocol.peer_closed:
            raise BrokenResourceError(
                f"the peer at {qp.remote_address} has closed the stream"
            ) from BrokenPipeError()
        if qp.state.ended:
            raise qp.unusable()

    async def aclose(self) -> None:
        """Discard input, and wait up to ``close_timeout`` for the peer to get all that was sent.

        If that expires or is cancelled, the stream is aborted. Either way it ends up closed.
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
        )

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        self._qp.runtime.check_closer()
        await close_after_block(self, exc_val)

    def _abort(self) -> None:
        self._driver._abort()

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
