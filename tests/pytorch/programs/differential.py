"""Run the programs with the given seeds on Gloo and on anyrdma, and compare every rank's results.

    python differential.py SEED...

This prints what differed, with each rank's log. PyTorch takes seconds to import, so most programs'
ranks are forked from this process.
"""

import faulthandler
import gc
import multiprocessing
import os
import random
import re
import signal
import socket
import sys
import tempfile
import warnings
from pathlib import Path

import random_steps
import torch
import torch.distributed as dist
from random_steps import PATIENCE

import anyrdma.torch  # noqa: F401

MOST_FAILURES = 3
FORK = multiprocessing.get_context("fork")


def start_of(seed):
    return "spawn" if seed % 25 == 0 else "fork_after_use" if seed % 4 == 0 else "fork"


def be_a_rank(seed, backend, rank, size, listener, folder):
    log = os.open(folder / f"{backend}-{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(2 * PATIENCE.seconds)
    warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
    # As under init_method="tcp://...", the store goes when rank 0 does.
    with listener:
        address, descriptor = listener.getsockname(), None if rank else listener.detach()
    store = dist.TCPStore(*address, size, not rank, PATIENCE, master_listen_fd=descriptor)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
    dist.barrier()
    me = random_steps.Rank(seed)
    me.play()
    torch.save(me.results, folder / f"{backend}-{rank}.results")


def use_and_destroy_a_group(backend):
    """Leave behind whatever a back end keeps for the whole process, for children to inherit."""
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(20)]
    torch.futures.wait_all([work.get_future().then(lambda done: None) for work in works])
    dist.destroy_process_group()


def launch(seed, backend, size, folder):
    """Run all the ranks, and exit with 0 if they all do."""
    # Gloo's results do not depend on how its ranks start.
    start = "fork" if backend == "gloo" else start_of(seed)
    if start == "fork_after_use":
        use_and_destroy_a_group(backend)
    context = multiprocessing.get_context("spawn") if start == "spawn" else FORK
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ranks = [
            context.Process(target=be_a_rank, args=(seed, backend, rank, size, listener, folder))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
    for process in ranks:
        process.join()
    statuses = [process.exitcode for process in ranks]
    sys.exit(f"seed {seed}: the ranks on {backend} ended with {statuses}" if any(statuses) else 0)


def differences(seed, size, folder):
    # The two run side by side, since each spends much of its time waiting.
    launchers = {
        backend: FORK.Process(target=launch, args=(seed, backend, size, folder))
        for backend in ("gloo", "anyrdma")
    }
    for launcher in launchers.values():
        launcher.start()
    for launcher in launchers.values():
        launcher.join()
    if failed := [backend for backend, launcher in launchers.items() if launcher.exitcode]:
        return [f"it failed on {backend}" for backend in failed]
    found = []
    for rank in range(size):
        gloos, ours = (torch.load(folder / f"{name}-{rank}.results") for name in launchers)
        for step in gloos | ours:
            try:
                torch.testing.assert_close(ours.get(step), gloos.get(step), rtol=0, atol=0)
            except (AssertionError, TypeError) as error:
                found.append(f"rank {rank}, step {step}: {' '.join(str(error).split())}")
    return found


def main(seeds):
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    gc.freeze()
    failures = 0
    for seed in seeds:
        start = start_of(seed)
        size = 2 if start == "spawn" else random.Random(seed).choice([2, 3, 3, 4])
        with tempfile.TemporaryDirectory() as name:
            found = differences(seed, size, folder := Path(name))
            logs = {path.name: path.read_text() for path in sorted(folder.glob("*.log"))}
        found += [f"{name} has a complaint" for name, log in logs.items() if "Traceback" in log]
        if found:
            print(f"seed {seed} differs, with {size} ranks by {start}:", *found, sep="\n    ")
            for name, log in logs.items():
                if name.startswith("anyrdma") or "Traceback" in log:
                    print(f"--- {name}\n{log}")
            if (failures := failures + 1) == MOST_FAILURES:
                break
        else:
            steps = set(re.findall(r"^\d+: (\w+)", logs["anyrdma-0.log"], re.MULTILINE))
            print(f"seed {seed} agrees:", start, *sorted(steps))
        sys.stdout.flush()
    sys.exit(bool(failures))


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
