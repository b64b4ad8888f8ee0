"""Running either end in a fabric of its own, and showing progress on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

import anyrdma
from anyrdma import RdmaAttribute

from ..parameters import Address, format_size
from ..roles import Reporter, peer_of
from .client import Client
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


@contextmanager
def progress(total: int, *, quiet: bool) -> Iterator[Callable[[int, Trial], None]]:
    """Give a function to call before each trial, with the number that are done."""
    console = Console(stderr=True)
    if quiet:
        yield lambda done, trial: None
    elif not console.is_interactive:
        yield lambda done, trial: click.echo(f"[{done + 1}/{total}] {_name(trial)}", err=True)
    else:
        columns = BarColumn(), MofNCompleteColumn(), "{task.description}"
        # A thread that refreshed the bar would show up in the p99.
        with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
            task = bar.add_task("", total=total)
            yield lambda done, trial: bar.update(
                task, completed=done, description=_name(trial), refresh=True
            )


def _name(trial: Trial) -> str:
    depth = f", depth {trial.depth}" if trial.depth > 1 else ""
    return f"{trial.test} {trial.mode}, {format_size(trial.size)}{depth}"
