"""Strides, selections, casts and pages, against NumPy's indexing."""

import io
import random
import sys
from functools import partial

import anyio
import numpy
import pytest
from stand_in_gpu import StreamedArray, StreamedTensor, gpu, libcuda  # noqa: F401
from transfer_helpers import KIB, noise, started

from anyrdma.transfer import Pages
from anyrdma.transfer._loans import leases, reading

pytestmark = pytest.mark.anyio

CASES = 60
DTYPES = ["u1", "i2", "f4", "f8"]


def numbered(*shape, dtype="f4"):
    return numpy.arange(1, numpy.prod(shape) + 1).astype(dtype).reshape(shape)


def strided(rng, shape):
    """Return the size of a flat array, and a function that gives a random view of one."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.6 else range(len(shape))
    outer, slices = [], []
    for axis in order:
        step, before = rng.choice([1, 1, 1, 2, -1, -3]), rng.choice([0, 0, 2])
        outer.append(before + shape[axis] * abs(step))
        slices.append(slice(before, None))
        slices.append(slice(None, None, step))

    def view(flat):
        stepped = flat.reshape(outer)[(*slices[::2], ...)][(*slices[1::2], ...)]
        return stepped.transpose(numpy.argsort(order))

    return int(numpy.prod(outer)), view


def selection(rng, shape):
    def part(size):
        start, stop = sorted([rng.randint(0, size), rng.randint(0, size)])
        choices = [
            slice(None),
            slice(start, stop + 1),
            slice(start, None, 2),
            slice(stop, None, -1),
        ]
        return rng.choice([*choices, rng.randrange(-size, size)])

    parts = [part(size) for size in shape[: rng.randint(0, len(shape))]]
    if parts and rng.random() < 0.3:
        positions = [rng.randrange(-shape[0], shape[0]) for _ in range(rng.randint(1, 5))]
        parts = [positions, *(slice(None) if type(each) is int else each for each in parts[1:])]
    return tuple(parts)


def random_source(rng):
    """Return the memory, what to send, and the values that it stands for."""
    shape = [rng.randint(1, 5) for _ in range(rng.randint(0, 4))]
    size, view = strided(rng, shape)
    memory = (noise(size, rng.getrandbits(32)) % 100 + 1).astype(rng.choice(DTYPES))
    array = view(memory)
    if shape and rng.random() < 0.2:
        array = numpy.broadcast_to(array.take([0], rng.randrange(len(shape))), shape)
    if shape and rng.random() < 0.4:
        dim = rng.randrange(len(shape))
        pages = rng.choices(range(shape[dim]), k=rng.randint(1, 5))
        return memory, Pages.of(array, pages, dim=dim), numpy.moveaxis(array, dim, 0)[pages]
    return memory, array, array


def random_destination(rng, values, dtype):
    """Return the memory, what to read into, and what all of the memory must then hold."""
    shape, is_paged = list(values.shape), values.ndim and rng.random() < 0.4
    if is_paged:
        dim, count = rng.randrange(len(shape)), shape.pop(0)
        shape.insert(dim, count + 2)
        pages = rng.sample(range(count + 2), count)
    size, view = strided(rng, shape)
    memory, expected = numpy.zeros(size, dtype), numpy.zeros(size, dtype)
    if is_paged:
        numpy.moveaxis(view(expected), dim, 0)[pages] = values
        return memory, Pages.of(view(memory), pages, dim=dim), expected
    view(expected)[...] = values
    return memory, view(memory), expected


@pytest.mark.parametrize("shortest_run", [1, 1024], ids=["in place", "packed"])
async def test_any_part_of_any_layout_arrives(
    agents, target, anyio_backend_name, monkeypatch, shortest_run
):
    monkeypatch.setattr(leases, "_SHORTEST_RUN", shortest_run)
    async with agents() as ends:
        for case in range(12 if target.slow else CASES):
            rng = random.Random(seed := f"{case} {shortest_run} {anyio_backend_name}")
            memory, source, values = random_source(rng)
            select = selection(rng, values.shape) if rng.random() < 0.7 else None
            values = numpy.asarray(values if select is None else values[select])
            dtype = rng.choice(DTYPES) if rng.random() < 0.3 else values.dtype
            own, destination, expected = random_destination(rng, values, dtype)
            # An odd length splits both runs and elements.
            piece = values.nbytes // rng.randint(1, 4) | 1
            monkeypatch.setattr(reading, "LONGEST_PIECE", piece)
            monkeypatch.setattr(reading, "_SHORT_PIECE", rng.choice([8, 256 * KIB]))
            sides = [(ends.sending_agent, memory), (ends.receiving_agent, own)]
            pins = [await agent.register(each) for agent, each in sides if rng.random() < 0.5]
            counts = []
            await ends.move(source, destination, select=select, cast=True, progress=counts.append)
            assert numpy.array_equal(own, expected), seed
            assert sum(counts) == values.nbytes, seed
            if case % 3 == 0:
                new = await ends.move(source, select=select)
                numpy.testing.assert_array_equal(new, values, seed, strict=True)
            for pin in pins:
                await pin.aclose()


@pytest.mark.parametrize("registered", [False, True])
async def test_transposed_and_sliced_at_either_end(agents, registered):
    source, memory = numbered(48, 1024), numpy.zeros((2, 48, 1024), "f4")
    async with agents() as ends:
        if registered:
            await ends.sending_agent.register(source)
            await ends.receiving_agent.register(memory)
        for theirs, ours in [
            (source.T, memory[0].T),
            (source.T, memory[0].reshape(1024, 48)),
            (source, memory[0].reshape(1024, 48).T),
            (source[:, 512:], memory[1, :, :512]),
            (source[::-1, 1::2], memory[1, :, 512:]),
            (source.reshape(2, 4, 6, -1).transpose(0, 3, 1, 2), memory[0].reshape(2, -1, 4, 6)),
        ]:
            memory[...] = 0
            await ends.move(theirs, ours)
            assert numpy.array_equal(ours, theirs)
            assert numpy.count_nonzero(memory) == theirs.size


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("kind", [StreamedTensor, StreamedArray])
async def test_strided_tensors_of_a_gpu(agents, strict, gpu, kind, registered):  # noqa: F811
    memory = gpu.array(0, 16 * KIB)
    source, copy = memory.view("i2").reshape(2, -1)
    source[:], rng = range(1, len(source) + 1), random.Random(0)
    async with agents() as ends:
        if registered:
            await ends.sending_agent.register(kind(gpu, memory))
            await ends.receiving_agent.register(kind(gpu, memory))
        for case in range(12):
            shape = [rng.randint(2, 4) for _ in range(3)]
            (size, view), (own_size, own_view) = strided(rng, shape), strided(rng, shape)
            theirs, ours, copy[:] = view(source[:size]), own_view(copy[:own_size]), 0
            # Either end, or neither, is the host's.
            lent = theirs.copy("F") if case % 3 == 0 else kind(gpu, theirs)
            ours = numpy.zeros_like(ours) if case % 3 == 1 else ours
            await ends.move(lent, ours if case % 3 == 1 else kind(gpu, ours))
            assert numpy.array_equal(ours, theirs), case
            assert numpy.count_nonzero(copy) == (0 if case % 3 == 1 else theirs.size)
        async with ends.offered(numbered(len(copy))) as (offer, _):
            with pytest.raises(ValueError, match="cast it at the sender"):
                await offer.read_into(kind(gpu, copy), cast=True)
            await offer.decline()


async def test_a_cast_to_a_narrower_type_fills_pages(agents, monkeypatch):
    monkeypatch.setattr(reading, "LONGEST_PIECE", 16)
    source, cache = numbered(2, 16, dtype="f8"), numpy.zeros((4, 16), "f2")
    async with agents() as ends:
        await ends.move(source, Pages.of(cache, [3, 1]), cast=True)
    assert numpy.array_equal(cache[[3, 1]], source)


async def test_a_cast_into_long_runs_reads_no_further_than_the_source(agents):
    source, memory = numbered(3, 64 * KIB, dtype="u2"), numpy.zeros((3, 65 * KIB), "f4")
    async with agents() as ends:
        await ends.move(source, memory[:, : 64 * KIB], cast=True)
    assert numpy.array_equal(memory[:, : 64 * KIB], source)
    assert not memory[:, 64 * KIB :].any()


@pytest.mark.parametrize("registered", [False, True])
async def test_pages_of_a_cache(agents, registered):
    # The dimensions are layers, keys and values, blocks, tokens, heads and a head's size.
    prefill = numbered(2, 2, 16, 4, 4, 64)
    theirs, ours = [15, 3, 4, 5, 0, 9, 8, 1, 12, 2, 7, 11], list(range(13, 1, -1))
    source = Pages.of(list(prefill), theirs, dim=1)
    whole, narrow = numpy.zeros_like(prefill), numpy.zeros_like(prefill[..., :2, :])
    async with agents() as ends:
        if registered:
            await ends.sending_agent.register(prefill)
            await ends.receiving_agent.register([whole, narrow])
        for cache, pages, select, values in [
            (whole, ours, None, prefill[:, :, theirs]),
            (narrow, ours, numpy.s_[..., 2:, :], prefill[:, :, theirs][..., 2:, :]),
            (whole, ours[:3], slice(-3, None), prefill[:, :, theirs[-3:]]),
            (whole, ours[:2], [11, 0], prefill[:, :, [11, 15]]),
        ]:
            cache[...], before = 0, ends.receiver.statistics().bytes_read
            await ends.move(source, Pages.of(list(cache), pages, dim=1), select=select)
            assert numpy.array_equal(cache[:, :, pages], values)
            assert numpy.count_nonzero(cache) == values.size
            assert ends.receiver.statistics().bytes_read - before == values.nbytes
        keys = await ends.move(source, select=numpy.s_[:, 0])
        assert numpy.array_equal(keys, prefill[:, 0][:, theirs])


async def test_pages_beside_other_arrays(agents):
    cache, copy, tokens = numbered(2, 8, 16), numpy.zeros((2, 8, 16), "f4"), numpy.zeros(2, int)
    source = {"kv": Pages.of(list(cache), [7, 1]), "tokens": numpy.arange(5), "length": 5}
    destination = {"tokens": tokens, "length": 0, "kv": Pages.of(list(copy), [3])}
    async with agents() as ends:
        await ends.move(source, destination, select={"kv": [1], "tokens": slice(3, None)})
        new = await ends.move(source)
    assert (tokens.tolist(), destination["length"], new["length"]) == ([3, 4], 5, 5)
    assert numpy.array_equal(copy[:, 3], cache[:, 1])
    assert numpy.array_equal(new["kv"], cache[:, [7, 1]])


async def test_no_pages_of_a_buffer_do_not_stand_in_for_an_array_in_it(agents):
    source, copy = numbered(4, 8), numpy.zeros((4, 8), "f4")
    async with agents() as ends:
        await ends.move(*([Pages.of(each, []), each[1]] for each in (source, copy)))
    assert numpy.array_equal(copy[1], source[1])


async def test_nested_data_keeps_its_structure(agents):
    def state(step):
        moments = {
            0: {"step": step, "mean": numbered(3, 2).T * step},
            ("a", 1): [numbered(2), None],
        }
        return {"state": moments, "groups": [{"lr": step / 8, "betas": (0.9, 1j), "name": "é"}]}

    async with agents() as ends:
        new, filled = await ends.move(state(2)), await ends.move(state(2), state(1))
        assert await ends.move({"only": [1, (True, "values")]}) == {"only": [1, (True, "values")]}
    assert repr(new) == repr(filled) == repr(state(2))


async def test_destinations_may_interleave_and_tied_ones_move_once(agents):
    one, other, memory = numbered(6, 4), -numbered(6, 4), numpy.zeros((6, 2, 4), "f4")
    async with agents() as ends:
        await ends.move([one, other], [memory[:, 0], memory[:, 1]])
        assert numpy.array_equal(memory, numpy.stack([one, other], 1))
        halves = [Pages.of(memory, [each], dim=1) for each in (0, 1)]
        await ends.move([other[None], one[None]], halves)
        assert numpy.array_equal(memory, numpy.stack([other, one], 1))
        before, counts = ends.receiver.statistics().bytes_read, []
        await ends.move([one, one], [memory[:, 0], memory[:, 0]], progress=counts.append)
        assert ends.receiver.statistics().bytes_read - before == one.nbytes
    assert numpy.array_equal(memory[:, 0], one)
    assert sum(counts) == 2 * one.nbytes


async def test_views_of_one_buffer_are_filled_or_refused(agents):
    source, rng, outcomes = numbered(4, 6), random.Random(0), set()
    parts = [
        *(numpy.s_[:2], numpy.s_[2:], numpy.s_[1:3], numpy.s_[::2], numpy.s_[::-2]),
        *(numpy.s_[:2, ::-1], [0, 2], [3, 1], [1, 2]),
    ]

    def views(array, chosen):
        return [Pages.of(array, each) if type(each) is list else array[each] for each in chosen]

    async with agents() as ends:
        for _ in range(CASES):
            theirs, memory = rng.choices(parts, k=2), numpy.zeros_like(source)
            ours = theirs if rng.random() < 0.3 else rng.choices(parts, k=2)
            async with ends.offered(views(source, theirs)) as (offer, _), offer:
                try:
                    await offer.read_into(views(memory, ours))
                except ValueError:
                    rows = [set(source[each].flat) for each in ours]
                    assert rows[0] & rows[1], (theirs, ours)
                    assert not memory.any()
                    outcomes.add("refused")
                else:
                    for lent, filled in zip(theirs, ours, strict=True):
                        assert numpy.array_equal(memory[filled], source[lent]), (theirs, ours)
                    outcomes.add("filled")
    assert outcomes == {"refused", "filled"}


async def test_a_mistake_names_the_array_and_moves_nothing(agents):
    source = {"w": numbered(4, 6), "z": numbered(4, 6, dtype="c8")}
    source["kv"] = Pages.of(numbered(4, 3, 8, 64), [0, 1])
    memory = numpy.zeros(8192, "f4")

    def zeros(*shape):
        return memory[: numpy.prod(shape)].reshape(shape)

    expanded = numpy.lib.stride_tricks.as_strided(memory, (4, 6), (0, 4))
    windows = numpy.lib.stride_tricks.as_strided(memory, (4, 3, 8, 64), (256, 2048, 256, 4))
    crossing = {"w": zeros(4, 12)[:, ::2], "z": zeros(4, 12).view("c8")}
    async with agents() as ends, ends.offered(source) as (offer, sending):
        read = partial(offer.read_into, partial=True)
        for destination, keywords, complaint in [
            ({"w": zeros(6, 4)}, {}, r"'w' has shape \(4, 6\)"),
            ({"w": zeros(4, 6).view("i4")}, {}, "'w' has dtype float32 .* cast=True"),
            ({"z": zeros(4, 6)}, {"cast": True}, "'z' is complex64"),
            ({"w": zeros(4, 6).view("S4")}, {"cast": True}, "'w' cannot be cast"),
            ({"w": expanded}, {}, "'w' has elements in the same place"),
            (crossing, {}, "'w' and array 'z'"),
            ({"x": zeros(4, 6)}, {}, "the offer lacks 'x'"),
            ({"w": zeros(4, 6)}, {"select": slice(2)}, r"'w' has a selection of \(2, 6\)"),
            ({"w": zeros(6)}, {"select": 4}, "'w' has 4 entries"),
            ({"w": zeros(6)}, {"select": (0, 0, 0)}, "'w' has shape"),
            ({"w": zeros(6)}, {"select": "0"}, "'w' has positions"),
            ({"w": zeros(4, 2)}, {"select": numpy.s_[:, [0, 1]]}, "'w' has .* dimension 1"),
            ({"w": zeros(4, 6)}, {"select": {"v": 0}}, "select has 'v'"),
            ({"w": zeros(4, 6)}, {"progress": object()}, "progress must be a function"),
            ({"kv": Pages.of(zeros(4, 8, 3, 64), [0, 1])}, {}, r"'kv' has pages of shape \(3, 8,"),
            ({"kv": Pages.of(windows, [0, 1])}, {}, "'kv' .* would overwrite"),
            ({"kv": Pages.of(zeros(4, 3, 8, 64), [1, 1])}, {}, "'kv' has a page twice"),
        ]:
            with pytest.raises((TypeError, ValueError), match=complaint):
                await read(destination, **keywords)
        with pytest.raises(ValueError, match="like must be"):
            await offer.read(like="jax")
        assert not memory.any()
        assert ends.receiver.statistics().bytes_read == 0
        await read({"w": zeros(4, 6)})
        assert await sending.outcome() is None


async def test_what_is_not_data_is_refused_by_name(agents):
    endless = {"deep": []}
    endless["deep"].append(endless)
    async with agents() as ends:
        with pytest.raises(TypeError, match=r"'a\.0'.* not object"):
            await ends.sender.send(b"", {"a": [object()]})
        with pytest.raises(TypeError, match=r"'extra'.* not BytesIO"):
            await ends.sender.send(b"", {"extra": io.BytesIO(b"one\ntwo")})
        with pytest.raises(ValueError, match=r"'deep\.0.* more than 32 deep"):
            await ends.sender.send(b"", endless)
        await ends.sender.send(b"first")
        assert (await ends.receiver.receive()).header == b"first"


@pytest.mark.parametrize("select", [numpy.s_[::2], numpy.s_[1:, ::-2, 1:3], numpy.s_[..., ::3]])
async def test_a_sender_needs_no_numpy_whatever_is_selected(agents, monkeypatch, select):
    source = numbered(3, 4, 5, dtype="u1")
    lent, destination = memoryview(source), numpy.zeros_like(source[select], order="C")
    async with agents() as ends:
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "numpy", None)
            await ends.move(lent, memoryview(destination), select=select)
    assert numpy.array_equal(destination, source[select])


@pytest.mark.host
@pytest.mark.parametrize("are_paths", [False, True])
async def test_keys_that_would_take_quadratic_time_are_refused(agents, are_paths):
    tree = {each * sys.hash_info.modulus: None for each in range(65)}
    if are_paths:
        tree = b""
        for _ in range(7):
            tree = {-1: tree, -2: tree}  # These two have the same hash.
    async with agents() as ends:
        usual = {(each, -each): each / 2 for each in range(1000)}
        assert await ends.move(usual) == usual
        async with started(ends.sender.send, b"", tree):
            with pytest.raises(anyio.BrokenResourceError, match="same hash"):
                await ends.receiver.receive()


@pytest.mark.host
async def test_a_number_in_an_arrays_place_is_not_said_to_be_missing(agents):
    async with agents() as ends, ends.offered({"step": 3, "lr": numbered(1)}) as (offer, _), offer:
        with pytest.raises(ValueError, match="'step' is a plain value in the offer, and an array"):
            await offer.read_into({"step": numbered(1), "lr": numbered(1)})
        with pytest.raises(ValueError, match="'lr' is an array in the offer, and a plain value"):
            await offer.read_into({"step": 0, "lr": 0.1})
