"""What ``ping`` and ``bench`` share, as commands with a client and a server."""

import errno
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import anyio
import click
from anyio.abc import SocketAttribute
from click.core import ParameterSource

from anyrdma import RdmaAttribute

from .output import print_json
from .parameters import Address, SecondsType

#: Where a server listens if it is given no host.
EVERY_HOST = "0.0.0.0"

listen_option = click.option("-l", "--listen", is_flag=True, help="Be the server.")
once_option = click.option("--once", is_flag=True, help="Server: serve one client, and exit.")


def timeout_option(default: str, help: str) -> Callable[[Any], Any]:
    return click.option(
        "-W", "--timeout", type=SecondsType(), default=default, show_default=True, help=help
    )


def given_options(ctx: click.Context) -> set[str]:
    source = ctx.get_parameter_source
    return {name for name in ctx.params if source(name) is ParameterSource.COMMANDLINE}


def check_role(
    ctx: click.Context, *, client_only: Set[str], server_only: Set[str] = frozenset()
) -> None:
    """Fail if an option was given that only the other role takes."""
    listen = ctx.params["listen"]
    if misplaced := given_options(ctx) & (client_only if listen else server_only):
        complaint = "is for the client, and cannot go with" if listen else "needs"
        ctx.fail(f"--{min(misplaced).replace('_', '-')} {complaint} --listen.")


@contextmanager
def time_limit(seconds: float, complaint: str) -> Iterator[None]:
    """Like :func:`anyio.fail_after`, with an error that says what was late."""
    with anyio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise TimeoutError(errno.ETIMEDOUT, complaint)


def peer_of(connection: anyio.TypedAttributeProvider) -> Address:
    host = connection.extra(SocketAttribute.remote_address)[0]
    return Address(host, connection.extra(SocketAttribute.remote_port))


@dataclass(frozen=True)
class Reporter:
    """Prints each event as a line of text, or of JSON."""

    as_json: bool
    #: The events not to print.
    muted: Set[str] = frozenset()

    def report(self, event: str, line: str, **fields: object) -> None:
        if event in self.muted:
            return
        if self.as_json:
            print_json({"event": event, **fields}, one_line=True)
        else:
            click.echo(line, err=event == "failed")

    def report_listening(self, host: str, listener: anyio.TypedAttributeProvider) -> None:
        port = listener.extra(SocketAttribute.local_port)
        provider = listener.extra(RdmaAttribute.provider)
        line = f"listening on {Address(host, port)} with {provider}"
        self.report("listening", line, host=host, port=port, provider=provider)
