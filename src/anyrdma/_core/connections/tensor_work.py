"""What work needs before and after it runs, if its regions were made from tensors."""

from __future__ import annotations

from collections.abc import Mapping

from ..._model import operations
from ..._util.cuda import QueuedWork
from ..._util.tensors import Tensor, check_in_place, find_tensor, mark_written
from ..memory.regions import MemoryRegion
from .plans import Plan

#: A bit for each opcode that writes to local memory.
_WRITING = sum(
    1 << opcode
    for opcode in (
        operations.READ,
        operations.RECEIVE,
        operations.COMPARE_SWAP,
        operations.FETCH_ADD,
    )
)


async def before_run(plan: Plan, tensors: Mapping[MemoryRegion, Tensor]) -> None:
    """Wait for the caller's CUDA streams. This has to be the call's first ``await``."""
    used = [tensors[region] for region in plan.regions if region in tensors]
    check_in_place(used)
    if on_gpus := [tensor for tensor in used if not tensor.on_host]:
        work = QueuedWork()
        try:
            for tensor in on_gpus:
                find_tensor(tensor.value, work)
            work.record()
            await work.wait()
        finally:
            work.close()
    mark_written(_written(plan, tensors))


def after_run(plan: Plan, tensors: Mapping[MemoryRegion, Tensor]) -> None:
    mark_written(written := _written(plan, tensors))
    check_in_place(written)


def _written(plan: Plan, tensors: Mapping[MemoryRegion, Tensor]) -> list[Tensor]:
    if not plan.opcodes & _WRITING:
        return []
    regions = plan.regions
    if plan.opcodes & ~_WRITING:
        regions = {
            region
            for request in plan.requests
            if 1 << request._operation.opcode & _WRITING
            for region in (request._region, *request._more_regions)
            if region is not None
        }
    return [tensors[region] for region in regions if region in tensors]
