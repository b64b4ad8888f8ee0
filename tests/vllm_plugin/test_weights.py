"""The trainer's engine with no engine at the other end, for shardings that FSDP2 does not make."""

from functools import cached_property
from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.base import (
    ModuleSource,
    ParamMeta,
    Replicate,
    Shard,
    WeightSource,
)

import anyrdma.vllm
from anyrdma import weights
from anyrdma.vllm._weights import _parts_of

WHOLE = torch.arange(35.0).reshape(5, 7)
OWNERS = (3, 0, 5, 1, 4, 2)


def test_the_public_names_are_these():
    assert anyrdma.vllm.__all__ == [
        "AnyRdmaConnector",
        "AnyRdmaTrainerEngine",
        "AnyRdmaTrainerInitInfo",
        "AnyRdmaWeightTransferEngine",
    ]


@pytest.mark.parametrize(
    "placements",
    [(Shard(0), Shard(1)), (Replicate(), Shard(0)), (Shard(0), Shard(0)), (Shard(1), Shard(1))],
)
def test_each_rank_says_where_its_part_lies(placements):
    meta = ParamMeta(
        "w", WHOLE.dtype, WHOLE.shape, owners=OWNERS, mesh_shape=(2, 3), placements=placements
    )
    rebuilt = torch.full_like(WHOLE, -1)
    for position, rank in enumerate(OWNERS):
        local = WHOLE
        for placement, ranks, place in zip(placements, (2, 3), divmod(position, 3), strict=True):
            if isinstance(placement, Shard):
                empty = local.narrow(placement.dim, 0, 0)
                local = [*local.chunk(ranks, placement.dim), empty][place]
        source = SimpleNamespace(
            metadata=[meta], implements_iter_local=lambda: True, iter_local={"w": local}.items
        )
        ((_, shard),) = _parts_of(source, rank)
        rebuilt[shard.offset[0] :, shard.offset[1] :][: len(local), : local.size(1)] = shard.local
    assert torch.equal(rebuilt, WHOLE)


class Gathered(WeightSource):
    @cached_property
    def metadata(self):
        return [ParamMeta(name, WHOLE.dtype, WHOLE.shape, owners=(0, 1)) for name in "abcd"]

    def iter_full(self):
        return ((name, WHOLE) for name in "abcd")


def test_owners_take_turns_to_keep_tensors_that_are_gathered():
    assert ["".join(dict(_parts_of(Gathered(), rank))) for rank in (0, 1)] == ["ac", "bd"]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_trainer_of_one_process_needs_no_process_group(dtype):
    model, told, pulled = torch.nn.Linear(3, 2), {}, {}

    def update_weights(info):
        with weights.open_blocking_subscriber(told["sources"]) as subscriber:
            pulled.update(subscriber.pull(timeout=10))
            assert info == {"version": subscriber.version}

    client = SimpleNamespace(
        init_weight_transfer_engine=told.update,
        start_weight_update=pulled.clear,
        update_weights=update_weights,
        finish_weight_update=lambda: None,
    )
    info = anyrdma.vllm.AnyRdmaTrainerInitInfo(rank=0, dtype=dtype)
    engine = WeightTransferTrainerFactory.trainer_init(
        info, client=client, source=ModuleSource(model)
    )
    for _ in range(2):
        model.reset_parameters()
        engine.send_weights()
        expected = {name: value.to(dtype) for name, value in model.state_dict().items()}
        torch.testing.assert_close(pulled, expected, rtol=0, atol=0)
    engine.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        engine.send_weights()
