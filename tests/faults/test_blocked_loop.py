"""Nothing that blocks is called on the event loop, as blockbuster sees it."""

import subprocess
import sys

import anyio
import pytest
from anyio.abc import SocketAttribute
from blockbuster import blockbuster_ctx

import anyrdma
from anyrdma import transfer


async def use_everything(provider, host):
    await anyrdma.choose_provider(host, provider)
    async with anyrdma.open_fabric(provider) as fabric:
        for place, domain in (None, None), (host, await fabric.open_domain(address=host)):
            listener = await fabric.listen(place, 0)
            port = listener.extra(SocketAttribute.local_port)
            client = await fabric.connect(host, port, domain=domain)
            await client.send(b"!")
            assert await (await listener.accept()).receive() == b"!"
    async with transfer.open_agent(host, provider=provider) as agent:
        await agent.connect(host, agent.port)


def run_watched(provider, host):
    with blockbuster_ctx("anyrdma"):
        anyio.run(use_everything, provider, host)


@pytest.mark.parametrize("named", [False, True], ids=["auto", "named"])
def test_setting_up_does_not_block(target, named):
    run_watched(target.provider if named else "auto", target.host)


@pytest.mark.usefixtures("needs_second_process")
def test_nor_does_the_first_use_in_a_process(target):
    subprocess.run([sys.executable, __file__, "auto", target.host], check=True)


if __name__ == "__main__":
    run_watched(*sys.argv[1:])
