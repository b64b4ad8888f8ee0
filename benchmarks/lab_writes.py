"""In a guest with --icount: count the calling thread's instructions per WRITE.

Prints one JSON object for each library, back end and case.
"""

import argparse
import gc
import importlib
import statistics
import time
from collections import defaultdict
from contextlib import AsyncExitStack

import anyio
import lab_work as work


async def measure(backend: str, libraries: list[str], name: str, rounds: int) -> None:
    case = work.CASES[name]
    memory = work.Memory()
    zeros = bytes(work.SIZE)
    async with AsyncExitStack() as stack:
        runs: dict[str, work.Runs] = {}
        for library in libraries:
            module = importlib.import_module(f"lab_{library}")
            runs[library] = await stack.enter_async_context(module.open_runs(memory, case.spin))
        # Each library pays for collecting its own garbage, but not for scanning the imports.
        gc.freeze()
        expected = memory.expected(case)
        counts = defaultdict(list)
        for _ in range(rounds):
            for library in libraries:
                if (run := runs[library].get(name)) is None:
                    continue
                memory.target[:] = zeros
                gc.collect()
                start = time.thread_time_ns()
                await run()
                counts[library].append((time.thread_time_ns() - start) / len(case.offsets))
                if memory.target[:] != expected:
                    raise RuntimeError(f"{library} wrote the wrong bytes in: {case.title}")
        for library, values in counts.items():
            work.report(library, backend, name, statistics.median(values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+")
    parser.add_argument("--cases", nargs="+", required=True)
    parser.add_argument("--rounds", type=int, required=True)
    args = parser.parse_args()
    work.require_lab()
    for backend in work.BACKENDS:
        for name in args.cases:
            anyio.run(measure, backend, args.libraries, name, args.rounds, backend=backend)


if __name__ == "__main__":
    main()
