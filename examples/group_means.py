"""k-means on points that are spread over several processes, with ``anyrdma.group``.

Run it by itself to start three ranks on this machine, or under torchrun, mpirun, mpiexec or srun.
"""

import os
import socket
import subprocess
import sys

import anyio
import numpy as np

from anyrdma.group import open_group

TRUE_CENTRES = np.array([[-5.0, 0.0], [0.0, 5.0], [5.0, 0.0]])
LAUNCHERS_VARIABLES = {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}


async def find_centres() -> None:
    async with open_group(timeout=60) as group:
        chance = np.random.default_rng(group.rank)
        points = TRUE_CENTRES.repeat(1000, axis=0) + chance.normal(size=(3000, 2))
        centres = points[::1000].copy()
        await group.broadcast(centres, root=0)

        for _ in range(5):
            nearest = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
            # For each centre, the sum of its points and their number.
            totals = np.zeros((len(centres), 3))
            np.add.at(totals, nearest, np.column_stack([points, np.ones(len(points))]))
            await group.all_reduce(totals)
            centres = totals[:, :2] / totals[:, 2:]

        if group.rank == 0:
            found = centres.round().astype(int).tolist()
            print(f"{group.size} ranks found {found} in {totals[:, 2].sum():.0f} points")


def launch(size: int) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "ANYRDMA_GROUP_PORT": str(port)}
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__], env={**os.environ, **shared, "RANK": str(rank)}
        )
        for rank in range(size)
    ]
    return max(abs(rank.wait()) for rank in ranks)


if __name__ == "__main__":
    if LAUNCHERS_VARIABLES.isdisjoint(os.environ):
        sys.exit(launch(3))
    anyio.run(find_centres)
