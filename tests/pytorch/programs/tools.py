"""What the rest of PyTorch sees of the back end: autograd, the profiler and the like.

It needs two ranks.
"""

import gc
import json
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from checking import IS_PER_DEVICE, as_on_gloo, run_checks
from torch import nn
from torch._C import _distributed_c10d as c10d
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel


def check_autograd_sees_the_writes_that_it_sees_on_gloo(gloo):
    rank = dist.get_rank()

    def body(group, dtype):
        changed = []
        for call in [
            lambda a, b, c, whole: dist.all_reduce(a, group=group),
            lambda a, b, c, whole: dist.all_reduce_coalesced([a, b], group=group),
            lambda a, b, c, whole: dist.broadcast(a, 0, group),
            lambda a, b, c, whole: dist.reduce(a, 0, group=group),
            lambda a, b, c, whole: dist.all_gather([a, b], c, group),
            lambda a, b, c, whole: dist.all_gather_coalesced([[a], [b]], [c], group),
            lambda a, b, c, whole: dist.all_gather_single(whole, a, group),
            lambda a, b, c, whole: dist.gather(c, None if rank else [a, b], 0, group),
            lambda a, b, c, whole: dist.scatter(c, None if rank else [a, b], 0, group),
            lambda a, b, c, whole: dist.reduce_scatter(c, [a, b], group=group),
            lambda a, b, c, whole: dist.reduce_scatter_single(a, whole, group=group),
            lambda a, b, c, whole: dist.all_to_all([a, b], [c, c], group),
            lambda a, b, c, whole: dist.all_to_all_single(a, b, group=group),
            lambda a, b, c, whole: dist.recv(a, 0, group) if rank else dist.send(a, 1, group),
        ]:
            call(*(tensors := [torch.ones(n, dtype=dtype) for n in (2, 2, 2, 4)]))
            changed.append([tensor._version > 0 for tensor in tensors])
        return changed

    for dtype in torch.float32, torch.bfloat16:
        as_on_gloo(gloo, body, dtype)
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    dist.all_gather_single(weight.detach(), torch.tensor([5.0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def check_compiled_code_may_call_the_back_end(gloo):
    def body(group):
        def step(x):
            dist.all_reduce(y := model(x).detach() * 2, group=group, async_op=True).wait()
            dist.barrier(group)
            dist.broadcast(y := y.sin(), 0, group)
            return y.cos()

        # DDP broadcasts the buffers of a batch norm in its forward pass.
        layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        model = DistributedDataParallel(layers, process_group=group)
        torch.compiler.reset()
        with torch.no_grad():
            return torch.compile(step, backend="eager")(torch.randn(3, 4))

    as_on_gloo(gloo, body)


def check_a_functional_wait_finds_an_eager_collective(gloo):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        # Rank 0's collective is unfinished when it begins to wait.
        if dist.get_rank():
            dist.barrier(gloo)
            threading.Event().wait(0.1)
        dist.all_reduce(tensor := torch.ones(1), async_op=True)
        if not dist.get_rank():
            dist.barrier(gloo)
        assert functional.wait_tensor(tensor).item() == 2
        for work in [dist.all_reduce(half, async_op=True) for half in torch.ones(4).chunk(2)]:
            work.wait()
        dist.all_reduce(tensor)
        assert functional.all_reduce(tensor, "sum", dist.group.WORLD).item() == 8
    assert c10d._get_work_registry_size() == 0


def check_a_device_map_works_or_is_refused(gloo):
    if not IS_PER_DEVICE:
        for text in "cpu:anyrdma,cuda:gloo", "cuda:gloo,cpu:anyrdma":
            with pytest.raises(ValueError, match=r"needs PyTorch 2\.16"):
                dist.new_group(backend=text)
    group = dist.new_group(backend="cpu:anyrdma" + ",cuda:gloo" * IS_PER_DEVICE)
    gc.collect()
    assert group._get_backend(torch.device("cpu")).name() == "anyrdma"
    if IS_PER_DEVICE:
        assert group._get_backend(torch.device("cuda")).name() == "gloo"
    dist.all_reduce(tensor := torch.ones(1), group=group)
    assert tensor == 2
    dist.destroy_process_group(group)


def check_splitting_a_group(gloo):
    if IS_PER_DEVICE:
        rank = dist.get_rank()
        for ranks, totals in ([[0, 1]], [3, 3]), ([[0], [1]], [1, 2]), ([[1]], [None, 2]):
            group = dist.split_group(split_ranks=ranks)
            gc.collect()
            if totals[rank] is not None:
                dist.all_reduce(tensor := torch.tensor(1 + rank), group=group)
                assert tensor == totals[rank]
                dist.destroy_process_group(group)


def check_the_profiler(gloo):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(torch.ones(1))
    names = {event.name for event in profile.events()}
    assert "anyrdma:all_reduce" in names
    assert ("c10d::allreduce_" in names) == IS_PER_DEVICE


def check_comm_debug_mode(gloo):
    with CommDebugMode() as mode:
        dist.all_reduce(torch.ones(1))
        functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait()
    assert mode.get_total_counts() == 1 + IS_PER_DEVICE


def check_the_flight_recorder_and_monitored_barriers(gloo):
    if IS_PER_DEVICE:
        dist.monitored_barrier(timeout=timedelta(seconds=30))
        dist.broadcast(torch.ones(3, 5), 0)
        last = json.loads(c10d._dump_fr_trace_json(backend="anyrdma"))["entries"][-1]
        assert last["profiling_name"] == "anyrdma:broadcast"
        assert (last["input_sizes"], last["state"]) == ([[3, 5]], "completed")


def check_nothing_is_kept_of_collectives_or_of_groups(gloo):
    def objects_after_a_round():
        for _ in range(5):
            group = dist.new_group()
            for _ in range(20):
                future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
                future.then(lambda done, group=group: dist.barrier(group)).wait()
            dist.destroy_process_group(group)
        for _ in range(100):
            dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
        gc.collect()
        return sum("anyrdma.torch" in str(type(each)) for each in gc.get_objects())

    # The last future may still be with its thread, and a round makes five groups.
    assert objects_after_a_round() + 5 > objects_after_a_round()


if __name__ == "__main__":
    run_checks(dict(globals()))
