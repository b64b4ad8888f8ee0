"""Asynchronous events: what a device has to say outside of completions.

A context is shared across the process, and the kernel gives each event to one reader. So whoever
reads hands the event to every open channel of that context. Each is acknowledged at once, because
destroying the object that it concerns waits for that without a timeout.

A thread watches the context's descriptor while any channel is open. If each channel watched it
instead, Linux's cap on paths through nested epolls would allow a process only 100 fabrics.
"""

from __future__ import annotations

import enum
import errno
import os
import select
import socket
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from .completion_queue import CompletionQueue
from .context import Context
from .failures import failed
from .library import load
from .queue_pair import QueuePair
from .receiving import SharedReceiveQueue
from .resource import Resource, _live

_NETLINK_KOBJECT_UEVENT = 15
_KERNEL_GROUP = 1


class AsyncEventType(enum.IntEnum):
    """``enum ibv_event_type``."""

    #: A completion queue overflowed or failed, and is of no more use.
    CQ_ERR = 0
    #: A queue pair failed in a way that no completion could report.
    QP_FATAL = 1
    #: The peer made an invalid request, and the queue pair is in error.
    QP_REQ_ERR = 2
    #: The peer broke a region's key, bounds or rights, and the queue pair is in error.
    QP_ACCESS_ERR = 3
    #: Data came before the last CM message. See :meth:`CmId.notify_established`.
    COMM_EST = 4
    #: A queue pair in SQD has finished the sends that it had begun.
    SQ_DRAINED = 5
    #: A connection has moved to its alternate path.
    PATH_MIG = 6
    #: A connection could not move to its alternate path.
    PATH_MIG_ERR = 7
    #: The device failed or was removed.
    DEVICE_FATAL = 8
    #: A port came up.
    PORT_ACTIVE = 9
    #: A port went down.
    PORT_ERR = 10
    #: A port has a new LID.
    LID_CHANGE = 11
    #: A port's table of partition keys changed.
    PKEY_CHANGE = 12
    #: A port has a new subnet manager.
    SM_CHANGE = 13
    #: A shared receive queue failed.
    SRQ_ERR = 14
    #: Fewer receives remain than :meth:`SharedReceiveQueue.set_limit` asked for.
    SRQ_LIMIT_REACHED = 15
    #: A queue pair in error will take no more receives from its shared queue.
    QP_LAST_WQE_REACHED = 16
    #: The subnet manager asks a port's clients to register again.
    CLIENT_REREGISTER = 17
    #: A port's GID table changed.
    GID_CHANGE = 18
    #: A work queue failed. anyrdma makes none.
    WQ_FATAL = 19


_TYPES = {member.value: member for member in AsyncEventType}
_PORT_EVENTS = frozenset(
    {
        AsyncEventType.PORT_ACTIVE,
        AsyncEventType.PORT_ERR,
        AsyncEventType.LID_CHANGE,
        AsyncEventType.PKEY_CHANGE,
        AsyncEventType.SM_CHANGE,
        AsyncEventType.CLIENT_REREGISTER,
        AsyncEventType.GID_CHANGE,
    }
)


@dataclass(frozen=True, slots=True)
class AsyncEvent:
    """News of a device, a port or a queue. It has been acknowledged."""

    #: What happened.
    type: AsyncEventType
    #: The port's number, with the events of a port.
    port: int | None = None
    #: The queue pair, completion queue or shared receive queue, if it is an open one of anyrdma's.
    source: QueuePair | CompletionQueue | SharedReceiveQueue | None = None


# Guards the readers, and the events that wait in their channels.
_lock = threading.Lock()
_readers: dict[Context, _Reader] = {}


class AsyncEventChannel(Resource):
    """Receives every event of a device from now on, whoever else listens."""

    def __init__(self, context: Context) -> None:
        #: The device.
        self.context = context
        self._events: list[AsyncEvent] = []
        with self._creating(), ExitStack() as undo, _lock:
            try:
                self._fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
                undo.callback(os.close, self._fd)
                self._reader = _readers[context] = _readers.get(context) or _Reader(context)
            except (OSError, RuntimeError) as error:
                code = getattr(error, "errno", errno.EAGAIN)
                raise failed(f"watching the events of {context.name}", code) from error
            # Drain earlier events, such as a port going down and up again, so that this channel
            # does not report them.
            self._reader.read()
            self._reader.channels.add(self)
            if self._reader.failure:
                os.eventfd_write(self._fd, 1)
            undo.pop_all()

    def fileno(self) -> int:
        """Return a descriptor that is readable while :meth:`get_events` has something to report."""
        self._check_open()
        return self._fd

    def get_events(self) -> list[AsyncEvent]:
        """Remove and return the events that have arrived. Never blocks.

        :raises RdmaError: with ``errno.EIO``, after the last event of a device that was removed
        """
        self._check_open()
        with _lock:
            self._reader.read()
            events, self._events = self._events, []
            failure = self._reader.failure
            if events and not failure:
                os.eventfd_read(self._fd)
        if failure and not events:
            raise failed(f"ibv_get_async_event on {self.context.name}", failure)
        return events

    def peek(self) -> list[AsyncEvent]:
        """Return the events that have arrived, and leave them for :meth:`get_events`."""
        self._check_open()
        with _lock:
            self._reader.read()
            return self._events.copy()

    def _destroy(self) -> None:
        with _lock:
            self._reader.channels.remove(self)
            last = not self._reader.channels
            if last:
                del _readers[self.context]
                self._reader.stopped = True
        os.close(self._fd)
        if last:
            self._reader.join()


class _Reader:
    """Reads one context's events for all its channels."""

    def __init__(self, context: Context) -> None:
        self.channels: set[AsyncEventChannel] = set()
        #: The errno that ended reading.
        self.failure = 0
        self.stopped = False
        self._pointer = context._pointer
        self._raw = load().ffi.new("struct ibv_async_event *")
        os.set_blocking(self._pointer.async_fd, False)
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._node: bytes = load().ffi.string(self._pointer.device.dev_name)
        self._uevents = _subscribe_to_uevents()
        self._thread = threading.Thread(
            target=self._watch, name=f"anyrdma-events-{context.name}", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError:
            self._release()
            raise

    def read(self) -> None:
        """Hand out what the kernel has. The caller holds the lock."""
        ffi, verbs, _ = load()
        while not self.failure:
            if not verbs.ibv_get_async_event(self._pointer, self._raw):
                try:
                    event = _copy(self._raw)
                finally:
                    verbs.ibv_ack_async_event(self._raw)
                if event is None:
                    continue
                for channel in self.channels:
                    channel._events.append(event)
            elif ffi.errno in (errno.EAGAIN, errno.EINTR):
                return
            else:
                self.failure = ffi.errno or errno.EIO
            self._wake_channels()

    def join(self) -> None:
        os.eventfd_write(self._stop, 1)
        # The thread ends as soon as it wakes. Tools that watch event loops would refuse
        # Thread.join, since they cannot know that.
        while self._thread.is_alive():
            select.select((), (), (), 50e-6)
        self._release()

    def _release(self) -> None:
        os.close(self._stop)
        if self._uevents is not None:
            self._uevents.close()

    def _wake_channels(self) -> None:
        for channel in self.channels:
            os.eventfd_write(channel._fd, 1)

    def _watch(self) -> None:
        poller = select.poll()
        poller.register(self._pointer.async_fd, select.POLLIN)
        poller.register(self._stop, select.POLLIN)
        if (uevents := self._uevents) is not None:
            poller.register(uevents, select.POLLIN)
        while True:
            poller.poll()
            with _lock:
                # A removed device's descriptor stays ready for ever.
                if self.stopped or self.failure:
                    return
                self.read()
                if uevents is not None and _announces_removal(uevents, self._node):
                    self.failure = errno.EIO
                    self._wake_channels()


def _copy(raw: Any) -> AsyncEvent | None:
    kind = _TYPES.get(raw.event_type)
    if kind is None:
        return None
    if kind in _PORT_EVENTS:
        return AsyncEvent(kind, port=raw.element.port_num)
    if kind is AsyncEventType.DEVICE_FATAL:
        return AsyncEvent(kind)
    # The source is found before the event is acknowledged, since afterwards it can be destroyed and
    # its address reused. Events are rare enough for a linear search.
    pointer = raw.element.qp
    for candidate in _live.copy():
        if not isinstance(candidate, QueuePair | CompletionQueue | SharedReceiveQueue):
            continue
        # An object that another thread is still making has no pointer yet.
        if getattr(candidate, "_pointer", None) == pointer and not candidate.closed:
            return AsyncEvent(kind, source=candidate)
    return AsyncEvent(kind)


def _subscribe_to_uevents() -> socket.socket | None:
    """Return a socket that receives uevents, or ``None`` where a sandbox forbids that.

    They are how we hear that a device node has gone. A driver that cannot take its contexts back,
    as rxe and siw cannot, raises no event when its device is deleted. Nor need RDMA CM: the
    deletion may stall before its turn, until every context is closed.
    """
    kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
    try:
        uevents = socket.socket(socket.AF_NETLINK, kind, _NETLINK_KOBJECT_UEVENT)
    except OSError:
        return None
    try:
        uevents.bind((0, _KERNEL_GROUP))
    except OSError:
        uevents.close()
        return None
    return uevents


def _announces_removal(uevents: socket.socket, node: bytes) -> bool:
    """Read one uevent, if there is one, and say whether it removes this ``uverbs`` node."""
    try:
        summary = uevents.recv(8192).partition(b"\0")[0]
    except OSError:
        # There is none, or a burst has overflowed the socket.
        return False
    return summary.startswith(b"remove@") and summary.endswith(b"/infiniband_verbs/" + node)
