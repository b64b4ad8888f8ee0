"""Combining the elements of two runs of bytes, with NumPy or with PyTorch."""

from __future__ import annotations

import functools
import sys
from typing import Any

from anyio.lowlevel import checkpoint

#: NumPy and PyTorch call these functions by the same names, except as _NUMPY_NAMES says.
_FUNCTIONS = {
    "sum": "add",
    "mean": "add",
    "product": "mul",
    "min": "minimum",
    "max": "maximum",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
_NUMPY_NAMES = {"mul": "multiply"}
_ALIASES = {"avg": "mean", "prod": "product", "band": "and", "bor": "or", "bxor": "xor"}
#: Other tasks run between steps of this many bytes, which take a few milliseconds at worst.
_STEP = 1 << 20


class Arithmetic:
    """One operation on one dtype."""

    def __init__(self, op: str) -> None:
        self.op = op

    def _view(self, data: memoryview) -> Any:
        raise NotImplementedError

    def _apply(self, result: Any, first: Any, second: Any) -> None:
        raise NotImplementedError

    def combine(self, result: memoryview, first: memoryview, second: memoryview) -> None:
        if result:
            self._apply(self._view(result), self._view(first), self._view(second))

    def finish(self, total: memoryview, size: int) -> None:
        if self.op == "mean" and total:
            self._divide(self._view(total), size)

    def _divide(self, total: Any, size: int) -> None:
        total /= size

    async def combine_in_steps(
        self, result: memoryview, first: memoryview, second: memoryview
    ) -> None:
        for start in range(0, len(result), _STEP):
            part = slice(start, start + _STEP)
            self.combine(result[part], first[part], second[part])
            await checkpoint()

    async def finish_in_steps(self, total: memoryview, size: int) -> None:
        for start in range(0, len(total) if self.op == "mean" else 0, _STEP):
            self.finish(total[start : start + _STEP], size)
            await checkpoint()


class _WithNumPy(Arithmetic):
    def __init__(self, op: str, dtype: str) -> None:
        try:
            import numpy
        except ModuleNotFoundError as error:
            error.add_note("Reductions need NumPy. In anyrdma's clone, run: pip install '.[numpy]'")
            raise
        super().__init__(op)
        self._numpy, self._dtype = numpy, numpy.dtype(dtype)
        self._function = getattr(numpy, _NUMPY_NAMES.get(_FUNCTIONS[op], _FUNCTIONS[op]))

    def _view(self, data: memoryview) -> Any:
        return self._numpy.frombuffer(data, self._dtype)

    # An overflow would warn on only some ranks, and a warning that is an error breaks the group.

    def _apply(self, result: Any, first: Any, second: Any) -> None:
        with self._numpy.errstate(all="ignore"):
            self._function(first, second, out=result)

    def _divide(self, total: Any, size: int) -> None:
        with self._numpy.errstate(all="ignore"):
            total /= size


class _WithPyTorch(Arithmetic):
    def __init__(self, op: str, dtype: str) -> None:
        super().__init__(op)
        self._torch = torch = sys.modules["torch"]
        self._dtype, self._function = getattr(torch, dtype), getattr(torch, _FUNCTIONS[op])

    def _view(self, data: memoryview) -> Any:
        return self._torch.frombuffer(data, dtype=self._dtype)

    def _apply(self, result: Any, first: Any, second: Any) -> None:
        self._function(first, second, out=result)


def arithmetic_for(array: object, dtype: str, itemsize: int, op: str) -> Arithmetic:
    """:raises ValueError: if there is no such operation, or none on this dtype"""
    torch = sys.modules.get("torch")
    if not isinstance(op, str):
        raise TypeError(f'op must be a string such as "sum", not {op!r}')
    return _made(torch is not None and isinstance(array, torch.Tensor), dtype, itemsize, op)


@functools.lru_cache(maxsize=256)
def _made(is_tensor: bool, dtype: str, itemsize: int, op: str) -> Arithmetic:
    name = op.strip().lower()
    name = _ALIASES.get(name, name)
    if name not in _FUNCTIONS:
        raise ValueError(f"op must be one of {', '.join(_FUNCTIONS)}, not {op!r}")
    try:
        arithmetic = (_WithPyTorch if is_tensor else _WithNumPy)(name, dtype)
        # Trying it on one element shows a mistake before any other rank is involved.
        element = memoryview(bytearray(itemsize))
        arithmetic.combine(element, element, element)
        arithmetic.finish(element, 1)
    except (TypeError, RuntimeError, AttributeError) as error:
        raise ValueError(f"there is no {name} of {dtype}: {error}") from None
    return arithmetic
