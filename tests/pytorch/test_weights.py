"""Weights between DTensors. The checks are in programs/. ``nox -s torch`` downloads the model."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch"),
    pytest.mark.timeout(300),
]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "MASTER_ADDR": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


def run(program, *arguments):
    command = [sys.executable, Path(__file__).parent / "programs" / program, *arguments]
    done = subprocess.run(
        command, env=os.environ | SETTINGS, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr, done.stderr


def test_any_placements_give_what_pytorch_does(tmp_path):
    run("resharding.py", tmp_path, "4")
    assert [len(path.read_text().split()) for path in tmp_path.glob("passed-*")] == [5] * 4


def test_replicas_have_whole_versions_bit_for_bit_through_every_mishap(tmp_path):
    hub = pytest.importorskip("huggingface_hub", reason="needs transformers")
    path = hub.try_to_load_from_cache(MODEL, "model.safetensors")
    if not isinstance(path, str):
        pytest.skip(f"needs {MODEL} in Hugging Face's cache")
    run("weight_sync.py", Path(path).parent, tmp_path)
