"""Filling in what ``open_group`` was not told, from the launcher's environment."""

from __future__ import annotations

import ipaddress
import socket
from operator import index

import anyio

from .._util.typed import variable

#: torchrun's, Open MPI's and Slurm's. The first two also run inside an allocation of Slurm's.
_RANK_AND_SIZE = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
]


def _number(name: str) -> int | None:
    text = variable(name)
    if text and not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else None


def rank_and_size(rank: int | None, size: int | None) -> tuple[int, int]:
    for rank_name, size_name in _RANK_AND_SIZE:
        if variable(rank_name) or variable(size_name):
            rank = _number(rank_name) if rank is None else rank
            size = _number(size_name) if size is None else size
            break
    if rank is None or size is None:
        raise ValueError(
            "open_group: pass rank and size, or set RANK and WORLD_SIZE, or start the program with "
            "torchrun, mpirun or srun"
        )
    rank, size = index(rank), index(size)
    if not 0 <= rank < size:
        raise ValueError(f"open_group: a group of {size} has no rank {rank}")
    return rank, size


def job() -> tuple[str, str] | None:
    """Return the variable that tells this job from others, and its value."""
    # torchrun says "none" if it was given no id. Under srun, PMIx names a step and not the job.
    by_open_mpi = ["PMIX_NAMESPACE"] if variable("OMPI_COMM_WORLD_SIZE") else []
    for name in "ANYRDMA_JOB_ID", "TORCHELASTIC_RUN_ID", *by_open_mpi, "SLURM_JOB_ID":
        if (value := variable(name)) and (name, value) != ("TORCHELASTIC_RUN_ID", "none"):
            return name, value
    return None


def first_host() -> str | None:
    """Return rank 0's host, if the launcher says."""
    if host := variable("MASTER_ADDR"):
        return host
    return _first_node(variable("SLURM_STEP_NODELIST") or variable("SLURM_JOB_NODELIST")) or None


def _first_node(nodes: str) -> str:
    """Return the first of a list such as ``gpu[03-05,09]-ib,cpu1``."""
    name = ""
    while True:
        plain, bracket, nodes = nodes.partition("[")
        if "," in plain or not bracket:
            return name + plain.partition(",")[0]
        choices, _, nodes = nodes.partition("]")
        name += plain + choices.partition(",")[0].partition("-")[0]


def first_port() -> int:
    if (port := _number("ANYRDMA_GROUP_PORT")) is not None:
        return port
    # torchrun listens on MASTER_PORT itself.
    if (port := _number("MASTER_PORT")) is not None:
        return port + 1
    raise ValueError(
        "open_group: pass rank 0's port or a store, or set ANYRDMA_GROUP_PORT or MASTER_PORT"
    )


async def address_towards(host: str) -> str:
    """Return ``host``'s address if it is local, or else the source towards it. Nothing is sent."""
    try:
        found = await anyio.getaddrinfo(host.strip("[]"), 9, type=socket.SOCK_DGRAM)
    except socket.gaierror as error:
        raise socket.gaierror(error.errno, f"cannot resolve {host!r}: {error.strerror}") from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((address[0], 0))
        except OSError:
            probe.connect(address)
        return str(probe.getsockname()[0])


def is_alias(host: str, address: str) -> bool:
    """Say whether ``host`` is a name that means loopback here, and something else elsewhere.

    Debian, for one, lists a machine's own name as 127.0.1.1.
    """
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return ipaddress.ip_address(address).is_loopback and host.lower() != "localhost"
    return False
