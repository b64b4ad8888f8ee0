"""The options of ``anyrdma bench``, and which ends they start."""

import importlib.util
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import anyio
import click

from ..._util.typed import check_unambiguous, unquoted
from ..output import print_json
from ..parameters import Address, AddressType, SecondsType, SizeType, json_option, provider_option
from ..roles import (
    EVERY_HOST,
    check_role,
    given_options,
    listen_option,
    once_option,
    timeout_option,
)
from .child import child_server, exit_with_parent
from .ends import Settings, measure, serve
from .protocol import MAX_DEPTH, MAX_SIZE, MODES, PORT, RDMA_TESTS, TESTS, Trial, has_depth
from .results import print_run

_FOR_THE_CLIENT = {"local", "tests", "modes", "sizes", "depths", "tcp", "time", "count"}
_FOR_THE_SERVER = {"once", "max_bytes", "child"}


def _list_option(
    *names: str, item: Any, default: str, help: str, most: int = 0
) -> Callable[[Any], Any]:
    def split(ctx: click.Context, param: click.Parameter, values: Sequence[str]) -> list[Any]:
        try:
            for value in values:
                check_unambiguous(value, most)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None
        parts = ",".join(map(unquoted, values)).split(",")
        return list(dict.fromkeys(item.convert(part.strip(), param, ctx) for part in parts))

    return click.option(
        *names,
        multiple=True,
        default=[default],
        callback=split,
        metavar="LIST",
        show_default=True,
        help=help,
    )


@click.command()
@click.argument("address", type=AddressType(PORT), required=False)
@listen_option
@click.option("--local", is_flag=True, help="Start both ends, on this host's ADDRESS.")
@_list_option(
    "-t",
    "--tests",
    item=click.Choice(TESTS, case_sensitive=False),
    default=",".join(RDMA_TESTS),
    help="What to measure.",
)
@click.option("--tcp", is_flag=True, help="Also measure anyio's TCP stream.")
@_list_option(
    "-m",
    "--modes",
    item=click.Choice(MODES, case_sensitive=False),
    default=",".join(MODES),
    help="Which figures to take.",
)
@_list_option(
    "-S",
    "--sizes",
    item=SizeType(most=MAX_SIZE),
    most=MAX_SIZE,
    default="64,4k,64k,1m",
    help="Message sizes.",
)
@_list_option(
    "-d",
    "--depths",
    item=click.IntRange(1, MAX_DEPTH),
    most=MAX_DEPTH,
    default="2,16",
    help="SENDs, WRITEs, READs or transfers in flight, for throughput.",
)
@click.option(
    "--time", type=SecondsType(), default="250ms", show_default=True, help="The time for each row."
)
@click.option(
    "-c", "--count", type=click.IntRange(min=1), metavar="N", help="Instead, N messages a row."
)
@once_option
@click.option(
    "--max-bytes",
    type=SizeType(most=MAX_SIZE * MAX_DEPTH),
    default="64MiB",
    show_default=True,
    help="Server: the most that size times depth may be.",
)
@click.option("--child", is_flag=True, hidden=True)
@click.option(
    "--backend",
    type=click.Choice(["asyncio", "trio"], case_sensitive=False),
    default="asyncio",
    show_default=True,
    help="The event loop.",
)
@click.option(
    "--spin",
    type=SecondsType(allow_zero=True),
    help="How long to poll before sleeping; 0 turns that off.  [default: the library's]",
)
@click.option("--rails", metavar="NICS", help="For transfers: nearest, all, devices or addresses.")
@timeout_option("30", help="How long any one step may take.")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
@provider_option
@json_option
@click.pass_context
def bench(
    ctx: click.Context,
    /,
    address: Address | None,
    listen: bool,
    local: bool,
    tests: list[str],
    tcp: bool,
    modes: list[str],
    sizes: list[int],
    depths: list[int],
    time: float,
    count: int | None,
    once: bool,
    max_bytes: int,
    child: bool,
    **shared: Any,
) -> None:
    """Measure latency, bandwidth and message rate.

    ADDRESS is host, host:port or [::1]:port, and the port is 7175 by default. Without one, both
    ends run on loopback, as two processes. A LIST has commas between its items.

    \b
      anyrdma bench --tcp
      anyrdma bench --listen
      anyrdma bench node2 --tests write,read --sizes 4k,1m --depths 1,64
      anyrdma bench node2 --tests transfer --sizes 16m --depths 4
    """
    settings = Settings(**shared)
    _check_usage(ctx, settings)
    host, port = address or ("", PORT)
    if listen:
        if child:
            exit_with_parent()
        place = Address(host or EVERY_HOST, port)
        succeeded = anyio.run(serve, settings, place, max_bytes, once, backend=settings.backend)
        ctx.exit(0 if succeeded else 1)

    if address is not None and not local and not (host and port):
        ctx.fail("Name the server's host, and the port that it printed.")
    if settings.rails is not None and "transfer" not in tests:
        ctx.fail("Only transfers have rails. Add --tests transfer.")
    trials = _plan([*tests, "tcp"] if tcp and "tcp" not in tests else tests, modes, sizes, depths)
    with ExitStack() as stack:
        if local or address is None:
            host = host or "127.0.0.1"
            place = Address(host, 0 if port == PORT else port)
            arguments = _child_arguments(settings, place, trials)
            port = stack.enter_context(child_server(arguments, settings.timeout))
        place = Address(host, port)
        run = anyio.run(measure, settings, place, trials, time, count, backend=settings.backend)
    if settings.as_json:
        print_json(run)
    else:
        print_run(run)


def _check_usage(ctx: click.Context, settings: Settings) -> None:
    check_role(ctx, client_only=_FOR_THE_CLIENT, server_only=_FOR_THE_SERVER)
    if {"time", "count"} <= given_options(ctx):
        ctx.fail("Pass --time or --count, not both.")
    if importlib.util.find_spec(settings.backend) is None:
        ctx.fail("trio is not installed. In anyrdma's clone, run: pip install '.[trio]'")


def _plan(tests: list[str], modes: list[str], sizes: list[int], depths: list[int]) -> list[Trial]:
    # Rows that will be compared run close together in time.
    return [
        Trial(test, mode, size, depth)
        for mode in modes
        for size in sizes
        for test in tests
        for depth in (depths if has_depth(test, mode) else [1])
    ]


def _child_arguments(settings: Settings, place: Address, trials: list[Trial]) -> list[str]:
    return [
        str(place),
        f"--provider={settings.provider}",
        f"--backend={settings.backend}",
        f"--timeout={settings.timeout}",
        f"--max-bytes={max(trial.cycle_bytes for trial in trials)}",
        *([] if settings.spin is None else [f"--spin={settings.spin}"]),
        *([] if settings.rails is None else [f"--rails={settings.rails}"]),
    ]
