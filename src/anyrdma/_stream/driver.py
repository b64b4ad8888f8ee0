"""Runs the stream protocol on a queue pair. Only closing ever waits."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Final

from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from .._core.connections.connection import Connection
from .._core.connections.private_memory import register_until_end
from .._core.connections.queue_pair import ManagedQueuePair
from .._core.connections.queues import SendQueue
from .._core.connections.states import State
from .._core.memory.regions import MemoryRegion
from .._model.provider import Completion
from .._util.patience import wait_for_peer
from .._util.signals import Signal
from .inline_sends import InlineSends
from .keepalive import keep_alive
from .pool import BufferPool, MessageBuffer
from .protocol import StreamProtocol
from .receiver import Receiver
from .send_ring import SendRing
from .sender import Sender
from .sizes import (
    DATA_OFFSET,
    FIRST_SEND_BUFFERS,
    GROWN_SEND_BUFFERS,
    KEEPALIVE_DEPTH,
    MESSAGE_DEPTH,
    Sizes,
)
from .wire import HEADER_SIZE, ProtocolError

#: In seconds. Grown buffers are given up after a whole such period without use for them.
_REVIEW_INTERVAL: Final = 5.0


class StreamDriver:
    """Joins a stream's two halves to its queue pair, and tells tasks when they can go on.

    :param on_hello: on the accepting side, what to call when the peer's first message comes
    """

    def __init__(
        self,
        qp: ManagedQueuePair,
        protocol: StreamProtocol,
        sizes: Sizes,
        on_hello: Callable[[], None] | None = None,
    ) -> None:
        self.qp = qp
        self.protocol = protocol
        self.readable = Signal()
        self._writable = Signal()
        self._writer_waits = False
        #: Whether the local side has begun to close.
        self.closed = False
        #: Whether no more will arrive, for whatever reason.
        self.input_ended = False
        #: Whether no more may be sent, for whatever reason.
        self.output_ended = False
        self._on_hello = on_hello

        send_queue = SendQueue(qp)
        self.connection = Connection(qp, send_queue.reserve(qp.options.send_depth))
        self._probes = send_queue.reserve(KEEPALIVE_DEPTH, quiet=True)
        messages = send_queue.reserve(MESSAGE_DEPTH, quiet=True)
        messages.on_room = self._on_room

        region = register_until_end(qp, sizes.first_memory)
        long_sends: SendRing | InlineSends
        if sizes.first_send_buffer:
            start = sizes.slots * sizes.first_slot
            first = self._slice(region, start, FIRST_SEND_BUFFERS, sizes.first_send_buffer)
            pool = BufferPool(qp, first, GROWN_SEND_BUFFERS, sizes.largest_scale, self._on_growth)
            long_sends = SendRing(messages, pool)
        else:
            long_sends = InlineSends(messages, qp.queue.max_inline - HEADER_SIZE)
        self.sender = Sender(qp, protocol, messages, long_sends)
        first = self._slice(region, 0, sizes.slots, sizes.first_slot)
        pool = BufferPool(qp, first, sizes.slots, sizes.largest_scale, self._on_growth)
        self.receiver = Receiver(qp, protocol, pool, self._on_message)
        qp.observe(self._on_state)
        self._on_state(qp.state)
        if on_hello is None:
            keep_alive(qp, self._probes)
            self.sender.flush()

    def _slice(
        self, region: MemoryRegion, start: int, count: int, size: int
    ) -> list[MessageBuffer]:
        first_id = self.qp.take_ids(count)
        return [
            MessageBuffer(region, start + number * size, size - DATA_OFFSET, 0, first_id + number)
            for number in range(count)
        ]

    def _on_message(self, completion: Completion) -> None:
        _, _, size, immediate, _ = completion
        try:
            if immediate is not None:
                raise ProtocolError("the peer sent something that is no stream message")
            length = self.receiver.take_message(size)
        except ProtocolError as error:
            # Even a bad first message shows that the link is up.
            self.qp.establish()
            self.qp.end(error)
            return
        if self.protocol.needs_flush:
            self.sender.flush()
        if length:
            self.readable.notify()
        else:
            self._after_control_message()
        if self._writer_waits:
            self._wake_writer()

    def _after_control_message(self) -> None:
        if self.protocol.eof_received and not self.input_ended:
            self.input_ended = True
            self.readable.notify()
        if self.protocol.peer_closed:
            self.output_ended = True
            self.sender.discard()
        if self._on_hello is not None:
            on_hello, self._on_hello = self._on_hello, None
            # The first message may overtake the connection manager's event.
            self.qp.establish()
            keep_alive(self.qp, self._probes)
            on_hello()

    def wait_for_progress(self) -> Awaitable[object]:
        """Wait until a message has come, a send has completed or the stream has ended."""
        self._writer_waits = True
        return self.qp.pump.wait(self._writable, self.qp)

    def _wake_writer(self) -> None:
        self._writer_waits = False
        self._writable.notify()

    def send_eof(self) -> None:
        self.output_ended = True
        self.protocol.send_eof()
        self.sender.flush()

    def _on_room(self) -> None:
        self.sender.flush()
        self._wake_writer()

    def _on_growth(self) -> None:
        self.qp.runtime.timers.call_sooner(_REVIEW_INTERVAL, self._review)

    def _review(self) -> None:
        # The completions that free the last send buffers wake nobody, and are found here.
        self.qp.reap()
        try:
            receiving, sending = self.receiver.review(), self.sender.review()
            if (receiving or sending) and not self.qp.state.ended:
                self.qp.runtime.timers.call_later(_REVIEW_INTERVAL, self._review)
            self.sender.flush()
        except Exception as error:
            self.qp.contain(error)

    def _on_state(self, state: State) -> None:
        if state.ended:
            self._on_hello = None
            self.qp.runtime.timers.cancel(self._review)
            self.sender.discard()
            self._wake_all()
        if state.closed:
            self.closed = True
            self._wake_all()
        if state is State.CLOSED:
            self._close_protocol()
            self.qp.runtime.disown(self)

    def _close_protocol(self) -> None:
        self.protocol.close()
        self.receiver.discard()

    def _wake_all(self) -> None:
        self.input_ended = self.output_ended = True
        self.readable.notify()
        self._wake_writer()

    async def aclose(self) -> None:
        protocol, qp = self.protocol, self.qp
        try:
            self.closed = True
            self._wake_all()
            # A close that is cancelled from the start must not look graceful to the peer.
            await checkpoint_if_cancelled()
            if timeout := qp.options.close_timeout:
                self._close_protocol()
                self.sender.flush()
            if timeout and await wait_for_peer(
                qp, timeout, lambda: protocol.finished or qp.state.ended, self.wait_for_progress
            ):
                await self.connection.aclose()
            else:
                qp.give_up_closing()
                await checkpoint()
        finally:
            self._abort()

    def _abort(self) -> None:
        try:
            # Bytes that only waited for company get the same chance as those that were posted.
            if self.protocol.unsent:
                self.sender.flush(push=True)
        finally:
            self.qp._abort()

    def __str__(self) -> str:
        return f"stream {self.qp.describe()}"
