"""A Dask comm: serialization, and Dask's own errors, on top of a stream of frames."""

from __future__ import annotations

import asyncio
import sys
import weakref
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import SocketAttribute
from distributed.comm.addressing import unparse_host_port
from distributed.comm.core import Comm, CommClosedError, FatalCommClosedError
from distributed.comm.utils import from_frames, to_frames
from distributed.utils import ensure_ip, ensure_memoryview, get_ip, get_ipv6

from .. import RdmaAttribute, RdmaStream, UnsupportedError
from ._frames import CLOSED_HERE, Closed, FrameStream
from ._shared_fabric import SharedFabric, stream_options

PREFIX = "rdma://"


def uri(address: Any) -> str:
    return PREFIX + unparse_host_port(*address[:2])


class RdmaComm(Comm):
    """Its maker calls either :meth:`attach` or :meth:`dial` at once."""

    def __init__(self, shared: SharedFabric, peer_address: str, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        self._shared = shared
        # Dask's connect() reads these two by name.
        self._local_addr = PREFIX
        self._peer_addr = peer_address
        self._extra_info: dict[str, str] = {}
        self._stream: FrameStream | None = None
        self._dialing: asyncio.Task[None] | None = None
        #: Why there will be no stream.
        self._failure: Exception | None = None

    def attach(self, stream: RdmaStream) -> None:
        self._local_addr = uri(stream.extra(SocketAttribute.local_address))
        self._extra_info = {
            "provider": stream.extra(RdmaAttribute.provider),
            "device": stream.extra(RdmaAttribute.device),
        }
        self._stream = FrameStream(self._shared, stream)
        weakref.finalize(self, self._stream.abort).atexit = False

    async def dial(self, host: str, port: int, seconds: float) -> None:
        """Connect. After ``seconds``, leave the rest of the wait to ``read`` and ``write``."""
        self._dialing = self._shared.spawn(self._connect(host, port), "connect")
        try:
            await asyncio.wait([self._dialing], timeout=seconds)
            if self._dialing.done():
                await self._connected()
            else:
                # Dask's handshake asks whether the peer is on this host before it writes.
                peer = ensure_ip(host)
                self._local_addr = uri((get_ipv6(peer) if ":" in peer else get_ip(peer), 0))
        except BaseException:
            self.abort()
            raise

    async def _connect(self, host: str, port: int) -> None:
        try:
            fabric = await self._shared.fabric()
            stream = await fabric.connect(host, port, stream_options())
        except Exception as error:
            self._failure = error
        else:
            aborted = self.closed()
            self.attach(stream)
            if aborted:
                self.abort()

    async def _connected(self) -> FrameStream:
        if self._stream is None and self._dialing is not None:
            try:
                await asyncio.wait([self._dialing])
            except BaseException:
                self.abort()
                raise
        if self._stream is not None:
            return self._stream
        match error := self._failure:
            case None | Closed():
                raise CommClosedError(f"in {self!r}: {CLOSED_HERE}")
            case UnsupportedError():
                raise FatalCommClosedError(str(error)) from error  # Dask retries all others.
            case OSError() | anyio.BrokenResourceError():
                raise CommClosedError(f"{type(error).__name__}: {error}") from error
        raise error

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def extra_info(self) -> dict[str, str]:
        return self._extra_info

    async def read(self, deserializers: Any = None) -> Any:
        stream = await self._connected()
        try:
            frames = await stream.receive()
        except Closed as error:
            raise CommClosedError(f"in {self!r}: {error}") from error
        except BaseException:
            self.abort()  # Or the next request on this comm would get this one's reply.
            raise
        try:
            return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)
        except EOFError as error:
            self.abort()
            raise CommClosedError(f"in {self!r}: a message was truncated") from error

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> int:
        if self.closed():
            raise CommClosedError(f"{self!r} is closed")
        stream = await self._connected()
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={
                "sender": self.local_info,
                "recipient": self.remote_info,
                **self.handshake_options,
            },
            # Only compression needs frames split. An unsplit one is received without a copy
            # to join its parts.
            frame_split_size=None if self.handshake_options.get("compression") else sys.maxsize,
        )
        # These are views of our own, and the only ones, so that a traceback keeps nothing exported.
        views = [ensure_memoryview(frame)[:] for frame in frames]
        del msg, frames
        try:
            await stream.send(views)
            return sum(map(len, views))
        except Closed as error:
            raise CommClosedError(f"in {self!r}: {error}") from error
        except BaseException:
            self.abort()  # Half a message may have gone.
            raise
        finally:
            for view in views:
                view.release()

    async def close(self) -> None:
        if self._stream is not None:
            await self._stream.aclose()
        else:
            self.abort()

    def abort(self) -> None:
        if self._stream is not None:
            self._stream.abort()
        elif self._dialing is not None:
            self._failure = self._failure or Closed(CLOSED_HERE)
            with suppress(RuntimeError):  # The loop has ended.
                self._dialing.get_loop().call_soon_threadsafe(self._dialing.cancel)

    def closed(self) -> bool:
        return self._failure is not None if self._stream is None else self._stream.closed
