"""The path of a stream's messages: between its two halves, its queue pair and its tasks."""

from __future__ import annotations

from collections.abc import Awaitable

from anyio import (
    BrokenResourceError,
    BusyResourceError,
    ClosedResourceError,
    EndOfStream,
    WouldBlock,
)

from .._core.connections.queue_pair import ManagedQueuePair
from .._model.operations import Completion
from .._util.signals import Signal
from .protocol import StreamProtocol
from .receiver import Receiver
from .sender import Sender
from .wire import ProtocolError


class Guard:
    """anyio's ``ResourceGuard``, which uncompiled would be a tenth of a short message's cost."""

    def __init__(self, action: str) -> None:
        self._action = action
        self._taken = False

    def __enter__(self) -> None:
        if self._taken:
            raise BusyResourceError(self._action)
        self._taken = True

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._taken = False


class Traffic:
    """The part of a ``StreamDriver`` that every message passes through."""

    sender: Sender
    receiver: Receiver

    def __init__(self, qp: ManagedQueuePair, protocol: StreamProtocol) -> None:
        self.qp = qp
        self.protocol = protocol
        #: Whether the local side has begun to close.
        self.closed = False
        #: Whether no more will arrive, for whatever reason.
        self.input_ended = False
        #: Whether no more may be sent, for whatever reason.
        self.output_ended = False
        #: Whether a call has raised because the stream is broken.
        self.has_reported = False
        #: Whether ``_credit_soon`` has been called, and has yet to send.
        self.is_credit_due = False
        self.sending = Guard("writing to")
        self._receiving = Guard("reading from")
        self._readable = Signal()
        self._writable = Signal()
        self._loop = qp.runtime.loop

    def on_message(self, completion: Completion) -> None:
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
        self._send_what_is_due()
        if not length:
            self._after_control_message()
        if length or self.input_ended:
            self._readable.notify()
        self._writable.notify()

    def _after_control_message(self) -> None:
        raise NotImplementedError

    def on_room(self) -> None:
        self.sender.flush()
        self._writable.notify()

    def end_both_directions(self) -> None:
        self.input_ended = self.output_ended = True
        self._readable.notify()
        self._writable.notify()

    async def wait_for_input(self) -> None:
        """Be a checkpoint, and return once there are bytes to read."""
        self.qp.check_caller()
        with self._receiving:
            if self.protocol.buffered or self.input_ended:
                await self.qp.pump.checkpoint(self.qp)
            while not (self.protocol.buffered or self.input_ended):
                await self.qp.pump.wait(self._readable, self.qp)
        if self.closed:
            raise ClosedResourceError("the stream is closed")
        if not self.protocol.buffered:
            raise EndOfStream if self.protocol.eof_received else self._broken()

    def _broken(self) -> Exception:
        self.has_reported = True
        return self.qp.unusable()

    def read(self, most: int) -> bytes:
        data = self.receiver.read(most)
        self._after_read()
        return data

    def read_into(self, buffer: memoryview) -> int:
        count = self.receiver.read_into(buffer)
        self._after_read()
        return count

    def _after_read(self) -> None:
        self._send_what_is_due()
        # A slow reader takes minutes to owe enough for a message, and would look frozen meanwhile.
        if self.protocol.is_behind() and not self.is_credit_due:
            self.is_credit_due = True
            self._credit_soon()

    def _credit_soon(self) -> None:
        raise NotImplementedError

    def _send_what_is_due(self) -> None:
        if self.protocol.needs_flush:
            self.sender.flush()

    async def send(self, data: bytes | memoryview) -> None:
        self.qp.check_caller()
        with self.sending:
            await self._loop.checkpoint_if_cancelled()
            if self.output_ended:
                raise self.why_output_ended()
            done = self.sender.write(data) if data else 0
            if done == len(data):
                # Yielding last lets the peer work on the message meanwhile.
                await self._loop.let_others_run()
            while done < len(data):
                await self.wait_for_room()
                done = self.sender.write(data, done)
        self._watch_for_credit()

    def send_nowait(self, data: bytes | memoryview) -> int:
        self.qp.check_caller()
        with self.sending:
            self.check_writable()
            if not data:
                return 0
            if count := self.sender.write(data) or self.sender.enqueue(data):
                self._watch_for_credit()
                return count
        raise WouldBlock

    def _watch_for_credit(self) -> None:
        # Queued bytes must go as soon as there is credit, even if no task calls again.
        if self.protocol.unsent:
            self.qp.pump.poller.watch(self.qp)

    def wait_for_progress(self) -> Awaitable[object]:
        """Wait until a message has come, a send has completed or the stream has ended."""
        return self.qp.pump.wait(self._writable, self.qp)

    async def wait_for_room(self) -> None:
        # Writing may have reaped the end just now, and then no signal is still to come.
        if not self.output_ended:
            await self.wait_for_progress()
        self.check_writable()

    def check_writable(self) -> None:
        if self.output_ended:
            raise self.why_output_ended()

    def why_output_ended(self) -> Exception:
        if self.closed:
            return ClosedResourceError("the stream is closed")
        if self.protocol.eof_sent:
            return ClosedResourceError("send_eof() has been called")
        if not self.protocol.peer_closed:
            return self._broken()
        error = BrokenResourceError(f"the peer at {self.qp.remote_address} has closed the stream")
        error.__cause__ = BrokenPipeError()
        return error
