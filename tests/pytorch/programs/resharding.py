"""Weights between DTensors of many placements, on four ranks, beside ``full_tensor``."""

import itertools
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from checking import run_checks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from anyrdma import weights

HOST = "127.0.0.1"


@contextmanager
def both_ends():
    with weights.open_blocking_publisher(HOST) as publisher:
        ports = [None] * dist.get_world_size()
        dist.all_gather_object(ports, publisher.port)
        with weights.open_blocking_subscriber([(HOST, port) for port in ports]) as subscriber:
            yield publisher, subscriber
        dist.barrier()


def spread(tensor, mesh, placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def check_every_placement_to_every_other_with_uneven_and_empty_shards(_):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = list(itertools.product([Shard(0), Shard(1), Replicate()], repeat=2))
    source, own, expected = {}, {}, {}
    for case in itertools.product([(8, 4), (5, 7), (1, 3)], layouts, layouts):
        name, whole = str(case), torch.randn(case[0])
        source[name] = spread(whole, mesh, case[1])
        own[name] = spread(torch.zeros_like(whole).bfloat16(), mesh, case[2])
        expected[name] = spread(whole.bfloat16(), mesh, case[2]).to_local()
    with both_ends() as (publisher, subscriber):
        for version, dtype in enumerate([None, torch.bfloat16]):
            publisher.publish(source, version, dtype=dtype)
            for tensor in own.values():
                tensor.to_local().zero_()
            subscriber.pull_into(own, newer_than=version - 1, atomic=dtype is None)
            assert_same({name: tensor.to_local() for name, tensor in own.items()}, expected)
            dist.barrier()


def new_model(seed, width):
    torch.manual_seed(seed)
    layers = nn.Embedding(9, 6), nn.Linear(6, width), nn.Linear(width, 6), nn.Linear(6, 9)
    model = nn.Sequential(*layers, nn.BatchNorm1d(1))
    model[3].weight = model[0].weight
    model[4].num_batches_tracked += seed
    return model


def in_two_dimensions(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"1": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


def check_fsdp_over_tensor_parallelism_at_either_end(_):
    for width in 8, 10, 2:
        expected = dict(new_model(1, width).state_dict())
        with both_ends() as (publisher, subscriber):
            publisher.publish(in_two_dimensions(new_model(1, width)).state_dict(), 1)
            assert_same(dict(subscriber.pull()), expected)
            own = in_two_dimensions(new_model(2, width))
            subscriber.pull_into(dict(own.named_parameters()))
        for name, tensor in own.named_parameters():
            assert_same(tensor.full_tensor(), expected[name])


def check_a_model_that_only_infers_is_filled(_):
    source = fully_shard(new_model(1, 5), mesh=init_device_mesh("cpu", (4,))).state_dict()
    with both_ends() as (publisher, subscriber), torch.inference_mode():
        publisher.publish(source, 1)
        for atomic in False, True:
            own = new_model(2, 5)
            subscriber.pull_into(own.state_dict(), atomic=atomic)
            assert_same(own.state_dict(), new_model(1, 5).state_dict())


def check_a_tensor_on_some_of_the_ranks(_):
    mesh = dist.device_mesh.DeviceMesh("cpu", [1, 2])
    whole = {"rows": torch.arange(6.0).reshape(3, 2), "scale": torch.tensor(2.0)}
    placements = {"rows": [Shard(0)], "scale": [Replicate()]}
    with both_ends() as (publisher, subscriber):
        publisher.publish({n: spread(whole[n], mesh, placements[n]) for n in whole}, 1)
        assert_same(dict(subscriber.pull()), whole)


def check_a_partial_tensor_is_refused(_):
    sums = {"sums": DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (4,)), [Partial()])}
    with both_ends() as (publisher, subscriber):
        with pytest.raises(ValueError, match="'sums' is a DTensor with a Partial"):
            publisher.publish(sums, 1)
        with pytest.raises(ValueError, match="'sums' is a DTensor with a Partial"):
            subscriber.pull_into(sums)
        assert not publisher.statistics().publications


run_checks(globals())
