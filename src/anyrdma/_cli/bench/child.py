"""A server in a process of its own, for a run on one host."""

import json
import os
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .protocol import BenchError


@contextmanager
def child_server(arguments: Sequence[str], patience: float) -> Iterator[int]:
    """Start a server and give its port. However the block ends, the server has ended too."""
    command = [sys.executable, "-m", "anyrdma", "bench", "--listen", "--child", "--json"]
    with (
        tempfile.TemporaryFile("w+") as complaints,
        subprocess.Popen(
            [*command, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=complaints,
            # Ctrl-C is for the parent alone, which would otherwise see a lost peer.
            process_group=0,
        ) as child,
    ):
        try:
            assert child.stdout is not None
            if not select.select([child.stdout], [], [], patience)[0]:
                raise BenchError(f"the server did not start in {patience:g} s; see --timeout")
            if not (line := child.stdout.readline()):
                child.wait()
                complaints.seek(0)
                reason = complaints.read().strip().removeprefix("Error: ")
                raise BenchError(f"the server did not start: {reason}")
            yield json.loads(line)["port"]
        finally:
            child.kill()
            child.wait()


def exit_with_parent() -> None:
    """Exit when standard input closes, which it does even if the parent is killed."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
