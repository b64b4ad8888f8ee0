"""What real jobs hold: strided models, optimizers' states and caches."""

import pytest
from transfer_helpers import open_ends

from anyrdma.transfer import Pages

torch = pytest.importorskip("torch", reason="needs PyTorch")
pytestmark = pytest.mark.anyio


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def new_model(memory_format=torch.contiguous_format):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
    return model.to(memory_format=memory_format)


async def test_channels_last_at_either_end(target):
    formats = torch.channels_last, torch.contiguous_format
    async with open_ends(target) as ends:
        for theirs, ours in [formats, formats[::-1], formats[:1] * 2]:
            source, copy = new_model(theirs).state_dict(), new_model(ours)
            await ends.move(source, copy.state_dict())
            assert_same(copy.state_dict(), source)
            assert copy[0].weight.is_contiguous(memory_format=ours)
        new = await ends.move(source, like="torch")
    assert_same(new, dict(source))
    assert new["0.weight"].stride() == source["0.weight"].stride()


async def test_transposed_sliced_and_expanded_tensors(target):
    matrix = torch.rand(6, 8).bfloat16()
    async with open_ends(target) as ends:
        for source in matrix, matrix.T, matrix[1:, ::3], matrix[2].expand(4, 8), matrix[1, 1]:
            assert_same(await ends.move(source, like="torch"), source)
            memory = torch.zeros(*source.shape[::-1], 2, dtype=source.dtype)
            copy = memory[..., 1].permute(list(range(source.ndim))[::-1])
            assert_same(await ends.move(source, copy), source)
            assert not memory[..., 0].any()


async def test_a_cast_rounds_as_pytorch_does(target):
    source = torch.randn(33, 65)
    async with open_ends(target) as ends:
        for dtype in torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int32:
            copy = await ends.move(source, torch.empty(65, 33, dtype=dtype).T, cast=True)
            assert_same(copy.float(), source.to(dtype).float())
        widened = await ends.move(source.bfloat16(), torch.empty(33, 65).numpy(), cast=True)
        assert_same(torch.from_numpy(widened), source.bfloat16().float())
        async with ends.offered({"w": source}) as (offer, _):
            with pytest.raises(ValueError, match="'w' cannot be cast"):
                await offer.read_into({"w": torch.empty(33, 65, dtype=torch.bits8)}, cast=True)
            await offer.decline()


def trained(steps, lr):
    model = new_model(torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, betas=(0.9, 1 - lr))
    for _ in range(steps):
        model(torch.rand(2, 3, 5, 5)).square().sum().backward()
        optimizer.step()
    return optimizer


async def test_an_optimizers_state(target):
    state, fresh, used = trained(2, 0.01).state_dict(), trained(0, 0.5), trained(1, 0.5)
    async with open_ends(target) as ends:
        fresh.load_state_dict(await ends.move(state, like="torch"))
        filled = await ends.move(state, used.state_dict())
    assert_same(used.state_dict()["state"], state["state"])
    used.load_state_dict(filled)
    for optimizer in fresh, used:
        assert_same(optimizer.state_dict()["state"], state["state"])
        assert optimizer.state_dict()["param_groups"] == state["param_groups"]


async def test_a_dynamic_cache(target):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    cache, copy = transformers.DynamicCache(), transformers.DynamicCache()
    for layer in range(3):
        cache.update(*torch.rand(2, 1, 9, 4, 16).bfloat16().transpose(2, 3), layer)
    cache.crop(-2)
    tensors = [(layer.keys, layer.values) for layer in cache.layers]
    assert not tensors[0][0].is_contiguous()
    async with open_ends(target) as ends:
        for layer, pair in enumerate(await ends.move(tensors, like="torch")):
            copy.update(*pair, layer)
        last = await ends.move(Pages.of(tensors, [6], dim=2), like="torch")
    assert copy.get_seq_length() == 7
    assert_same([(layer.keys, layer.values) for layer in copy.layers], tensors)
    assert_same(last[2][1][0], tensors[2][1][:, :, 6])
