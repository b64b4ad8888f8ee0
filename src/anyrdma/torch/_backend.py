"""The two forms in which PyTorch takes a back end that is written in Python.

From 2.16 on it is a ``Backend``, which serves one device of a process group that PyTorch owns. So
every call passes through PyTorch's dispatcher, where its tools watch.

2.13 cannot call a ``Backend`` in Python. 2.14 and 2.15 can, but wrap its work in an object that
passes on only ``wait`` and ``get_future``: ``is_completed`` is never true, and a receive from any
rank cannot say which it was. On those three we are the whole ``ProcessGroup``, and programs get our
own work. Their releases are final, so the private names that only they need cannot change.
"""

# The stubs name the parameters of each overload differently, and callers pass them by position.
# They also differ between the versions that this file serves.
# mypy: disable-error-code="misc, override, assignment, attr-defined, call-arg, arg-type"

from __future__ import annotations

import sys
from datetime import timedelta
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import Store

from ._attaching import follow_callbacks
from ._calls import Calls
from ._eager import eager
from ._runner import Runner
from ._work import NAME, Work

#: Only the release's number counts, so that a nightly build is taken for the release it leads to.
_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
_CPU = torch.device("cpu")


def create(options: Any, _: object) -> Backend | ProcessGroup:
    """Join a process group. PyTorch calls this for each that has our name."""
    if _VERSION < (2, 16):
        # Only the caller knows of the other devices, and it drops them once it has our group.
        _refuse_others(sys._getframe(1).f_locals.get("backend_config"))
    follow_callbacks()
    # The default group has no list of ranks, and is named "0".
    ranks = options.global_ranks_in_group
    name = options.group_id if ranks else "default"
    ranks = ranks or range(options.group_size)
    runner = Runner(options.store, options.group_rank, ranks, name, options.timeout.total_seconds())
    return Backend(runner) if _VERSION >= (2, 16) else ProcessGroup(runner, options.store)


def _refuse_others(config: dist.BackendConfig | None) -> None:
    if config is not None and set(config.get_device_backend_map().values()) != {NAME}:
        raise ValueError(
            f"the back end {str(config)!r} needs PyTorch 2.16 or later, and this is "
            f"{torch.__version__}; upgrade, or use {NAME!r} alone and give the other devices a "
            f"group of their own, as with new_group(backend='nccl')"
        )


@eager
class Backend(Calls, c10d.Backend):
    def __init__(self, runner: Runner) -> None:
        c10d.Backend.__init__(self, runner.rank, len(runner.ranks))
        self._runner = runner

    @property
    def options(self) -> c10d.Backend.Options:
        return c10d.Backend.Options(NAME, timedelta(seconds=self._runner.timeout))

    @property
    def supports_splitting(self) -> bool:
        return True

    def split(self, store: Store, ranks: list[int], options: Any) -> Backend | None:
        """A device mesh on GPUs splits the back ends of all devices, and so this one too."""
        parent = self._runner
        if parent.rank not in ranks:
            return None
        rank, members = ranks.index(parent.rank), [parent.ranks[each] for each in ranks]
        seconds = options._timeout.total_seconds()
        return Backend(Runner(store, rank, members, options.group_name, seconds))

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank outside a new group has no part in making it."""


@eager
class ProcessGroup(Calls, dist.ProcessGroup):
    def __init__(self, runner: Runner, store: Store) -> None:
        dist.ProcessGroup.__init__(self, runner.rank, len(runner.ranks))
        self._runner = runner
        self._store = store
        self._name = self._description = ""
        if _VERSION == (2, 15):
            # This release asks a new group for its back end.
            self._backend, kind = Backend(runner), dist.ProcessGroup.BackendType.CUSTOM
            self._register_backend(_CPU, kind, self._backend)
            self._set_default_backend(kind)

    # The base class leaves all of these to its back ends.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU]

    def _get_backend(self, device: torch.device) -> Any:
        if device.type != "cpu":
            raise RuntimeError(f"the anyrdma back end is for the CPU, not {device}")
        return self

    def _new_work(self, name: str, outputs: list[Tensor], *, is_a_write: bool = False) -> Work:
        """Do as the methods that we replace do, so that ``wait_tensor`` finds the work."""
        if not c10d._allow_inflight_collective_as_graph_input():
            return super()._new_work(name, outputs, is_a_write=is_a_write)
        return _RegisteredWork(name, self._runner.callbacks, outputs, is_a_write=is_a_write)

    # PyTorch calls these by their former names too.
    _allgather_base = Calls.all_gather_single
    allgather_into_tensor_coalesced = Calls.all_gather_single_coalesced
    _reduce_scatter_base = Calls.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Calls.reduce_scatter_single_coalesced
    alltoall_base = Calls.all_to_all_single


_registered: WeakSet[_RegisteredWork] = WeakSet()


@eager
class _RegisteredWork(Work):
    """PyTorch's registry holds it, with its tensors, until ``wait_tensor`` is called on them."""

    def on_start(self) -> None:
        self._tensors = [tensor for tensor in self.outputs if not tensor.is_sparse]
        _registered.add(self)
        for tensor in self._tensors:
            c10d._register_work(tensor, self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        super().wait(timeout)
        tensors, self._tensors = self._tensors, []
        # wait_tensor waits for all the work on a storage, so the last of them calls it.
        busy = {
            tensor.untyped_storage().data_ptr()
            for work in list(_registered)
            if not work.is_completed()
            for tensor in work._tensors
        }
        for tensor in tensors:
            if tensor.untyped_storage().data_ptr() not in busy:
                torch.ops._c10d_functional.wait_tensor(tensor.detach())
        return True
