"""Two trainer ranks hold rows of a model, and replicas with no event loop pull its columns.

    python weight_sync.py [HOST]

One replica joins late and one is killed, and the rest are undisturbed. It needs NumPy.
"""

import multiprocessing
import sys
from contextlib import ExitStack
from multiprocessing.connection import Connection

import numpy as np

from anyrdma import weights

NAMES, SIZE, HALF, LAST = [f"layer{n}.weight" for n in range(8)], 256, 128, 5


def replica(
    name: str, sources: list[tuple[str, int]], half: int, first: int, pipe: Connection
) -> None:
    columns = {each: np.zeros((SIZE, HALF), np.float16) for each in NAMES}
    shards = {each: weights.Shard(columns[each], (SIZE, SIZE), (0, half * HALF)) for each in NAMES}
    total, done = sum(array.nbytes for array in columns.values()), 0

    def progress(nbytes: int) -> None:  # tqdm's `update` fits here too.
        nonlocal done
        done += nbytes
        sys.stdout.write(f"replica {name}: {done / total:.0%}\n")

    versions = [first - 1]
    with weights.open_blocking_subscriber(sources) as subscriber:
        while versions[-1] < LAST:
            done = 0
            version = subscriber.pull_into(shards, newer_than=versions[-1], progress=progress)
            assert all((array == version).all() for array in columns.values())
            versions.append(version)
            pipe.send(version)
    pipe.send(versions[1:])


def trainer(host: str) -> None:
    """A real job has a process for each rank, and passes its FSDP state dict as it is."""
    rows = [{name: np.zeros((HALF, SIZE), np.float32) for name in NAMES} for _ in range(2)]
    processes: dict[str, multiprocessing.Process] = {}
    pipes = {}
    with ExitStack() as stack:
        ranks = [stack.enter_context(weights.open_blocking_publisher(host)) for _ in rows]
        sources = [(host, publisher.port) for publisher in ranks]
        for version in range(1, LAST + 1):
            for name in {1: "ABC", 3: "D"}.get(version, ""):
                pipes[name], theirs = multiprocessing.Pipe()
                arguments = name, sources, len(processes) % 2, version, theirs
                processes[name] = multiprocessing.Process(
                    target=replica, args=arguments, daemon=True
                )
                processes[name].start()
                theirs.close()
            if version == 4:
                processes["B"].kill()
                del pipes["B"]

            for rank, publisher in enumerate(ranks):
                shards = {}
                for name, array in rows[rank].items():
                    array += 1  # A step of training.
                    shards[name] = weights.Shard(array, (SIZE, SIZE), (rank * HALF, 0))
                publisher.publish(shards, version, dtype=np.float16)

            # Training could go on at once. This waits only so that each replica sees each version.
            for pipe in pipes.values():
                while pipe.recv() < version:
                    pass
            sys.stdout.write(f"version {version} reached {', '.join(pipes)}\n")
    for name, pipe in pipes.items():
        sys.stdout.write(f"replica {name} had versions {pipe.recv()}\n")
    for process in processes.values():
        process.join()


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")  # A forked child cannot use its parent's devices.
    trainer(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1")
