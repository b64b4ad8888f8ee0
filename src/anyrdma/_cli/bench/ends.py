"""Running either end, in a fabric of its own."""

from dataclasses import dataclass
from typing import Any

import anyrdma
from anyrdma import RdmaAttribute

from ..parameters import Address
from ..roles import Reporter, peer_of
from .client import Client
from .progress import progress
from .protocol import BenchError, Control, Trial, deadline
from .server import Server


@dataclass(frozen=True)
class Settings:
    """The options that both ends take."""

    provider: str
    backend: str
    spin: float | None
    timeout: float
    quiet: bool
    as_json: bool


async def serve(settings: Settings, place: Address, max_bytes: int, once: bool) -> bool:
    """Be the server. With ``once``, return whether the one client's run went well."""
    quiet_text = settings.quiet and not settings.as_json
    reporter = Reporter(settings.as_json, muted={"disconnected"} if quiet_text else set())
    async with anyrdma.open_fabric(provider=settings.provider, spin=settings.spin) as fabric:
        server = Server(fabric, max_bytes, settings.timeout, reporter)
        return await server.serve(place, once=once)


async def measure(
    settings: Settings, place: Address, trials: list[Trial], seconds: float, count: int | None
) -> dict[str, Any]:
    """Be the client, and return what ``--json`` prints."""
    async with anyrdma.open_fabric(provider=settings.provider, spin=settings.spin) as fabric:
        with deadline(settings.timeout):
            stream = await fabric.connect(*place)
        # A name may have several addresses, and the trials must use the one that answered.
        host = peer_of(stream).host
        client = Client(fabric, Control(stream), host, settings.timeout)
        await client.greet()
        rows = []
        with progress(len(trials), quiet=settings.quiet) as show:
            for done, trial in enumerate(trials):
                show(done, trial)
                try:
                    result = await client.measure(trial, seconds, count)
                except ValueError as error:
                    raise BenchError(f"the device cannot run this trial: {error}") from error
                rows.append(result.figures())
        return {
            "provider": stream.extra(RdmaAttribute.provider),
            "device": stream.extra(RdmaAttribute.device),
            "peer": str(Address(host, place.port)),
            "backend": settings.backend,
            "spin": settings.spin,
            "results": rows,
        }
