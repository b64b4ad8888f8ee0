"""examples/vllm_prefill_decode.py, whose ``vllm serve`` finds the connector by its flags alone."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from engines import MODEL, OPTIONS, until
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer import (
    HTTPVLLMWeightSyncClient,
    ModuleSource,
    WeightTransferTrainerFactory,
)

from anyrdma.vllm import AnyRdmaTrainerInitInfo

EXAMPLE = Path(__file__).parents[2] / "examples" / "vllm_prefill_decode.py"
PROXY, PREFILL, DECODE = (f"http://127.0.0.1:{port}" for port in (8000, 8001, 8002))


def metric(url, name):
    return float(re.search(rf"^vllm:{name}{{.*}} (.+)$", httpx.get(f"{url}/metrics").text, re.M)[1])


def send_weights_that_reverse_the_logits(url):
    """As docs/vllm.md does."""
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    model.model.norm.weight.detach().neg_()
    engine = WeightTransferTrainerFactory.trainer_init(
        AnyRdmaTrainerInitInfo(rank=0),
        client=HTTPVLLMWeightSyncClient(url),
        source=ModuleSource(model),
    )
    engine.send_weights()
    engine.shutdown()


@pytest.mark.slow
def test_the_example_serves_through_its_proxy(tmp_path):
    flags = [
        f"--{name.replace('_', '-')}"
        + ("" if value is True else f"={json.dumps(value) if type(value) is dict else value}")
        for name, value in OPTIONS.items()
    ]
    flags.append('--weight-transfer-config={"backend": "anyrdma"}')
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_SERVER_DEV_MODE": "1",
        "TEST_START_METHOD": "spawn",
    }
    with (log := tmp_path / "log").open("w") as file:
        process = subprocess.Popen(
            [sys.executable, EXAMPLE, MODEL, *flags],
            env=environment,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        until(lambda: "The proxy is at" in log.read_text() or process.poll() is not None, 500)
        assert process.poll() is None, log.read_text()
        body = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 3}
        answer = httpx.post(f"{PROXY}/v1/completions", json=body, timeout=60).json()
        assert "Paris" in answer["choices"][0]["text"]
        loaded = metric(DECODE, "external_prefix_cache_hits_total")
        assert loaded == answer["usage"]["prompt_tokens"]

        messages = [{"role": "user", "content": "What is the capital of Italy?"}]
        body = {"messages": messages, "temperature": 0, "max_tokens": 12, "stream": True}
        assert "Rome" in httpx.post(f"{PROXY}/v1/chat/completions", json=body, timeout=60).text
        until(lambda: metric(PREFILL, "kv_cache_usage_perc") == 0, 10)

        send_weights_that_reverse_the_logits(DECODE)
        body = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 1}
        answer = httpx.post(f"{DECODE}/v1/completions", json=body, timeout=60).json()
        assert "Paris" not in answer["choices"][0]["text"]
        process.terminate()
        assert process.wait(60) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
