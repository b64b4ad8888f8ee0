"""Registering much memory, or often, neither stalls the event loop nor leaks."""

import mmap
import threading
from pathlib import Path

import anyio
import pytest
from leak_watch import PATIENCE, device_resources, process_resources, returns_to

from anyrdma import open_fabric

pytestmark = pytest.mark.anyio

LARGE = 8 << 20


@pytest.mark.parametrize("cancel", [False, True], ids=["finished", "cancelled"])
async def test_the_loop_runs_during_a_large_registration(target, cancel, monkeypatch):
    if target.provider == "soft":
        pytest.skip("soft pins no memory")
    events = []
    resume = threading.Event()

    def pin_slowly(*arguments):
        registration = pin(*arguments)
        events.append("pinned")
        resume.wait(PATIENCE)
        events.append("returned")
        return registration

    async def register():
        with scope:
            async with await domain.register(memory):
                events.append("registered")
        events.append("left")

    async with open_fabric(target.provider) as fabric:
        domain = await fabric.open_domain(address=target.host)
        # Nothing public can hold a registration half way.
        pin = type(domain._protection).register
        monkeypatch.setattr(type(domain._protection), "register", pin_slowly)
        before, on_device = process_resources(), device_resources(target)
        memory, scope = mmap.mmap(-1, LARGE), anyio.CancelScope()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(register)
            await returns_to({"events": ["pinned"]}, lambda: {"events": events})
            assert process_resources()["VmPin"] != before["VmPin"]
            if cancel:
                scope.cancel()
            else:
                resume.set()
        resume.set()
        await returns_to(before, process_resources)
        assert events[1:] == (
            ["left", "returned"] if cancel else ["returned", "registered", "left"]
        )
        assert device_resources(target) == on_device


def mappings():
    return Path("/proc/self/maps").read_bytes().count(b"\n")


async def test_many_registrations_leave_no_mappings_or_pinned_pages(target):
    count = 300 if target.slow else 10_000
    stride = 2 * mmap.PAGESIZE
    async with open_fabric(target.provider) as fabric:
        domain = await fabric.open_domain(address=target.host)
        # Fork protection would split this mapping at every buffer.
        with mmap.mmap(-1, count * stride) as memory:
            before = process_resources(), device_resources(target)
            mapped = mappings()
            for start in range(0, len(memory), stride):
                await (await domain.register(memoryview(memory)[start : start + 100])).aclose()
            assert (process_resources(), device_resources(target)) == before
            # The allocator may take a few arenas meanwhile.
            assert mappings() - mapped < 10
