"""Figures from timings, and their tables."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import click

from ..output import print_table
from ..parameters import format_size
from .protocol import STREAM_TESTS, Trial


@dataclass
class Result:
    trial: Trial
    cycles: int = 0
    seconds: float = 0
    #: The seconds that each cycle took, in a trial of latency.
    samples: list[float] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    def figures(self) -> dict[str, Any]:
        trial = self.trial
        messages = self.cycles * trial.depth
        row = {**asdict(trial), "messages": messages, "seconds": self.seconds, **self.details}
        if trial.test in STREAM_TESTS:
            row["depth"] = None
        if trial.mode == "latency":
            ordered = sorted(self.samples)
            row["median_us"] = 1e6 * statistics.median(ordered)
            row["p99_us"] = 1e6 * ordered[math.ceil(len(ordered) * 99 / 100) - 1]
        else:
            row["bytes_per_second"] = messages * trial.size / self.seconds
            row["messages_per_second"] = messages / self.seconds
        return row


def print_run(run: dict[str, Any]) -> None:
    """Print as tables what ``--json`` would print."""
    spin = "default" if run["spin"] is None else f"{run['spin']:g} s"
    click.echo(
        f"Provider {run['provider']}, device {run['device']}, peer {run['peer']}, "
        f"{run['backend']}, spin {spin}"
    )
    rows = run["results"]
    _print_section(
        "Latency of a round trip",
        {"Messages": "messages", "Median (us)": "median_us", "p99 (us)": "p99_us"},
        [row for row in rows if row["mode"] == "latency"],
    )
    _print_section(
        "Throughput",
        {"Depth": "depth", "MB/s": "megabytes", "Messages/s": "messages_per_second"},
        [
            {**row, "megabytes": row["bytes_per_second"] / 1e6}
            for row in rows
            if row["mode"] == "throughput"
        ],
    )


def _print_section(title: str, columns: dict[str, str], rows: Sequence[dict[str, Any]]) -> None:
    if not rows:
        return
    click.echo(f"\n{title}")
    has_transfers = any("rails" in row for row in rows)
    headings = ["Test", *(heading.rjust(11) for heading in ["Size", *columns])]
    print_table(
        [*headings, "Carried by"] if has_transfers else headings,
        (
            [
                row["test"],
                format_size(row["size"]).rjust(11),
                *(_spell(row[key]).rjust(11) for key in columns.values()),
                *([_carriers(row)] if has_transfers else []),
            ]
            for row in rows
        ),
    )


def _carriers(row: dict[str, Any]) -> str:
    """Name what carried a transfer's bytes, with each one's share if there were several."""
    if "rails" not in row:
        return "-"
    copied = {"shared memory": row["shared_memory"], "header stream": row["inline"]}
    sizes = +Counter(row["rails"] | copied)
    if len(sizes) == 1:
        return ", ".join(sizes)
    return ", ".join(f"{name} {size / sizes.total():.0%}" for name, size in sizes.items())


def _spell(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"
