"""A decoder fetches the KV-cache pages of 40 concurrent requests from two prefill processes.

    python kv_cache.py [HOST]

One of the two freezes, and some requests are cancelled. Their pages can be reused at once, since
nothing lands in them afterwards. It needs NumPy.
"""

import multiprocessing
import os
import signal
import sys
from collections import Counter

import anyio
import numpy as np
from numpy.typing import NDArray

from anyrdma import transfer

LAYERS, REQUESTS, PAGES_EACH, PAGE_SIZE = 32, 40, 4, 512
REUSED = 255


def new_cache() -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return layers of keys and values, and the scattered pages that each request has."""
    count = REQUESTS * PAGES_EACH
    table = np.random.default_rng().permutation(count).reshape(REQUESTS, PAGES_EACH)
    return np.zeros((LAYERS, 2, count, PAGE_SIZE), np.uint8), table


async def prefill(host: str, port: int) -> None:
    cache, table = new_cache()

    async def answer(call: transfer.Offer) -> None:
        request = call.header[0]
        cache[:, :, table[request]] = request + 1  # The model's work.
        await call.reply(b"", transfer.Pages.of(list(cache), table[request], dim=1))

    async with anyio.create_task_group() as tasks, transfer.open_agent(host) as agent:
        await agent.register(cache)
        await tasks.start(agent.serve, answer)
        decoder = await agent.connect(host, port)
        await decoder.send(b"%d" % os.getpid())
        await decoder.wait_closed()


async def decode(host: str) -> None:
    cache, table = new_cache()
    outcomes: dict[int, str] = {}

    async def fetch(peer: transfer.Peer, request: int, patience: float) -> None:
        # Every fifth client hangs up before its pages have arrived.
        hangs_up = request % 5 == 0
        with anyio.move_on_after(patience) as scope:
            async with await peer.call(bytes([request])) as reply:
                if hangs_up:
                    scope.cancel()
                await reply.read_into(transfer.Pages.of(list(cache), table[request], dim=1))
            outcomes[request] = "arrived"
        if scope.cancelled_caught:
            outcomes[request] = "cancelled" if hangs_up else "timed out"
            cache[:, :, table[request]] = REUSED

    async with transfer.open_agent(host) as agent:
        await agent.register(cache)
        for _ in range(2):
            arguments = prefill, host, agent.port
            multiprocessing.Process(target=anyio.run, args=arguments, daemon=True).start()
        with anyio.fail_after(120):
            healthy, frozen = peers = [await agent.accept(), await agent.accept()]
            _, frozen_pid = [int((await peer.receive()).header) for peer in peers]

        os.kill(frozen_pid, signal.SIGSTOP)
        try:
            async with anyio.create_task_group() as tasks:
                for request, peer in enumerate([healthy] * 30 + [frozen] * 10):
                    tasks.start_soon(fetch, peer, request, 1 if peer is frozen else 60)
        finally:
            os.kill(frozen_pid, signal.SIGCONT)

    for request, outcome in outcomes.items():
        expected = request + 1 if outcome == "arrived" else REUSED
        assert (cache[:, :, table[request]] == expected).all()
    for outcome, count in sorted(Counter(outcomes.values()).items()):
        print(f"{count} {outcome}")
    print("every page holds what it should")


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")  # A forked child cannot use its parent's devices.
    anyio.run(decode, sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1")
    for child in multiprocessing.active_children():
        child.join()
