"""Every call of torch.distributed, on anyrdma and on Gloo. It needs three ranks."""

import gc
import itertools
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from checking import IS_PER_DEVICE, as_on_gloo, run_checks
from torch.distributed import ReduceOp

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.complex128]
#: These go in the header, as a loan, and past the limit of a tree. They divide unevenly.
LENGTHS = [0, 1, 7, 10_001, 100_003]
SIZE = 3


def sample(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums and products no dtype rounds."""
    values = torch.randint(0, 2 if dtype == torch.bool else 5, shape).to(dtype)
    return values * (1 + 2j) if dtype.is_complex else values


def samples(length, dtype=torch.float32):
    return [sample(length, dtype=dtype) for _ in range(SIZE)]


def moves(group, length, dtype):
    rank, own = dist.get_rank(), sample(length, dtype=dtype)
    dist.broadcast(sent := own.clone(), 1, group)
    dist.all_gather(listed := samples(length, dtype), own, group)
    dist.all_gather_single(single := sample(SIZE * length, dtype=dtype), own, group)
    dist.all_to_all_single(swapped := torch.empty_like(single), single, group=group)
    gathered, scattered = samples(length, dtype), sample(length, dtype=dtype)
    # Gloo cannot gather complex numbers.
    plain = torch.view_as_real if dtype.is_complex and group != dist.group.WORLD else torch.detach
    dist.gather(plain(own), list(map(plain, gathered)) if rank == 2 else None, 2, group)
    dist.scatter(scattered, gathered if rank == 1 else None, 1, group)
    dist.all_to_all(blocks := samples(length, dtype), gathered, group)
    return own, sent, listed, single, swapped, gathered, scattered, blocks


def check_moving_every_dtype_and_length(gloo):
    for dtype in DTYPES:
        as_on_gloo(gloo, moves, 7, dtype)
    for length, dtype in itertools.product(LENGTHS, [torch.float32, torch.bfloat16]):
        as_on_gloo(gloo, moves, length, dtype)


def reductions(group, length, dtype, op):
    dist.all_reduce(total := sample(length, dtype=dtype), op, group)
    dist.reduce(at_root := sample(length, dtype=dtype), 1, op, group)
    whole, blocks = sample(SIZE * length, dtype=dtype), samples(length, dtype)
    dist.reduce_scatter_single(part := torch.empty_like(total), whole, op, group)
    dist.reduce_scatter(block := torch.empty_like(total), blocks, op, group)
    # Gloo leaves garbage on the ranks other than the root.
    return total, at_root if dist.get_rank() == 1 else None, whole, part, blocks, block


def scattering_of_reused_inputs(group):
    whole, blocks = sample(SIZE * 7, dtype=torch.float16), samples(7, torch.float16)
    parts = samples(7, torch.float16)[:2]
    with torch.autocast("cpu"):
        works = [dist.reduce_scatter_single(parts[0], whole, group=group, async_op=True)]
    works.append(dist.reduce_scatter(parts[1], blocks, group=group, async_op=True))
    for each in whole, *blocks:
        each.zero_()
    for work in works:
        work.wait()
    return parts


def check_the_input_of_a_reduce_scatter_may_be_reused_at_once(gloo):
    as_on_gloo(gloo, scattering_of_reused_inputs)


def check_reducing_every_dtype_and_length(gloo):
    arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    for dtype, op in [
        *itertools.product([*FLOATS, *INTEGERS, torch.bool], arithmetic),
        *itertools.product([*INTEGERS, torch.bool], bitwise),
        *itertools.product(FLOATS, [ReduceOp.AVG]),
    ]:
        as_on_gloo(gloo, reductions, 7, dtype, op)
    for length, dtype in itertools.product(LENGTHS, [torch.float32, torch.bfloat16]):
        as_on_gloo(gloo, reductions, length, dtype, ReduceOp.SUM)
    # Each rank's block of this takes two chunks.
    dist.all_reduce(long := torch.arange(3_300_001) + dist.get_rank())
    assert torch.equal(long, torch.arange(3_300_001) * SIZE + 3)


def check_reducing_complex_numbers(gloo):
    def body(group, op):
        dist.all_reduce(total := sample(5, dtype=torch.complex64), op, group)
        return total

    for op in ReduceOp.SUM, ReduceOp.AVG:
        as_on_gloo(gloo, body, op)


def check_tensors_that_are_not_contiguous(gloo):
    """Gloo gets dense copies, since it scrambles or refuses some of these."""

    def body(group, view):
        def new(rows=6):
            tensor = view(sample(rows, 12))
            return tensor.contiguous() if group is gloo else tensor

        rank, tensors = dist.get_rank(), [new() for _ in range(6)]
        dist.all_reduce(tensors[0], group=group)
        dist.broadcast(tensors[1], 2, group)
        dist.all_gather(gathered := [new() for _ in range(SIZE)], new(), group)
        dist.reduce_scatter(tensors[2], gathered, group=group)
        dist.scatter(tensors[3], gathered if rank == 0 else None, 0, group)
        dist.all_to_all_single(tensors[4], new(), group=group)
        sending = dist.isend(new(), (rank + 1) % SIZE, group)
        dist.recv(tensors[5], (rank - 1) % SIZE, group)
        sending.wait()
        return tensors, gathered

    for view in torch.t, lambda tensor: tensor[:, ::2], lambda tensor: tensor[:, 3:7]:
        as_on_gloo(gloo, body, view)
    base = torch.ones(8)
    dist.all_reduce(base[::2])
    assert base.tolist() == [SIZE, 1] * 4
    dist.all_reduce(expanded := torch.ones(2).expand(3, 2))
    assert expanded.tolist() == [[SIZE] * 2] * 3


def check_parameters_scalars_and_inference_tensors(gloo):
    parameter = torch.nn.Parameter(torch.ones(2, 3, dtype=torch.bfloat16).T)
    dist.all_reduce(parameter)
    dist.all_reduce(scalar := torch.tensor(1.0))
    with torch.inference_mode():
        dist.all_reduce(inferred := torch.ones(2, 3).T)
    assert parameter.requires_grad
    assert {*parameter.flatten().tolist(), scalar.item(), *inferred.flatten().tolist()} == {SIZE}
    # FSDP frees memory like this.
    scalar.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory of its own"):
        dist.all_reduce(scalar)


def check_nothing_holds_a_tensor_once_the_next_call_is_done(gloo):
    rank, tensor = dist.get_rank(), torch.ones(50_000)
    gc.disable()
    dist.all_reduce(tensor)
    sending = dist.isend(tensor, (rank + 1) % SIZE)
    dist.recv(received := torch.empty_like(tensor), (rank - 1) % SIZE)
    sending.wait()
    references = [weakref.ref(each.untyped_storage()) for each in (tensor, received)]
    del tensor, received, sending
    dist.barrier()
    assert [reference() for reference in references] == [None, None]
    gc.enable()


def check_uneven_and_overlapping_blocks(gloo):
    rank = dist.get_rank()

    def body(group):
        out, back = [rank + to for to in range(SIZE)], [to + rank for to in range(SIZE)]
        dist.all_to_all_single(into := sample(sum(back), 2), sample(sum(out), 2), back, out, group)
        whole = sample(SIZE * 4)
        dist.all_gather_single(whole, whole[4 * rank :][:4], group)
        return into, whole

    as_on_gloo(gloo, body)
    # Gloo can do neither of these.
    dist.all_gather(
        blocks := [torch.empty(n) for n in range(SIZE)], torch.full((rank,), 1.0 * rank)
    )
    assert [block.tolist() for block in blocks] == [[], [1], [2, 2]]
    dist.all_to_all_single(same := torch.arange(SIZE) + 10 * rank, same)
    assert same.tolist() == [rank, 10 + rank, 20 + rank]
    # These overlap, although each has a storage of its own.
    memory = (torch.arange(SIZE + 1) + 10 * rank).numpy()
    dist.all_to_all_single(shifted := torch.from_numpy(memory[1:]), torch.from_numpy(memory[:-1]))
    assert shifted.tolist() == same.tolist()
    # A rank that throws its results away must not spoil those that it passes on.
    blocks = [torch.empty(50_000) for _ in range(SIZE)] if rank else [torch.empty(50_000)] * SIZE
    dist.all_gather(blocks, torch.full((50_000,), 1.0 * rank))
    assert [block.unique().item() for block in blocks] == ([0, 1, 2] if rank else [2, 2, 2])


def check_coalesced_forms(gloo):
    def body(group):
        dist.all_reduce_coalesced(totals := [sample(2, 3), sample(1), sample(9000)], group=group)
        lists = [[sample(2, 3), sample(4)] for _ in range(SIZE)]
        dist.all_gather_coalesced(lists, [sample(2, 3), sample(4)], group)
        wholes, parts = [sample(SIZE * 2), sample(SIZE * 5)], [sample(2), sample(5)]
        with dist._coalescing_manager(group):
            for whole, part in zip(wholes, parts, strict=True):
                dist.all_gather_single(whole, part, group)
        with dist._coalescing_manager(group):
            for whole, part in zip(wholes, parts, strict=True):
                dist.reduce_scatter_single(part, whole, group=group)
        return totals, lists, wholes, parts

    as_on_gloo(gloo, body)


def check_sparse_all_reduce(gloo):
    def body(group, sparse_dimensions):
        dense = sample(9, 4) * (sample(9, 1) > 2) * (dist.get_rank() != 1)
        dist.all_reduce(tensor := dense.to_sparse(sparse_dimensions), group=group)
        return tensor.to_dense()

    for sparse_dimensions in 1, 2:
        assert as_on_gloo(gloo, body, sparse_dimensions).any()
    with pytest.raises(ValueError, match="disagree on a sparse tensor's shape"):
        dist.all_reduce(torch.ones(1 + dist.get_rank()).to_sparse())


def check_objects(gloo):
    rank, own = dist.get_rank(), {"rank": dist.get_rank(), "text": "x" * 50_000 * dist.get_rank()}

    def body(group):
        everyone, at_root, sent, dealt, got = [0] * SIZE, [0] * SIZE, [own, rank], [0], [0]
        dist.all_gather_object(everyone, own, group)
        dist.gather_object(own, at_root if rank == 1 else None, 1, group)
        dist.broadcast_object_list(sent, 2, group)
        dist.scatter_object_list(dealt, everyone[::-1], 0, group)
        if rank == 2:
            dist.send_object_list([own], 0, group)
        elif rank == 0:
            assert dist.recv_object_list(got, 2, group) == 2
        return everyone, at_root, sent, dealt, got

    assert body(dist.group.WORLD) == body(gloo)


def check_functional_collectives(gloo):
    def body(group):
        results = [
            functional.all_reduce(sample(4), "avg", group),
            functional.broadcast(sample(4), 1, group),
            functional.all_gather_tensor(sample(2, 2), 1, group),
            functional.reduce_scatter_tensor(sample(6, 2), "max", 0, group),
            functional.all_to_all_single(sample(6), None, None, group),
            *functional.all_reduce_coalesced([sample(2), sample(3)], "sum", group),
            *functional.all_gather_into_tensor_coalesced([sample(2), sample(3)], group),
        ]
        dist.all_reduce(pending := functional.all_reduce(sample(4), "sum", group), group=group)
        return [result + 0 for result in [*results, pending]]

    as_on_gloo(gloo, body)


def check_async_ops_and_futures(gloo):
    def body(group):
        tensors = [sample(1 + 3000 * n) for n in range(10)]
        works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]
        works.append(dist.all_gather(samples(2), sample(2), group, async_op=True))
        doubled = works[3].get_future().then(lambda done: done.value()[0] * 2)
        assert all(work.wait() and work.is_completed() for work in reversed(works))
        dist.barrier(group, async_op=True).wait()
        return tensors, doubled.wait(), works[0].result(), works[-1].get_future().wait()

    as_on_gloo(gloo, body)


def check_a_callback_may_wait_for_another_collective(gloo):
    def again(done):
        assert threading.current_thread() is not threading.main_thread() or dist.get_rank()
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    # Rank 0's collective cannot finish until its callback is in place.
    if dist.get_rank():
        dist.barrier(gloo)
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
    if not dist.get_rank():
        dist.barrier(gloo)
    assert future.wait().item() == SIZE * SIZE


def check_tags_in_any_order(gloo):
    def body(group):
        rank, lengths = dist.get_rank(), [1, 50_000, 3, 0, 70_000, 2]
        after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
        sends = [dist.isend(sample(n), after, group, tag) for tag, n in enumerate(lengths)]
        sends += [dist.isend(sample(n), after, group, 99) for n in lengths]
        received = []
        for tag, length in [*((99, n) for n in lengths), *reversed(list(enumerate(lengths)))]:
            received.append(torch.empty(length))
            assert dist.recv(received[-1], before, group, tag) == before
            dist.barrier(group)
        assert all(send.wait() for send in sends)
        return received

    as_on_gloo(gloo, body)


def check_any_source_and_batches(gloo):
    def body(group, length):
        rank, by_source = dist.get_rank(), {}
        if rank == 1:
            for _ in range(SIZE - 1):
                source = dist.recv(tensor := torch.empty(length), group=group, tag=5)
                by_source[source] = tensor
        else:
            dist.send(sample(length), 1, group, tag=5)
        operations = [
            dist.P2POp(dist.isend, sample(length), (rank + 1) % SIZE, group),
            dist.P2POp(dist.irecv, into := torch.empty(length), (rank - 1) % SIZE, group),
        ]
        assert all(work.wait() for work in dist.batch_isend_irecv(operations))
        return by_source, into

    for length in 2, 100_000:
        as_on_gloo(gloo, body, length)


def check_a_flood_of_messages_holds_its_sender_back(gloo):
    """Rank 1 holds 32 MiB, and its link 64 MiB more. That is under 5,900 of these."""
    rank, count = dist.get_rank(), 6000
    last = dist.irecv(torch.empty(1), 0, tag=2) if rank == 1 else None
    if rank == 0:
        sends = [dist.isend(torch.full((4096,), n * 1.0), 1, tag=1) for n in range(count)]
        sends.append(dist.isend(torch.ones(1), 1, tag=2))
        sends[5000].wait()
        with pytest.raises(RuntimeError, match="timed out"):
            dist.isend(torch.ones(1), 1, tag=3).wait(timedelta(seconds=1))
    assert last is None or not last.is_completed()
    dist.barrier()
    if rank == 0:
        assert all(send.wait() for send in sends)
    for n in range(count if rank == 1 else 0):
        dist.recv(tensor := torch.empty(4096), 0, tag=1)
        assert tensor[-1] == n
    assert last is None or last.wait()


def own_threads():
    """Newer releases of anyio keep idle workers for the whole process, for ten seconds."""
    return sum(thread.name != "AnyIO worker thread" for thread in threading.enumerate())


def check_subgroups(gloo):
    rank, before = dist.get_rank(), own_threads()
    pair, alone = dist.new_group([1, 2]), dist.new_group([rank], use_local_synchronization=True)
    dist.all_reduce(own := torch.tensor(rank), group=alone)
    assert own == rank
    if rank:
        assert dist.get_backend(pair) == "anyrdma"
        dist.broadcast(own, 2, pair)
        work = dist.all_reduce(own, group=pair, async_op=True)
        dist.destroy_process_group(pair)
        assert work.wait()
        assert own == 4
        with pytest.raises(RuntimeError, match="has been destroyed"):
            pair.allreduce([own])
    dist.destroy_process_group(alone)
    assert own_threads() <= before


def check_mistakes_leave_the_group_working(gloo):
    one, rank = torch.ones(1), dist.get_rank()
    for complaint, call in {
        "no and of float32": lambda: dist.all_reduce(one, ReduceOp.BAND),
        "no RedOpType.PREMUL_SUM": lambda: dist.all_reduce(one, dist._make_nccl_premul_sum(2.0)),
        "only ReduceOp.SUM": lambda: dist.all_reduce(one.to_sparse(), ReduceOp.MAX),
        "has no rank 7": lambda: dist.broadcast(one, 7),
        "has 2 arrays": lambda: dist.all_gather([one, one], one),
        "must share 4 elements": lambda: dist.reduce_scatter_single(one, torch.ones(4)),
        "cannot share the rows": lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4)),
        "not another rank": lambda: dist.isend(one, rank),
    }.items():
        with pytest.raises(ValueError, match=complaint):
            call()
    # Later releases deal with these two in their dispatcher, as they do for Gloo.
    if not IS_PER_DEVICE:
        with pytest.raises(ValueError, match="to_dense"):
            dist.broadcast(one.to_sparse(), 0)
        with pytest.raises(ValueError, match="takes CPU tensors"):
            dist.all_reduce(torch.ones(1, device="meta"))
    sending = dist.isend(torch.ones(2), (rank + 1) % SIZE)
    with pytest.raises(ValueError, match="has room for 4"):
        dist.recv(one, (rank - 1) % SIZE)
    sending.wait()
    dist.all_reduce(one)
    assert one == SIZE


if __name__ == "__main__":
    run_checks(dict(globals()))
