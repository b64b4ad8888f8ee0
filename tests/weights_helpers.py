"""A small model whose values tell its version, and the usual ways to shard it."""

import numpy as np

from anyrdma.weights import Shard


def model(version):
    chance = np.random.default_rng(version)
    shapes = {"embed": (7, 6), "q": (4, 6), "k": (2, 6), "v": (2, 6), "norm": (1,), "scale": ()}
    return {name: np.array(chance.random(shape), "f4") for name, shape in shapes.items()}


def part(array, rank, size, axis=0):
    """Cut as PyTorch does, which leaves the last shards short or empty."""
    if array.ndim <= axis:
        return array
    step = -(-array.shape[axis] // size)
    start = min(rank * step, array.shape[axis])
    offset = [start * (each == axis) for each in range(array.ndim)]
    return Shard(array[(slice(None),) * axis + (slice(start, start + step),)], array.shape, offset)


def rows(version, rank, size):
    return {name: part(array, rank, size) for name, array in model(version).items()}


def blank(dtype="f4"):
    return {name: np.full(array.shape, -1, dtype) for name, array in model(0).items()}


def same(one, other):
    return one.keys() == other.keys() and all(np.array_equal(one[n], other[n]) for n in one)


async def publish(publishers, version, **keywords):
    for rank, publisher in enumerate(publishers):
        await publisher.publish(rows(version, rank, len(publishers)), version, **keywords)
