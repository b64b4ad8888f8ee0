"""Carries Dask's messages, which are lists of frames, on a stream. See docs/dask.md.

A large frame is *offered*: its key is sent in place of its bytes, and the peer READs it on the
stream's own connection. A transfer agent would need further ports and connections for that, and
would let all its peers use the key.
"""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from enum import IntEnum
from struct import Struct, pack, unpack

import anyio
from anyio import BrokenResourceError, BusyResourceError, ClosedResourceError, EndOfStream
from anyio.abc import TaskGroup
from distributed.protocol.utils import host_array

from .. import Access, RdmaAttribute, RdmaError, RdmaStream, RemoteMemoryRegion
from .._util.patience import wait_for_peer
from .._util.signals import Signal
from ._shared_fabric import SHUTDOWN_TIMEOUT, SharedFabric, patience

logger = logging.getLogger("anyrdma.dask")

HEADER = Struct(">2sBBI")
_MAGIC, _VERSION = b"DK", 2
#: This bit is set in the length of a frame that is offered.
_OFFERED = 1 << 63
#: This is far more than Dask sends, and bounds the table of lengths.
_MOST_FRAMES = 1 << 24

#: From this size on, two registrations and an answer cost less than the stream's two copies.
_ONE_SIDED = 512 << 10
#: Smaller frames are copied together, which costs less than a send for each.
_JOINED = 64 << 10
#: A peer that is not busy confirms a close within this many seconds.
_PROMPT_CLOSE = 0.1
CLOSED_HERE = "the comm was closed"

_LOST = (BrokenResourceError, ClosedResourceError, EndOfStream)


class Closed(Exception):
    """The comm has closed, and the text says why."""


class RecordError(Exception):
    """The peer does not follow the protocol, or sent a frame for which there is no room."""


class Kind(IntEnum):
    MESSAGE = 1
    #: The receiver has read the offered frames.
    DONE = 2
    #: The receiver could not read them, and wants the whole message again without offers.
    RESEND = 3


def encode_head(kind: Kind, lengths: Sequence[int] = ()) -> bytes:
    return HEADER.pack(_MAGIC, _VERSION, kind, len(lengths)) + pack(f">{len(lengths)}Q", *lengths)


def decode_header(data: bytes) -> tuple[Kind, int]:
    """Return a record's kind, and how many frames it has."""
    magic, version, kind, count = HEADER.unpack(data)
    if magic != _MAGIC:
        raise RecordError("the peer is not a Dask comm")
    if version != _VERSION:
        raise RecordError(
            f"the peer speaks version {version} of Dask's comms, and this side {_VERSION}; "
            f"upgrade anyrdma to the same release on both"
        )
    if kind not in list(Kind) or count > (_MOST_FRAMES if kind == Kind.MESSAGE else 0):
        raise RecordError(f"the peer sent a record of kind {kind} with {count} frames")
    return Kind(kind), count


def _allocate(length: int) -> memoryview:
    try:
        return host_array(length)
    except (MemoryError, ValueError) as error:
        raise RecordError(f"no room for a frame of {length} bytes") from error


_warned_of: set[int | None] = set()


def _warn_of_fallback(error: RdmaError) -> None:
    if error.errno not in _warned_of:
        _warned_of.add(error.errno)
        logger.warning("some large frames are being copied through the stream: %s", error)


class FrameStream:
    """A task of its own reads one message ahead, so that a sender's memory is unpinned soon.

    That task never waits to send. If both ends did, each could be waiting for the other to read.
    """

    def __init__(self, shared: SharedFabric, stream: RdmaStream) -> None:
        self._shared = shared
        self._stream = stream
        self._connection = stream.extra(RdmaAttribute.connection)
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[list[memoryview]] = deque()
        #: The peer's answer to the latest offer. It is ``None`` while one is due.
        self._answer: Kind | None = Kind.DONE
        # A message holds the first lock until it is answered. Our own answers to the peer go out
        # meanwhile, so they take only the second, which keeps records from being interleaved.
        self._message_lock, self._record_lock = asyncio.Lock(), asyncio.Lock()
        self._changes = Signal()
        #: Why nothing more can be sent, or will arrive.
        self._ended: str | None = None
        #: Whether only the sends that have begun keep it open.
        self._closing = False
        self._running = anyio.CancelScope()
        self._task = shared.spawn(self._run(), "comm")

    @property
    def closed(self) -> bool:
        return self._closing or (self._ended is not None and not self._inbox)

    async def receive(self) -> list[memoryview]:
        while not self._inbox:
            self._refuse_if_closing()
            await self._wait()
        self._changes.notify()
        return self._inbox.popleft()

    def _refuse_if_closing(self) -> None:
        if self._closing:
            raise Closed(CLOSED_HERE)

    async def _wait(self) -> None:
        if self._ended is not None:
            raise Closed(self._ended)
        await self._changes.wait()

    async def send(self, views: Sequence[memoryview]) -> None:
        """Return once the frames' memory is no longer needed."""
        self._refuse_if_closing()
        async with self._message_lock:
            if self._ended is not None:
                raise Closed(self._ended)
            try:
                if not await self._offer(views):
                    await self._send_record(Kind.MESSAGE, [len(view) for view in views], views)
            except _LOST as error:
                raise Closed(self._ended or _describe(error)) from error

    async def _offer(self, views: Sequence[memoryview]) -> bool:
        """Try to send a message whose large frames go by READ, and say whether it has arrived."""
        if all(len(view) < _ONE_SIDED for view in views):
            return False
        lengths = [len(view) for view in views]
        parts: list[memoryview | bytes] = list(views)
        async with AsyncExitStack() as regions:
            for index, view in enumerate(views):
                if len(view) >= _ONE_SIDED:
                    try:
                        region = await self._connection.register(
                            view.toreadonly(), Access.REMOTE_READ
                        )
                    except RdmaError as error:
                        _warn_of_fallback(error)
                        return False
                    regions.push_async_callback(region.aclose)
                    lengths[index] |= _OFFERED
                    parts[index] = region.remote.to_bytes()
            self._answer = None
            self._changes.notify()
            await self._send_record(Kind.MESSAGE, lengths, parts)
            while self._answer is None:
                await self._wait()
        return self._answer is Kind.DONE

    async def _send_record(
        self, kind: Kind, lengths: Sequence[int] = (), views: Sequence[memoryview | bytes] = ()
    ) -> None:
        async with self._record_lock:
            pending = bytearray(encode_head(kind, lengths))
            for view in views:
                if len(view) < _JOINED:
                    pending += view
                if pending and max(len(view), len(pending)) >= _JOINED:
                    await self._stream.send(pending)
                    pending = bytearray()
                if len(view) >= _JOINED:
                    await self._stream.send(view)
            if pending:
                await self._stream.send(pending)

    async def _run(self) -> None:
        reason = "the event loop is shutting down"
        try:
            # The close is graceful even after abort(), and at the loop's end, since Dask counts on
            # what it has written to arrive, as with TCP.
            try:
                with self._running:
                    async with anyio.create_task_group() as tasks:
                        reason = await self._read(tasks)
                        tasks.cancel_scope.cancel()
            except asyncio.CancelledError:
                self._end(reason)
                await self._close_at_shutdown()
                raise
            self._end(reason)
            await self._flush()
            await self._stream.aclose()
        except BrokenResourceError as error:
            logger.warning("a comm was closed, but %s", error)
        finally:
            self._end(reason)
            await anyio.aclose_forcefully(self._stream)

    async def _flush(self) -> None:
        """Wait for a busy peer to take what is still here, even if our event loop is ending.

        The stream's own close would do the first, but it aborts when it is cancelled.
        """
        self._shared.flushing.add(self._task)
        try:
            # The stream is busy if abort() came in the middle of a message, which is lost anyway.
            with anyio.move_on_after(patience()) as waiting, suppress(BusyResourceError):
                await self._stream.flush()
            if waiting.cancelled_caught:
                self._warn_of_loss()
                await anyio.aclose_forcefully(self._stream)
        except asyncio.CancelledError:
            await self._close_at_shutdown()
            raise
        finally:
            self._shared.flushing.discard(self._task)

    async def _close_at_shutdown(self) -> None:
        with anyio.move_on_after(SHUTDOWN_TIMEOUT) as waiting:
            await self._stream.aclose()
        if waiting.cancelled_caught:
            self._warn_of_loss()

    def _warn_of_loss(self) -> None:
        logger.warning("gave up on %r, which has not taken the last messages", self._stream)

    async def _read(self, tasks: TaskGroup) -> str:
        try:
            while True:
                # Reading cannot pause while an answer is due, since messages may precede it.
                while self._inbox and self._answer is not None:
                    await self._changes.wait()
                kind, count = decode_header(await self._receive_exactly(HEADER.size))
                if kind is Kind.MESSAGE:
                    await self._read_message(count, tasks)
                elif self._answer is None:
                    self._answer = kind
                else:
                    raise RecordError(f"the peer sent a {kind.name} record out of turn")
                self._changes.notify()
        except _LOST as error:
            return _describe(error)
        except (RecordError, MemoryError) as error:
            logger.warning("closing %r: %s", self._stream, error)
            return str(error)

    async def _read_message(self, count: int, tasks: TaskGroup) -> None:
        frames, offers = [], []
        for length in unpack(f">{count}Q", await self._receive_exactly(8 * count)):
            frames.append(frame := _allocate(length & ~_OFFERED))
            if length & _OFFERED:
                offers.append((frame, await self._receive_remote(len(frame))))
            else:
                while frame:
                    frame = frame[await self._stream.receive_into(frame) :]
        try:
            for frame, remote in offers:
                await self._connection.read_into(frame, remote)
        except BrokenResourceError:
            raise
        except RdmaError as error:
            _warn_of_fallback(error)
            tasks.start_soon(self._send_answer, Kind.RESEND)
            return
        if offers:
            tasks.start_soon(self._send_answer, Kind.DONE)
        # This task runs on for a moment after abort(), and must not make the comm look open.
        if self._ended is None and not self._closing:
            self._inbox.append(frames)

    async def _send_answer(self, kind: Kind) -> None:
        with suppress(*_LOST):  # The reader reports that.
            await self._send_record(kind)

    async def _receive_remote(self, length: int) -> RemoteMemoryRegion:
        data = await self._receive_exactly(RemoteMemoryRegion.SIZE)
        try:
            remote = RemoteMemoryRegion.from_bytes(data)
        except ValueError as error:
            raise RecordError(str(error)) from error
        if remote.length != length:
            raise RecordError("an offered frame and its region differ in length")
        return remote

    async def _receive_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            data += await self._stream.receive(size - len(data))
        return bytes(data)

    def _end(self, reason: str) -> None:
        if self._ended is None:
            self._ended = reason
        self._changes.notify()

    def abort(self) -> None:
        """This may be called from any thread, and from a finalizer."""
        if self._ended is None:
            self._ended = CLOSED_HERE
        self._inbox.clear()
        with suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(self._running.cancel)

    async def aclose(self) -> None:
        """Close. For a busy peer, that goes on in the background."""
        if not self._closing and not self._task.done():
            self._shared.spawn(self._close_after_sends(), "comm closing")
        self._closing = True
        self._inbox.clear()
        self._changes.notify()
        task = self._task
        await wait_for_peer(None, _PROMPT_CLOSE, task.done, lambda: asyncio.wait([task]), steps=20)

    async def _close_after_sends(self) -> None:
        try:
            with anyio.move_on_after(patience()):
                async with self._message_lock, self._record_lock:
                    pass
        finally:
            self.abort()


def _describe(error: Exception) -> str:
    return "the peer closed the comm" if isinstance(error, EndOfStream) else str(error)
