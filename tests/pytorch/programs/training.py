"""PyTorch's ways of training in parallel, on anyrdma and on Gloo. It needs four ranks."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from checking import as_on_gloo, run_checks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
    quantization_hooks,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def new_model(seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(30, 512), nn.Tanh(), nn.Linear(512, 30))


def weights_of(model):
    whole = {name: value.detach() for name, value in model.named_parameters()}
    return {name: v.full_tensor() if isinstance(v, DTensor) else v for name, v in whole.items()}


def train(model, seed=None, batch=lambda: torch.randn(8, 30), steps=3):
    torch.manual_seed(100 + (dist.get_rank() if seed is None else seed))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        optimizer.step()
    return weights_of(model)


def sharded(model, mesh):
    for part in model[0], model[2], model:
        fully_shard(part, mesh=mesh)
    return model


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def assert_the_same_on_every_rank(gloo, weights):
    for weight in weights.values():
        dist.broadcast(first := weight.clone(), 0, gloo)
        assert torch.equal(first, weight)


def check_ddp(gloo):
    def body(group, options):
        return train(DistributedDataParallel(new_model(), process_group=group, **options))

    for options in [
        {},
        {"bucket_cap_mb": 0.01, "gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ]:
        assert_the_same_on_every_rank(gloo, as_on_gloo(gloo, body, options))


def train_with_a_hook(group, hook, new_state):
    """Train over several buckets. Rank 1 is slow, so ranks' callbacks come in different orders."""
    layers = [layer for _ in range(3) for layer in (nn.Linear(30, 30), nn.Tanh())]
    model = DistributedDataParallel(
        nn.Sequential(*layers), process_group=group, bucket_cap_mb=0.003
    )
    buckets = set()

    def paced(state, bucket):
        buckets.add(bucket.index())
        future = hook(state, bucket)
        if dist.get_backend(group) == "gloo":
            # Gloo runs out of threads, or mixes buckets up, if several have callbacks that wait.
            future.wait()
        elif dist.get_rank() == 1:
            time.sleep(0.01)
        return future

    model.register_comm_hook(new_state(group), paced)
    weights = train(model, steps=5)
    assert len(buckets) >= 3
    return weights


def check_ddp_hooks(gloo):
    """Batched PowerSGD and the hooks for ZeRO do not run on Gloo."""

    def low_rank(group, **options):
        options = {"matrix_approximation_rank": 2, "start_powerSGD_iter": 2, **options}
        return powerSGD_hook.PowerSGDState(group, **options)

    def local_after_two_steps(group):
        pairs = [dist.new_group(pair, backend=dist.get_backend(group)) for pair in ([0, 1], [2, 3])]
        return post_localSGD_hook.PostLocalSGDState(group, pairs[dist.get_rank() // 2], 2)

    def itself(group):
        return group

    # Where a hook rounds, a sum that is taken in another order may round the other way.
    cases = [
        (default_hooks.allreduce_hook, itself, 1e-6),
        (default_hooks.fp16_compress_hook, itself, 1e-5),
        (default_hooks.bf16_compress_hook, itself, 1e-4),
        (powerSGD_hook.powerSGD_hook, low_rank, 1e-6),
        (default_hooks.fp16_compress_wrapper(powerSGD_hook.powerSGD_hook), low_rank, 1e-4),
        (post_localSGD_hook.post_localSGD_hook, local_after_two_steps, 1e-6),
    ]
    # On PyTorch 2.13 these fail on Gloo too.
    if torch.__version__ >= "2.16":
        cases.append((quantization_hooks.quantization_pertensor_hook, itself, 0))
        cases.append((quantization_hooks.quantization_perchannel_hook, itself, 0))
    for hook, new_state, tolerance in cases:
        weights = as_on_gloo(gloo, train_with_a_hook, hook, new_state, atol=tolerance, rtol=0)
        if new_state is not local_after_two_steps:
            assert_the_same_on_every_rank(gloo, weights)


def check_ddp_with_sparse_gradients_and_uneven_inputs(gloo):
    def sparse(group):
        model = DistributedDataParallel(nn.Embedding(50, 4, sparse=True), process_group=group)
        return train(model, batch=lambda: torch.randint(50, (8,)))

    def uneven(group):
        model = DistributedDataParallel(new_model(), process_group=group)
        with model.join():
            for _ in range(1 + dist.get_rank()):
                model(torch.randn(8, 30)).mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    as_on_gloo(gloo, sparse)
    as_on_gloo(gloo, uneven)


def check_fsdp2(gloo):
    as_on_gloo(
        gloo, lambda group: train(sharded(new_model(0), DeviceMesh.from_group(group, "cpu")))
    )


def check_tensor_parallelism(gloo):
    def body(group):
        return train(split(new_model(0), DeviceMesh.from_group(group, "cpu")), seed=0)

    torch.testing.assert_close(as_on_gloo(gloo, body), train(new_model(0), seed=0))


def check_both_on_a_mesh_of_subgroups(gloo):
    def body(group):
        name, axes = dist.get_backend(group), ("data", "tensor")
        override = dict.fromkeys(axes, name) if group is gloo else None
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=axes, backend_override=override)
        assert [dist.get_backend(mesh.get_group(axis)) for axis in axes] == [name, name]
        model = sharded(split(new_model(0), mesh["tensor"]), mesh["data"])
        return train(model, seed=mesh["data"].get_local_rank())

    as_on_gloo(gloo, body)


def check_distributed_checkpoints(gloo):
    def body(group, save):
        folder = Path(sys.argv[1], f"{dist.get_backend(group)}-{save.__name__}")
        mesh = DeviceMesh.from_group(group, "cpu")
        saved, loaded = sharded(new_model(0), mesh), split(new_model(1), mesh)
        weights = train(saved)
        saving = save(saved.state_dict(), checkpoint_id=folder, process_group=group)
        if save is checkpoint.async_save:
            saving.result()
        checkpoint.load(loaded.state_dict(), checkpoint_id=folder, process_group=group)
        torch.testing.assert_close(weights_of(loaded), weights, rtol=0, atol=0)
        return weights

    for save in checkpoint.save, checkpoint.async_save:
        as_on_gloo(gloo, body, save)


if __name__ == "__main__":
    run_checks(dict(globals()))
