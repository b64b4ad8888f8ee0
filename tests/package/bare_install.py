"""Run by `nox -s package` where only anyrdma and its own dependencies are installed."""

import importlib
import sys
from importlib.resources import files
from pathlib import Path

import anyio

import anyrdma

assert Path(anyrdma.__file__).is_relative_to(sys.prefix)
for resource in "py.typed", "_verbs/objects/declarations.h":
    assert files("anyrdma").joinpath(resource).is_file()


async def main():
    async with anyrdma.testing.stream_pair() as (near, far):
        await near.send(b"!")
        assert await far.receive() == b"!"


anyio.run(main)
assert "cffi" not in sys.modules
assert "libibverbs" not in Path("/proc/self/maps").read_text()

for extra in "dask", "grpc", "http":
    message = "it was imported"
    try:
        importlib.import_module(f"anyrdma.{extra}")
    except ModuleNotFoundError as error:
        message = str(error)
    assert f"anyrdma[{extra}]" in message, message
