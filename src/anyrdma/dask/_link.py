"""Moves lists of frames: small ones on the stream, and large ones by READ."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import anyio
from anyio import BrokenResourceError, BusyResourceError, ClosedResourceError, EndOfStream
from anyio.abc import TaskGroup

from .. import Access, MemoryRegion, RdmaAttribute, RdmaError, RdmaStream
from .._util.patience import wait_for_peer
from . import _records as records
from ._records import Frame, Kind, RecordError
from ._settings import SHUTDOWN_TIMEOUT, patience
from ._shared_fabric import SharedFabric

logger = logging.getLogger("anyrdma.dask")

#: From this size on, two registrations and an answer cost less than the stream's two copies.
_ONE_SIDED = 512 << 10
#: Smaller frames are copied together, which costs less than a send for each.
_JOINED = 64 << 10
#: A peer that is not busy confirms a close within this many seconds.
_PROMPT_CLOSE = 0.1
CLOSED_HERE = "the comm was closed"

_LOST = (BrokenResourceError, ClosedResourceError, EndOfStream)


class LinkClosed(Exception):
    """Its text says why."""


_warned_of: set[int | None] = set()


def _warn_of_fallback(error: RdmaError) -> None:
    if error.errno not in _warned_of:
        _warned_of.add(error.errno)
        logger.warning("some large frames are being copied through the stream: %s", error)


class Link:
    """A task of its own reads one message ahead, so that a sender's memory is unpinned soon.

    That task never waits to send. If both ends did, each could be waiting for the other to read.
    """

    def __init__(
        self, shared: SharedFabric, stream: RdmaStream, allocate: Callable[[int], memoryview]
    ) -> None:
        self._shared = shared
        self._stream = stream
        self._connection = stream.extra(RdmaAttribute.connection)
        self._allocate = allocate
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[list[memoryview]] = deque()
        #: A message that is waiting for a REST record, and the frames which that will fill.
        self._incomplete: tuple[list[memoryview], list[int]] | None = None
        self._awaits_answer = False
        self._answer: tuple[int, ...] = ()
        self._message_lock, self._record_lock = asyncio.Lock(), asyncio.Lock()
        self._changed = asyncio.Event()
        self._may_read = asyncio.Event()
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
        self._may_read.set()
        return self._inbox.popleft()

    def _refuse_if_closing(self) -> None:
        if self._closing:
            raise LinkClosed(CLOSED_HERE)

    async def _wait(self) -> None:
        if self._ended is not None:
            raise LinkClosed(self._ended)
        self._changed.clear()
        await self._changed.wait()

    async def send(self, views: Sequence[memoryview]) -> None:
        """Return once the frames' memory is no longer needed."""
        self._refuse_if_closing()
        async with self._message_lock:
            if self._ended is not None:
                raise LinkClosed(self._ended)
            try:
                unread = await self._offer(views)
                if unread:
                    await self._send_record(records.encode_rest(), [views[i] for i in unread])
            except _LOST as error:
                raise LinkClosed(self._ended or _describe(error)) from error

    async def _offer(self, views: Sequence[memoryview]) -> tuple[int, ...]:
        """Send a message, and return which of the offered frames the peer did not READ."""
        regions: dict[int, MemoryRegion] = {}
        try:
            frames = [Frame(len(view)) for view in views]
            for index, view in enumerate(views):
                if len(view) >= _ONE_SIDED and (region := await self._register(view)):
                    regions[index] = region
                    frames[index] = Frame(len(view), region.remote)
            if regions:
                self._awaits_answer = True
                self._may_read.set()
            inline = [view for index, view in enumerate(views) if index not in regions]
            await self._send_record(records.encode_message(frames), inline)
            if not regions:
                return ()
            while self._awaits_answer:
                await self._wait()
            if not regions.keys() >= set(self._answer):
                self.abort()
                raise LinkClosed("the peer asked for a frame that was not offered")
            return self._answer
        finally:
            # If this is interrupted the link is aborted, and its connection closes the others.
            for region in regions.values():
                await region.aclose()

    async def _register(self, view: memoryview) -> MemoryRegion | None:
        try:
            return await self._connection.register(view.toreadonly(), Access.REMOTE_READ)
        except RdmaError as error:
            _warn_of_fallback(error)
            return None

    async def _send_record(self, head: bytes, views: Iterable[memoryview] = ()) -> None:
        async with self._record_lock:
            pending = bytearray(head)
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
            with self._running:
                async with anyio.create_task_group() as tasks:
                    reason = await self._read(tasks)
                    tasks.cancel_scope.cancel()
            self._end(reason)
            # The close is graceful even after abort(), since Dask counts on what it has written to
            # arrive, as with TCP.
            await self._flush()
            await self._stream.aclose()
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
                logger.warning("gave up on %r, which has not taken the last messages", self._stream)
                await anyio.aclose_forcefully(self._stream)
        except asyncio.CancelledError:
            with anyio.move_on_after(SHUTDOWN_TIMEOUT):
                await self._stream.aclose()
            raise
        finally:
            self._shared.flushing.discard(self._task)

    async def _read(self, tasks: TaskGroup) -> str:
        try:
            while True:
                # Reading cannot pause while an answer is due, since messages may precede it.
                while self._inbox and not self._awaits_answer:
                    self._may_read.clear()
                    await self._may_read.wait()
                await self._read_record(tasks)
                self._changed.set()
        except _LOST as error:
            return _describe(error)
        except (RecordError, MemoryError) as error:
            logger.warning("closing %r: %s", self._stream, error)
            return str(error)

    async def _read_record(self, tasks: TaskGroup) -> None:
        header = await self._receive_exactly(records.HEADER.size)
        kind, count, size = records.decode_header(header)
        table = await self._receive_exactly(size)
        if kind is Kind.MESSAGE and self._incomplete is None:
            await self._read_message(records.decode_message(count, table), tasks)
        elif kind is Kind.ANSWER and self._awaits_answer:
            self._answer, self._awaits_answer = records.decode_answer(count, table), False
        elif kind is Kind.REST and self._incomplete is not None:
            (buffers, unread), self._incomplete = self._incomplete, None
            for index in unread:
                await self._fill(buffers[index])
            self._deliver(buffers)
        else:
            raise RecordError(f"the peer sent a {kind.name} record out of turn")

    async def _read_message(self, frames: list[Frame], tasks: TaskGroup) -> None:
        buffers = [self._allocate(frame.length) for frame in frames]
        offers, unread = [], []
        for index, (_, remote) in enumerate(frames):
            if remote is None:
                await self._fill(buffers[index])
            else:
                offers.append((index, remote))
        for index, remote in offers:
            try:
                await self._connection.read_into(buffers[index], remote)
            except BrokenResourceError:
                raise
            except RdmaError as error:
                _warn_of_fallback(error)
                unread.append(index)
        if offers:
            tasks.start_soon(self._send_answer, unread)
        if unread:
            self._incomplete = buffers, unread
        else:
            self._deliver(buffers)

    def _deliver(self, buffers: list[memoryview]) -> None:
        # The reader runs on for a moment after abort(), and must not make the link look open.
        if self._ended is None and not self._closing:
            self._inbox.append(buffers)

    async def _send_answer(self, unread: list[int]) -> None:
        with suppress(*_LOST):  # The reader reports that.
            await self._send_record(records.encode_answer(unread))

    async def _receive_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            data += await self._stream.receive(size - len(data))
        return bytes(data)

    async def _fill(self, buffer: memoryview) -> None:
        while buffer:
            buffer = buffer[await self._stream.receive_into(buffer) :]

    def _end(self, reason: str) -> None:
        if self._ended is None:
            self._ended = reason
        self._changed.set()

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
        self._changed.set()
        self._may_read.set()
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
