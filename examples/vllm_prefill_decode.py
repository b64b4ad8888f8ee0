"""Serve a model with two vLLM engines, one for prefill and one for decode, behind a proxy.

    python examples/vllm_prefill_decode.py HuggingFaceTB/SmolLM2-135M-Instruct
    curl http://127.0.0.1:8000/v1/completions --json '{"prompt": "The capital of France is"}'

The engines take the two ports after the proxy's. Options that this script does not know go to
`vllm serve`. Nothing in the proxy is specific to anyrdma.
"""

import argparse
import asyncio
import json
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import aiohttp
from aiohttp import web

HOST = "127.0.0.1"


@contextmanager
def engine(
    role: str, port: int, gpus: str, options: list[str]
) -> Iterator[subprocess.Popen[bytes]]:
    config = json.dumps({"kv_connector": "AnyRdmaConnector", "kv_role": role})
    with subprocess.Popen(
        [
            "vllm",
            "serve",
            *options,
            f"--host={HOST}",
            f"--port={port}",
            "--kv-transfer-config",
            config,
        ],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": gpus, "VLLM_HOST_IP": HOST},
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


async def wait_until_up(
    client: aiohttp.ClientSession, url: str, process: subprocess.Popen[bytes]
) -> None:
    while process.poll() is None:
        with suppress(aiohttp.ClientConnectionError):
            async with client.get(f"{url}/health", raise_for_status=True):
                return
        await asyncio.sleep(1)
    raise ChildProcessError(f"the engine at {url} has ended, for the reason above")


async def run_proxy(port: int, engines: dict[str, subprocess.Popen[bytes]]) -> None:
    prefill, decode = engines

    async def complete(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        first = {key: value for key, value in body.items() if key != "stream_options"}
        first |= {"max_tokens": 1, "max_completion_tokens": 1, "min_tokens": 0, "n": 1}
        first |= {"stream": False, "kv_transfer_params": {"do_remote_decode": True}}
        async with client.post(prefill + request.path, json=first) as reply:
            answer = await reply.json()
        if not reply.ok:
            return web.json_response(answer, status=reply.status)

        body["kv_transfer_params"] = answer["kv_transfer_params"]
        async with client.post(decode + request.path, json=body) as reply:
            response = web.StreamResponse(status=reply.status)
            response.content_type = reply.content_type
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
        return response

    application = web.Application()
    application.router.add_post("/v1/completions", complete)
    application.router.add_post("/v1/chat/completions", complete)
    # A client that leaves cancels its handler, which aborts its request at the engine.
    runner = web.AppRunner(application, handler_cancellation=True)
    await runner.setup()
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as client:
        try:
            for url, process in engines.items():
                await wait_until_up(client, url, process)
            await web.TCPSite(runner, HOST, port).start()
            print(f"The proxy is at http://{HOST}:{port}", flush=True)
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--port", type=int, default=8000, help="the proxy's")
    parser.add_argument("--prefill-gpus", default="0", help="as in CUDA_VISIBLE_DEVICES")
    parser.add_argument("--decode-gpus", default="1")
    arguments, options = parser.parse_known_args()
    port = arguments.port
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        engine("kv_producer", port + 1, arguments.prefill_gpus, options) as prefill,
        engine("kv_consumer", port + 2, arguments.decode_gpus, options) as decode,
    ):
        engines = {f"http://{HOST}:{port + 1}": prefill, f"http://{HOST}:{port + 2}": decode}
        asyncio.run(run_proxy(port, engines))


if __name__ == "__main__":
    main()
