"""Futures whose callbacks start collectives. Gloo leaves their order to chance, so it is no guide.

It needs two ranks.
"""

import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from checking import run_checks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.nn.parallel import DistributedDataParallel


def start(value, group=None):
    return dist.all_reduce(torch.tensor([float(value)]), group=group, async_op=True).get_future()


def total(value, group=None):
    dist.all_reduce(tensor := torch.tensor([float(value)]), group=group)
    return tensor.item()


def again(done):
    return total(done.value()[0].item())


def after_rank_0(gloo, body):
    """Rank 0 attaches its callbacks to unfinished futures, and rank 1 to finished ones."""
    if dist.get_rank() == 1:
        dist.barrier(gloo)
        return body(lambda future: (future.wait(), future)[1])
    result = body(lambda future: future)
    dist.barrier(gloo)
    return result


def check_a_slow_callback_is_not_overtaken(gloo):
    def slowly(_):
        time.sleep(0.2 * dist.get_rank())
        return total(1)

    futures = start(0).then(slowly), start(0).then(lambda _: total(100))
    assert total(10_000) == 20_000
    assert [future.wait() for future in futures] == [2, 200]


def check_it_does_not_matter_which_thread_runs_a_callback(gloo):
    def at_once(ready):
        return [ready(start(n)).then(again).then(lambda done: total(done.value())) for n in (1, 10)]

    def later(ready):
        return [ready(future).then(again) for future in [start(2), start(20)]]

    def nested(ready):
        def outer(done):
            return ready(start(done.value()[0].item())).then(again), total(7)

        return [ready(start(n)).then(outer) for n in (1, 10)]

    for body in at_once, later:
        futures = after_rank_0(gloo, body)
        assert total(1000) == 2000
        assert [future.wait() for future in futures] == [8, 80]
    results = [future.wait() for future in after_rank_0(gloo, nested)]
    assert [(inner.wait(), own) for inner, own in results] == [(8, 14), (80, 14)]


def check_a_function_that_is_merely_given_a_future_is_no_callback(gloo):
    def step(future):
        return total(1)

    if dist.get_rank():
        assert step(start(5).then(lambda done: done.value())) == 2
    else:
        start(5)
        assert total(1) == 2


def check_a_callback_may_overwrite_its_argument(gloo):
    def reusing(done):
        done = done.value()[0]
        return total(done.item())

    def deleting(done):
        value = done.value()[0].item()
        del done
        return total(value)

    for callback in reusing, deleting:
        future = after_rank_0(gloo, lambda ready, callback=callback: ready(start(1)).then(callback))
        assert (total(1000), future.wait()) == (2000, 4)


def check_a_callback_may_be_attached_through_an_alias(gloo):
    def body(ready):
        attach = ready(start(1)).then
        return attach(again), partial(ready(start(10)).then, again)()

    futures = after_rank_0(gloo, body)
    assert total(1000) == 2000
    assert [future.wait() for future in futures] == [4, 40]


def check_a_callback_may_complete_the_future_of_a_namesake(gloo):
    def body(ready):
        promise = torch.futures.Future()
        ready(start(1)).then(lambda done: promise.set_result(done.value()[0].item()))
        return promise.then(lambda done: total(done.value()))

    assert after_rank_0(gloo, body).wait() == 4


def check_a_callback_may_attach_a_namesake_of_a_later_one(gloo):
    def body(ready):
        def chain(n):
            return ready(start(n)).then(lambda _: n).then(lambda done: total(done.value()))

        return ready(start(0)).then(lambda _: [chain(1)]), chain(10)

    outer, later = after_rank_0(gloo, body)
    assert (outer.wait()[0].wait(), later.wait()) == (2, 20)


def check_callbacks_that_start_no_collective_need_not_agree(gloo):
    def body(ready):
        first = ready(start(1))
        second = first.then(lambda done: done.value()[0].item())
        first.add_done_callback(lambda _: None)
        if dist.get_rank():
            unfinished.add_done_callback(lambda _: None)
        return second.then(lambda done: total(done.value()))

    unfinished = torch.futures.Future()
    assert after_rank_0(gloo, body).wait() == 4
    unfinished.set_result(None)


def check_first_links_may_differ_between_ranks(gloo):
    def leading(_):
        return total(1)

    def following(_):
        return total(2)

    callback = following if dist.get_rank() else leading
    assert after_rank_0(gloo, lambda ready: ready(start(0)).then(callback)).wait() == 3


def check_what_cannot_be_called_is_refused_at_once(gloo):
    with pytest.raises(TypeError, match="incompatible function arguments"):
        torch.futures.Future().then(None)


def check_a_barrier_waits_for_what_callbacks_have_started(gloo):
    tensor = torch.ones(1 << 22)
    work = start(0).then(lambda _: dist.all_reduce(tensor, async_op=True)).wait()
    dist.barrier()
    assert work.is_completed()
    assert (tensor == 2).all()


def check_callbacks_may_use_another_group(gloo):
    other = dist.new_group()

    def body(ready):
        return [ready(start(n)).then(lambda _, n=n: total(n, other)) for n in (1, 100)]

    assert [future.wait() for future in after_rank_0(gloo, body)] == [2, 200]
    dist.destroy_process_group(other)


def check_callbacks_in_different_orders_raise(gloo):
    def reduce(done):
        return total(done.value()[0].item(), group)

    def backwards(make):
        def body(ready):
            return [ready(future).then(reduce) for future in reversed([make(1), make(100)])]

        return after_rank_0(gloo, body)

    def on_first_links():
        return backwards(lambda n: start(n, group))

    def on_second_links():
        return backwards(lambda n: start(n, group).then(lambda done: [done.value()[0]]))

    def on_another_groups_futures():
        return backwards(start)

    def on_the_programs_own_futures():
        promises = [torch.futures.Future(), torch.futures.Future()]
        futures = [promise.then(reduce) for promise in promises]
        for n in (0, 1) if dist.get_rank() else (1, 0):
            promises[n].set_result([torch.tensor(n)])
        return futures

    def on_two_branches():
        def body(ready):
            passed_on = (first := ready(start(1, group))).then(lambda done: done.value())
            return first.then(lambda _: total(100, group)), passed_on.then(reduce)

        return after_rank_0(gloo, body)

    def inside_other_callbacks():
        def stage(done):
            return [done.then(lambda done: [done.value()[0]]).then(reduce)]

        def body(ready):
            return [ready(future).then(stage) for future in reversed([start(1), start(100)])]

        return [future.wait()[0] for future in after_rank_0(gloo, body)]

    for case in (
        on_first_links,
        on_second_links,
        on_another_groups_futures,
        on_the_programs_own_futures,
        on_two_branches,
        inside_other_callbacks,
    ):
        group = dist.new_group()
        for future in case():
            with pytest.raises(RuntimeError, match=r"ranks 0 and 1 disagree.*attach each callback"):
                future.wait()
        assert total(1, group) == 2
        dist.destroy_process_group(group)


def check_any_number_of_callbacks_may_wait(gloo):
    count = 400
    futures = after_rank_0(gloo, lambda ready: [ready(start(n)).then(again) for n in range(count)])
    assert [future.wait() for future in futures] == [4 * n for n in range(count)]

    def for_the_last(ready):
        *others, last = [start(n) for n in range(count)]
        return [future.then(lambda _: last.wait()[0].item()) for future in others]

    assert {future.wait() for future in after_rank_0(gloo, for_the_last)} == {2 * (count - 1)}


def check_a_blocked_callback_holds_up_only_later_callbacks(gloo):
    hasty, release = dist.new_group(), threading.Event()
    if dist.get_rank() == 1:
        dist.barrier(gloo)
        start(1, hasty), start(1, hasty)
        assert total(1, hasty) == 2
    else:
        blocked = start(1, hasty).then(lambda _: release.wait())
        second = start(1, hasty)
        dist.barrier(gloo)
        assert total(1, hasty) == second.wait()[0] == 2
        hasty.set_timeout(timedelta(seconds=0.1))
        with pytest.raises(RuntimeError, match="must follow the futures that were asked for"):
            second.then(lambda _: total(1, hasty)).wait()
        release.set()
        assert blocked.wait()
    dist.barrier(gloo)
    dist.destroy_process_group(hasty)


def check_destroying_a_group_lets_its_callbacks_finish(gloo):
    group = dist.new_group()
    future = after_rank_0(
        gloo, lambda ready: ready(start(1, group)).then(lambda _: total(3, group))
    )
    dist.destroy_process_group(group)
    assert future.wait() == 6


def check_power_sgd_with_many_buckets(gloo):
    """The reference is the same hook on Gloo, made to finish each bucket before the next."""

    def one_at_a_time(state, bucket):
        (future := power_sgd.powerSGD_hook(state, bucket)).wait()
        return future

    gradients = []
    for group, hook in (dist.group.WORLD, power_sgd.powerSGD_hook), (gloo, one_at_a_time):
        torch.manual_seed(dist.get_rank())
        layers = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6)))
        model = DistributedDataParallel(layers, process_group=group, bucket_cap_mb=0.004)
        model.register_comm_hook(power_sgd.PowerSGDState(group, start_powerSGD_iter=2), hook)
        for _ in range(8):
            model.zero_grad()
            model(torch.randn(4, 32)).square().sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


if __name__ == "__main__":
    run_checks(dict(globals()))
