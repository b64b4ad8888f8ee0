"""Keeps a channel connected while it has calls, and hands them to the connection."""

from __future__ import annotations

import random
from functools import partial

import anyio
from anyio.abc import ByteStreamConnectable, TaskGroup
from grpc import ChannelConnectivity, StatusCode

from .._util.signals import Signal
from ._client_connection import ClientConnection, ClientStream
from ._connection import SETUP_TIMEOUT, describe
from ._messages import Status
from ._settings import Limits

#: Seconds between failed attempts. A new call waits for the next one, so they are short.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
CLOSED = Status(StatusCode.CANCELLED, "the channel was closed")


class Dialer:
    def __init__(
        self, connectable: ByteStreamConnectable, limits: Limits, tasks: TaskGroup
    ) -> None:
        self.state = ChannelConnectivity.IDLE
        self._connectable = connectable
        self._limits = limits
        self._tasks = tasks
        self._dialing = anyio.CancelScope()
        self._wanted = False
        self._waiting: dict[ClientStream, None] = {}
        self._current: ClientConnection | None = None
        #: The current connection, and older ones that are finishing their calls or closing.
        self._connections: set[ClientConnection] = set()
        #: Notified when the state has changed, or the dialer's task may have something to do.
        self.changes = Signal()
        #: Notified when a call or a connection may have ended.
        self._ends = Signal()
        tasks.start_soon(self._run)

    def submit(self, stream: ClientStream) -> None:
        if self.state is ChannelConnectivity.SHUTDOWN:  # An interceptor may continue late.
            stream.abort(CLOSED)
        if stream.status is not None:
            return
        if not self._waiting and self._current is not None and self._current.has_room:
            self._current.open(stream)
        else:
            self._enqueue(stream)

    def _enqueue(self, stream: ClientStream) -> None:
        self._waiting[stream] = None
        stream.on_finish.append(partial(self._forget, stream))
        self.changes.notify()

    def _forget(self, stream: ClientStream) -> None:
        self._waiting.pop(stream, None)
        self._ends.notify()

    def connect_soon(self) -> None:
        if not self._wanted and self.state in (
            ChannelConnectivity.IDLE,
            ChannelConnectivity.TRANSIENT_FAILURE,
        ):
            self._wanted = True
            self.changes.notify()

    def _on_change(self) -> None:
        self._ends.notify()
        connection = self._current
        if connection is not None and (
            self._waiting or connection.draining or self.state is not ChannelConnectivity.READY
        ):
            self.changes.notify()

    def _set_state(self, state: ChannelConnectivity) -> None:
        if self.state is not ChannelConnectivity.SHUTDOWN:
            self.state = state
            self.changes.notify()

    async def _run(self) -> None:
        pause = _FIRST_PAUSE
        with self._dialing:
            while True:
                while not (self._waiting or self._wanted):
                    await self.changes.wait()
                self._wanted = False
                self._set_state(ChannelConnectivity.CONNECTING)
                try:
                    connection = await self._connect()
                except Exception as error:  # A connectable may be anyone's, and raise anything.
                    self._set_state(ChannelConnectivity.TRANSIENT_FAILURE)
                    failure = Status(
                        StatusCode.UNAVAILABLE, f"could not connect: {describe(error)}"
                    )
                    for stream in [s for s in self._waiting if not s.wait_for_ready]:
                        stream.abort(failure)
                    await anyio.sleep(pause * random.uniform(0.8, 1.2))
                    pause = min(pause * 1.6, _LONGEST_PAUSE)
                else:
                    pause = _FIRST_PAUSE
                    self._set_state(ChannelConnectivity.READY)
                    await self._use(connection)
                    self._set_state(ChannelConnectivity.IDLE)

    async def _connect(self) -> ClientConnection:
        with anyio.move_on_after(SETUP_TIMEOUT) as timeout:
            transport = await self._connectable.connect()
        if timeout.cancelled_caught:
            raise TimeoutError(f"no answer within {SETUP_TIMEOUT} s")
        connection = ClientConnection(transport, self._limits, self._on_change, self._enqueue)
        self._current = connection
        self._connections.add(connection)
        self._tasks.start_soon(self._run_connection, connection)
        if self.state is ChannelConnectivity.SHUTDOWN:  # The channel closed as connect() returned.
            connection.close(CLOSED)
        while not (connection.ready or connection.draining):
            await self.changes.wait()
        if connection.draining:
            self._current = None
            raise ConnectionError(connection.ended or "the server is shutting down")
        return connection

    async def _use(self, connection: ClientConnection) -> None:
        while not connection.draining:
            if self._waiting and connection.has_room:
                stream = next(iter(self._waiting))
                del self._waiting[stream]
                connection.open(stream)
            else:
                await self.changes.wait()
        self._current = None

    async def _run_connection(self, connection: ClientConnection) -> None:
        try:
            await connection.run()
        finally:
            self._connections.discard(connection)
            self._ends.notify()

    async def wait_for_calls(self) -> None:
        while self._waiting or any(connection.streams for connection in self._connections):
            await self._ends.wait()

    def close(self) -> None:
        self._set_state(ChannelConnectivity.SHUTDOWN)
        self._dialing.cancel()
        for stream in list(self._waiting):
            stream.abort(CLOSED)
        for connection in self._connections:
            connection.close(CLOSED)

    async def wait_closed(self) -> None:
        while self._connections:
            await self._ends.wait()
