"""Printing tables, JSON and errors, and what ``anyrdma doctor`` finds."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import anyio
import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

#: What the host or a peer can cause. Anything else is a bug, and keeps its traceback.
FAILURES = (OSError, anyio.BrokenResourceError, anyio.EndOfStream)


Status = Literal["ok", "note", "warning", "error"]


def describe(error: BaseException) -> str:
    """Return an error's message, without the errno in front."""
    if isinstance(error, anyio.EndOfStream):
        return "the peer disconnected"
    return getattr(error, "strerror", None) or str(error) or "the connection broke"


def print_json(value: object, *, one_line: bool = False) -> None:
    click.echo(json.dumps(value, indent=None if one_line else 2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # Fitting the table to the terminal would cut GIDs short, and break rows for grep.
    Console(width=sys.maxsize, height=1, markup=False, emoji=False, highlight=False).print(table)


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    remedy: str | None = None


def from_error(check: str, status: Status, error: Exception, prefix: str = "") -> Finding:
    # anyrdma's errors put the remedy after a semicolon.
    detail, _, remedy = describe(error).partition("; ")
    return Finding(check, status, prefix + detail, remedy or None)
