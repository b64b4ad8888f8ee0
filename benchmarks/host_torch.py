"""Measure torch.distributed on the soft provider beside Gloo, by turns in the same processes."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

MIB = 1 << 20
BACK_ENDS = ["anyrdma", "gloo"]


def memory(field: str) -> float:
    """Return a figure of this process's, in MiB."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def run_rank(rank: int, size: int, rounds: int, store: str) -> Iterator[dict[str, Any]]:
    import torch
    import torch.distributed as dist

    import anyrdma.torch  # noqa: F401

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    groups = {name: dist.new_group(backend=name) for name in BACK_ENDS}

    def largest(figure: float) -> float:
        dist.all_reduce(figures := torch.tensor(figure), dist.ReduceOp.MAX)
        return figures.item()

    def result(case: str, unit: str, figures: dict[str, float], targets: dict[int, float]) -> Any:
        ours, theirs = (figures[name] for name in BACK_ENDS)
        return {
            "case": f"{case}, {size} ranks",
            "backend": "asyncio",
            "unit": unit,
            "anyrdma": ours,
            "peer": theirs,
            "peer_name": "Gloo",
            "ratio": ours / theirs if theirs else None,
            "target": targets.get(size),
            "better": "lower",
        }

    def seconds(call: Callable[..., object], count: int, scale: float) -> dict[str, float]:
        samples: dict[str, list[float]] = {name: [] for name in BACK_ENDS}
        # The first round warms up, and the order alternates so that drift favours neither.
        for turn in range(1 + rounds):
            for name in BACK_ENDS[:: 1 if turn % 2 else -1]:
                dist.barrier()
                start = time.perf_counter()
                for _ in range(count):
                    call(group=groups[name])
                samples[name].append(largest(time.perf_counter() - start) / count * scale)
        return {name: median(each[1:]) for name, each in samples.items()}

    # This comes first, while neither has buffers left from an earlier call.
    huge, growth = torch.ones(256 * MIB // 4), {}
    for name in BACK_ENDS:
        dist.all_reduce(torch.ones(1), group=groups[name])
        Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
        before = memory("VmRSS")
        dist.all_reduce(huge, group=groups[name])
        growth[name] = largest(memory("VmHWM") - before)
    del huge
    yield result("all-reduce 256 MiB: extra memory", "MiB", growth, {})

    large, one = torch.empty(64 * MIB // 4).fill_(0), torch.zeros(1)
    yield result(
        "all-reduce 64 MiB",
        "ms",
        seconds(partial(dist.all_reduce, large), 3, 1e3),
        {2: 0.6, 4: 0.9},
    )
    yield result(
        "broadcast 64 MiB",
        "ms",
        seconds(partial(dist.broadcast, large, 0), 3, 1e3),
        {2: 0.5, 4: 0.9},
    )
    yield result(
        "all-reduce one number", "us", seconds(partial(dist.all_reduce, one), 200, 1e6), {2: 1.0}
    )
    dist.destroy_process_group()


def measure(size: int, rounds: int) -> list[dict[str, Any]]:
    settings = {
        "ANYRDMA_PROVIDER": "soft",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        # As torchrun sets it.
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, str(size), f"--rounds={rounds}", f"--folder={folder}"]
        ranks = [
            subprocess.Popen([*command, f"--rank={rank}"], env=os.environ | settings)
            for rank in range(size)
        ]
        try:
            if any(rank.wait() for rank in ranks):
                sys.exit("a rank failed")
        finally:
            for rank in ranks:
                rank.kill()
        return list(json.loads(Path(folder, "0.json").read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[2, 4], metavar="RANKS")
    parser.add_argument("--rounds", type=int, default=7, metavar="N", help="by default, 7")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds < 1 or min(arguments.sizes) < 2:
        parser.error("it takes at least one round, and two ranks")
    if (rank := arguments.rank) is not None:
        folder = arguments.folder
        figures = run_rank(rank, arguments.sizes[0], arguments.rounds, folder / "store")
        (folder / f"{rank}.json").write_text(json.dumps(list(figures)))
        return

    results = []
    for size in arguments.sizes:
        for result in measure(size, arguments.rounds):
            line = "{case:<42} {anyrdma:>8.1f} {unit:<4} Gloo {peer:>8.1f}".format_map(result)
            print(line, f" ratio {result['ratio']:.2f}" if result["ratio"] else "", flush=True)
            results.append(result)
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
