"""Addresses, sizes and times as people type them, and the options that commands share."""

import ipaddress
import math
import re
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio
import click

import anyrdma

from .._util.typed import parse_seconds, unquoted

if TYPE_CHECKING:
    _ParamType = click.ParamType[Any]
    _Choice = click.Choice[str]
else:
    # Older releases of click cannot be subscripted.
    _ParamType = click.ParamType
    _Choice = click.Choice

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([kmgt])i?)?b?")
_BRACKETED = re.compile(r"\[([^\[\]]+)\](?::(.*))?")
_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?")
_NOT_IN_A_NAME = re.compile(r"[\[\]:\s]")
_PORT = re.compile(r"[0-9]{1,5}")
_URL = re.compile(r"rdma://(.*?)/?", re.IGNORECASE)


class Address(NamedTuple):
    #: Empty if only a port was given.
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class AddressType(_ParamType):
    """``host``, ``host:port``, ``::1``, ``[::1]:port``, ``:port`` or ``port``, or a URL."""

    name = "address"

    def __init__(self, default_port: int) -> None:
        self.default_port = default_port

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> Address:
        if isinstance(value, Address):
            return value
        text = unquoted(value)
        if url := _URL.fullmatch(text):
            text = url[1]
        host, port = _split(text)
        if not text or (host and not _is_host(host)):
            self.fail(f"{value!r} is not like host, host:port or [::1]:port", param, ctx)
        if port is None:
            return Address(host, self.default_port)
        if not _PORT.fullmatch(port) or int(port) > 65535:
            self.fail(f"the port must be a number up to 65535, not {port!r}", param, ctx)
        return Address(host, int(port))


def _split(text: str) -> tuple[str, str | None]:
    if match := _BRACKETED.fullmatch(text):
        return match[1], match[2]
    if text.count(":") == 1:
        host, _, port = text.partition(":")
        return "" if host == "*" else host, port
    return ("", text) if text.isdigit() else (text, None)


def _is_host(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        # The resolver would take a slip such as 127.0.1 for some other address.
        return bool(_HOST_NAME.fullmatch(text)) and not text.replace(".", "").isdigit()
    # ipaddress takes anything for an interface's name, such as a stray bracket and a port.
    return not _NOT_IN_A_NAME.search(text.partition("%")[2])


class SizeType(_ParamType):
    """A number of bytes, such as ``4096``, ``64k`` or ``1.5 MiB``. Units are powers of 1024."""

    name = "size"

    def __init__(self, most: int = 2**31) -> None:
        self.most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = _SIZE.fullmatch(unquoted(str(value)).lower())
        # Without a unit, the point in 1.000 separates thousands.
        if match is None or ("." in match[1] and not match[2]):
            self.fail(f"{value!r} is not a size like 4096, 64k or 1MiB", param, ctx)
        size = Fraction(match[1]) * _UNITS[match[2] or ""]
        if size.denominator != 1:
            self.fail(f"{value!r} is not a whole number of bytes", param, ctx)
        if not 1 <= size <= self.most:
            limits = f"{format_size(1)} to {format_size(self.most)}"
            self.fail(f"{value!r} is not from {limits}", param, ctx)
        return int(size)


def format_size(size: int) -> str:
    """Spell a size exactly, in the largest unit that divides it."""
    for prefix, unit in reversed(_UNITS.items()):
        if prefix and size and size % unit == 0:
            return f"{size // unit} {prefix.upper()}iB"
    return f"{size} B"


class SecondsType(_ParamType):
    """A time, such as ``0.2``, ``5s`` or ``200ms``."""

    name = "seconds"

    def __init__(self, *, allow_zero: bool = False) -> None:
        self.allow_zero = allow_zero

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            seconds = parse_seconds(str(value))
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds < math.inf:
            self.fail(f"{value!r} is not a time like 0.2, 5s or 200ms", param, ctx)
        if not seconds and not self.allow_zero:
            self.fail("it must be more than 0", param, ctx)
        return seconds


class _ProviderType(_Choice):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(unquoted(value) or "auto", param, ctx)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _check_environment(ctx: click.Context, option: click.Parameter, provider: str) -> str:
    """Make a mistake in any of the library's variables bad usage, as one in this option's is."""

    async def check() -> None:
        async with anyrdma.open_fabric("soft") as fabric:
            # This reads the variables, and connects to nothing.
            fabric.connectable("127.0.0.1", 1)

    try:
        anyio.run(check)
    except ValueError as error:
        ctx.fail(str(error))
    return provider


provider_option = click.option(
    "--provider",
    type=_ProviderType(["auto", "verbs", "soft"], case_sensitive=False),
    default="auto",
    envvar="ANYRDMA_PROVIDER",
    show_default=True,
    show_envvar=True,
    callback=_check_environment,
    help="What does the RDMA.",
)
