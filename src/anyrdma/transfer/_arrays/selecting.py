"""The part of an array that ``select`` names, and the order in which it moves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import index
from typing import Any, NamedTuple

from ..._util.layout import Spec
from ..._util.pages import page_numbers
from ..._util.trees import Path
from ..._util.views import Cut, Layout, View, c_strides, layout_of, memory_order


class Part(NamedTuple):
    """Some of an array, as indexing it would give."""

    #: The chosen indices of each dimension. If there are ``positions``, the first only counts them.
    ranges: tuple[range, ...]
    positions: Sequence[int] | None
    #: The dimensions that the result has. An integer takes one away.
    kept: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([len(self.ranges[axis]) for axis in self.kept])


class Route(NamedTuple):
    """How one array's bytes get from the source to the destination."""

    #: What the sender needs to know to find ``source`` for itself.
    cut: Cut | None
    source: Layout | None
    target: Layout | None
    nbytes: int


def selections(select: Any, paths: Sequence[Path]) -> list[Any]:
    """Return each array's selection. A mapping has one by key, and any other is for all below it.

    :raises ValueError: if a mapping has a key that leads to none of the arrays
    """
    if not isinstance(select, Mapping):
        return [select] * len(paths)
    found, reached = [], set()
    for path in paths:
        own: Any = select
        depth = 0
        while own is not None and depth < len(path) and isinstance(own, Mapping):
            own, depth = own.get(path[depth]), depth + 1
            reached.add(path[:depth])
        found.append(own)

    def check(mapping: Mapping[Any, Any], path: Path) -> None:
        for key, own in mapping.items():
            if (*path, key) not in reached:
                raise ValueError(f"select has {key!r}, which is none of the arrays that are read")
            if type(own) is not tuple and isinstance(own, Mapping):
                check(own, (*path, key))

    check(select, ())
    return found


def part_of(shape: Sequence[int], selection: Any) -> Part:
    """Index as NumPy does with slices, integers and ``...``, and with positions in first place."""
    items = () if selection is None else selection if type(selection) is tuple else (selection,)
    if dots := [at for at, item in enumerate(items) if item is ...]:
        skipped = (slice(None),) * (len(shape) - len(items) + 1)
        items = (*items[: dots[0]], *skipped, *items[dots[0] + 1 :])
    if len(items) > len(shape) or len(dots) > 1:
        raise ValueError(f"has shape {tuple(shape)}, which {selection!r:.200} does not fit")
    ranges, positions, kept = list(map(range, shape)), None, list(range(len(shape)))
    for axis, item in enumerate(items):
        if isinstance(item, slice):
            try:
                ranges[axis] = ranges[axis][item]
            except (TypeError, ValueError) as error:
                raise type(error)(f"has the selection {item}: {error}") from None
        elif not isinstance(item, bool) and hasattr(item, "__index__") and not _has_length(item):
            (number,) = _within([index(item)], shape, axis)
            ranges[axis] = range(number, number + 1)
            kept.remove(axis)
        elif axis == 0 and _has_length(item):
            positions = _within(page_numbers(item, "has positions to select that"), shape, 0)
            ranges[0] = range(len(positions))
        else:
            raise TypeError(
                f"has {item!r:.80} as the selection of dimension {axis}, which takes a slice or an "
                f"integer; only the first also takes a list of positions"
            )
    if positions is not None and len(kept) < len(shape):
        raise TypeError("has both positions and an integer in its selection; use a slice for that")
    return Part(tuple(ranges), positions, tuple(kept))


def _has_length(item: Any) -> bool:
    return bool(item.ndim) if hasattr(item, "ndim") else hasattr(item, "__len__")


def _within(numbers: list[int], shape: Sequence[int], axis: int) -> list[int]:
    size = shape[axis]
    if numbers and not -size <= min(numbers) <= max(numbers) < size:
        wrong = next(number for number in numbers if not -size <= number < size)
        raise ValueError(f"has {size} entries in dimension {axis}, so {wrong} cannot be selected")
    return [number % size for number in numbers]


def order_of(spec: Spec, view: View | None, part: Part) -> list[int]:
    """Return the part's dimensions from the outermost in the source's memory to the innermost."""
    order = memory_order(view) if view else range(len(spec.shape))
    order = sorted(order, key=bool) if part.positions is not None else order
    return [part.kept.index(axis) for axis in order if axis in part.kept]


def route_of(
    source: Spec, view: View | None, part: Part, target: Spec, own: View | None, *, on_host: bool
) -> Route:
    """Return the route of a part that is not empty, to a destination of its shape.

    It moves in the order of the source's memory, so that the sender has nothing to rearrange. But
    only the CPU can rearrange, so into a GPU's memory it moves in the order of that.
    """
    if on_host:
        order = order_of(source, view, part)
        strides = view.strides if view else c_strides(source.shape, 1)
        steps = [strides[axis] * part.ranges[axis].step for axis in part.kept]
    else:
        order = memory_order(own) if own else list(range(len(part.kept)))
        steps = list(own.strides if own else part.shape)
    # At either end, pages are outermost.
    is_paged = part.positions is not None or (view is not None and view.pages is not None)
    is_first_fixed = (is_paged and part.kept[:1] == (0,)) or (own and own.pages is not None)
    if is_first_fixed:
        order.sort(key=bool)
    theirs = [(axis, each) for axis, each in enumerate(part.ranges) if axis not in part.kept]
    ours = []
    for own_axis in order:
        axis = part.kept[own_axis]
        step = -1 if steps[own_axis] < 0 and (own_axis or not is_first_fixed) else 1
        theirs.append((axis, part.ranges[axis][::step]))
        ours.append((own_axis, range(len(part.ranges[axis]))[::step]))
    if is_paged:
        theirs.sort(key=lambda each: each[0] != 0)
    cut = Cut(tuple(theirs), part.positions)
    is_whole = cut == (tuple(enumerate(map(range, source.shape))), None)
    return Route(
        None if is_whole else cut,
        layout_of(source.shape, source.itemsize, view, cut),
        layout_of(target.shape, target.itemsize, own, Cut(tuple(ours))),
        cut.count_elements() * source.itemsize,
    )
