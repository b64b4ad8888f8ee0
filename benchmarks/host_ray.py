"""Measure Ray's tensor transport on the soft provider beside the object store, by turns.

Each figure is from the call that returns a tensor to the end of the call that has taken it.
"""

import argparse
import json
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from host_isolation import Isolated
from host_trial import Figures

MIB = 1 << 20
WAYS = ["anyrdma", "object store"]


@dataclass(frozen=True)
class Trial:
    rounds: int

    def run(self, backend: str) -> Figures:
        with tempfile.TemporaryDirectory() as home:
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", ANYRDMA_PROVIDER="soft")
            import ray

            ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=home)
            try:
                return self.measure()
            finally:
                ray.shutdown()

    def measure(self) -> Figures:
        import ray
        import torch

        import anyrdma.ray  # noqa: F401

        @ray.remote(num_cpus=0, enable_tensor_transport=True)
        class Actor:
            def __init__(self) -> None:
                self.tensor = torch.arange(64 * MIB // 4, dtype=torch.int32)

            def give(self) -> Any:
                return self.tensor

            def take(self, tensor: Any) -> bool:
                return torch.equal(tensor[:: 1 << 16], self.tensor[:: 1 << 16])

        # An actor that has used a transport pickles tensors differently, so each way has its own.
        sources, receiver = {way: Actor.remote() for way in WAYS}, Actor.remote()
        give = {
            "anyrdma": sources["anyrdma"].give.options(tensor_transport="anyrdma"),
            "object store": sources["object store"].give,
        }
        samples: dict[str, list[float]] = {way: [] for way in WAYS}
        # The first round warms up, and the order alternates so that drift favours neither.
        for turn in range(1 + self.rounds):
            for way in WAYS[:: 1 if turn % 2 else -1]:
                start = time.perf_counter()
                if not ray.get(receiver.take.remote(give[way].remote())):
                    raise SystemExit("the tensor arrived changed")
                samples[way].append((time.perf_counter() - start) * 1e3)
        return tuple(median(samples[way][1:]) for way in WAYS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, metavar="N", help="by default, 15")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("it takes at least one round")
    ours, theirs = Isolated(Trial(arguments.rounds)).run("asyncio")
    result = {
        "case": "Ray: 64 MiB between actors",
        "backend": "asyncio",
        "unit": "ms",
        "anyrdma": ours,
        "peer": theirs,
        "peer_name": "object store",
        "ratio": ours / theirs,
        "target": 0.5,
        "better": "lower",
    }
    line = "{case:<42} {anyrdma:>8.1f} {unit:<4} {peer_name} {peer:>8.1f}  ratio {ratio:.2f}"
    print(line.format_map(result))
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps([result], indent=2) + "\n")


if __name__ == "__main__":
    main()
