"""Running many checks in one launch, since each launch spends seconds on importing PyTorch."""

import gc
import os
import signal
import socket
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # PyTorch imports this late, and every rank would pay for it.
import torch.distributed as dist

import anyrdma.torch  # noqa: F401

PATIENCE = timedelta(seconds=30)
#: Before this release, PyTorch cannot take us as the back end of one device.
IS_PER_DEVICE = torch.__version__ >= "2.16"


def fork_ranks(size):
    """Return in each of ``size`` children, which have the variables that a launcher would set."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.update(MASTER_PORT=str(probe.getsockname()[1]), WORLD_SIZE=str(size))
    # Or each rank would spend seconds on collecting PyTorch as it exits.
    gc.freeze()
    children = []
    for rank in range(size):
        if not (child := os.fork()):
            os.environ["RANK"] = str(rank)
            # Nothing else would end a rank that hangs.
            signal.alarm(180)
            return
        children.append(child)
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    sys.exit(f"the ranks ended with {statuses}" if any(statuses) else 0)


def run_checks(names):
    """Call each ``check_`` function, and list those that pass in a folder.

    The program's arguments are that folder and the number of ranks.
    """
    fork_ranks(int(sys.argv[2]))
    warnings.filterwarnings("ignore", category=FutureWarning)
    dist.init_process_group("anyrdma", timeout=PATIENCE)
    gloo = dist.new_group(backend="gloo", timeout=PATIENCE)
    with Path(sys.argv[1], f"passed-{dist.get_rank()}").open("w", buffering=1) as passed:
        for name, check in names.items():
            if name.startswith("check_"):
                check(gloo)
                print(name, file=passed)
    dist.destroy_process_group()


def as_on_gloo(gloo, body, *arguments, **tolerance):
    """Call ``body(group, *arguments)`` on both back ends, with the same seed, and compare."""
    results = []
    for group in dist.group.WORLD, gloo:
        torch.manual_seed(dist.get_rank())
        results.append(body(group, *arguments))
    torch.testing.assert_close(
        *results, **tolerance, msg=lambda text: f"{body.__name__}{arguments}: {text}"
    )
    return results[0]
