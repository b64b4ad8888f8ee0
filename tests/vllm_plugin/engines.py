"""Real engines, each in a process of its own that a test can freeze or kill."""

import multiprocessing
import os
import signal
import time
import traceback
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 32
#: Layers, keys and values, heads, a head's size and the bytes in a float32.
BLOCK_BYTES = BLOCK_SIZE * 30 * 2 * 3 * 64 * 4
#: In float32, how requests happen to be batched does not change their tokens.
OPTIONS = {
    "dtype": "float32",
    "block_size": BLOCK_SIZE,
    "max_model_len": 512,
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.05,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
#: What vLLM's proxies for NIXL send to prefill.
FOR_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]),
}

#: Its children start with vLLM imported, which saves each of them many seconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "vllm.model_executor.models.transformers"]
)

_names = map(str, count())


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it did not happen within {seconds} s"
        time.sleep(0.01)
    return result


def for_any_prompt(params):
    """Have decode use blocks that are not its prompt's, so that its answer shows that it did."""
    return params | {"anyrdma": params["anyrdma"] | {"prompt": None}}


class Result(NamedTuple):
    tokens: list[int]
    text: str
    finish_reason: str
    params: dict | None


class Statistics:
    """vLLM mixes this into each worker."""

    def bytes_read(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        return get_kv_transfer_group().statistics().bytes_read


class _Server:
    """What runs in an engine's process. Between commands it steps, as vLLM's own loop does."""

    def __init__(self, options):
        from vllm import LLM

        self.llm = LLM(MODEL, worker_extension_cls="engines.Statistics", **options)
        self.engine = self.llm.llm_engine
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.results = {}

    def step(self):
        for output in self.engine.step():
            if output.finished:
                first = output.outputs[0]
                self.results[output.request_id] = Result(
                    list(first.token_ids),
                    first.text,
                    first.finish_reason,
                    output.kv_transfer_params,
                )

    def add(self, requests, max_tokens):
        from vllm import SamplingParams

        for name, prompt, params in requests:
            extra = params and {"kv_transfer_params": params}
            sampling = SamplingParams(temperature=0, max_tokens=max_tokens, extra_args=extra)
            self.engine.add_request(name, prompt, sampling)

    def abort(self, names):
        self.engine.abort_request(names)

    def reject(self, params):
        """Do as vLLM's HTTP server does for a request that it does not admit."""
        from vllm import SamplingParams
        from vllm.v1.request import Request

        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
        stand_in = Request("rejected", [0], sampling, None, abort_immediately=True)
        self.engine.engine_core.engine_core.add_request(stand_in)

    def take(self, name):
        return self.results.pop(name, None)

    def used_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        # One block is never handed out.
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def bytes_read(self):
        return sum(self.llm.collective_rpc("bytes_read"))

    def call(self, method, *arguments):
        return getattr(self.llm, method)(*arguments)


def _serve(pipe, options, log):
    os.setsid()
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    server = _Server(options)
    with suppress(EOFError):
        while True:
            if pipe.poll(0.001 if server.scheduler.has_requests() else None):
                method, arguments = pipe.recv()
                try:
                    pipe.send((getattr(server, method)(*arguments), None))
                except Exception:
                    pipe.send((None, traceback.format_exc()))
            if server.scheduler.has_requests():
                server.step()


class Engine:
    """It starts in the background, and the first call waits for it."""

    def __init__(self, log, policy="fail", settings=None, **options):
        options["kv_transfer_config"] = {
            "kv_connector": "AnyRdmaConnector",
            "kv_role": "kv_both",
            "kv_load_failure_policy": policy,
            "kv_connector_extra_config": settings or {},
        }
        self.log = log
        self._pipe, theirs = PROCESSES.Pipe()
        self._process = PROCESSES.Process(target=_serve, args=(theirs, OPTIONS | options, log))
        self._process.start()
        theirs.close()

    def _ask(self, method, *arguments):
        try:
            self._pipe.send((method, arguments))
            result, error = self._pipe.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"the engine has ended:\n{self.log.read_text()[-8000:]}") from None
        if error:
            raise RuntimeError(error)
        return result

    def start(self, prompts, params=None, max_tokens=6):
        names = [next(_names) for _ in prompts]
        params = params or [None] * len(prompts)
        self._ask("add", list(zip(names, prompts, params, strict=True)), max_tokens)
        return names

    def wait(self, name):
        return until(lambda: self._ask("take", name))

    def generate(self, prompt, params=None, max_tokens=6):
        return self.wait(*self.start([prompt], [params], max_tokens))

    def prefill(self, prompt):
        return self.generate(prompt, FOR_PREFILL, max_tokens=1).params

    def abort(self, names):
        self._ask("abort", names)

    def reject(self, params):
        self._ask("reject", params)

    def used_blocks(self):
        return self._ask("used_blocks")

    def bytes_read(self):
        return self._ask("bytes_read")

    def call(self, method, *arguments):
        """Call a method of its ``LLM``."""
        return self._ask("call", method, *arguments)

    @contextmanager
    def frozen(self):
        os.killpg(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGCONT)

    def kill(self):
        if self._process.exitcode is None:
            # Its workers are in its process group, once it has got as far as making that.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.join()
        self._pipe.close()
