"""The queue pair: joins the protocol's parts, and moves bytes through a socket that it is lent."""

import errno
import socket
from collections.abc import Sequence
from typing import Final, Protocol

from .._model.completions import WorkStatus
from .._model.errors import RdmaError, UnsupportedError
from .._model.operations import READ, SEND, WRITE, Completion, Operation, Segment, new_operation
from .._model.provider import Capability, QueueShape
from . import wire
from .deframer import Deframer
from .framer import Framer
from .memory import SoftDomain
from .mpa import Terms
from .pages import LONGEST_PAGE, PageReads
from .requester import CompletionQueue, Requester, Work
from .responder import CREDIT_LIMIT, CREDIT_STEP, Responder
from .wire import Cause, Terminated, Violation

#: Room for the longest FPDU and the start of the next.
_READ_SIZE: Final = 66 * 1024
#: What cannot be read straight into place, such as pages, is read this much at a time.
SCRATCH_SIZE: Final = 256 * 1024
# One turn moves about 2 MiB each way, so that a busy peer cannot starve the event loop.
_READS_PER_TURN: Final = 32
_BATCHES_PER_TURN: Final = 2

_STANDARD: Final = frozenset({WRITE, SEND, READ})
_NO_SIGPIPE: Final = int(socket.MSG_NOSIGNAL)
#: An inline SEND has its bytes beside this.
_INLINE_SEND: Final = new_operation(SEND, ())


class Socket(Protocol):
    """The calls of a non-blocking socket that a queue pair makes."""

    def sendmsg(
        self, buffers: Sequence[bytes | memoryview], ancillary: tuple[()], flags: int, /
    ) -> int: ...
    def recv_into(self, buffer: memoryview, /) -> int: ...
    def recvmsg_into(
        self, buffers: Sequence[memoryview], /
    ) -> tuple[int, object, object, object]: ...


class Owner(Protocol):
    """What a queue pair tells its link."""

    def on_completion(self) -> None: ...
    def want_writable(self, wanted: bool) -> None: ...

    def on_end(self, error: OSError | None, unsent: bytes) -> None:
        """The queue pair is done with the socket, which should still send ``unsent``."""


def _is_immutable(payload: bytes | memoryview) -> bool:
    return type(payload.obj if isinstance(payload, memoryview) else payload) is bytes


class SoftQueuePair:
    #: A socket copies what it is given anyway, so even a long message needs no registered memory.
    max_inline = 1025 * 1024

    def __init__(
        self, domain: SoftDomain, shape: QueueShape, owner: Owner, scratch: memoryview
    ) -> None:
        self.capabilities = Capability.IMMEDIATE | Capability.ATOMIC
        self.shape = shape
        self._domain = domain
        self._owner = owner
        self._scratch = scratch[:_READ_SIZE]
        self._whole_scratch = scratch
        self._send_room = shape.send_depth
        self._receive_room = shape.receive_depth
        self._completions = CompletionQueue()
        self._framer = Framer()
        self._requester = Requester(domain, self._framer, self._completions)
        self._responder = Responder(domain, self._framer, self._completions)
        self._deframer = Deframer(self._requester, self._responder)

        self._socket: Socket
        self.started = False
        self._extended = False
        self._may_read_pages = False
        self._ended = False
        self._failure: OSError | None = None
        self._send_error: OSError | None = None
        #: Requests are taken but not sent, until the peer has connected and MPA lets us send.
        self._awaiting_peer = False
        #: Waiting for the socket to be writable.
        self._stalled = False
        #: Whether responses filled the last batch, so that requests begin the next.
        self._requests_first = False

    def hold_until_started(self) -> None:
        """Take requests already, for a link whose TCP connection is still to come."""
        self._awaiting_peer = True

    def start(self, sock: Socket, terms: Terms) -> None:
        self._socket = sock
        self.started = True
        self._extended = terms.extended
        self._may_read_pages = terms.long_frames
        self._awaiting_peer = not terms.may_send_first
        self._framer.crc = terms.crc
        if not terms.extended:
            self.capabilities = Capability(0)
        self._requester.start(terms)
        self._responder.start(terms)
        self._deframer.start(terms)

    def post(
        self, wr_id: int, operation: Operation, signalled: bool, interim: bool = False
    ) -> None:
        self._check(operation)
        self._submit(((wr_id, operation, signalled, None),), 1)

    def encode(
        self, first_wr_id: int, operations: Sequence[Operation]
    ) -> tuple[int, Sequence[Operation]]:
        # Making each page's request only when it is posted keeps a large batch small in memory.
        return first_wr_id, operations

    def post_chain(self, chain: tuple[int, Sequence[Operation]], interim: bool = False) -> None:
        first_wr_id, operations = chain
        works: list[Work] = []
        wr_id = first_wr_id - 1
        for operation in operations:
            self._check(operation)
            if self._may_share_a_request(operation):
                here, there = operation.columns
                reads = PageReads(operation.length, operation.lkey, operation.rkey, here, there)
                for pages in reads.split():
                    wr_id += len(pages.addresses)
                    works.append((wr_id, operation, False, pages))
            else:
                for position in range(operation.count):
                    wr_id += 1
                    works.append((wr_id, operation.page(position), False, None))
        _, operation, _, data = works[-1]
        works[-1] = wr_id, operation, True, data
        self._submit(works, wr_id + 1 - first_wr_id)

    def _may_share_a_request(self, operation: Operation) -> bool:
        is_paged_read = operation.count > 1 and operation.opcode == READ
        return is_paged_read and operation.length <= LONGEST_PAGE and self._may_read_pages

    def send_inline(
        self, wr_id: int, header: bytes, payload: bytes | memoryview, signalled: bool
    ) -> None:
        length = len(header) + len(payload)
        if length > self.max_inline:
            raise RdmaError(errno.EINVAL, f"send_inline: {length} bytes exceed max_inline")
        work = wr_id, _INLINE_SEND, signalled, (header, payload)
        self._submit((work,), 1)
        # Once this returns the caller may change the payload, or release its view of it.
        waiting = self._requester.waiting
        if waiting and waiting[-1] is work:
            kept = payload[:] if _is_immutable(payload) else bytes(payload)
            waiting[-1] = wr_id, _INLINE_SEND, signalled, (header, kept)
        elif self._framer.size and isinstance(payload, memoryview):
            self._framer.renew_views(payload.obj, not _is_immutable(payload))

    def _check(self, operation: Operation) -> None:
        if operation.elements() > self.shape.elements or operation.length > wire.MAX_MESSAGE:
            raise RdmaError(errno.EINVAL, "post: too many elements or bytes; split the request")
        if not self._extended and self.started and operation.opcode not in _STANDARD:
            raise UnsupportedError(
                errno.EOPNOTSUPP, "post: a standard iWARP peer has no immediates or atomics"
            )

    def _submit(self, chain: Sequence[Work], count: int) -> None:
        if not (self.started or self._ended or self._awaiting_peer):
            raise RdmaError(errno.EINVAL, "post: the link is not established; connect it first")
        if count > self._send_room:
            raise RdmaError(errno.ENOMEM, "post: the send queue is full; poll it first")
        self._send_room -= count
        self._requester.waiting.extend(chain)
        if self._ended:
            self._requester.flush(WorkStatus.WR_FLUSH_ERR)
        elif not self._stalled:
            self.transmit()
        if self._completions.entries:
            self._owner.on_completion()

    def post_receive(self, wr_id: int, segments: tuple[Segment, ...]) -> None:
        if not self._receive_room:
            raise RdmaError(errno.ENOMEM, "post_receive: the queue is full; poll it first")
        if len(segments) > self.shape.elements:
            raise RdmaError(errno.EINVAL, "post_receive: too many elements; use fewer")
        room = 0
        for segment in segments:
            room += segment.length
        self._receive_room -= 1
        responder = self._responder
        responder.receives.append((wr_id, segments, room))
        if responder.early:
            responder.match_early()
            if not self._stalled:
                self.transmit()
        elif self._ended:
            responder.flush()
        else:
            return
        if self._completions.entries:
            self._owner.on_completion()

    def poll(self) -> Sequence[Completion]:
        completions = self._completions
        entries = completions.entries
        if not entries:
            return ()
        self._send_room += completions.send_slots
        self._receive_room += completions.receive_slots
        completions.entries = []
        completions.send_slots = completions.receive_slots = 0
        return entries

    @property
    def has_completions(self) -> bool:
        return bool(self._completions.entries)

    def arm(self) -> None:
        """Do nothing: the channel hears of every completion."""

    def poll_receives(self) -> Sequence[Completion]:
        return self.poll()

    def arm_receives(self) -> None:
        """As ``arm``."""

    def failure(self) -> OSError | None:
        return self._failure

    def receive(self) -> None:
        """Read what the socket has, up to a limit, and answer it."""
        deframer, responder = self._deframer, self._responder
        try:
            if not self._read():
                self._on_eof()
                return
        except BlockingIOError:
            pass
        except Violation as violation:
            self._terminate(violation.cause, violation.status)
            return
        except Terminated as terminated:
            reason = f"the peer ended the connection: {wire.describe(terminated.cause)}"
            self._framer.take()
            self.end(RdmaError(errno.ECONNABORTED, reason), wire.status_of(terminated.cause))
            return
        except OSError as error:
            self._on_loss(error)
            return
        if self._awaiting_peer and deframer.heard:
            self._awaiting_peer = False
        if not self._stalled and (
            responder.responses
            or self._requester.waiting
            or responder.owed >= CREDIT_LIMIT
            or responder.refusal
        ):
            self.transmit()

    def _read(self) -> bool:
        """Pass what has arrived to the deframer. Return False at the end of file."""
        deframer, budget = self._deframer, _READS_PER_TURN
        while budget > 0:
            window = deframer.window() if deframer.missing else None
            if window is None:
                scratch = self._whole_scratch if deframer.missing else self._scratch
                room, placed, count = len(scratch), 0, self._socket.recv_into(scratch)
            else:
                scratch = self._scratch[: deframer.lookahead]
                room = len(window) + len(scratch)
                count = self._socket.recvmsg_into((window, scratch))[0]
                placed = min(count, len(window))
            if placed:
                deframer.advance(placed)
            if count > placed:
                deframer.feed(scratch[: count - placed])
            if count < room:
                return count > 0
            budget -= 1 + (count - 1) // _READ_SIZE
        return True

    def _on_eof(self) -> None:
        # The kernel reports a reset only once. If a send got it, the read sees a plain end of file.
        # EPIPE is no such loss: it only says that the peer had closed.
        if self._send_error and self._send_error.errno != errno.EPIPE:
            self._on_loss(self._send_error)
            return
        self._framer.take()
        if self._deframer.between_frames:
            self.end(None)
        else:
            self.end(RdmaError(errno.ECONNRESET, "the peer disconnected in mid-message"))

    def _on_loss(self, error: OSError) -> None:
        self._framer.take()
        self.end(RdmaError(error.errno, f"the connection was lost: {error.strerror}"))

    def transmit(self) -> None:
        """Send what the socket will take, up to a limit."""
        if self._awaiting_peer or self._ended or self._send_error:
            return
        framer, responder = self._framer, self._responder
        for turn in range(_BATCHES_PER_TURN + 1):
            if not framer.size:
                try:
                    self._fill()
                except Violation as violation:
                    self._terminate(violation.cause, violation.status)
                    return
                if responder.refusal and not (responder.responses or responder.early):
                    self._terminate(responder.refusal.cause, WorkStatus.WR_FLUSH_ERR)
                    return
                if not framer.size:
                    break
            # A batch that was stalled may have had more queued behind it.
            more = framer.full or self._stalled
            if turn == _BATCHES_PER_TURN or not self._send():
                self._set_stalled(self._send_error is None)
                return
            if not self._extended:
                # As on any iWARP device, a SEND or WRITE is complete once TCP has it.
                self._requester.settle(self._requester.serial)
            if not more:
                break
        if self._stalled:
            self._set_stalled(False)

    def _fill(self) -> None:
        """Frame the next batch."""
        if self._responder.owed >= CREDIT_STEP:
            self._responder.acknowledge()
        if self._extended:
            self._fill_interleaved()
        else:
            self._fill_whole_messages()

    def _fill_interleaved(self) -> None:
        """Whichever of requests and responses filled the last batch goes second in this one.

        So neither waits for more than a batch of the other, however long its messages are.
        """
        framer, requester, responder = self._framer, self._requester, self._responder
        if self._requests_first:
            self._requests_first = False
            requester.emit(False)
        while responder.responses and not framer.full:
            finished = responder.emit()
            self._requests_first = framer.full
            if not finished:
                break
        if requester.waiting:
            requester.emit(False)

    def _fill_whole_messages(self) -> None:
        """Frame a response and a request in turn, each to its end, as siw demands."""
        framer, requester, responder = self._framer, self._requester, self._responder
        moved = True
        while moved and not framer.full:
            moved = False
            if responder.responses and not (requester.offset or self._requests_first):
                moved = responder.emit()
                if framer.full:
                    self._requests_first = moved
                    return
            elif self._requests_first:
                self._requests_first, moved = False, True
            if requester.waiting and requester.emit(bool(responder.responses)):
                moved = True

    def _send(self) -> bool:
        """Offer the framed bytes to the socket; say whether it took all."""
        framer = self._framer
        try:
            framer.drop(self._socket.sendmsg(framer.parts, (), _NO_SIGPIPE))
        except BlockingIOError:
            return False
        except OSError as error:
            # What the peer sent before it left can still be read, and reading ends the link.
            # The traceback and the context lead to frames that hold the caller's buffers.
            error.__context__ = None
            self._send_error = error.with_traceback(None)
            framer.take()
            return False
        return not framer.size

    def _set_stalled(self, stalled: bool) -> None:
        if stalled != self._stalled:
            self._stalled = stalled
            if stalled:
                self._domain.borrowers.add(self._framer)
            else:
                self._domain.borrowers.discard(self._framer)
            self._owner.want_writable(stalled)

    def _terminate(self, cause: Cause, status: WorkStatus) -> None:
        self._responder.terminate(cause)
        if cause is Cause.LOCAL_FAILURE:
            error = RdmaError(errno.ECONNABORTED, f"a request failed: {status.explanation}")
        else:
            reason = f"a message from the peer was refused: {wire.describe(cause)}"
            error = RdmaError(errno.EPROTO, reason)
        self.end(error, status)

    def disconnect(self) -> None:
        """End the connection, first telling the peer which of its requests took effect."""
        if self.started and not self._ended:
            self._responder.acknowledge()
        self.end(None)
        self.poll()

    def end(self, error: OSError | None, status: WorkStatus = WorkStatus.WR_FLUSH_ERR) -> None:
        """Fail the oldest request with ``status``, flush the rest, and let go of all memory."""
        if self._ended:
            return
        self._ended = True
        self._failure = error
        self._domain.borrowers.discard(self._framer)
        self._requester.flush(status)
        self._responder.flush()
        self._owner.on_end(error, self._framer.take())
