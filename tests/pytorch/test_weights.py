"""A real model's weights, from FSDP2 to tensor parallelism. ``nox -s torch`` downloads it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

hub = pytest.importorskip("huggingface_hub", reason="needs transformers")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.mark.timeout(300)
def test_replicas_have_whole_versions_bit_for_bit_through_every_mishap(tmp_path):
    path = hub.try_to_load_from_cache(MODEL, "model.safetensors")
    if not isinstance(path, str):
        pytest.skip(f"needs {MODEL} in Hugging Face's cache")
    program = Path(__file__).parent / "programs/weight_sync.py"
    done = subprocess.run(
        [sys.executable, program, Path(path).parent, tmp_path],
        env=os.environ | SETTINGS,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
