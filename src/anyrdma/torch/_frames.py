"""Finding the future's callback that a thread is in.

PyTorch keeps no record of it, runs a callback inside ``then`` if the future is complete, and hands
programs a future of its own in place of ours. What is left is the stack: a callback is a function
that has a future as an argument, and whose caller is in a call of one of a future's methods. If
it has overwritten an argument, that may have been the future, and the caller alone decides.
"""

from __future__ import annotations

import dis
import inspect
import sys
from functools import lru_cache
from types import CodeType, FrameType

import torch

#: The methods of a future that run callbacks.
_METHODS = frozenset({"then", "add_done_callback", "set_result", "set_exception"})
_CALLS = frozenset({"CALL", "CALL_KW", "CALL_FUNCTION_EX"})
_OVERWRITES = ("STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DEREF")


def running_callback() -> tuple[str, torch.Future[object] | None] | None:
    """Return the innermost callback's name, and its future if it keeps that."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        caller = frame.f_back
        # On a thread of PyTorch's own, such as Gloo's, a callback has no caller in Python.
        if caller is None or (
            not _METHODS.isdisjoint(caller.f_code.co_names)
            and caller.f_lasti in _offsets_of_calls(caller.f_code)
        ):
            for argument in _arguments_of(frame):
                if isinstance(argument, torch.Future):
                    return frame.f_code.co_name, argument
            # A method of such a name is what the caller has called, and so is not a callback.
            if frame.f_code.co_name not in _METHODS and _overwrites_an_argument(frame.f_code):
                return frame.f_code.co_name, None
        frame = caller
    return None


def _arguments_of(frame: FrameType) -> list[object]:
    names, rest, _ = inspect.getargs(frame.f_code)
    values = [frame.f_locals.get(name) for name in names]
    if rest is not None and isinstance(others := frame.f_locals.get(rest), tuple):
        values += others
    return values


@lru_cache(256)
def _overwrites_an_argument(code: CodeType) -> bool:
    names, rest, _ = inspect.getargs(code)
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(_OVERWRITES):
            # From Python 3.13 on, one instruction may store a variable and then load or store one.
            targets = instruction.argval
            targets = targets if isinstance(targets, tuple) else (targets,)
            if not {*names, rest}.isdisjoint(targets[: 1 if "LOAD" in instruction.opname else 2]):
                return True
    return False


@lru_cache(256)
def _offsets_of_calls(code: CodeType) -> frozenset[int]:
    """Return where in ``code`` a frame can stand while it calls one of the methods.

    A method's call is the first after its name whose text includes that name, since the calls in
    its arguments begin later. A frame can stand at any instruction that has the call's position.
    """
    calls: set[object] = set()
    names: list[tuple[int, int]] = []
    for instruction in dis.get_instructions(code):
        if (span := instruction.positions) is None:
            continue
        if instruction.opcode in dis.hasname and instruction.argval in _METHODS:
            names.append((span.end_lineno or 0, span.end_col_offset or 0))
        start = span.lineno or 0, span.col_offset or 0
        if instruction.opname in _CALLS and names and start <= names[-1]:
            names.pop()
            calls.add(tuple(span))
    return frozenset(2 * n for n, span in enumerate(code.co_positions()) if span in calls)
