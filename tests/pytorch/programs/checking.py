"""Running many checks in one launch, since each launch spends seconds on importing PyTorch."""

import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import anyrdma.torch  # noqa: F401

PATIENCE = timedelta(seconds=30)
#: Before this release, PyTorch cannot take us as the back end of one device.
IS_PER_DEVICE = torch.__version__ >= "2.16"


def run_checks(names):
    """Call each ``check_`` function, and list those that pass in the folder given as argument."""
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
