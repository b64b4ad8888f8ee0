"""Fuzz one parser: ``python tests/fuzz/run.py TARGET [libFuzzer's arguments]``.

A target is a module of ``harnesses``. Its ``check`` raises if an input breaks a promise, and its
``SEEDS`` start the corpus. Give a saved input in place of a corpus folder to replay it.
"""

import importlib
import sys
from pathlib import Path

import atheris


def main() -> None:
    program, target, *arguments = sys.argv
    with atheris.instrument_imports(include=["anyrdma", "harnesses"]):
        harness = importlib.import_module(f"harnesses.{target}")
    if corpus := next((Path(name) for name in arguments if Path(name).is_dir()), None):
        for index, seed in enumerate(harness.SEEDS):
            (corpus / f"seed-{index}").write_bytes(seed)
    atheris.Setup([program, *arguments], harness.check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
