"""Small HTTP/1.1 and HTTP/2 servers on an RdmaListener, for testing the client.

Each path is a behaviour:

/echo     answers with the request's body
/wait     answers once ``server.proceed`` is set
/drip     sends half of its body, and the rest once ``server.proceed`` is set
/drop     sends half of its body, and aborts the stream once ``server.proceed`` is set
/garbage  sends half of its body, and then something that is not HTTP
"""

from contextlib import asynccontextmanager, suppress

import anyio
import h2.config
import h2.connection
import h2.events
import h11
import httpx2
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSAttribute, TLSListener
from certificates import tls_contexts
from leak_watch import open_site, returns_to

import anyrdma.http

HALF = b"half"
#: No chunk header in HTTP/1.1, and in HTTP/2 a CONTINUATION frame that continues nothing.
GARBAGE = b"\0\0\2\x09\0\0\0\0\1\r\n"


class Server:
    def __init__(self, site, port, version, client_context):
        self.site = site
        self.version = version
        self.port = port
        self.url = f"{'https' if client_context else 'http'}://{site.host}:{port}"
        self.client_context = client_context
        #: Every stream that was accepted, and those that are still being served.
        self.streams = []
        self.open = set()
        self.requests = 0
        self.proceed = anyio.Event()

    def client(self, timeout=30, **settings):
        defaults = {
            "verify": self.client_context or False,
            "http1": self.version == "HTTP/1.1" or self.client_context is not None,
            "http2": self.version == "HTTP/2",
        }
        transport = anyrdma.http.Transport(self.site.fabric, **defaults | settings)
        return httpx2.AsyncClient(transport=transport, base_url=self.url, timeout=timeout)

    async def reaches(self, **expected):
        """Wait for a number of ``requests``, or of ``open`` streams."""

        def measure():
            counts = {"requests": self.requests, "open": len(self.open)}
            return {name: counts[name] for name in expected}

        await returns_to(expected, measure)

    async def handle(self, stream):
        self.streams.append(stream)
        self.open.add(stream)
        protocol = stream.extra(TLSAttribute.alpn_protocol, None)
        use_h2 = protocol == "h2" if protocol else self.version == "HTTP/2"
        try:
            # Tests close streams under their handlers.
            with suppress(anyio.ClosedResourceError):
                await (self._serve_h2 if use_h2 else self._serve_h11)(stream)
        finally:
            self.open.remove(stream)

    async def _answer(self, stream, path, body, start, send):
        self.requests += 1
        if path == b"/wait":
            await self.proceed.wait()
        await start()
        if path in (b"/echo", b"/wait"):
            await send(body)
            return
        await send(HALF)
        await self.proceed.wait()
        if path == b"/drop":
            await anyio.aclose_forcefully(getattr(stream, "transport_stream", stream))
        elif path == b"/garbage":
            await stream.send(GARBAGE)
        await send(HALF)

    async def _serve_h11(self, stream):
        connection = h11.Connection(h11.SERVER)

        async def start():
            await stream.send(connection.send(h11.Response(status_code=200, headers=[])))

        async def send(data):
            if data:
                await stream.send(connection.send(h11.Data(data)))

        while True:
            match connection.next_event():
                case h11.NEED_DATA:
                    connection.receive_data(await stream.receive())
                case h11.Request(target=path):
                    body = bytearray()
                case h11.Data(data=data):
                    body += data
                case h11.EndOfMessage():
                    await self._answer(stream, path, bytes(body), start, send)
                    await stream.send(connection.send(h11.EndOfMessage()))
                    connection.start_next_cycle()

    async def _serve_h2(self, stream):
        """Responses ignore flow control, so must fit the 16 MiB that the client allows."""
        connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        connection.initiate_connection()
        lock = anyio.Lock()
        requests = {}

        async def flush():
            async with lock:
                if data := connection.data_to_send():
                    # What the client sent before it left still counts.
                    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                        await stream.send(data)

        async def respond(number, path, body):
            async def start():
                connection.send_headers(number, [(":status", "200")])

            async def send(data):
                for offset in range(0, len(data), 16384):
                    connection.send_data(number, data[offset : offset + 16384])
                if path not in (b"/echo", b"/wait"):
                    await flush()

            with suppress(anyio.ClosedResourceError):
                await self._answer(stream, path, bytes(body), start, send)
            connection.end_stream(number)
            await flush()

        async with anyio.create_task_group() as tasks:
            with suppress(anyio.ClosedResourceError):
                async for data in stream:
                    for event in connection.receive_data(data):
                        number = getattr(event, "stream_id", None)
                        if isinstance(event, h2.events.RequestReceived):
                            requests[number] = dict(event.headers)[b":path"], bytearray()
                        elif isinstance(event, h2.events.DataReceived):
                            requests[number][1].extend(event.data)
                            connection.acknowledge_received_data(len(event.data), number)
                        elif isinstance(event, h2.events.StreamEnded):
                            tasks.start_soon(respond, number, *requests.pop(number))
                    await flush()
            tasks.cancel_scope.cancel()


@asynccontextmanager
async def serving(target, version="HTTP/1.1", tls=False, handler=None, options=None, mutual=False):
    """Yield a server, and check afterwards that its clients left nothing behind."""
    async with open_site(target) as site, anyio.create_task_group() as tasks:
        listener = outer = await site.fabric.listen(target.host, 0, options)
        client_context = None
        if tls:
            context, client_context = tls_contexts(
                target.host, mutual=mutual, alpn=["h2", "http/1.1"]
            )
            outer = TLSListener(listener, context)
        server = Server(site, listener.extra(SocketAttribute.local_port), version, client_context)
        tasks.start_soon(outer.serve, handler or server.handle)
        before = site.resources()
        yield server
        server.proceed.set()
        await returns_to(before, site.resources)
        await listener.aclose()
