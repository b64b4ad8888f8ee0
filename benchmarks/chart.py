"""Draw each ratio that has a target, from the JSON of host.py and lab.py."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Result = dict[str, Any]
Rows = dict[tuple[str, str], list[Result]]

COLOURS = {"asyncio": "#0072b2", "trio": "#e69f00"}
TITLES = {"lower": "Cost: shorter is better", "higher": "Rate: longer is better"}
ROW = 0.76


def draw_panel(axes: Axes, rows: Rows, better: str) -> None:
    widest = max(max(r["ratio"], r["target"]) for results in rows.values() for r in results)
    labels = []
    for row, ((case, peer), results) in enumerate(rows.items()):
        target = results[0]["target"]
        labels.append(f"{case}\nagainst {peer}")
        height = ROW / len(results)
        for index, result in enumerate(results):
            ratio, backend = result["ratio"], result["backend"]
            y = row - ROW / 2 + (index + 0.5) * height
            axes.barh(y, ratio, height * 0.9, color=COLOURS.get(backend, "grey"), label=backend)
            met = ratio <= target if better == "lower" else ratio >= target
            # In a column of their own, the figures cannot collide with the target's mark.
            text = f"{ratio:.2f}" if met else f"{ratio:.2f} missed"
            axes.text(widest * 1.04, y, text, va="center", color="black" if met else "#b00020")
        axes.vlines(target, row - 0.45, row + 0.45, color="black", linewidth=2, label="target")
    axes.set_yticks(range(len(rows)), labels)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlim(0, widest * 1.22)
    axes.set_title(TITLES[better], loc="left", fontweight="bold")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw(panels: dict[str, Rows]) -> Figure:
    heights = [len(rows) for rows in panels.values()]
    figure = Figure(figsize=(8.5, 1.6 + 0.5 * sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (better, rows) in zip(column, panels.items(), strict=True):
        draw_panel(axes, rows, better)
    column[-1].set_xlabel("anyrdma's figure divided by its peer's, on software devices")
    handles, labels = column[0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside upper right", ncols=4, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="JSON")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(__file__).parent.parent / "docs" / "performance.svg",
        help="an SVG or a PNG; by default, docs/performance.svg",
    )
    arguments = parser.parse_args()

    panels: dict[str, Rows] = {}
    for path in arguments.results:
        for result in json.loads(path.read_text()):
            if result["target"] is not None:
                rows = panels.setdefault(result["better"], {})
                rows.setdefault((result["case"], result["peer_name"]), []).append(result)
    if not panels:
        parser.error("none of these results has a target")
    # With a fixed salt and no date, the same figures give the same file.
    with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "anyrdma"}):
        draw(panels).savefig(arguments.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
