"""The methods that ``torch.distributed`` calls, from Python and from C++."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from operator import index
from typing import Any, TypeAlias

import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from ..group import Group
from . import _collectives as collectives
from ._eager import eager
from ._messages import Mailbox
from ._runner import Runner
from ._staging import checked, joined
from ._work import NAME, Work

#: PyTorch passes one tensor as a list of one.
One: TypeAlias = Tensor | Sequence[Tensor]
Many: TypeAlias = Sequence[Tensor]

_OPS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "mean",
    dist.ReduceOp.PRODUCT: "product",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}

#: Autograd sees what these write, as it does on Gloo. It must not see the others, which programs
#: call on tensors that a backward pass is yet to use.
_WRITES = {
    *("all_gather", "all_gather_coalesced", "all_reduce_coalesced", "all_to_all", "gather"),
    *("reduce_scatter", "sparse_all_reduce"),
}


@eager
class Calls:
    """What a ``Backend`` and a ``ProcessGroup`` have in common."""

    _runner: Runner

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._runner.count

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._runner.timeout = max(timeout, timedelta.resolution).total_seconds()

    def shutdown(self) -> None:
        self._runner.close()

    def abort(self) -> None:
        self._runner.close(abort=True)

    def _new_work(self, name: str, outputs: list[Tensor], *, is_a_write: bool = False) -> Work:
        return Work(name, self._runner.callbacks, outputs, is_a_write=is_a_write)

    def _start(
        self,
        name: str,
        outputs: list[Tensor],
        opts: Any,
        function: Callable[..., Awaitable[None]],
        *arguments: object,
    ) -> Work:
        # A timeout that was not set is negative.
        timeout = getattr(opts, "timeout", None)
        seconds = max(timeout.total_seconds(), 0) if timeout else None
        work = self._new_work(
            f"{name} in group {self._runner.name!r}", outputs, is_a_write=name in _WRITES
        )
        with record_function(f"{NAME}:{name}"):
            return self._runner.collective(work, seconds, function, *arguments)

    def barrier(self, opts: Any = None) -> Work:
        return self._start("barrier", [], opts, Group.barrier)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Any barrier of ours names a rank that is missing."""
        self.barrier(opts).wait()

    def broadcast(self, tensors: One, opts: Any = None) -> Work:
        tensor = _one(tensors)
        return self._start("broadcast", [tensor], opts, collectives.broadcast, tensor, _root(opts))

    def allreduce(self, tensors: One, opts: Any = None) -> Work:
        tensor, op = _one(tensors, may_be_sparse=True), _op(opts)
        if not tensor.is_sparse:
            return self._start("all_reduce", [tensor], opts, collectives.all_reduce, tensor, op)
        if op != "sum":
            raise ValueError(f"sparse tensors have only ReduceOp.SUM, and no {op}")
        function = collectives.all_reduce_sparse
        return self._start(
            "sparse_all_reduce", [tensor], opts, function, tensor, self._runner.ranks
        )

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Many, opts: Any = None) -> Work:
        every, function = _many(tensors), collectives.all_reduce_together
        return self._start("all_reduce_coalesced", every, opts, function, every, _op(opts))

    def reduce(self, tensors: One, opts: Any = None) -> Work:
        tensor, op, root = _one(tensors), _op(opts), _root(opts)
        return self._start("reduce", [tensor], opts, collectives.reduce, tensor, op, root)

    def allgather(self, outputs: Sequence[Any], tensors: One, opts: Any = None) -> Work:
        into = _blocks(outputs)
        return self._start("all_gather", into, opts, collectives.all_gather, into, _one(tensors))

    def allgather_coalesced(self, outputs: Sequence[Many], tensors: Many, opts: Any = None) -> Work:
        by_rank = list(map(_many, outputs))
        if any(len(each) != len(tensors) for each in by_rank):
            raise ValueError(f"each rank's output must have {len(tensors)} tensors, as the input")
        calls = [([each[n] for each in by_rank], own) for n, own in enumerate(_many(tensors))]
        into = [tensor for each in by_rank for tensor in each]
        function = collectives.all_gather
        return self._start("all_gather_coalesced", into, opts, collectives.each_of, function, calls)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Many, tensors: Many, opts: Any = None) -> Work:
        into, function = _many(outputs), collectives.all_gather_single
        calls = list(zip(into, _many(tensors), strict=True))
        return self._start("all_gather", into, opts, collectives.each_of, function, calls)

    def gather(self, outputs: Sequence[Any], tensors: One, opts: Any = None) -> Work:
        into, tensor = _blocks(outputs), _one(tensors)
        return self._start("gather", into, opts, collectives.gather, into, tensor, _root(opts))

    def scatter(self, outputs: One, tensors: Sequence[Any], opts: Any = None) -> Work:
        into, blocks = _one(outputs), _blocks(tensors)
        return self._start("scatter", [into], opts, collectives.scatter, into, blocks, _root(opts))

    def reduce_scatter(self, outputs: One, tensors: Sequence[Any], opts: Any = None) -> Work:
        into, blocks, op = _one(outputs), _blocks(tensors), _op(opts)
        counts = [block.numel() for block in blocks]
        whole, function = self._to_scatter(into, blocks, counts), collectives.reduce_scatter
        return self._start("reduce_scatter", [into], opts, function, into, whole, counts, op)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Many, tensors: Many, opts: Any = None
    ) -> Work:
        into, function, op, calls = _many(outputs), collectives.reduce_scatter, _op(opts), []
        for output, tensor in zip(into, _many(tensors), strict=True):
            counts = [output.numel()] * len(self._runner.ranks)
            calls.append((output, self._to_scatter(output, [tensor], counts), counts, op))
        return self._start("reduce_scatter", into, opts, collectives.each_of, function, calls)

    def _to_scatter(self, output: Tensor, inputs: Many, counts: list[int]) -> Tensor:
        """Copy the input during the call, as Gloo does, so that the program may reuse it."""
        rank, size = self._runner.rank, len(self._runner.ranks)
        if len(counts) != size:
            raise ValueError(f"the input has {len(counts)} tensors, and the group {size} ranks")
        if output.numel() != counts[rank] or any(each.dtype != output.dtype for each in inputs):
            raise ValueError(
                f"the output has {output.numel()} elements of {output.dtype}, and this rank's part "
                f"of the input {counts[rank]} of {inputs[0].dtype}"
            )
        return joined(inputs)

    def alltoall(self, outputs: Many, tensors: Many, opts: Any = None) -> Work:
        into = _many(outputs)
        return self._start("all_to_all", into, opts, collectives.all_to_all, into, _many(tensors))

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        into, function = checked(output), collectives.all_to_all_single
        rows = list(map(index, output_rows)), list(map(index, input_rows))
        return self._start(
            "all_to_all_single", [into], opts, function, into, checked(tensor), *rows
        )

    def send(self, tensors: One, rank: int, tag: int = 0) -> Work:
        return self._message("send", "to", Mailbox.send, tensors, self._other(rank), tag)

    def recv(self, tensors: One, rank: int, tag: int = 0) -> Work:
        return self._message("recv", "from", Mailbox.receive, tensors, self._other(rank), tag)

    def recv_anysource(self, tensors: One, tag: int = 0) -> Work:
        return self._message("recv", "from", Mailbox.receive, tensors, None, tag)

    def _message(
        self,
        name: str,
        direction: str,
        function: Callable[..., Awaitable[int | None]],
        tensors: One,
        rank: int | None,
        tag: int,
    ) -> Work:
        runner, tensor = self._runner, _one(tensors)
        other = "any rank" if rank is None else f"rank {runner.ranks[rank]}"
        call = f"{name} {direction} {other} with tag {tag} in group {runner.name!r}"
        with record_function(f"{NAME}:{name}"):
            return runner.message(self._new_work(call, [tensor]), function, tensor, rank, _tag(tag))

    def _other(self, rank: int) -> int:
        size = len(self._runner.ranks)
        if (rank := index(rank)) == self._runner.rank or not 0 <= rank < size:
            raise ValueError(f"rank {rank} is not another rank of this group of {size}")
        return rank


def _one(tensors: One, *, may_be_sparse: bool = False) -> Tensor:
    if not isinstance(tensors, Tensor):
        if len(tensors) != 1:
            raise ValueError(f"each rank passes one tensor, not {len(tensors)}")
        tensors = tensors[0]
    return checked(tensors, may_be_sparse=may_be_sparse)


def _many(tensors: Many) -> list[Tensor]:
    return list(map(checked, tensors))


def _blocks(tensors: Sequence[Any]) -> list[Tensor]:
    """Return a tensor for each rank. PyTorch wraps their list in another."""
    return _many(tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list) else tensors)


# In place of its options, a method may be given just the operation or the root.


def _op(opts: Any) -> str:
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    kind = getattr(op, "op", op)
    if (name := _OPS.get(kind)) is None:
        raise ValueError(f"the anyrdma back end has no {kind}")
    return name


def _root(opts: Any) -> int:
    return 0 if opts is None else index(getattr(opts, "rootRank", opts))


def _tag(tag: int) -> int:
    if not 0 <= (tag := index(tag)) < 1 << 63:
        raise ValueError(f"a tag must be from 0 up and fit in 63 bits, not {tag}")
    return tag
