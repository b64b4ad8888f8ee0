"""A short run of the randomized test in ``tests/soak/transfers``."""

import importlib
from pathlib import Path

import anyio
import pytest
from leak_watch import device_resources, process_resources, returns_to
from targets import IN_LAB
from transfer_helpers import KIB, MIB

pytestmark = [pytest.mark.anyio, pytest.mark.lengthy]


@pytest.fixture
def storms(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "soak")
    return importlib.import_module("transfers.storm")


def place_for(target, storms):
    """Return the agents' host, their provider and their rails."""
    if target.name == "soft":
        return target.host, "soft", storms.SOFT_RAILS
    if target.name == "strict":
        return target.host, "verbs", (f"strict0,{target.host}",) * 2
    if IN_LAB and target.name == "rxe":
        return "127.0.0.1", "auto", storms.LAB_RAILS
    return target.host, "verbs", (None, None)


async def test_transfers_keep_their_promises_whatever_befalls_them(
    target, anyio_backend_name, storms, carrier
):
    host, provider, rails = place_for(target, storms)
    room, lanes, reads = (1200 * KIB, 2, 20) if target.slow else (3 * MIB, 3, 200)
    shares = carrier == "shortcuts" and provider == "soft"
    settings = storms.Settings(
        14, host, provider, rails, anyio_backend_name, room, lanes, 40, shares
    )
    cables = storms.LAB_CABLES if rails == storms.LAB_RAILS else ()
    storm = storms.Storm(settings, strangers=target.spans_processes, cables=cables)

    def resources():
        return process_resources() | device_resources(target)

    # A device stays open from its first use, and so does a descriptor of uvloop's for pipes.
    await anyio.run_process(["true"])
    async with settings.open_agent(0) as near, settings.open_agent(1) as far:
        for agent in near, far:
            await agent.register(bytearray(1))
        receiver, sender = await far.connect(host, near.port), await near.accept()
        async with anyio.create_task_group() as tasks:
            # This is long enough to use every rail.
            tasks.start_soon(sender.send, b"", bytes(8 * MIB))
            await (await receiver.receive()).read_into(bytearray(8 * MIB))
    before = resources()
    with anyio.move_on_after(150 if target.slow else 50) as waiting:
        await storm.run(lambda: storm.rarest()[0] and storm.tally["read succeeded"] >= reads)
    print(storm.tally)
    assert not waiting.cancel_called, storm.tally
    await returns_to(before, resources)
