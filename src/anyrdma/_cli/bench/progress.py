"""Showing which trial is running, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from ..parameters import format_size
from .protocol import Trial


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
