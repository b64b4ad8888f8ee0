"""PyTorch's collectives, in terms of a group's. These run on the group's thread."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence

import numpy
import torch
from torch import Tensor

from .._util.layout import overlap
from ..group import Group
from ._staging import bytes_of, dense, flat, joined, store


async def broadcast(group: Group, tensor: Tensor, root: int) -> None:
    staged = dense(tensor)
    await group.broadcast(flat(staged), root)
    if group.rank != root:
        store(tensor, staged)


async def all_reduce(group: Group, tensor: Tensor, op: str) -> None:
    staged = dense(tensor)
    await group.all_reduce(flat(staged), op)
    store(tensor, staged)


async def all_reduce_together(group: Group, tensors: Sequence[Tensor], op: str) -> None:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        await group.all_reduce(flat(whole := joined(alike)), op)
        for tensor, part in zip(alike, whole.split([t.numel() for t in alike]), strict=True):
            store(tensor, part)


async def all_reduce_sparse(group: Group, tensor: Tensor, ranks: Sequence[int]) -> None:
    """Every rank gathers all the entries, and adds them in the order of the ranks."""
    own = tensor.detach().coalesce()
    form = [own.sparse_dim(), *own.shape]
    table = numpy.empty((group.size, 1 + len(form)), numpy.int64)
    await group.all_gather(table, numpy.array([len(own.values()), *form], numpy.int64))
    for rank, (_, *theirs) in enumerate(table.tolist()):
        if theirs != form:
            raise ValueError(
                f"ranks {ranks[group.rank]} and {ranks[rank]} disagree on a sparse tensor's shape: "
                f"{form[1:]} with {form[0]} sparse dimensions, and {theirs[1:]} with {theirs[0]}"
            )
    counts = table[:, 0].tolist()
    gathered = []
    for part in own.indices().T, own.values():
        gathered.append(whole := part.new_empty((sum(counts), *part.shape[1:])))
        await all_gather(group, whole.split(counts), part)
    indices, values = gathered
    total = torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=True).coalesce()
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total)


async def reduce(group: Group, tensor: Tensor, op: str, root: int) -> None:
    staged = dense(tensor)
    await group.reduce(flat(staged), op, root)
    if group.rank == root:
        store(tensor, staged)


async def all_gather(group: Group, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    staged = _apart(outputs)
    await group.all_gather(list(map(flat, staged)), flat(dense(tensor)))
    _store_all(outputs, staged)


async def all_gather_single(group: Group, output: Tensor, tensor: Tensor) -> None:
    staged = dense(output)
    await group.all_gather(flat(staged), flat(dense(tensor)))
    store(output, staged)


async def gather(group: Group, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
    staged = _apart(outputs)
    await group.gather(list(map(flat, staged)), flat(dense(tensor)), root)
    _store_all(outputs, staged)


async def scatter(group: Group, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    staged = dense(output)
    await group.scatter(flat(staged), [flat(dense(each)) for each in inputs], root)
    store(output, staged)


async def reduce_scatter(
    group: Group, output: Tensor, whole: Tensor, counts: list[int], op: str
) -> None:
    """``whole`` is a flat copy of the input, since the group works in place."""
    await group.reduce_scatter(flat(whole), op, counts=counts)
    store(output, whole.split(counts)[group.rank])


async def all_to_all(group: Group, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    sources = list(map(dense, inputs))
    staged = _apart(outputs, sources)
    await group.all_to_all(list(map(flat, staged)), list(map(flat, sources)))
    _store_all(outputs, staged)


async def all_to_all_single(
    group: Group, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int]
) -> None:
    outputs = _split("output", output, output_rows, group.size)
    await all_to_all(group, outputs, _split("input", tensor, input_rows, group.size))


def _split(name: str, tensor: Tensor, rows: list[int], size: int) -> Sequence[Tensor]:
    total = tensor.shape[0] if tensor.dim() else math.nan
    if not rows and total % size:
        raise ValueError(f"{size} ranks cannot share the rows of an {name} of {tensor.shape}")
    rows = rows or [len(tensor) // size] * size
    if len(rows) != size or sum(rows) != total or min(rows) < 0:
        raise ValueError(f"{name}_split_sizes must share {total} rows among {size} ranks: {rows}")
    return torch.split(tensor.detach(), rows)


async def compare_callbacks(group: Group, callback: str, ranks: Sequence[int]) -> str | None:
    """Say on every rank what is wrong, unless all are in the same callback."""
    table = numpy.empty(group.size, "S256")
    own = numpy.array([callback.encode()], table.dtype)
    await group.all_gather(table.view(numpy.uint8), own.view(numpy.uint8))
    first, *_ = callbacks = [each.decode(errors="replace") for each in table]
    for rank, theirs in zip(ranks, callbacks, strict=True):
        if theirs != first:
            return (
                f"ranks {ranks[0]} and {rank} disagree: rank {ranks[0]} started a collective in "
                f"{first}, and rank {rank} in {theirs}; attach each callback as soon as you have "
                f"its future, and alike on every rank, and start collectives in only one branch of "
                f"a chain"
            )
    return None


async def each_of(
    group: Group, collective: Callable[..., Awaitable[None]], calls: Sequence[Sequence[object]]
) -> None:
    for arguments in calls:
        await collective(group, *arguments)


def _apart(outputs: Sequence[Tensor], inputs: Sequence[Tensor] = ()) -> list[Tensor]:
    """Return dense outputs that share no memory with each other, or with the dense ``inputs``."""
    staged = list(map(dense, outputs))
    if overlap(map(bytes_of, staged), map(bytes_of, inputs)):
        return list(map(torch.empty_like, staged))
    return staged


def _store_all(tensors: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for tensor, result in zip(tensors, results, strict=True):
        store(tensor, result)
