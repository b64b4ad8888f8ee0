"""Run by nox where anyrdma has no extras. The argument is "compiled" or "uncompiled"."""

import importlib
import sys
from importlib.resources import files
from pathlib import Path

import anyio

import anyrdma

assert Path(anyrdma.__file__).is_relative_to(sys.prefix)
for resource in "py.typed", "_verbs/objects/declarations.h":
    assert files("anyrdma").joinpath(resource).is_file()

compiled = {"compiled": True, "uncompiled": False}[sys.argv[1]]
assert anyrdma.COMPILED is compiled
extensions = list(Path(anyrdma.__file__).parent.rglob("*.so"))
assert bool(extensions) is compiled
for extension in extensions:
    # Tracebacks and type checkers read the source.
    assert extension.with_name(extension.name.split(".")[0] + ".py").is_file(), extension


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
    assert f"pip install '.[{extra}]'" in message, message

# One that is loaded only for a device could otherwise be broken unnoticed.
for extension in extensions:
    parts = extension.relative_to(Path(anyrdma.__file__).parents[1]).parts
    name = ".".join([*parts[:-1], extension.name.split(".")[0]])
    assert importlib.import_module(name).__file__ == str(extension)
