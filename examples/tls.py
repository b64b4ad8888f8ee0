"""TLS over an RDMA stream, with a certificate at each end and ALPN.

    python tls.py [HOST]    both ends, in this process, on a local address (default 127.0.0.1)

It makes up its certificates with trustme: pip install trustme
"""

import argparse
import ssl

import anyio
import trustme
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSAttribute, TLSConnectable, TLSListener, TLSStream

import anyrdma


def make_context(authority: trustme.CA, protocol: int, name: str) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["greeting/1"])
    authority.configure_trust(context)
    authority.issue_cert(name).configure_cert(context)
    return context


async def greet(stream: TLSStream) -> None:
    # Closing the TLS stream tells the client that nothing was cut off.
    async with stream:
        certificate = stream.extra(TLSAttribute.peer_certificate)
        assert certificate is not None
        await stream.send(f"Hello, {certificate['subjectAltName'][0][1]}".encode())


async def main(host: str) -> None:
    authority = trustme.CA()
    server_context = make_context(authority, ssl.PROTOCOL_TLS_SERVER, "server.test")
    client_context = make_context(authority, ssl.PROTOCOL_TLS_CLIENT, "client.test")

    async with anyrdma.open_fabric() as fabric, anyio.create_task_group() as tasks:
        listener = await fabric.listen(host, 0)
        tasks.start_soon(TLSListener(listener, server_context).serve, greet)

        connectable = TLSConnectable(
            fabric.connectable(host, listener.extra(SocketAttribute.local_port)),
            hostname="server.test",
            ssl_context=client_context,
        )
        async with await connectable.connect() as stream:
            print(f"provider: {stream.extra(anyrdma.RdmaAttribute.provider)}")
            print(f"version: {stream.extra(TLSAttribute.tls_version)}")
            print(f"protocol: {stream.extra(TLSAttribute.alpn_protocol)}")
            print(b"".join([chunk async for chunk in stream]).decode())
        await listener.aclose()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("host", nargs="?", default="127.0.0.1")
    anyio.run(main, parser.parse_args().host)
