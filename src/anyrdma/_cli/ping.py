"""``anyrdma ping``."""

import itertools
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass

import anyio
import click

import anyrdma
from anyrdma import RdmaAttribute

from . import rping
from .output import FAILURES, describe
from .parameters import Address, AddressType, SecondsType, SizeType, json_option, provider_option
from .roles import (
    EVERY_HOST,
    Reporter,
    check_role,
    listen_option,
    once_option,
    peer_of,
    time_limit,
    timeout_option,
)

_CLIENT_SIZE = 64
_SERVER_SIZE = 16 * 2**20


@dataclass(frozen=True)
class _Run:
    """The options that both roles take."""

    address: Address
    provider: str
    size: int
    timeout: float
    reporter: Reporter

    def deadline(self, peer: Address) -> AbstractContextManager[None]:
        return time_limit(self.timeout, f"{peer} did not answer in {self.timeout:g} s")


@click.command()
@click.argument("address", type=AddressType(rping.PORT), required=False)
@listen_option
@once_option
@click.option(
    "-c",
    "-C",
    "--count",
    type=click.IntRange(min=1),
    metavar="N",
    help="Client: stop after N pings.  [default: at Ctrl-C]",
)
@click.option(
    "-i",
    "--interval",
    type=SecondsType(allow_zero=True),
    default="1",
    show_default=True,
    help="Client: the pause between pings.",
)
@click.option(
    "-I",
    "--local-host",
    metavar="HOST",
    help="Client: the address to leave from, which picks the device.  [default: by routing]",
)
@click.option(
    "-S",
    "--size",
    type=SizeType(most=2**30),
    help="The bytes in a ping, or the most that a server takes.  [default: 64; server: 16MiB]",
)
@timeout_option("10", help="How long connecting, or one ping, may take.")
@click.option("-q", "--quiet", is_flag=True, help="Print no line for each ping.")
@provider_option
@json_option
@click.pass_context
def ping(
    ctx: click.Context,
    address: Address | None,
    listen: bool,
    once: bool,
    count: int | None,
    interval: float,
    local_host: str | None,
    size: int | None,
    timeout: float,
    quiet: bool,
    provider: str,
    as_json: bool,
) -> None:
    """Test a connection with SEND, READ and WRITE.

    Either end may be rdma-core's rping. ADDRESS is host, host:port or [::1]:port, and the port
    is 7174 by default. A server without a host listens on every IPv4 address.

    \b
      anyrdma ping --listen
      anyrdma ping node2 --count 5 --size 4k
    """
    check_role(ctx, client_only={"count", "interval", "local_host"})
    host, port = address or ("", rping.PORT)
    reporter = Reporter(as_json, muted={"ping"} if quiet else set())
    if listen:
        place = Address(host or EVERY_HOST, port)
        run = _Run(place, provider, size or _SERVER_SIZE, timeout, reporter)
        ctx.exit(0 if anyio.run(_serve, run, once) else 1)

    if once:
        ctx.fail("--once needs --listen. For one ping, pass --count 1.")
    if not host:
        ctx.fail("Name the host to ping, or pass --listen to be the server.")
    if not port:
        ctx.fail("Port 0 cannot be pinged; use the one that the server printed.")
    run = _Run(Address(host, port), provider, size or _CLIENT_SIZE, timeout, reporter)
    times = _Times()
    try:
        anyio.run(_ping, run, local_host, count, interval, times)
    finally:
        if times.count:
            times.report(reporter)


@dataclass
class _Times:
    """Round trips, in milliseconds."""

    count: int = 0
    total: float = 0
    least: float = math.inf
    most: float = 0

    def add(self, time: float) -> None:
        self.count += 1
        self.total += time
        self.least = min(self.least, time)
        self.most = max(self.most, time)

    def report(self, reporter: Reporter) -> None:
        least, mean, most = (round(t, 3) for t in (self.least, self.total / self.count, self.most))
        line = f"{_pings(self.count)}, min/avg/max = {least:.3f}/{mean:.3f}/{most:.3f} ms"
        reporter.report("summary", line, pings=self.count, min_ms=least, avg_ms=mean, max_ms=most)


def _pings(count: int) -> str:
    return "1 ping" if count == 1 else f"{count} pings"


def _report_connected(reporter: Reporter, connection: anyrdma.Connection) -> None:
    peer = peer_of(connection)
    provider = connection.extra(RdmaAttribute.provider)
    device = connection.extra(RdmaAttribute.device)
    line = f"connected to {peer} with {provider}" + (f" on {device}" if provider != device else "")
    reporter.report("connected", line, peer=str(peer), provider=provider, device=device)


async def _ping(
    run: _Run, local_host: str | None, count: int | None, interval: float, times: _Times
) -> None:
    report = run.reporter.report
    async with anyrdma.open_fabric(provider=run.provider) as fabric:
        options = rping.options(run.timeout)
        try:
            outgoing = await fabric.prepare_connect(*run.address, options, local_host=local_host)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        client = await rping.Client.prepare(outgoing.connection, run.size)
        connection = await outgoing.connect()
        _report_connected(run.reporter, connection)
        peer = peer_of(connection)
        for number in itertools.count() if count is None else range(count):
            if number:
                await anyio.sleep(interval)
            with run.deadline(peer):
                time = round(1000 * await client.ping(), 3)
            times.add(time)
            line = f"{run.size} bytes from {peer}: seq={number} time={time:.3f} ms"
            report("ping", line, peer=str(peer), seq=number, bytes=run.size, time_ms=time)


async def _serve(run: _Run, once: bool) -> bool:
    async with anyrdma.open_fabric(provider=run.provider) as fabric:
        acceptor = await fabric.create_acceptor(*run.address, options=rping.options(run.timeout))
        run.reporter.report_listening(run.address.host, acceptor)
        if once:
            return await _serve_client(run, await acceptor.next_incoming())
        try:
            await acceptor.serve(lambda incoming: _serve_client(run, incoming))
        except* OSError as failures:
            # The acceptor or our output has failed, and the caller expects a plain error.
            raise failures.exceptions[0] from None
    return True


async def _serve_client(run: _Run, incoming: anyrdma.IncomingConnection) -> bool:
    """Return whether all went well. One client's failure must not stop the server."""
    report = run.reporter.report
    peer, count = peer_of(incoming.connection), 0
    try:
        async with incoming:
            connection = await incoming.accept(rping.limit_notice(run.size))
            _report_connected(run.reporter, connection)
            server = rping.Server(connection, run.size)
            while (source := await server.next_source()) is not None:
                with run.deadline(peer):
                    await server.echo(source)
                line = f"{source.length} bytes from {peer}: seq={count}"
                report("ping", line, peer=str(peer), seq=count, bytes=source.length)
                count += 1
    except BrokenPipeError:
        # Only our own output raises this, since a connection raises BrokenResourceError.
        raise
    except FAILURES as error:
        line = f"{peer} failed after {_pings(count)}: {describe(error)}"
        report("failed", line, peer=str(peer), pings=count, error=describe(error))
        return False
    report("disconnected", f"{peer} left after {_pings(count)}", peer=str(peer), pings=count)
    return True
