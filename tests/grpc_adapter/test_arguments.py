"""Mistakes are raised where they are made."""

import subprocess
import sys

import grpc
import pytest
from grpc_adapter.rig import (
    Route,
    stub_for,
)

from anyrdma.grpc import Server, open_channel

pytestmark = pytest.mark.anyio

SHARED = [
    ("window", 100, ValueError),
    ("window", 1e6, TypeError),
    ("compression", "gzip", ValueError),
    ("max_receive_message_length", -2, ValueError),
    ("max_send_message_length", "1", TypeError),
]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *SHARED,
        ("max_concurrent_streams", 0, ValueError),
        ("maximum_concurrent_rpcs", 0, ValueError),
        ("interceptors", [print], TypeError),
    ],
)
def test_a_server_names_a_bad_option(name, value, error):
    with pytest.raises(error, match=name):
        Server(**{name: value})


@pytest.mark.parametrize(("name", "value", "error"), [*SHARED, ("authority", "a\n", ValueError)])
async def test_a_channel_names_a_bad_option(name, value, error):
    with pytest.raises(error, match=name):
        await open_channel(Route(), **{name: value}).__aenter__()


async def test_an_address_is_not_a_connectable_or_a_listener():
    with pytest.raises(TypeError, match="connectable"):
        await open_channel("127.0.0.1:1").__aenter__()
    with pytest.raises(TypeError, match="listener"):
        await Server().serve("127.0.0.1:1")


async def test_a_bad_call_is_refused_before_it_starts():
    async with open_channel(Route()) as channel:
        for options, error, text in [
            ({"metadata": {"k": "v"}}, TypeError, "items"),
            ({"metadata": [("k", 1)]}, TypeError, "int"),
            ({"metadata": [("Key", "v")]}, ValueError, "a-z"),
            ({"metadata": [("k", "a\r\nb")]}, ValueError, "ASCII"),
            ({"metadata": [("grpc-status", "0")]}, ValueError, "reserved"),
            ({"timeout": float("nan")}, ValueError, "timeout"),
            ({"credentials": object()}, ValueError, "credentials"),
            ({"compression": "gzip"}, ValueError, "compression"),
        ]:
            with pytest.raises(error, match=text):
                channel.unary_unary("/t/it")(b"", **options)
        with pytest.raises(TypeError, match="bytes"):
            channel.unary_unary("/t/it")("text")
        with pytest.raises(TypeError, match="iterable"):
            channel.stream_unary("/t/it")(object())
        with pytest.raises(ValueError, match="method"):
            channel.unary_unary("/t/it\n")
        assert channel.get_state() is grpc.ChannelConnectivity.IDLE


async def test_a_servicers_mistakes_are_raised_in_it():
    async def careless(request, context):
        with pytest.raises(ValueError, match="StatusCode"):
            context.set_code("NOT_FOUND")
        with pytest.raises(TypeError, match="items"):
            context.set_trailing_metadata({"ab": "c"})
        await context.send_initial_metadata(())
        with pytest.raises(grpc.aio.UsageError, match="already"):
            await context.send_initial_metadata(())
        return b"checked"

    async with stub_for(careless) as stub:
        assert await stub(b"") == b"checked"


@pytest.mark.parametrize("missing", ["grpc", "h2"])
def test_importing_without_the_extra_names_it(missing):
    program = f"import sys; sys.modules[{missing!r}] = None; import anyrdma.grpc"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    last_line = done.stderr.splitlines()[-1]
    assert f"anyrdma.grpc needs {missing}." in last_line
    assert "pip install '.[grpc]'" in last_line
