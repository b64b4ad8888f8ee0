"""TLS contexts for tests, with certificates from an authority made up on the spot."""

import ssl
from collections.abc import Sequence

import trustme


def tls_contexts(
    *names: str,
    mutual: bool = False,
    alpn: Sequence[str] = (),
    authority: trustme.CA | None = None,
) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """Return a server's context and that of a client which trusts it, in this order.

    The server's certificate is valid for `names`, host names or IP addresses, which default
    to localhost and 127.0.0.1. With `mutual` the server demands a certificate, and the client
    has one for "client.test". Each call makes a new authority unless it is given one, so the
    contexts of two calls do not trust each other.
    """
    authority = authority or trustme.CA()
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert(*(names or ("localhost", "127.0.0.1"))).configure_cert(server)
    authority.configure_trust(client)
    if mutual:
        server.verify_mode = ssl.CERT_REQUIRED
        authority.configure_trust(server)
        authority.issue_cert("client.test").configure_cert(client)
    if alpn:
        server.set_alpn_protocols(alpn)
        client.set_alpn_protocols(alpn)
    return server, client
