"""The back end on a device. ``nox -s torch_lab`` runs this."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from rail_helpers import management_network

pytestmark = [pytest.mark.lab, pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")]

IWARP = "siw0", "siw1"


def run_job(address, folder):
    """Return the devices on which the job had connections."""
    return set(
        subprocess.check_output(
            [sys.executable, Path(__file__).parent / "programs/on_a_device.py", folder / "store"],
            env=os.environ | {"MASTER_ADDR": address, "OMP_NUM_THREADS": "1"},
            text=True,
        ).split()
    )


@pytest.fixture
def roce_alone():
    """Remove the siw devices, which might connect first and carry it all."""
    for name in IWARP:
        subprocess.run(["rdma", "link", "delete", name], check=True)
    yield
    for name in IWARP:
        subprocess.run(
            ["rdma", "link", "add", name, "type", "siw", "netdev", f"{name}-eth"], check=True
        )


def total_of(pattern):
    return sum(int(path.read_text()) for path in Path("/sys/class").glob(pattern))


@pytest.mark.timeout(800)
def test_an_all_reduce_and_a_ddp_step_on_rxe(tmp_path):
    devices = run_job("192.0.2.2", tmp_path)
    assert devices
    assert devices <= {"rxe0", "rxe1"}


@pytest.mark.timeout(800)
def test_a_job_that_meets_without_rdma_moves_its_tensors_over_rxe(tmp_path, roce_alone):
    counters = "infiniband/rxe*/ports/1/hw_counters/rcvd_pkts", "net/lo/statistics/rx_bytes"
    with management_network() as address:
        before = list(map(total_of, counters))
        run_job(address, tmp_path)
        packets, over_tcp = (
            total_of(each) - was for each, was in zip(counters, before, strict=True)
        )
    # Its shortest tensor has 256 KiB, and a packet 4 KiB.
    assert packets >= 256
    assert over_tcp < 128 << 10
