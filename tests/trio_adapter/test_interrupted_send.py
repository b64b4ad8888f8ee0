"""Ctrl-C goes to trio's main task, which under pytest-trio is not the test."""

import signal

import pytest
import trio
from stream_helpers import MIB, NARROW

import anyrdma.trio


@trio.lowlevel.enable_ki_protection
async def press_ctrl_c_during_the_message(client):
    await client.receive_some(1)
    signal.raise_signal(signal.SIGINT)


def test_ctrl_c_in_send_all_is_no_clean_end(target):
    async def main():
        keywords = {"provider": target.provider, "options": NARROW}
        async with (
            anyrdma.trio.listen(target.host, 0, **keywords) as listener,
            anyrdma.trio.connect(target.host, listener.port, **keywords) as client,
        ):
            server = await listener.accept()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(press_ctrl_c_during_the_message, client)
                with pytest.raises(KeyboardInterrupt):
                    await server.send_all(bytes(MIB))
            await trio.aclose_forcefully(server)
            with pytest.raises(trio.BrokenResourceError):
                [chunk async for chunk in client]

    # A test run in the background starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        trio.run(main)
    finally:
        signal.signal(signal.SIGINT, before)
