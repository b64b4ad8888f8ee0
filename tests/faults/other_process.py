"""Runs the coroutines of ``roles`` in processes of their own, one at a time.

Starting Python takes many seconds in the lab, so one process starts, and forks for each role.
"""

import json
import os
import select
import signal
import subprocess
import sys
import traceback
from contextlib import contextmanager

import anyio

PATIENCE = 50
ENDED = "ended"


class Launcher:
    def __init__(self, process):
        self._process = process
        self._running = False

    @contextmanager
    def running(self, role, target, *arguments):
        self._order([role, target.provider, target.host, *arguments])
        self._running = True
        try:
            yield self
        finally:
            self.kill()

    def kill(self):
        """Send SIGKILL, and block until the process has gone."""
        if self._running:
            self._running = False
            self._order(None)
            while self.hear_blocking() != ENDED:
                pass

    async def hear(self):
        await anyio.wait_readable(self._process.stdout.fileno())
        return self.hear_blocking()

    def hear_blocking(self):
        poll = select.poll()
        poll.register(self._process.stdout, select.POLLIN)
        assert poll.poll(PATIENCE * 1000), "the other process says nothing"
        return json.loads(self._process.stdout.readline())

    def _order(self, order):
        self._process.stdin.write(json.dumps(order).encode() + b"\n")


@contextmanager
def open_launcher():
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, __file__], stdin=pipe, stdout=pipe, bufsize=0
    ) as process:
        launcher = Launcher(process)
        assert launcher.hear_blocking() == "ready"
        yield launcher


def say(value):
    os.write(1, json.dumps(value).encode() + b"\n")


def main():
    import roles

    roles.warm_up()
    say("ready")
    for line in sys.stdin:
        role, *arguments = json.loads(line)
        if (pid := os.fork()) == 0:
            try:
                anyio.run(getattr(roles, role), say, *arguments)
            except BaseException:
                say(traceback.format_exc())
            finally:
                os._exit(0)
        sys.stdin.readline()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        say(ENDED)


if __name__ == "__main__":
    main()
