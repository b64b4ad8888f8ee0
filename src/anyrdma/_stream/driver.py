"""Runs the stream protocol on a queue pair. Only flushing and closing ever wait."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import Final

from anyio import BrokenResourceError
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from .._core.connections.connection import Connection
from .._core.connections.private_memory import register_until_end
from .._core.connections.queue_pair import ManagedQueuePair
from .._core.connections.queues import SendQueue
from .._core.connections.states import State
from .._core.memory.regions import MemoryRegion
from .._model.options import short_timeout
from .._util.interrupts import defers_ctrl_c
from .._util.patience import wait_for_peer
from .keepalive import PROBE, keep_alive
from .long_sends import InlineSends, SendRing
from .pool import BufferPool, MessageBuffer
from .protocol import StreamProtocol
from .receiver import Receiver
from .sender import Sender
from .sizes import (
    DATA_OFFSET,
    FIRST_SEND_BUFFERS,
    GROWN_SEND_BUFFERS,
    KEEPALIVE_DEPTH,
    MESSAGE_DEPTH,
    Sizes,
)
from .traffic import Traffic
from .wire import HEADER_SIZE

#: In seconds. Grown buffers are given up after a whole such period without use for them.
_REVIEW_INTERVAL: Final = 5.0
#: In seconds. A reader that has fallen behind returns window this soon, however little it has read.
_CREDIT_DELAY: Final = 1.0
_HANGING_UP: Final = (errno.ECONNRESET, errno.EPIPE)


class StreamDriver(Traffic):
    """A stream from its set-up to its end.

    :param on_hello: on the accepting side, what to call when the peer's first message comes
    """

    def __init__(
        self,
        qp: ManagedQueuePair,
        protocol: StreamProtocol,
        sizes: Sizes,
        on_hello: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(qp, protocol)
        self._on_hello = on_hello
        #: Whether the queue pair was closed at this end, and did not fail first. None until either.
        self._was_aborted: bool | None = None

        send_queue = SendQueue(qp)
        self.connection = Connection(qp, send_queue.reserve(qp.options.send_depth))
        self._probes = send_queue.reserve(KEEPALIVE_DEPTH, quiet=True)
        self._messages = messages = send_queue.reserve(MESSAGE_DEPTH, quiet=True)
        messages.on_room = self.on_room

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
        self.receiver = Receiver(qp, protocol, pool, self.on_message)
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

    def _after_control_message(self) -> None:
        if self.protocol.eof_received:
            self.input_ended = True
        if self.protocol.peer_closed:
            self.output_ended = True
            self.sender.discard()
        if self._on_hello is not None:
            on_hello, self._on_hello = self._on_hello, None
            # The first message may overtake the connection manager's event.
            self.qp.establish()
            keep_alive(self.qp, self._probes)
            on_hello()

    def send_eof(self) -> None:
        self.output_ended = True
        self.protocol.send_eof()
        self.sender.flush()

    def _credit_soon(self) -> None:
        if not self.qp.state.ended:
            self.qp.runtime.timers.call_later(_CREDIT_DELAY, self._send_credit)

    def _send_credit(self) -> None:
        self.is_credit_due = False
        try:
            self.protocol.return_window()
            self.sender.flush()
        except Exception as error:
            self.qp.contain(error)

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
        if self._was_aborted is None and (state.closed or state.ended):
            self._was_aborted = state.closed
        if state.ended:
            self._on_hello = None
            self.qp.runtime.timers.cancel(self._review)
            self.qp.runtime.timers.cancel(self._send_credit)
            self.sender.discard()
            self.end_both_directions()
        if state.closed:
            self.closed = True
            self.end_both_directions()
        if state is State.CLOSED:
            self._close_protocol()
            self.qp.runtime.disown(self)

    def _close_protocol(self) -> None:
        self.protocol.close()
        self.receiver.discard()

    @defers_ctrl_c
    async def flush(self) -> None:
        """Return once every byte has been posted and has completed, or the stream has ended."""
        while self.protocol.unsent and self._can_deliver():
            self.sender.flush(push=True)
            if self.protocol.unsent and self._can_deliver():
                await self.wait_for_progress()
        # Most messages are unsignalled, but a queue completes in order, so a probe speaks for them.
        await self._wait_for_probe()
        if self._can_deliver():
            self._probes.post(PROBE)
            await self._wait_for_probe()

    def _can_deliver(self) -> bool:
        return not (self.qp.state.ended or self.closed or self.protocol.peer_closed)

    async def _wait_for_probe(self) -> None:
        self._probes.on_room = self.on_room
        while not self._probes.free and self._can_deliver():
            if not self._probes.seek_room():
                await self.wait_for_progress()

    @defers_ctrl_c
    async def aclose(self) -> None:
        qp, is_first = self.qp, not self.closed
        try:
            self.closed = True
            self.end_both_directions()
            # A close that is cancelled from the start must not look graceful to the peer.
            await checkpoint_if_cancelled()
            has_answered = await self._say_goodbye()
            loss = self._loss(has_answered) if is_first and not self.has_reported else None
            if has_answered:
                await self.connection.aclose()
            else:
                qp.give_up_closing()
                await checkpoint()
        finally:
            self.abort()
        if loss is not None:
            raise BrokenResourceError(
                f"the peer at {qp.remote_address} may not have got all that was sent: {loss}"
            ) from qp.cause or BrokenPipeError()

    async def _say_goodbye(self) -> bool:
        """Send CLOSE, and say whether its answer, or else the stream's end, came in time."""
        protocol, qp = self.protocol, self.qp
        if not qp.options.close_timeout:
            return qp.ended
        self._close_protocol()
        self.sender.flush()
        # No kernel goes on sending for us, so data is worth a long wait for a busy peer.
        seconds = short_timeout(qp.options) if protocol.has_delivered else qp.options.close_timeout
        return await wait_for_peer(
            qp, seconds, lambda: protocol.finished or qp.ended, self.wait_for_progress
        )

    def _loss(self, has_answered: bool) -> str | None:
        """Say why bytes that ``send`` took may have been dropped, if they may."""
        protocol, qp = self.protocol, self.qp
        if protocol.has_delivered:
            return None
        if self._was_aborted:
            return "another task aborted the stream while it was closing"
        if not has_answered:
            return f"it took nothing for Options.close_timeout ({qp.options.close_timeout:g} s)"
        # One that read it all and then hung up has confirmed nothing either, and is no loss.
        has_hung_up = qp.cause is None or getattr(qp.cause, "errno", None) in _HANGING_UP
        was_cut_off = not has_hung_up and self._messages.has_lost_requests()
        return qp.reason if protocol.unsent or was_cut_off else None

    def abort(self) -> None:
        try:
            # Bytes that were held back to share a message are as good as sent, so post them too.
            if self.protocol.unsent:
                self.sender.flush(push=True)
        finally:
            self.qp.abort()

    def __str__(self) -> str:
        return f"stream {self.qp.describe()}"
