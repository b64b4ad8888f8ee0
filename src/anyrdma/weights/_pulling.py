"""Reading one version's pieces from their sources, and going on elsewhere when one fails."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from operator import mul

import anyio

from .._util.copying import Cast
from .._util.layout import Arrays, Spec, Structure
from .._util.scopes import open_task_group
from .._util.tensors import check_in_place, mark_written
from .._util.views import View, c_strides
from ..transfer import DeclinedError, WithdrawnError
from ._planning import Piece
from ._protocol import HOLDING_PERIOD, publication_of
from ._sources import Choice, Source, Sources, Wish

#: This bounds the buffers that pieces are copied through.
_SOURCES_AT_ONCE = 12
#: A source is left for another after so many periods without progress, and next time twice as many.
_PATIENCE = 5
#: A source whose reads have failed so often in one pull is given up.
_MOST_FAILURES = 2


class _Reading:
    """One read from one source. It has each name once."""

    def __init__(self, source: Source) -> None:
        self.source = source
        #: By name: the number of the need, and the piece.
        self.pieces: dict[str, tuple[int, Piece]] = {}
        self.scope = anyio.CancelScope()
        #: The periods since it last made progress, or None unless it is under way.
        self.idle: int | None = None


class Pull:
    """One call's state. ``progress`` counts the destination's bytes, and goes back at a restart."""

    def __init__(self, sources: Sources, progress: Callable[[int], object] | None) -> None:
        if progress is not None and not callable(progress):
            raise TypeError(
                f"progress must be a function, such as bar.update, not {type(progress).__name__}"
            )
        self._sources = sources
        self._progress = progress
        self._reported = 0
        self._patience = _PATIENCE
        self._held_at = -math.inf
        self._failures: dict[Source, int] = {}
        self._given_up: dict[Source, Exception] = {}
        #: The sources that have refused the chosen version, and the round in which each first did.
        self._refusals: dict[Source, Choice] = {}
        self._readings: list[_Reading] = []
        #: What has been read of the chosen version: the numbers of needs, and boxes within them.
        self._done: set[object] = set()
        self.choice: Choice | None = None
        self.has_written = False

    @property
    def awaited(self) -> str:
        if sources := [str(each.source) for each in self._readings if each.idle is not None]:
            return f"the tensors to arrive from {', '.join(sources)}"
        return self._sources.awaited

    async def choose(self, wish: Wish) -> Choice:
        earlier, self.choice = self.choice, await self._sources.search(wish, self._given_up)
        if earlier is None or earlier.version != self.choice.version:
            self._done.clear()
            self._refusals.clear()
        self._held_at = -math.inf
        return self.choice

    async def fill(self, wish: Wish, arrays: Arrays, positions: dict[int, int]) -> Choice:
        """Return the choice, once ``arrays`` have its version whole.

        If a newer version takes its place and has other needs, that is returned unread.

        :param positions: by the number of each need that is to be read, its place in ``arrays``
        """
        self._reported = 0
        self._done.clear()
        first = choice = self.choice or await self.choose(wish)
        # Each round but the last has lost a source, or has been overtaken by a newer version.
        while not await self._read_all(choice, arrays, positions):
            choice = await self.choose(wish)
            if choice.needs != first.needs:
                self._report(-self._reported)
                break
        check_in_place(arrays.tensors)
        return choice

    async def _read_all(self, choice: Choice, arrays: Arrays, positions: dict[int, int]) -> bool:
        _check_casts(choice, arrays, positions)
        self._readings, kept = self._share_out(choice, positions)
        self._report(kept - self._reported)
        await self._hold(choice.version)
        errors: list[Exception] = []
        left, turns = set(self._readings), anyio.Semaphore(_SOURCES_AT_ONCE)

        async def read(reading: _Reading) -> None:
            try:
                async with turns:
                    if await self._read(choice, reading, arrays, positions):
                        left.remove(reading)
            except Exception as error:
                errors.append(error)
                watching.cancel_scope.cancel()

        self.has_written = True
        mark_written(arrays.tensors)
        try:
            async with open_task_group() as watching:
                watching.start_soon(self._watch, choice.version)
                async with open_task_group() as readers:
                    for reading in self._readings:
                        readers.start_soon(read, reading)
                watching.cancel_scope.cancel()
        finally:
            mark_written(arrays.tensors)
        if errors:
            del errors[1:]
            raise errors.pop()
        return not left

    def _share_out(self, choice: Choice, numbers: Iterable[int]) -> tuple[list[_Reading], int]:
        """Return the reads that are left to do, and the bytes that need none."""
        by_source: dict[int, list[_Reading]] = {}
        kept, done = 0, self._done
        for number in numbers:
            name = choice.plan.names[number]
            for piece in choice.plan.pieces[number]:
                if done and (number, piece.start, piece.size) in done:
                    kept += _kept_bytes(choice, number, piece)
                    continue
                readings = by_source.setdefault(piece.source, [])
                reading = next((each for each in readings if name not in each.pieces), None)
                if reading is None:
                    readings.append(reading := _Reading(choice.sources[piece.source]))
                reading.pieces[name] = number, piece
        return [each for readings in by_source.values() for each in readings], kept

    async def _read(
        self, choice: Choice, reading: _Reading, arrays: Arrays, positions: dict[int, int]
    ) -> bool:
        source, pieces = reading.source, reading.pieces.values()
        total = sum([math.prod(piece.size) * piece.held.itemsize for _, piece in pieces])
        kept = sum([_kept_bytes(choice, *each) for each in pieces])
        moved = 0

        def count(size: int) -> None:
            nonlocal moved
            moved, reading.idle = moved + size, 0
            self._report(kept * moved // total - kept * (moved - size) // total)

        # Between two batches of a pull(), another pull may have found the source gone.
        if source.peer is None:
            return False
        select = {name: piece.select for name, (_, piece) in reading.pieces.items()}
        reading.idle = 0
        try:
            with reading.scope:
                name, destination = publication_of(choice.version), _cut(arrays, positions, reading)
                async with await source.peer.fetch(name, wait=False) as offer:
                    await offer.read_into(
                        destination, True, select=select, cast=True, progress=count
                    )
                self._done.update([(number, each.start, each.size) for number, each in pieces])
                reading.idle = None
                return True
        except (DeclinedError, WithdrawnError) as error:
            # A source that lists a version again, and refuses it again, is unable to lend it.
            if self._refusals.setdefault(source, choice) is not choice:
                self._given_up[source] = error.with_traceback(None)
        except anyio.BrokenResourceError as error:
            self._failures[source] = self._failures.get(source, 0) + 1
            if self._failures[source] >= _MOST_FAILURES:
                self._given_up[source] = error.with_traceback(None)
        reading.idle = None
        return False

    async def _watch(self, version: int) -> None:
        """Keep the version held while reads make progress, and stop those that make none."""
        patience = self._patience
        while True:
            await anyio.sleep(HOLDING_PERIOD)
            is_moving = False
            for reading in self._readings:
                if reading.idle is not None:
                    is_moving |= not reading.idle
                    reading.idle += 1
                    if reading.idle > patience:
                        reading.scope.cancel()
                        self._patience = 2 * patience
            if is_moving:
                await self._hold(version)

    async def _hold(self, version: int) -> None:
        if anyio.current_time() - self._held_at >= HOLDING_PERIOD / 2:
            self._held_at = anyio.current_time()
            await self._sources.hold(version)

    def _report(self, size: int) -> None:
        self._reported += size
        if size and self._progress is not None:
            self._progress(size)


def _kept_bytes(choice: Choice, number: int, piece: Piece) -> int:
    """A tensor counts for each of its names, as it does in a sum over a state dict."""
    names, box = choice.needs[number]
    return math.prod(piece.size) * box.itemsize * len(names)


def _check_casts(choice: Choice, arrays: Arrays, positions: dict[int, int]) -> None:
    """Refuse a conversion that a read would, before any other read has moved a byte."""
    by_pytorch = any(tensor.is_pytorch for tensor in arrays.tensors)
    checked: set[object] = set()
    for number, position in positions.items():
        pieces, own = choice.plan.pieces[number], arrays.specs[position]
        is_on_gpu = arrays.buffers[position].view is None
        for box in {piece.held for piece in pieces if piece.held.dtype != own.dtype}:
            if is_on_gpu:
                raise ValueError(
                    f"{own.name!r} is {box.dtype} at a source, and {own.dtype} in a GPU's memory, "
                    f"where a read cannot convert it; publish with dtype="
                )
            if (box.dtype, own.dtype) not in checked:
                checked.add((box.dtype, own.dtype))
                source = own._replace(dtype=box.dtype, itemsize=box.itemsize)
                try:
                    Cast(source, own, by_pytorch=by_pytorch)
                except ValueError as error:
                    raise ValueError(f"{own.name!r} {error}") from None


def _cut(arrays: Arrays, positions: dict[int, int], reading: _Reading) -> Arrays:
    """Return the parts of ``arrays`` that a read fills. Slicing each tensor would cost far more."""
    parts = Arrays(Structure.MAPPING)
    # The pull holds the memory, has checked that it does not overlap, and tells autograd.
    parts.is_kept = parts.are_apart = True
    parts.work = arrays.work
    parts.tensors = [tensor for tensor in arrays.tensors if tensor.is_pytorch][:1]
    for name, (number, piece) in reading.pieces.items():
        position = positions[number]
        spec, view = arrays.specs[position], arrays.views.get(position)
        if piece.size != spec.shape:
            offset, strides, _ = view or View(0, c_strides(spec.shape, spec.itemsize))
            view = View(offset + _dot(piece.start, strides), strides)
        if view is not None:
            parts.views[len(parts.specs)] = view
        nbytes = math.prod(piece.size) * spec.itemsize
        parts.specs.append(Spec(name, spec.dtype, piece.size, nbytes, spec.itemsize, "C"))
        parts.buffers.append(arrays.buffers[position])
    return parts


def _dot(indices: Sequence[int], strides: Sequence[int]) -> int:
    return sum(map(mul, indices, strides))
