"""Run a trial in a network namespace that has only loopback.

NIXL and Mooncake listen on every interface, and come with clients for etcd and for cloud storage.
"""

import multiprocessing
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

from host_trial import Figures, Side

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from only_loopback import leave_the_network


@dataclass(frozen=True)
class Isolated:
    trial: Side

    def run(self, backend: str) -> Figures:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=self._enter, args=(backend, theirs))
        process.start()
        theirs.close()
        try:
            result: Figures = ours.recv()
        except EOFError:
            raise SystemExit("The trial failed, for the reason above.") from None
        finally:
            ours.close()
            process.join()
        return result

    def _enter(self, backend: str, pipe: Pipe) -> None:
        leave_the_network()
        pipe.send(self.trial.run(backend))
