"""Groups that meet through PyTorch's own stores."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta

import anyio
import pytest

from anyrdma.group import GroupError, open_group

dist = pytest.importorskip("torch.distributed", reason="needs PyTorch")

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("no_launcher")]


@pytest.fixture(params=["tcp", "file"])
def make_store(request, tmp_path):
    def make(seconds):
        if request.param == "tcp":
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        else:
            store = dist.FileStore(str(tmp_path / "store"))
        store.set_timeout(timedelta(seconds=seconds))
        return dist.PrefixStore("group", store)

    return make


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("stores", "groups"), [(600, 0.2), (0.05, 1.5)], ids=["shorter", "longer"])
async def test_the_timeout_is_the_groups_and_leaves_the_store_free(make_store, stores, groups):
    store = make_store(stores)
    with pytest.raises(GroupError, match=f"rank 0 did not join within {groups} s"):
        async with open_group(1, 2, host="127.0.0.1", store=store, timeout=groups):
            pass
    store.set_timeout(timedelta(seconds=600))
    with anyio.fail_after(10):
        await anyio.to_thread.run_sync(store.set, "key", "value", abandon_on_cancel=True)
    assert store.get("key") == b"value"


PROGRAM = """
import os, anyio
from anyrdma.group import open_group

async def main():
    for _ in range(2):
        async with open_group(provider="soft", timeout=60) as group:
            await group.barrier()
    os.write(1, f"{group.rank}/{group.size} ".encode())

anyio.run(main)

import datetime, anyrdma.torch, torch.distributed as dist

store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
dist.init_process_group("anyrdma", store=store, rank=int(os.environ["RANK"]), world_size=2)
if dist.get_rank() == 1:
    try:
        dist.new_group(timeout=datetime.timedelta(seconds=0.5))
    except RuntimeError as error:
        store.set("error", str(error))
assert b"rank 0 did not join" in store.get("error")
"""


def test_a_job_of_torchruns_takes_no_second_port_and_outlives_a_timeout():
    with after_a_free_port() as next_job:
        port = next_job.getsockname()[1] - 1
        options = f"--nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port} --no-python"
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        command = [*torchrun, *options.split(), sys.executable, "-c", PROGRAM]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
            try:
                output, _ = job.communicate(timeout=100)
            finally:
                # Unlike a kill, this lets torchrun stop its ranks.
                job.terminate()
    assert (job.returncode, sorted(output.split())) == (0, ["0/2", "1/2"])


def after_a_free_port():
    """Return a server whose port comes after a free one."""
    for _ in range(100):
        with socket.create_server(("127.0.0.1", 0)) as free, suppress(OSError):
            return socket.create_server(("127.0.0.1", free.getsockname()[1] + 1))
    raise OSError("no two ports in a row are free")
