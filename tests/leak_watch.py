"""A fabric with a listener, which checks that what is done in it leaves nothing behind."""

import json
import os
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from anyio.abc import SocketAttribute
from strict_double import running

from anyrdma import open_fabric

PATIENCE = 15


def process_resources():
    status = Path("/proc/self/status").read_text().splitlines()
    resources = {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "tasks": len(anyio.get_running_tasks()),
        **dict(line.split(":") for line in status if line.startswith(("VmPin", "VmLck"))),
    }
    if adapter := running():
        resources["VmPin"] = adapter.pinned
    return resources


def device_resources(target):
    if target.provider == "soft":
        return {}
    if adapter := running():
        return {f"{target.name} {kind}": count for kind, count in adapter.objects.items()}
    command = ["rdma", "-j", "resource", "show"]
    devices = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return {f"{each['ifname']} {kind}": count for each in devices for kind, count in each.items()}


async def returns_to(expected, measure, patience=None):
    """Wait for a measurement: peers, threads and the kernel let go in their own time."""
    with anyio.move_on_after(PATIENCE if patience is None else patience):
        while (found := measure()) != expected:  # noqa: ASYNC110 (there is nothing to wait on)
            await anyio.sleep(0.001)
    assert found == expected, "\n".join(
        f"{name}: {found.get(name)}, not {count}"
        for name, count in expected.items()
        if found.get(name) != count
    )


def lingers(timer):
    """Say whether this is the one timer that a channel has for a moment after any traffic."""
    return getattr(timer, "__name__", "") == "_stop_lingering"


class Site:
    def __init__(self, target, fabric, listener):
        self.target = target
        self.host = target.host
        self.fabric = fabric
        self.listener = listener
        self.port = listener.extra(SocketAttribute.local_port)

    def resources(self):
        # On soft, a forgotten domain or link costs nothing that the kernel counts.
        runtime = self.fabric._runtime
        return {
            **process_resources(),
            "owned": len(runtime._resources),
            "links": sum(len(reactor.routes) for reactor in runtime._reactors.values()),
            "timers": sum(not lingers(each) for each in runtime.timers._deadlines),
        }

    async def check_serves(self):
        async with self.streams() as (near, far):
            await near.send(b"?")
            assert await far.receive() == b"?"

    @asynccontextmanager
    async def streams(self, options=None):
        near = await self.fabric.connect(self.host, self.port, options)
        far = await self.listener.accept()
        yield near, far
        await anyio.aclose_forcefully(near)
        await anyio.aclose_forcefully(far)

    @asynccontextmanager
    async def outgoing(self, options=None):
        """Yield a connection that is yet to be made, and the acceptor that it leads to."""
        async with await self.fabric.create_acceptor(self.host, 0, options) as acceptor:
            port = acceptor.extra(SocketAttribute.local_port)
            async with await self.fabric.prepare_connect(self.host, port, options) as outgoing:
                yield outgoing, acceptor

    @asynccontextmanager
    async def connections(self, options=None):
        async with self.outgoing(options) as (outgoing, acceptor):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(outgoing.connect)
                far = await (await acceptor.next_incoming()).accept()
            async with far:
                yield outgoing.connection, far


@asynccontextmanager
async def open_site(target, spin=0):
    """By default nothing spins, since the number of checkpoints would depend on the clock."""
    async with open_fabric(target.provider, spin) as fabric:
        site = Site(target, fabric, await fabric.listen(target.host, 0))
        # The first connection opens the devices, which then stay open.
        await site.check_serves()
        before = device_resources(target)
        yield site
        await returns_to(before, lambda: device_resources(target))
        await site.check_serves()
