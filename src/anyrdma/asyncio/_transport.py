"""An ``asyncio.Transport`` on a stream."""

from __future__ import annotations

import asyncio
import errno
import logging
from asyncio import _get_running_loop, constants, transports
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from typing import Any

import anyio
from anyio import BrokenResourceError, BusyResourceError, ClosedResourceError, WouldBlock
from anyio.abc import SocketAttribute

from .. import Fabric, Options, RdmaAttribute, RdmaStream
from .._background import stop
from .._util.fields import plain
from ._sockets import SocketView, fabric_closed, os_errors
from ._tasks import as_if_running, linger, spawn
from ._tls import Session, Tls

_Data = bytes | bytearray | memoryview

logger = logging.getLogger("anyrdma.asyncio")

#: In seconds: how long bytes that a kernel would go on sending can hold up an abort.
_ABORT_TIMEOUT = 1.0
#: In seconds. If a loop still runs this long after the program's end, its readers get an error.
_HIDING = 5.0
#: Closing looks for progress this often in one timeout, so that a stall of our own costs only one.
_LOOKS = 8
_HIGH_WATER = 64 * 1024
_LARGEST_READ = 256 * 1024
#: Up to this size, copying writes together costs less than a message for each.
_LARGEST_JOIN = 64 * 1024
#: These leave the data to the sending task, which waits for room or reports the failure.
_NOT_SENT = (WouldBlock, BusyResourceError, BrokenResourceError, ClosedResourceError, OSError)


class Transport(transports._FlowControlMixin):
    """A transport that is served by two tasks.

    One receives, and calls the protocol directly. The other, :meth:`run`, sends what
    :meth:`write` could not send at once, and calls ``connection_made`` and ``connection_lost``.
    """

    # With these and the base class, asyncio's own ``loop.sendfile`` and ``loop.start_tls`` work.
    _sendfile_compatible = constants._SendfileMode.FALLBACK
    _start_tls_compatible = True

    _protocol: Any

    def __init__(self, stream: RdmaStream, options: Options | None) -> None:
        self._loop = asyncio.get_running_loop()
        super().__init__(loop=self._loop)
        self._socket = SocketView(stream)
        self._info: dict[str, Any] = {
            "socket": self._socket,
            "peername": stream.extra(SocketAttribute.remote_address),
            "sockname": stream.extra(SocketAttribute.local_address),
            "rdma_provider": stream.extra(RdmaAttribute.provider),
            "rdma_device": stream.extra(RdmaAttribute.device),
            "rdma_connection": stream.extra(RdmaAttribute.connection),
        }
        self._raw = stream
        self._tls: Session | None = None
        self._close_timeout = (options or Options()).close_timeout

        #: Why data that was written before ``close`` may not have arrived.
        self._loss: str | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._reader: asyncio.Task[None] | None = None
        #: Received, but not yet given to the protocol.
        self._held: bytes | memoryview = b""
        self._reading = asyncio.Event()
        self._reading.set()

        self._unsent: deque[bytes | memoryview] = deque()
        self._unsent_size = 0
        #: Whether anything has been written since the protocol was last given data.
        self._replied = False
        self._low, self._high = _HIGH_WATER // 4, _HIGH_WATER
        self._protocol_paused = False
        self._eof_written = False
        self._has_written_to_closed_peer = False
        #: Tells ``run`` that there may be something to do.
        self._wake = asyncio.Event()
        #: What ``start_tls`` has asked for, and where the outcome goes.
        self._upgrade: tuple[Tls, asyncio.Future[None]] | None = None
        self._written_in_upgrade: list[bytes] = []

        self._closing = False
        #: Whether the loop's end has closed it, which the program cannot know.
        self._is_closed_by_exit = False
        #: While this runs, the protocol hears of that only if the program uses the transport.
        self._hiding: asyncio.TimerHandle | None = None
        #: Whether it has been aborted or has failed.
        self._aborted = False
        #: Whether the peer is to see a reset, and not an end of file.
        self._resets = False
        #: Whether the protocol has been told of the end, which the stream may briefly outlast.
        self._lost = False
        self._abort_scope = anyio.CancelScope()
        self._error: BaseException | None = None
        self._ended = asyncio.Event()

    def __repr__(self) -> str:
        return f"<anyrdma transport on {self._raw!r}>"

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._info.get(name, default)

    def get_protocol(self) -> asyncio.BaseProtocol:
        protocol: asyncio.BaseProtocol = self._protocol
        return protocol

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = protocol

    # The life of a connection

    async def prepare(self, factory: Callable[[], asyncio.BaseProtocol], tls: Tls | None) -> None:
        """Do what comes before :meth:`run`. If that fails, the stream is closed."""
        try:
            if tls is not None:
                await self._secure(tls)
            self._protocol = factory()
        except BaseException:
            await anyio.aclose_forcefully(self._raw)
            raise

    async def run(
        self, fabric: Fabric | None, release: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Serve the connection to its end. ``release`` comes just before ``connection_lost``."""
        task = asyncio.current_task()
        assert task is not None
        linger(task, self._close_at_exit)
        with (
            fabric.closing_first(self._drain_and_close, self._abort_with_fabric)
            if fabric
            else nullcontext()
        ):
            await self._run(release)

    async def _run(self, release: Callable[[], Awaitable[None]] | None) -> None:
        try:
            with self._abort_scope, os_errors():
                self._call("connection_made", self)
                self._reader = spawn(self._read(), "transport reader")
                await self._write()
                await self._stop_reader()
                if self._resets:
                    await self._raw.flush()
                else:
                    await self._close_gracefully()
        except Exception as error:
            self._fail(error)
        except asyncio.CancelledError:
            self._fail(ConnectionAbortedError("the event loop is shutting down"))
            raise
        finally:
            try:
                await anyio.aclose_forcefully(self._raw)
                await self._stop_reader()
                if release is not None:
                    await release()
            finally:
                self._end()

    async def _close_gracefully(self) -> None:
        try:
            if self._tls is not None:
                await self._tls.shut_down()
        except TimeoutError:
            # A peer that is too busy to end the session may yet take the data.
            await self._close_stream()
            raise
        await self._close_stream()

    async def _close_stream(self) -> None:
        try:
            await self._raw.aclose()
        except BrokenResourceError as error:
            self._loss = str(error)
            raise

    def _end(self) -> None:
        self._ended.set()
        if self._watchdog is not None:
            self._watchdog.cancel()
        self._socket._close()
        if self._upgrade is not None:
            _, outcome = self._upgrade
            if not outcome.done():
                error = self._error or ConnectionAbortedError("the transport was closed")
                outcome.set_exception(error)
        self._lose()

    def _reveal_end(self, error: Exception | None = None) -> None:
        if self._hiding is not None:
            self._hiding.cancel()
            self._hiding, self._error = None, self._error or error
            if self._ended.is_set() and not self._loop.is_closed():
                self._loop.call_soon(self._lose)

    def _lose(self) -> None:
        if self._hiding is not None:
            return
        if not self._lost:
            self._lost = True
            self._call("connection_lost", self._error)
        # The protocol refers to the transport too, and so does the error's traceback.
        self._protocol = self._error = None

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._protocol, method)(*arguments)
        except (Exception, asyncio.CancelledError) as error:
            self._report_protocol_error(method, error)

    def _report_protocol_error(self, method: str, error: BaseException) -> None:
        self._loop.call_exception_handler(
            {
                "message": f"Fatal error: protocol.{method}() call failed.",
                "exception": error,
                "transport": self,
                "protocol": self._protocol,
            }
        )
        self._fail(error)

    def is_closing(self) -> bool:
        return self._closing

    def close(self) -> None:
        self._reveal_end()
        if not (self._closing or self._ended.is_set() or self._loop.is_closed()):
            self._watch_progress(-1, _LOOKS)
            self._reading.set()
        self._closing = True
        self._wake.set()

    def _watch_progress(self, sent_before: int, looks_left: int) -> None:
        """Give up on a peer that takes nothing of what is left to send for ``close_timeout``."""
        if not self._unsent_size:
            return
        sent = self._raw.statistics().bytes_sent
        looks_left = looks_left - 1 if sent == sent_before else _LOOKS
        if looks_left:
            delay = self._close_timeout / _LOOKS
            self._watchdog = self._loop.call_later(delay, self._watch_progress, sent, looks_left)
        else:
            reason = f"the peer took nothing for Options.close_timeout ({self._close_timeout:g} s)"
            self._fail(TimeoutError(errno.ETIMEDOUT, reason))

    def _close_at_exit(self, is_exiting: bool) -> None:
        # While ``drain`` would wait, the program knows that not all of its data has been taken.
        if self._protocol_paused and not self._closing:
            self._fail(ConnectionAbortedError("the event loop is shutting down"))
        self._is_closed_by_exit = not self._closing
        self.close()
        if is_exiting and self._is_closed_by_exit:
            # A reader would take this close for the end of the peer's data. A kernel wakes none.
            error = ConnectionAbortedError("the program is ending")
            self._hiding = self._loop.call_later(_HIDING, self._reveal_end, error)

    def abort(self) -> None:
        self._reveal_end()
        if self._protocol_paused or self._upgrade is not None or not self._close_timeout:
            self._fail(None)
        elif not (self._aborted or self._ended.is_set()):
            # What ``drain`` would not wait for is as good as sent, as if a kernel had it.
            self._aborted = True
            # After a close or an end of file there is nothing left to cut short.
            like_tcp = getattr(self._loop, "_abort_sends_eof", False)
            self._resets = not (self._closing or self._eof_written or like_tcp)
            self.close()
            self._loop.call_soon(self._lose)
            self._end_within(self._close_timeout)
            if self._resets:
                self._end_within(_ABORT_TIMEOUT)

    def _end_within(self, seconds: float) -> None:
        scope = self._abort_scope
        with as_if_running(self._loop):
            scope.deadline = min(scope.deadline, self._loop.time() + seconds)

    def _force_close(self, error: BaseException | None) -> None:
        """Abort, for asyncio's own TLS protocol."""
        if error is None:
            self.abort()
        else:
            self._fail(error)

    def _fail(self, error: BaseException | None) -> None:
        if self._ended.is_set():
            return
        if not self._aborted:
            self._error = error
            if self._closing and self._unsent_size and error is not None:
                # A program seldom waits for a transport that it has closed.
                logger.warning("%r dropped up to %d bytes: %s", self, self._unsent_size, error)
                self._loss = None if isinstance(error, BrokenPipeError) else str(error)
        self._aborted = self._resets = self._closing = True
        self._unsent.clear()
        self._unsent_size = 0
        with as_if_running(self._loop):
            self._abort_scope.cancel()

    async def _drain_and_close(self) -> None:
        self.close()
        await self._ended.wait()
        if self._loss is not None:
            raise BrokenResourceError(f"a transport could not send all its data: {self._loss}")

    def _abort_with_fabric(self) -> None:
        self._fail(fabric_closed())

    # TLS

    async def start_tls(self, tls: Tls) -> None:
        """Send what has been written, and then go over to TLS."""
        if self._closing:
            raise ConnectionResetError("the transport is closed")
        if self._tls is not None or self._upgrade is not None or self._eof_written:
            raise RuntimeError("cannot start TLS twice, or after write_eof()")
        outcome = self._loop.create_future()
        self._upgrade = tls, outcome
        self._wake.set()
        try:
            await outcome
        except asyncio.CancelledError:
            self.abort()
            raise

    async def _secure(self, tls: Tls) -> None:
        session = Session(tls, self._raw, self._held)
        self._held = b""
        await session.handshake()
        self._tls = session
        self._info.update(session.extra_info())

    # Reading

    def is_reading(self) -> bool:
        return self._reading.is_set() and not self._closing

    def pause_reading(self) -> None:
        self._reading.clear()

    def resume_reading(self) -> None:
        self._reading.set()

    async def _stop_reader(self) -> None:
        if self._reader is not None:
            await stop(self._reader, self._reader.cancel)

    async def _read(self) -> None:
        try:
            with os_errors():
                await self._read_to_end()
        except Exception as error:
            # Once the transport is closing, only a failure to send is worth reporting.
            if not self._closing:
                self._fail(error)
        finally:
            self._wake.set()

    async def _read_to_end(self) -> None:
        receive, reading = (self._tls or self._raw).receive, self._reading
        at_end = False
        while not self._closing and self._upgrade is None:
            if not reading.is_set():
                self._wake.set()
                await reading.wait()
            elif self._held:
                self._replied = False
                self._deliver()
                if not (self._held or self._replied):
                    # A task that this woke may reply, and should get to before we poll again.
                    await asyncio.sleep(0)
            elif at_end:
                # TLS has no half-closed state in asyncio.
                if not self._call("eof_received") or self._tls is not None:
                    self.close()
                return
            else:
                try:
                    self._held = await receive(_LARGEST_READ)
                except anyio.EndOfStream:
                    at_end = True
        # Input is discarded now, since the peer may read nothing more until it has sent its own.
        while self._closing and self._unsent_size:
            await receive(_LARGEST_READ)

    def _deliver(self) -> None:
        # This copies because receive_into would hold the protocol's buffer while it waits, and
        # meanwhile the protocol may resize that, pause reading or be replaced.
        data, self._held = self._held, b""
        if not isinstance(self._protocol, asyncio.BufferedProtocol):
            self._call("data_received", bytes(data))
            return
        try:
            # The protocol may resize its buffer as soon as it is told, so let go of it first.
            with memoryview(self._protocol.get_buffer(len(data))).cast("B") as buffer:
                if not (size := min(len(buffer), len(data))):
                    raise RuntimeError("get_buffer() returned an empty buffer")
                data = memoryview(data)
                buffer[:size] = data[:size]
        except (Exception, asyncio.CancelledError) as error:
            self._report_protocol_error("get_buffer", error)
            return
        self._held = data[size:]
        self._call("buffer_updated", size)

    # Writing

    def write(self, data: _Data) -> None:
        if type(data) is not bytes:
            data = _copy(data)
        if self._eof_written:
            raise RuntimeError("cannot write after write_eof()")
        if not data:
            return
        if self._closing and (self._aborted or not self._unsent_size):
            self._reveal_end()
            # A socket would be closed by now, so ``drain`` must not say that this was sent.
            if not (self._aborted or self._lost):
                self._loop.call_soon(self._lose)
            if self._is_closed_by_exit:
                self._is_closed_by_exit = False
                logger.warning("%r drops what is written after its event loop's shutdown", self)
        elif self._upgrade is not None:
            self._written_in_upgrade.append(data)
        elif _get_running_loop() is None:
            with as_if_running(self._loop):
                self._send(data)
        else:
            self._send(data)

    def _send(self, data: bytes) -> None:
        """Send what the stream takes without waiting, and leave the rest to ``run``."""
        self._replied = True
        if self._tls is not None:
            try:
                data = self._tls.encrypt(data)
            except OSError as error:
                self._fail(error)
                return
        sent = 0
        if not self._unsent_size:
            try:  # noqa: SIM105
                sent = self._raw.send_nowait(data)
            except _NOT_SENT:
                pass
        if sent < len(data):
            self._unsent.append(memoryview(data)[sent:] if sent else data)
            self._unsent_size += len(data) - sent
            self._wake.set()
            self._pause_if_full()

    def writelines(self, list_of_data: Iterable[_Data]) -> None:
        pieces: deque[bytes | memoryview] = deque(map(_copy, list_of_data))
        while pieces:
            self.write(_take(pieces))

    def can_write_eof(self) -> bool:
        return self._tls is None and self._upgrade is None

    def write_eof(self) -> None:
        if not self.can_write_eof():
            raise NotImplementedError("TLS does not support write_eof()")
        if not self._closing:
            self._eof_written = True
            self._wake.set()

    def get_write_buffer_size(self) -> int:
        return 0 if self._aborted else self._unsent_size

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return self._low, self._high

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        high, low = plain(high), plain(low)
        if high is None:
            high = _HIGH_WATER if low is None else 4 * low
        if low is None:
            low = high // 4
        if not high >= low >= 0:
            raise ValueError(f"high ({high}) must be >= low ({low}) must be >= 0")
        self._low, self._high = low, high
        self._pause_if_full()

    def _pause_if_full(self) -> None:
        if self._unsent_size > self._high and not (self._protocol_paused or self._aborted):
            self._protocol_paused = True
            self._call("pause_writing")

    async def _write(self) -> None:
        """Send what is written, until the transport is closed."""
        eof_sent = False
        while not self._abort_scope.cancel_called:
            if self._unsent:
                await self._send_some()
            elif self._closing:
                return
            elif self._upgrade is not None:
                tls, outcome = self._upgrade
                await self._stop_reader()
                await self._secure(tls)
                self._upgrade = None
                while self._written_in_upgrade:
                    self._send(self._written_in_upgrade.pop(0))
                self._reading.set()
                self._reader = spawn(self._read(), "transport reader")
                if not outcome.done():
                    outcome.set_result(None)
            elif self._eof_written and not eof_sent:
                eof_sent = True
                await self._raw.send_eof()
            else:
                self._wake.clear()
                await self._wake.wait()
        await anyio.lowlevel.checkpoint()

    async def _send_some(self) -> None:
        data = _take(self._unsent)
        try:
            await self._raw.send(data)
        except BrokenResourceError as error:
            if not await self._takes_write_after(error):
                raise
        if not self._abort_scope.cancel_called:
            self._unsent_size -= len(data)
            if self._protocol_paused and self._unsent_size <= self._low:
                self._protocol_paused = False
                self._call("resume_writing")

    async def _takes_write_after(self, error: BrokenResourceError) -> bool:
        """Say whether to drop a write that has failed, as TCP does the first to a closed peer."""
        is_first = not (self._has_written_to_closed_peer or self._protocol_paused or self._closing)
        self._has_written_to_closed_peer = True
        assert self._reader is not None
        # What the peer sent before it closed is here already, and often says why it did.
        while self.is_reading() and not self._reader.done():
            self._wake.clear()
            await self._wake.wait()
        # An error would hide the input that is still paused, or in a StreamReader's buffer.
        hides = not self._reader.done() or isinstance(self._protocol, asyncio.StreamReaderProtocol)
        return hides and is_first and isinstance(error.__cause__, BrokenPipeError)


def _copy(data: _Data) -> bytes:
    """The caller is free to change its buffer as soon as a write returns."""
    if not isinstance(data, _Data):
        raise TypeError(f"data must be a bytes-like object, not {type(data).__name__!r}")
    return bytes(data)


def _take(unsent: deque[bytes | memoryview]) -> bytes | memoryview:
    """Remove and return what to send next."""
    parts = [unsent.popleft()]
    size = len(parts[0])
    while unsent and (size := size + len(unsent[0])) <= _LARGEST_JOIN:
        parts.append(unsent.popleft())
    return parts[0] if len(parts) == 1 else b"".join(parts)
