"""The connecting side of a stream."""

from __future__ import annotations

from .._core.addressing import backend_for
from .._core.connecting import connect, find_route
from .._core.domain import Domain
from .._core.scope import Scope
from .._model.addresses import Address
from .._model.options import Options
from .pipe import Pipe
from .protocol import Greeting
from .stream import RdmaStream


async def connect_stream(
    scope: Scope, address: Address, options: Options, domain: Domain | None
) -> RdmaStream:
    backend = backend_for(scope, address, domain)
    link = await find_route(scope, backend, address, options)
    pipe = Pipe(scope, backend, link, options, domain)
    try:
        await connect(pipe.circuit, pipe.greeting.to_bytes())
        with backend.naming_errors(f"connect to {address}"):
            pipe.start(Greeting.from_bytes(pipe.circuit.peer_private_data, is_reply=True))
    except BaseException:
        pipe.connection._abort()
        raise
    return RdmaStream(pipe)
