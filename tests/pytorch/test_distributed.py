"""torch.distributed on anyrdma. The checks are in programs/, each of which is launched once."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
from example_helpers import EXAMPLES

pytestmark = [
    pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch"),
    pytest.mark.timeout(240),
]

PROGRAMS = Path(__file__).parent / "programs"
SETTINGS = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def python(*arguments):
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | SETTINGS,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output, complaints = process.communicate(timeout=200)
        finally:
            # Unlike a kill, this lets torchrun stop its ranks.
            process.terminate()
    return subprocess.CompletedProcess(arguments, process.returncode, output, complaints)


def torchrun(size, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--nproc-per-node={size}", "--master-addr=127.0.0.1", f"--master-port={port}"
    return python("-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1", *arguments)


def functions_in(program, prefix):
    return re.findall(rf"^def ({prefix}\w+)", (PROGRAMS / program).read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    ("program", "size"),
    [("collectives.py", 3), ("training.py", 4), ("callbacks.py", 2), ("tools.py", 2)],
)
def test_the_results_are_gloos(program, size, tmp_path):
    done = python(PROGRAMS / program, tmp_path, str(size))
    assert done.returncode == 0, done.stderr
    assert not re.search("Traceback|Exception ignored|terminate called", done.stderr), done.stderr
    for rank in range(size):
        assert (tmp_path / f"passed-{rank}").read_text().split() == functions_in(program, "check_")


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    done = python(PROGRAMS / "endings.py", folder := tmp_path_factory.mktemp("endings"))
    assert done.returncode == 0, done.stderr
    return folder


#: The ranks that are meant to end badly, and their statuses.
CASUALTIES = {
    ("scene_killed_in_a_collective", 2): -signal.SIGKILL,
    ("scene_killed_under_ddp", 0): -signal.SIGKILL,
    ("scene_uncaught_exception", 1): 1,
}


@pytest.mark.parametrize("scene", functions_in("endings.py", "scene_"))
def test_a_job_ends(scene, endings):
    statuses = json.loads((endings / "statuses.json").read_text())[scene]
    logs = [(endings / f"{scene}-{rank}.log").read_text() for rank in range(3)]
    assert statuses == [CASUALTIES.get((scene, rank), 0) for rank in range(3)], "\n".join(logs)
    for status, log in zip(statuses, logs, strict=True):
        assert log.endswith("ZeroDivisionError\n") if status == 1 else not log, log


def test_naming_the_back_end_needs_no_import():
    if tuple(map(int, metadata.version("torch").split(".")[:2])) < (2, 14):
        pytest.skip("needs a PyTorch that has an entry point for back ends")
    if not list(metadata.distributions(name="anyrdma")):
        pytest.skip("needs anyrdma to be installed")
    done = python(
        "-c",
        "import torch.distributed as dist\n"
        "dist.init_process_group('anyrdma', store=dist.HashStore(), rank=0, world_size=1)\n"
        "dist.barrier()\n"
        "print(dist.get_backend())",
    )
    assert (done.returncode, done.stdout) == (0, "anyrdma\n"), done.stderr


def test_the_example_learns():
    done = torchrun(2, EXAMPLES / "torch_ddp.py")
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    losses = re.findall(r"loss (\S+) over 2 ranks", done.stdout)
    assert len(losses) == 3
    assert float(losses[0]) > 5 > 0.01 > float(losses[-1])
