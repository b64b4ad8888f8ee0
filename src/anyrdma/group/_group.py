"""A group of ranks, and its collectives."""

from __future__ import annotations

import hashlib
import math
import mmap
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from operator import index
from typing import Any, final

import anyio
from anyio.lowlevel import checkpoint

from .._util.fields import plain
from .._util.layout import overlap
from .._util.tensors import Tensor, check_in_place, mark_written
from ..transfer import Peer
from . import _moving as moving
from . import _reducing as reducing
from ._arithmetic import Arithmetic, arithmetic_for
from ._collective import Collective, Contexts
from ._operands import (
    Operand,
    any_arrays,
    blocks_of,
    check_c_order,
    check_fit,
    check_pages_apart,
    chunks_of,
    chunks_to_lend,
    cut,
    even_counts,
    letting_go,
    one_array,
    pages_of,
    release,
    shorten,
    summary,
    tensors_in,
)
from ._rendezvous import name_ranks
from ._wire import LONGEST_INLINE, GroupError

#: Up to this many bytes, fewer steps matter more than fewer bytes.
_LONGEST_BY_TREE = 256 << 10
#: A broadcast's chunks are between these sizes, and as many as four for each rank.
_SHORTEST_CHUNK, _LONGEST_CHUNK, _CHUNKS_PER_RANK = 256 << 10, 16 << 20, 4
#: A subgroup's name travels in each of its messages.
_LONGEST_NAME = 200


@final
class Group:
    """One rank's view of a group. :func:`open_group` and :meth:`subgroup` make it.

    Every rank calls the same collectives in the same order, one at a time. If one raises
    :class:`GroupError` or is cancelled, its results are garbage and the group is broken. A mistake
    in this rank's arguments is a ``ValueError`` or a ``TypeError``, and breaks nothing.
    """

    def __init__(
        self,
        contexts: Contexts,
        name: bytes,
        members: Sequence[int],
        timeout: float,
        where: str = "",
    ) -> None:
        #: Ends each signature, so that even a rank that has not made this subgroup can name it.
        self._where = where
        self._contexts = contexts
        self._context = contexts.create(name)
        self._node = contexts.node
        self._members = members
        self._rank = members.index(self._node.rank)
        self._timeout = timeout
        self._subgroups: Counter[tuple[int, ...]] = Counter()
        self._scratch: memoryview | None = None

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._rank

    @property
    def size(self) -> int:
        """How many ranks there are."""
        return len(self._members)

    @property
    def timeout(self) -> float:
        """How many seconds a call waits for a silent rank. Setting it affects later calls."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._timeout = checked_timeout(seconds)

    @property
    def error(self) -> GroupError | None:
        """What broke the group, or ``None`` while it is whole."""
        return None if self._node.failure is None else self._node.report(self._node.failure)

    async def wait_broken(self) -> GroupError:
        """Wait until the group breaks, and return :attr:`error`.

        :raises anyio.ClosedResourceError: if it is closed first
        """
        await checkpoint()
        while (error := self.error) is None:
            self._node.check()
            await self._node.changes.wait()
        return error

    async def peer(self, rank: int) -> Peer:
        """Return the program's own link to another rank, which the group closes.

        Each pair of ranks has one, whichever of them asks first, and in whichever subgroup.
        """
        if (rank := self._checked_rank("rank", rank)) == self._rank:
            raise ValueError(f"rank {rank} is this one, and has no link to itself")
        await checkpoint()
        self._node.check()
        member = self._members[rank]
        try:
            with anyio.fail_after(self._timeout):
                return await self._node.own_link_to(member)
        except GroupError:
            raise
        except (ConnectionError, TimeoutError, anyio.BrokenResourceError) as error:
            what = f"cannot be reached{self._where}: {str(error) or 'it does not answer'}"
            is_timeout = isinstance(error, TimeoutError)
            raise self._node.names.blame(member, what, is_timeout=is_timeout).error() from error

    async def subgroup(self, ranks: Iterable[int], *, name: str | None = None) -> Group | None:
        """Return the group of these ranks, in this order, or ``None`` to a rank outside it.

        Its members all call this, and others may. It ends, and breaks, with the group.

        :param name: what errors call it, alike on all its members. The default lists their ranks.
        """
        chosen = tuple(self._checked_rank("ranks", rank) for rank in ranks)
        if len(set(chosen)) != len(chosen):
            raise ValueError(f"ranks has a rank twice: {list(chosen)}")
        await checkpoint()
        self._node.check()
        if self._rank not in chosen:
            return None
        self._subgroups[chosen] += 1
        source = f"{self._context.name.hex()} {self._subgroups[chosen]} {list(chosen)}"
        context = hashlib.blake2b(source.encode(), digest_size=8).digest()
        members = [self._members[each] for each in chosen]
        numbers = [self._node.names[member] for member in members]
        label = f"of {name_ranks(numbers)}" if name is None else repr(name)[:_LONGEST_NAME]
        return Group(self._contexts, context, members, self._timeout, f" on the subgroup {label}")

    async def barrier(self) -> None:
        """Return once every rank has called this."""
        await self._run("barrier()", moving.barrier)

    @letting_go
    async def broadcast(self, arrays: Any, root: int = 0) -> None:
        """Fill ``arrays`` with the root's.

        :param arrays: a contiguous array, a flat sequence or mapping of them, or ``Pages``
        """
        root = self._checked_rank("root", root)
        with any_arrays("arrays", arrays, writable=self._rank != root) as found:
            size = sum(spec.nbytes for spec in found.specs)
            on_host = all(buffer.view is not None for buffer in found.buffers)
            call = f"broadcast({'pages of ' if pages_of(found) else ''}{summary(found.specs)}"
            if size <= LONGEST_INLINE and not on_host:
                call += " on a GPU"
            call += f", root={root})"
            if self._rank != root:
                check_pages_apart("arrays", found)
            algorithm: Callable[..., Awaitable[None]]
            data: object
            if size <= LONGEST_INLINE and on_host:
                algorithm, (data,) = moving.broadcast_packed, chunks_of(found, size)
            else:
                longest = size
                if size > _LONGEST_BY_TREE and self.size > 2:
                    share = size // (_CHUNKS_PER_RANK * self.size)
                    longest = min(max(share, _SHORTEST_CHUNK), _LONGEST_CHUNK)
                algorithm, data = moving.broadcast_along_chain, chunks_to_lend(found, longest)
                if len(data) == 1:
                    algorithm, data = moving.broadcast_down_tree, data[0]
            filled = found.tensors if self._rank != root else []
            await self._run(call, moving.broadcast, found, algorithm, data, root, filled=filled)

    @letting_go
    async def all_reduce(self, array: Any, op: str = "sum") -> None:
        """Combine all the ranks' arrays, element by element, into each of them.

        :param op: ``"sum"``, ``"product"``, ``"min"``, ``"max"``, ``"mean"``, or bit by bit
            ``"and"``, ``"or"`` or ``"xor"``
        """
        operand, arithmetic = _to_reduce(array, op, writable=True)
        call = f"all_reduce({summary([operand.spec])}, op={arithmetic.op})"
        run = partial(self._run, call, filled=tensors_in([operand.data]))
        if len(operand.data) <= LONGEST_INLINE:
            await run(reducing.all_reduce_by_doubling, operand.data, arithmetic)
            return
        blocks = cut(operand, even_counts(math.prod(operand.spec.shape), self.size))
        await run(reducing.round_ring, blocks, arithmetic, self._spare(), True)

    @letting_go
    async def reduce(self, array: Any, op: str = "sum", root: int = 0) -> None:
        """As :meth:`all_reduce`, into the root's array alone. The others are left as they are."""
        root = self._checked_rank("root", root)
        operand, arithmetic = _to_reduce(array, op, writable=self._rank == root)
        call = f"reduce({summary([operand.spec])}, op={arithmetic.op}, root={root})"
        filled = tensors_in([operand.data]) if self._rank == root else []
        run = partial(self._run, call, filled=filled)
        if len(operand.data) <= _LONGEST_BY_TREE:
            await run(reducing.reduce_up_tree, operand.data, arithmetic, root)
        else:
            await run(reducing.reduce_along_chain, operand.data, arithmetic, self._spare(), root)

    @letting_go
    async def reduce_scatter(
        self, array: Any, op: str = "sum", *, counts: Iterable[int] | None = None
    ) -> Any:
        """As :meth:`all_reduce`, but each rank gets only its part. The rest becomes garbage.

        :param counts: the elements in each rank's part. By default they are shared out as by
            ``numpy.array_split``.
        :return: this rank's part, as a flat view of ``array``. That of a plain buffer is NumPy's.
        """
        operand, arithmetic = _to_reduce(array, op, writable=True)
        check_c_order("array", operand.spec)
        total = math.prod(operand.spec.shape)
        shares = even_counts(total, self.size) if counts is None else list(map(index, counts))
        if len(shares) != self.size or sum(shares) != total or min(shares) < 0:
            raise ValueError(
                f"counts must share {total} elements among {self.size} ranks: {shares}"
            )
        parts = shorten(list(map(str, shares)), "parts")
        call = f"reduce_scatter({summary([operand.spec])}, op={arithmetic.op}, counts={parts})"
        blocks = cut(operand, shares)
        run = partial(self._run, call, filled=tensors_in([operand.data]))
        await run(reducing.round_ring, blocks, arithmetic, self._spare(), False)
        if hasattr(array, "reshape"):
            return array.reshape(-1)[sum(shares[: self._rank]) :][: shares[self._rank]]
        import numpy

        return numpy.frombuffer(blocks[self._rank], operand.spec.dtype)

    @letting_go
    async def all_gather(self, into: Any, array: Any) -> None:
        """Put each rank's ``array`` in its block of ``into``, on every rank.

        :param into: one array, whose equal parts are the blocks; or a sequence with an array for
            each rank, which may differ in size
        """
        own = one_array("array", array, writable=False)
        blocks = blocks_of("into", into, self.size, writable=True)
        check_fit("into", blocks, own, self._rank)
        call, views = f"all_gather({_shape_of(own, blocks)})", [block.data for block in blocks]
        _check_apart(into, views)
        await self._run(call, moving.all_gather, views, own.data, filled=tensors_in(views))

    @letting_go
    async def gather(self, into: Any, array: Any, root: int = 0) -> None:
        """As :meth:`all_gather`, on the root alone. The others' ``into`` is ignored."""
        own = one_array("array", array, writable=False)
        root, blocks = self._blocks_at_root("into", into, own, root, writable=True)
        _check_apart(into, blocks)
        call = f"gather({_kind(own)}, root={root})"
        await self._run(call, moving.gather, blocks, own.data, root, filled=tensors_in(blocks))

    @letting_go
    async def scatter(self, into: Any, array: Any, root: int = 0) -> None:
        """Put a block of the root's ``array`` in each rank's ``into``. See :meth:`all_gather`."""
        own = one_array("into", into, writable=True)
        root, blocks = self._blocks_at_root("array", array, own, root, writable=False)
        call, filled = f"scatter({_kind(own)}, root={root})", tensors_in([own.data])
        await self._run(call, moving.scatter, own.data, blocks, root, filled=filled)

    @letting_go
    async def all_to_all(self, into: Any, array: Any) -> None:
        """Send block ``n`` of ``array`` to rank ``n``, and put what that sends in block ``n``.

        Both are made of blocks as for :meth:`all_gather`, and must not overlap.
        """
        out = blocks_of("array", array, self.size, writable=False)
        blocks = blocks_of("into", into, self.size, writable=True)
        check_fit("array", out, out[self._rank], self._rank)
        check_fit("into", blocks, out[self._rank], self._rank)
        views = [[block.data for block in each] for each in (blocks, out)]
        if overlap(*views):
            raise ValueError(
                "all_to_all cannot work in place, and blocks of into overlap each other or array; "
                "give into memory of its own"
            )
        call = f"all_to_all({_kind(out[0])})"
        await self._run(call, moving.all_to_all, *views, filled=tensors_in(views[0]))

    def _blocks_at_root(
        self, name: str, value: Any, own: Operand, root: int, *, writable: bool
    ) -> tuple[int, list[memoryview]]:
        if (root := self._checked_rank("root", root)) != self._rank:
            return root, []
        blocks = blocks_of(name, value, self.size, writable=writable)
        check_fit(name, blocks, own, root)
        return root, [block.data for block in blocks]

    def _checked_rank(self, name: str, rank: int) -> int:
        if not 0 <= (rank := index(rank)) < self.size:
            raise ValueError(f"{name}: a group of {self.size} has no rank {rank}")
        return rank

    def _spare(self) -> memoryview:
        if self._scratch is None:
            self._scratch = memoryview(mmap.mmap(-1, reducing.SCRATCH_SIZE, mmap.MAP_PRIVATE))
        # A collective that fails releases the views that it was given.
        return self._scratch[:]

    async def _run(
        self,
        call: str,
        algorithm: Callable[..., Awaitable[None]],
        *arguments: object,
        filled: Sequence[Tensor] = (),
    ) -> None:
        collective = Collective(
            self._contexts,
            self._context,
            self._members,
            self._rank,
            call + self._where,
            self._timeout,
        )
        mark_written(filled)
        try:
            await collective.run(algorithm, *arguments)
        except BaseException:
            release(arguments)
            raise
        finally:
            mark_written(filled)
        check_in_place(filled)

    def __repr__(self) -> str:
        node = self._node
        state = ", closed" if node.is_closed else ", broken" if node.failure else ""
        return f"<Group, rank {self._rank} of {self.size}{state}>"


def checked_timeout(timeout: float | None) -> float:
    seconds = math.inf if timeout is None else plain(timeout)
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return seconds


def _to_reduce(array: Any, op: str, *, writable: bool) -> tuple[Operand, Arithmetic]:
    operand = one_array("array", array, writable=writable)
    return operand, arithmetic_for(array, operand.spec.dtype, operand.spec.itemsize, op)


def _check_apart(into: Any, blocks: Sequence[memoryview]) -> None:
    if isinstance(into, Sequence) and overlap(blocks):
        raise ValueError("the arrays of into overlap; give each rank one of its own")


def _kind(operand: Operand) -> str:
    """Blocks may differ in size, so the ranks can agree beforehand only on this."""
    return operand.spec.dtype + (" in Fortran order" if operand.spec.order == "F" else "")


def _shape_of(own: Operand, blocks: Sequence[Operand]) -> str:
    counts = [len(block.data) // own.spec.itemsize for block in blocks]
    return f"{_kind(own)}, counts={shorten(list(map(str, counts)), 'blocks')}"
