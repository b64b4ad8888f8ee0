"""``provider=``, ``ANYRDMA_PROVIDER`` and the ``auto`` rule."""

import os
import subprocess
import sys

import pytest

from anyrdma import RdmaAttribute, open_fabric

pytestmark = pytest.mark.anyio


async def providers_used(join, host, provider=None, listen_on=None):
    async with open_fabric(provider) as fabric:
        acceptor = await fabric.create_acceptor(listen_on or host, 0)
        return {end.extra(RdmaAttribute.provider) for end in await join(fabric, acceptor, host)}


async def test_by_default_the_address_decides(target, join, monkeypatch):
    monkeypatch.delenv("ANYRDMA_PROVIDER", raising=False)
    assert await providers_used(join, target.host) == {target.provider}


async def test_an_automatic_wildcard_serves_the_device_and_loopback(target, join):
    assert await providers_used(join, target.host, "auto", "0.0.0.0") == {target.provider}
    assert await providers_used(join, "127.0.0.1", "auto", "0.0.0.0") == {"soft"}


async def test_the_environment_overrides_the_address(target, join, monkeypatch):
    monkeypatch.setenv("ANYRDMA_PROVIDER", "soft")
    assert await providers_used(join, target.host) == {"soft"}


async def test_variables_may_be_quoted(target, join, monkeypatch):
    monkeypatch.setenv("ANYRDMA_PROVIDER", '"Soft"\r')
    monkeypatch.setenv("ANYRDMA_RETRIES", "'3'")
    monkeypatch.setenv("ANYRDMA_ACK_TIMEOUT", '""')
    assert await providers_used(join, target.host) == {"soft"}


async def test_the_argument_overrides_the_environment(join, monkeypatch):
    monkeypatch.setenv("ANYRDMA_PROVIDER", "verbs")
    assert await providers_used(join, "127.0.0.1", "soft") == {"soft"}


async def test_an_unknown_provider_is_refused(join):
    with pytest.raises(ValueError, match="carrier-pigeon"):
        await providers_used(join, "127.0.0.1", "carrier-pigeon")


async def test_an_unknown_provider_in_the_environment_is_refused(join, monkeypatch):
    monkeypatch.setenv("ANYRDMA_PROVIDER", "carrier-pigeon")
    with pytest.raises(ValueError, match="carrier-pigeon"):
        await providers_used(join, "127.0.0.1")


FALL_BACK_TWICE = """
import logging, anyio, anyrdma
logging.basicConfig(level=logging.INFO, format="%(name)s %(message)s")

async def main():
    async with anyrdma.open_fabric() as fabric:
        await fabric.create_acceptor("127.0.0.1", 0)
        await fabric.create_acceptor("127.0.0.1", 0)

anyio.run(main)
"""


@pytest.mark.host
def test_falling_back_to_soft_is_logged_once():
    # A new process, since this one has fallen back before.
    result = subprocess.run(
        [sys.executable, "-c", FALL_BACK_TWICE],
        env={**os.environ, "ANYRDMA_PROVIDER": "auto"},
        capture_output=True,
        text=True,
        check=True,
    )
    (line,) = result.stderr.splitlines()
    assert line.startswith("anyrdma")
    assert "soft" in line
