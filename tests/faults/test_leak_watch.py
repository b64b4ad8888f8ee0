"""The watch that the other tests rely on complains of what is leaked on purpose."""

import socket

import leak_watch
import pytest
from leak_watch import open_site, returns_to

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def device(target):
    if target.provider == "soft":
        pytest.skip("soft pins no pages and has no objects in the kernel")
    return target


async def test_a_leaked_descriptor_is_noticed(target):
    async with open_site(target) as site:
        before = site.resources()
        with socket.socket(), pytest.raises(AssertionError, match=r"^descriptors: "):
            await returns_to(before, site.resources, patience=0)
        await returns_to(before, site.resources)


async def test_one_leaked_page_is_noticed(device):
    async with open_site(device) as site, await site.fabric.open_domain(None, site.host) as domain:
        before = site.resources()
        async with await domain.register(bytearray(1)):
            with pytest.raises(AssertionError, match=r"^VmPin: "):
                await returns_to(before, site.resources, patience=0)
        await returns_to(before, site.resources)


async def test_leaked_kernel_objects_are_noticed(device, monkeypatch):
    async def leak_a_stream():
        async with open_site(device) as site:
            await site.fabric.connect(site.host, site.port)
            await site.listener.accept()
            monkeypatch.setattr(leak_watch, "PATIENCE", 0)

    with pytest.raises(AssertionError) as complaint:
        await leak_a_stream()
    for kind in ("pd", "cq", "qp", "cm_id", "mr"):
        complaint.match(rf"(?m)^{device.name}\w* {kind}: ")
