"""The two ends of a run, each in a fabric of its own."""

import math
import random
import secrets
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from time import perf_counter
from typing import Any

import anyio
import click
from anyio.abc import SocketAttribute
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

import anyrdma
from anyrdma import RdmaAttribute, transfer

from ..output import FAILURES, describe
from ..parameters import Address, format_size
from ..roles import Reporter, peer_of
from . import requests
from .protocol import (
    MAX_CYCLES,
    MAX_SEED,
    VERSION,
    BenchError,
    Control,
    Trial,
    Workload,
    deadline,
    number,
)
from .results import Result
from .streams import StreamWorkload
from .transfers import transfer_workload

#: Rounds are kept about this short, so that a timeout means a stall however long the trial is.
_ROUND_SECONDS = 1.0
#: A short round may fit in the buffers on the way, and so says little about a far longer one.
_GROWTH = 16


@dataclass(frozen=True)
class Settings:
    """The options that both ends take."""

    provider: str
    backend: str
    spin: float | None
    rails: str | None
    timeout: float
    quiet: bool
    as_json: bool

    @property
    def for_agents(self) -> dict[str, Any]:
        return {"provider": self.provider, "spin": self.spin, "rails": self.rails}


@dataclass(frozen=True)
class Client:
    """The end that drives the trials, and times them."""

    fabric: anyrdma.Fabric
    control: Control
    host: str
    timeout: float
    for_agents: dict[str, Any] = field(default_factory=dict)

    async def greet(self) -> None:
        with deadline(self.timeout):
            await self.control.send(version=VERSION)
            await self.control.expect_version()

    async def measure(self, trial: Trial, seconds: float, count: int | None) -> Result:
        """Run ``trial`` for ``count`` messages, rounded up to whole cycles, or else ``seconds``."""
        async with AsyncExitStack() as stack:
            with deadline(self.timeout):
                await self.control.send(**asdict(trial))
                answer = await self.control.receive()
            port = number(answer, "port", 1, 65535)
            if trial.test == "transfer":
                workload = await self._connect_agent(stack, trial, port, str(answer.get("secret")))
            else:
                with deadline(self.timeout):
                    workload = await self._connect(stack, trial, port)
            # The first round takes the page faults and the cold caches, and is not counted.
            cycles = 2
            elapsed = await self._round(workload, Result(trial), cycles)
            result = Result(trial)
            wanted = math.inf if count is None else -(-count // trial.depth)
            allowed = seconds if count is None else math.inf
            while result.cycles < wanted and result.seconds < allowed:
                span = min(allowed - result.seconds, _ROUND_SECONDS)
                fitting = int(cycles * span / elapsed) + 1
                cycles = int(min(fitting, cycles * _GROWTH, MAX_CYCLES, wanted - result.cycles))
                elapsed = await self._round(workload, result, cycles)
            result.details = workload.details()
            await self.control.send(cycles=0)
        return result

    async def _round(self, workload: Workload, result: Result, cycles: int) -> float:
        control, trial = self.control, result.trial
        seed = random.randint(0, MAX_SEED)
        with deadline(self.timeout):
            await control.send(cycles=cycles, seed=seed)
            await workload.prepare(seed)
            await control.receive()
            start = perf_counter()
            if trial.mode == "latency":
                for _ in range(cycles):
                    before = perf_counter()
                    await workload.drive(1)
                    result.samples.append(perf_counter() - before)
            else:
                await workload.drive(cycles)
            elapsed = perf_counter() - start
            await control.send(done=True)
            intact_here = workload.intact()
            intact_there = (await control.receive()).get("intact") is True
        if not (intact_here and intact_there):
            raise BenchError(
                f"{trial.test} {trial.mode} at {format_size(trial.size)}: "
                f"the {'client' if intact_there else 'server'} got corrupt data"
            )
        result.cycles += cycles
        result.seconds += elapsed
        return elapsed

    async def _connect_agent(
        self, stack: AsyncExitStack, trial: Trial, port: int, secret: str
    ) -> Workload:
        # An agent has tasks, so it cannot be opened within a deadline that it outlasts.
        opening = transfer.open_agent(None, None, secret=secret, **self.for_agents)
        agent = await stack.enter_async_context(opening)
        with deadline(self.timeout):
            peer = await agent.connect(self.host, port)
            await self.control.receive()
            return await transfer_workload(agent, peer, trial, serving=False)

    async def _connect(self, stack: AsyncExitStack, trial: Trial, port: int) -> Workload:
        control, keep = self.control, stack.enter_async_context
        if trial.test == "tcp":
            socket = await keep(await anyio.connect_tcp(self.host, port))
            await control.receive()
            return StreamWorkload(socket, trial)
        if trial.test == "stream":
            stream = await keep(await self.fabric.connect(self.host, port))
            await control.receive()
            return StreamWorkload(stream, trial)
        outgoing = await self.fabric.prepare_connect(self.host, port, requests.options(trial))
        connection = await keep(await outgoing.connect())
        remote = _parse_remote((await control.receive()).get("remote"), trial)
        slots = await requests.register_slots(connection, trial, serving=False)
        return await requests.request_workload(connection, trial, slots, remote)


def _parse_remote(text: object, trial: Trial) -> anyrdma.RemoteMemoryRegion:
    try:
        remote = anyrdma.RemoteMemoryRegion.from_bytes(bytes.fromhex(str(text)))
        return remote.sub_region(0, trial.cycle_bytes)
    except ValueError as error:
        raise BenchError(f"the server's memory is unusable: {error}") from error


@dataclass(frozen=True)
class Server:
    """The end that answers."""

    fabric: anyrdma.Fabric
    max_bytes: int
    timeout: float
    reporter: Reporter
    for_agents: dict[str, Any] = field(default_factory=dict)

    async def serve(self, address: Address, *, once: bool) -> bool:
        """Serve clients in turn, as two at once would spoil each other's figures."""
        async with await self.fabric.listen(*address) as listener:
            self.reporter.report_listening(address.host, listener)
            async for stream in listener:
                async with stream:
                    succeeded = await self._serve_client(stream)
                if once:
                    return succeeded
        return True

    async def _serve_client(self, stream: anyrdma.RdmaStream) -> bool:
        report, peer = self.reporter.report, str(peer_of(stream))
        control, trials = Control(stream), 0
        try:
            with deadline(self.timeout):
                await control.expect_version()
                await control.send(version=VERSION)
            while (trial := await self._next_trial(control)) is not None:
                await self._run(control, stream.extra(SocketAttribute.local_address)[0], trial)
                trials += 1
        # A ValueError is a trial that exceeds the device's limits.
        except (*FAILURES, ValueError) as error:
            reason = describe(error)
            with suppress(*FAILURES), deadline(self.timeout):
                await control.send(error=reason)
            report("failed", f"{peer} failed: {reason}", peer=peer, error=reason)
            return False
        report("disconnected", f"{peer} left; trials: {trials}", peer=peer, trials=trials)
        return True

    async def _next_trial(self, control: Control) -> Trial | None:
        try:
            with deadline(self.timeout):
                trial = Trial.parse(await control.receive())
        except anyio.EndOfStream:
            return None
        if trial.cycle_bytes > self.max_bytes:
            raise BenchError(
                f"size times depth is {format_size(trial.cycle_bytes)}, "
                f"and the server's --max-bytes allows {format_size(self.max_bytes)}"
            )
        return trial

    async def _run(self, control: Control, host: str, trial: Trial) -> None:
        async with AsyncExitStack() as stack:
            if trial.test == "transfer":
                workload = await self._accept_agent(stack, control, host, trial)
            else:
                with deadline(self.timeout):
                    workload = await self._accept(stack, control, host, trial)
            with deadline(self.timeout):
                message = await control.receive()
            while cycles := number(message, "cycles", 0, MAX_CYCLES):
                with deadline(self.timeout):
                    await workload.prepare(number(message, "seed", 0, MAX_SEED))
                    await control.send(ready=True)
                    await workload.answer(cycles)
                    # Only the client knows when its WRITEs have landed.
                    await control.receive()
                    await control.send(intact=workload.intact())
                    message = await control.receive()

    async def _accept_agent(
        self, stack: AsyncExitStack, control: Control, host: str, trial: Trial
    ) -> Workload:
        # The agent lends only random bytes, and its secret is for this one trial.
        secret = secrets.token_hex()
        opening = transfer.open_agent(host, secret=secret, **self.for_agents)
        agent = await stack.enter_async_context(opening)
        with deadline(self.timeout):
            await control.send(port=agent.port, secret=secret)
            workload = await transfer_workload(agent, await agent.accept(), trial, serving=True)
            await control.send(remote=None)
        return workload

    async def _accept(
        self, stack: AsyncExitStack, control: Control, host: str, trial: Trial
    ) -> Workload:
        keep = stack.enter_async_context
        if trial.test == "tcp":
            async with await anyio.create_tcp_listener(local_host=host) as sockets:
                await control.send(port=sockets.extra(SocketAttribute.local_port))
                socket = await keep(await sockets.listeners[0].accept())  # type: ignore[attr-defined]
            await control.send(remote=None)
            return StreamWorkload(socket, trial)
        if trial.test == "stream":
            listener = await keep(await self.fabric.listen(host, 0))
            await control.send(port=listener.extra(SocketAttribute.local_port))
            stream = await keep(await listener.accept())
            await control.send(remote=None)
            return StreamWorkload(stream, trial)
        acceptor = await keep(await self.fabric.create_acceptor(host, 0, requests.options(trial)))
        await control.send(port=acceptor.extra(SocketAttribute.local_port))
        connection = await (await keep(await acceptor.next_incoming())).accept()
        await keep(connection)
        slots = await requests.register_slots(connection, trial, serving=True)
        workload = await requests.request_workload(connection, trial, slots, None)
        await control.send(remote=slots.remote.to_bytes().hex())
        return workload


async def serve(settings: Settings, place: Address, max_bytes: int, once: bool) -> bool:
    """Be the server. With ``once``, return whether the one client's run went well."""
    quiet_text = settings.quiet and not settings.as_json
    reporter = Reporter(settings.as_json, muted={"disconnected"} if quiet_text else set())
    async with anyrdma.open_fabric(provider=settings.provider, spin=settings.spin) as fabric:
        server = Server(fabric, max_bytes, settings.timeout, reporter, settings.for_agents)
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
        client = Client(fabric, Control(stream), host, settings.timeout, settings.for_agents)
        await client.greet()
        rows = []
        with progress(len(trials), quiet=settings.quiet) as show:
            for done, trial in enumerate(trials):
                show(done, trial)
                try:
                    result = await client.measure(trial, seconds, count)
                except ValueError as error:
                    raise BenchError(f"this host cannot run the trial: {error}") from error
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
