"""``anyrdma ping``."""

import errno
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import anyio
import click
from anyio.abc import SocketAttribute
from click.core import ParameterSource

import anyrdma
from anyrdma import RdmaAttribute

from . import rping
from .output import FAILURES, describe, print_json
from .parameters import Address, AddressType, SecondsType, SizeType, json_option, provider_option

_CLIENT_SIZE = 64
_SERVER_SIZE = 16 * 2**20


@dataclass(frozen=True)
class _Run:
    address: Address
    provider: str
    size: int
    timeout: float
    quiet: bool
    as_json: bool

    def report(self, event: str, line: str, **fields: object) -> None:
        if self.as_json:
            print_json({"event": event, **fields}, one_line=True)
        else:
            click.echo(line, err=event == "failed")

    @contextmanager
    def deadline(self, peer: Address) -> Iterator[None]:
        with anyio.move_on_after(self.timeout) as scope:
            yield
        if scope.cancelled_caught:
            raise TimeoutError(errno.ETIMEDOUT, f"{peer} did not answer in {self.timeout:g} s")


@click.command()
@click.argument("address", type=AddressType(rping.PORT), required=False)
@click.option("-l", "--listen", is_flag=True, help="Be the server.")
@click.option("--once", is_flag=True, help="Server: serve one client, and exit.")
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
    "-S",
    "--size",
    type=SizeType(most=2**30),
    help="The bytes in a ping, or the most that a server takes.  [default: 64; server: 16MiB]",
)
@click.option(
    "-W",
    "--timeout",
    type=SecondsType(),
    default="10",
    show_default=True,
    help="How long connecting, or one ping, may take.",
)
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
    host, port = address or ("", rping.PORT)
    if listen:
        for name in ("count", "interval"):
            if ctx.get_parameter_source(name) is not ParameterSource.DEFAULT:
                ctx.fail(f"--{name} is for the client, and cannot go with --listen.")
        place = Address(host or "0.0.0.0", port)
        run = _Run(place, provider, size or _SERVER_SIZE, timeout, quiet, as_json)
        ctx.exit(0 if anyio.run(_serve, run, once) else 1)

    if once:
        ctx.fail("--once needs --listen. For one ping, pass --count 1.")
    if not host:
        ctx.fail("Name the host to ping, or pass --listen to be the server.")
    if not port:
        ctx.fail("Port 0 cannot be pinged; use the one that the server printed.")
    run = _Run(Address(host, port), provider, size or _CLIENT_SIZE, timeout, quiet, as_json)
    times = _Times()
    try:
        anyio.run(_ping, run, count, interval, times)
    finally:
        if times.count:
            times.report(run)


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

    def report(self, run: _Run) -> None:
        least, mean, most = (round(t, 3) for t in (self.least, self.total / self.count, self.most))
        line = f"{_pings(self.count)}, min/avg/max = {least:.3f}/{mean:.3f}/{most:.3f} ms"
        run.report("summary", line, pings=self.count, min_ms=least, avg_ms=mean, max_ms=most)


def _pings(count: int) -> str:
    return "1 ping" if count == 1 else f"{count} pings"


def _peer_of(connection: anyrdma.Connection) -> Address:
    host = connection.extra(SocketAttribute.remote_address)[0]
    return Address(host, connection.extra(SocketAttribute.remote_port))


def _report_connected(run: _Run, connection: anyrdma.Connection) -> None:
    peer = _peer_of(connection)
    provider = connection.extra(RdmaAttribute.provider)
    device = connection.extra(RdmaAttribute.device)
    line = f"connected to {peer} with {provider}" + (f" on {device}" if provider != device else "")
    run.report("connected", line, peer=str(peer), provider=provider, device=device)


async def _ping(run: _Run, count: int | None, interval: float, times: _Times) -> None:
    async with anyrdma.open_fabric(provider=run.provider) as fabric:
        outgoing = await fabric.prepare_connect(*run.address, options=rping.options(run.timeout))
        client = await rping.Client.prepare(outgoing.connection, run.size)
        connection = await outgoing.connect()
        _report_connected(run, connection)
        peer = _peer_of(connection)
        for number in itertools.count() if count is None else range(count):
            if number:
                await anyio.sleep(interval)
            with run.deadline(peer):
                time = round(1000 * await client.ping(), 3)
            times.add(time)
            if not run.quiet:
                line = f"{run.size} bytes from {peer}: seq={number} time={time:.3f} ms"
                run.report("ping", line, peer=str(peer), seq=number, bytes=run.size, time_ms=time)


async def _serve(run: _Run, once: bool) -> bool:
    async with anyrdma.open_fabric(provider=run.provider) as fabric:
        acceptor = await fabric.create_acceptor(*run.address, options=rping.options(run.timeout))
        place = Address(run.address.host, acceptor.extra(SocketAttribute.local_port))
        provider = acceptor.extra(RdmaAttribute.provider)
        line = f"listening on {place} with {provider}"
        run.report("listening", line, host=place.host, port=place.port, provider=provider)
        if once:
            return await _serve_client(run, await acceptor.next_incoming())
        try:
            async with anyio.create_task_group() as clients:
                async for incoming in acceptor:
                    clients.start_soon(_serve_client, run, incoming)
        except* OSError as failures:
            # The acceptor or our output has failed, and the caller expects a plain error.
            raise failures.exceptions[0] from None
    return True


async def _serve_client(run: _Run, incoming: anyrdma.IncomingConnection) -> bool:
    """Return whether all went well. One client's failure must not stop the server."""
    peer, count = _peer_of(incoming.connection), 0
    try:
        async with incoming:
            connection = await incoming.accept()
            _report_connected(run, connection)
            server = rping.Server(connection, run.size)
            while (source := await server.next_source()) is not None:
                with run.deadline(peer):
                    await server.echo(source)
                if not run.quiet:
                    line = f"{source.length} bytes from {peer}: seq={count}"
                    run.report("ping", line, peer=str(peer), seq=count, bytes=source.length)
                count += 1
    except BrokenPipeError:
        # That is our own output. A connection raises BrokenResourceError.
        raise
    except FAILURES as error:
        line = f"{peer} failed after {_pings(count)}: {describe(error)}"
        run.report("failed", line, peer=str(peer), pings=count, error=describe(error))
        return False
    run.report("disconnected", f"{peer} left after {_pings(count)}", peer=str(peer), pings=count)
    return True
