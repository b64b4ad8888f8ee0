"""Filling in what ``open_group`` was not told, from the launcher's environment.

Launchers run inside each other, and a process inherits the variables of them all. The right ones
are those of the innermost, which started the process. Taking an outer one's would often make each
process a group of one, which reduces nothing and reports no error. So nothing is guessed.
"""

from __future__ import annotations

import enum
import os
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from operator import index
from pathlib import Path
from typing import Any, NamedTuple

from .._util.typed import variable


class _Kind(enum.Enum):
    """Where launchers agree, the job is that of the first."""

    TORCHRUN = enum.auto()
    OPEN_MPI = enum.auto()
    MPICH = enum.auto()
    SRUN = enum.auto()
    #: RANK and WORLD_SIZE without torchrun. A script or a pod may have set them, at any depth.
    PLAIN = enum.auto()
    #: Slurm gives a batch script a rank and a size too, although it starts no other rank.
    SBATCH = enum.auto()


class _Launcher(NamedTuple):
    kind: _Kind
    rank: int
    size: int
    variables: tuple[str, ...]


class Place(NamedTuple):
    rank: int
    size: int
    #: What tells this job from others, such as ``SLURM_JOB_ID=7``. It may be empty.
    job: str
    #: Rank 0's, if the launcher says.
    host: str | None


#: The most that each of these can be in a process that was started alone. They include those of
#: launchers that give no size, such as ``mpiexec -pmi-port``.
_MOST_WHEN_ALONE = {
    "RANK": 0,
    "OMPI_COMM_WORLD_RANK": 0,
    "PMI_RANK": 0,
    "PMI_ID": 0,
    "PMIX_RANK": 0,
    "OMPI_COMM_WORLD_SIZE": 1,
    "PMI_SIZE": 1,
    "MPI_LOCALNRANKS": 1,
}
#: The variable that says how many ranks are on this host.
_LOCAL_SIZE = {_Kind.OPEN_MPI: "OMPI_COMM_WORLD_LOCAL_SIZE", _Kind.MPICH: "MPI_LOCALNRANKS"}
_MOST_ANCESTORS = 32
#: In seconds.
_LONGEST_STORE_TIMEOUT = 600


def find_place(rank: int | None, size: int | None) -> Place:
    """Return this process's place. Given both arguments, it takes no launcher for its own."""
    launcher = None
    if rank is None or size is None:
        launcher = _innermost(_launchers(rank, size))
        rank = launcher.rank if rank is None else rank
        size = launcher.size if size is None else size
    rank, size = index(rank), index(size)
    if not 0 <= rank < size:
        source = f" ({_show(*launcher.variables)})" if launcher else ""
        raise ValueError(f"open_group: a group of {size} has no rank {rank}{source}")
    return Place(rank, size, _job(launcher.kind if launcher else None), _first_host(launcher))


def _number(name: str) -> int | None:
    text = variable(name)
    if text and not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else None


def _show(*names: str) -> str:
    return " ".join(f"{name}={variable(name)}" for name in names if variable(name))


def _launchers(rank: int | None, size: int | None) -> list[_Launcher]:
    """Return those that give both a rank and a size."""
    is_step = _number("SLURM_PROCID") or _show("SLURM_STEP_ID", "SLURM_STEP_NODELIST")
    tasks = "SLURM_STEP_NUM_TASKS" if variable("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    pairs = {
        _Kind.TORCHRUN if variable("TORCHELASTIC_RUN_ID") else _Kind.PLAIN: ("RANK", "WORLD_SIZE"),
        _Kind.OPEN_MPI: ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        _Kind.MPICH: ("PMI_RANK", "PMI_SIZE"),
        _Kind.SRUN if is_step else _Kind.SBATCH: ("SLURM_PROCID", tasks),
    }
    found = []
    for kind, names in pairs.items():
        its_rank, its_size = map(_number, names)
        if kind is _Kind.PLAIN:
            # A program that spawns its ranks may pass each its number, and export only the size.
            its_rank = rank if its_rank is None else its_rank
            its_size = size if its_size is None else its_size
        if its_rank is not None and its_size is not None:
            found.append(_Launcher(kind, its_rank, its_size, names))
    if not found:
        halves = _show(*(name for names in pairs.values() for name in names), "PMI_ID", "PMIX_RANK")
        raise ValueError(
            "open_group: pass rank and size, or set RANK and WORLD_SIZE, or start the program with "
            "torchrun, mpirun, mpiexec or srun" + (f". There is only {halves}" if halves else "")
        )
    return sorted(found, key=lambda launcher: launcher.kind.value)


def _overrides(inner: _Launcher, outer: _Launcher) -> bool:
    """Say whether ``inner`` is certainly the one that started this process, of the two."""
    if (inner.rank, inner.size) == (outer.rank, outer.size):
        return True
    is_slurm = outer.kind in (_Kind.SRUN, _Kind.SBATCH)
    # A launcher of one task is only a wrapper, as a pod is. But torchrun wraps no launcher.
    is_wrapper = outer.size == 1 < inner.size and outer.kind is not _Kind.TORCHRUN
    match inner.kind:
        case _Kind.TORCHRUN:
            return is_slurm or inner.size > 1
        case _Kind.OPEN_MPI | _Kind.MPICH:
            # They start their daemons with srun, so their ranks inherit a step of other tasks.
            return is_wrapper or outer.kind is _Kind.SBATCH or (is_slurm and inner.size > 1)
        case _Kind.SRUN:
            return is_wrapper and outer.kind is _Kind.PLAIN
        case _Kind.PLAIN:
            return is_slurm and inner.size > 1 and (is_wrapper or outer.kind is _Kind.SBATCH)
        case _Kind.SBATCH:
            return False


def _innermost(launchers: list[_Launcher]) -> _Launcher:
    sides = [_show(*launcher.variables) for launcher in launchers]
    for launcher in launchers:
        if all(_overrides(launcher, other) for other in launchers):
            if not (doubts := _doubts(launcher, launchers)):
                return launcher
            sides = [_show(*launcher.variables), _show(*doubts)]
            break
    raise ValueError(
        f"open_group: the launchers' variables disagree: {', but '.join(sides)}. Unset those that "
        "are not this program's, or pass rank and size"
    )


def _doubts(launcher: _Launcher, launchers: list[_Launcher]) -> list[str]:
    """Return the variables that contradict ``launcher``, although they are half of a pair."""
    if launcher.kind is _Kind.TORCHRUN:
        return []
    doubts = []
    if launcher.size == 1:
        doubts = [name for name, most in _MOST_WHEN_ALONE.items() if (_number(name) or 0) > most]
    is_half = all(other.kind is not _Kind.PLAIN for other in launchers)
    if is_half and _number("WORLD_SIZE") not in (None, 1, launcher.size):
        doubts.append("WORLD_SIZE")
    return doubts


def _job(kind: _Kind | None) -> str:
    """Return the launcher's own id of the job, or else that of what it runs in."""
    if chosen := _show("ANYRDMA_JOB_ID"):
        return chosen
    if kind in (_Kind.SRUN, _Kind.SBATCH):
        return _show("SLURM_JOB_ID", "SLURM_STEP_ID")
    # srun also sets MPICH's variables, if it is asked to, and then it adds an id.
    if kind is _Kind.MPICH:
        own = _mpiexec_address() or _show("PMI_JOBID")
    elif kind is _Kind.OPEN_MPI:
        own = _show("PMIX_NAMESPACE")
    # torchrun says "none" if it was given no id.
    elif variable("TORCHELASTIC_RUN_ID") not in ("", "none"):
        own = _show("TORCHELASTIC_RUN_ID")
    # What follows is around the launcher, so it counts only if it is around all the ranks. Each
    # may have a step of Slurm's to itself, or an mpirun of one task.
    elif variable("OMPI_COMM_WORLD_SIZE") not in ("", "1"):
        own = _show("PMIX_NAMESPACE")
    else:
        own = _mpiexec_address() if variable("PMI_SIZE") not in ("", "1") else ""
    return own or _show("SLURM_JOB_ID")


def _mpiexec_address() -> str:
    """Return where MPICH's mpiexec listens, which it tells the proxy that it runs on each host.

    It puts no id in the environment. It would give one over ``PMI_FD``, but that descriptor is the
    MPI library's, and mpiexec ends a job in which a process uses it and never finalizes.
    """
    process = os.getppid()
    with suppress(OSError):
        for _ in range(_MOST_ANCESTORS):
            folder = Path("/proc", str(process))
            program, *words = os.fsdecode((folder / "cmdline").read_bytes()).split("\0")
            if program.endswith("hydra_pmi_proxy") and "--control-port" in words[:-1]:
                return f"mpiexec at {words[words.index('--control-port') + 1]}"
            process = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
    return ""


def _first_host(launcher: _Launcher | None) -> str | None:
    if host := variable("MASTER_ADDR"):
        return host
    lists = ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"]
    if launcher and launcher.kind in _LOCAL_SIZE:
        if _number(_LOCAL_SIZE[launcher.kind]) == launcher.size:
            return "127.0.0.1"
        if launcher.kind is _Kind.OPEN_MPI:
            # The step is that of its daemons, and leaves out the host of mpirun and rank 0.
            lists.reverse()
    return _first_node(variable(lists[0]) or variable(lists[1])) or None


def _first_node(nodes: str) -> str:
    """Return the first of a list such as ``gpu[03-05,09]-ib,cpu1``."""
    name = ""
    while True:
        plain, bracket, nodes = nodes.partition("[")
        if "," in plain or not bracket:
            return name + plain.partition(",")[0]
        choices, _, nodes = nodes.partition("]")
        name += plain + choices.partition(",")[0].partition("-")[0]


def spans_hosts() -> bool:
    """Say whether torchrun has started ranks on other hosts too."""
    return 0 < (_number("LOCAL_WORLD_SIZE") or 0) < (_number("WORLD_SIZE") or 0)


def first_port() -> tuple[int, str]:
    """Return rank 0's port, and the setting that it follows from, unless it is given outright."""
    if (port := _number("ANYRDMA_GROUP_PORT")) is not None:
        return port, ""
    # PyTorch's store listens on MASTER_PORT itself.
    if (port := _number("MASTER_PORT")) is not None:
        return port + 1, f"MASTER_PORT={port}"
    raise ValueError(
        "open_group: pass rank 0's port or a store, or set ANYRDMA_GROUP_PORT or MASTER_PORT"
    )


def has_store() -> bool:
    """Say whether to meet through torchrun's store, which spares the group a port of its own."""
    is_shared = variable("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return is_shared and not variable("ANYRDMA_GROUP_PORT") and find_spec("torch") is not None


def connect_to_store(seconds: float) -> Any:
    """Return torchrun's store. This blocks."""
    # The group's timeout may be infinite, which the store's cannot.
    timeout = timedelta(seconds=min(seconds, _LONGEST_STORE_TIMEOUT))
    host, port = variable("MASTER_ADDR"), _number("MASTER_PORT")
    return import_module("torch.distributed").TCPStore(host, port, timeout=timeout)
