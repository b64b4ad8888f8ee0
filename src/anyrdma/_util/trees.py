"""Nested mappings and sequences, with arrays and plain values in them.

A *tree* is such a structure, made of dicts, lists and tuples, with ``...`` in each array's place.
The arrays are numbered in the order in which a walk meets them. A *path* is the keys that lead to a
part. A part that has no array in it is a *value*, and is handled as a whole.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Final, TypeAlias

Path: TypeAlias = tuple[Any, ...]

DEEPEST: Final = 32
_MOST_COLLISIONS = 64
SCALARS: Final = (bool, int, float, complex, str, type(None))


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def parts_of(tree: Any) -> tuple[list[Path], dict[Path, Any]]:
    """Return the path of each array, and the values by theirs. The root is never a value."""
    arrays: list[Path] = []
    values: dict[Path, Any] = {}
    for path, node in _leaves(tree):
        if node is ...:
            arrays.append(path)
        else:
            values[path] = node
    return arrays, values


def _leaves(tree: Any) -> list[tuple[Path, Any]]:
    leaves = []

    def walk(node: Any, path: Path) -> None:
        if node is ... or (path and not _has_array(node)):
            leaves.append((path, node))
        else:
            for key, child in _children(node):
                walk(child, (*path, key))

    walk(tree, ())
    return leaves


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, dict):
        return iter(node.items())
    return enumerate(node if isinstance(node, list | tuple) else ())


def _has_array(node: Any) -> bool:
    return node is ... or any(_has_array(child) for _, child in _children(node))


def fill(tree: Any, arrays: Iterator[Any]) -> Any:
    """Return a copy of ``tree``, with the next of ``arrays`` in each array's place."""
    if tree is ...:
        return next(arrays)
    if isinstance(tree, dict):
        return {key: fill(child, arrays) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)([fill(child, arrays) for child in tree])
    return tree


def encode(tree: Any) -> bytes:
    """Return JSON, in which each part but a scalar is a list that starts with its kind."""

    def tag(node: Any) -> Any:
        if isinstance(node, dict):
            return ["dict", *[tag(each) for item in node.items() for each in item]]
        if isinstance(node, list | tuple):
            return [type(node).__name__, *map(tag, node)]
        if isinstance(node, complex):
            return ["complex", node.real, node.imag]
        return [] if node is ... else node

    return json.dumps(tag(tree), separators=(",", ":")).encode()


def decode(data: bytes, count: int) -> Any:
    """Return the tree of ``count`` arrays that a peer has encoded.

    :raises ValueError: if it is anything else
    """
    found, has_only_names = 0, True

    def untag(node: Any, depth: int) -> Any:
        nonlocal found, has_only_names
        if type(node) is not list:
            if type(node) is dict or not depth:
                raise ValueError("it has a part of no known kind")
            return node
        if not node and depth:
            found += 1
            return ...
        kind, *items = node
        if kind == "complex" and depth:
            return complex(*map(float, items))
        if depth >= DEEPEST:
            raise ValueError("it is nested too deeply")
        items = [untag(each, depth + 1) for each in items]
        if kind != "dict":
            return {"list": list, "tuple": tuple}[kind](items)
        if not set(map(type, keys := items[::2])) <= {str}:
            has_only_names = False
            _check_hashes(keys)
        mapping = dict(zip(keys, items[1::2], strict=True))
        if 2 * len(mapping) != len(items) or _has_array(list(mapping)):
            raise ValueError("a key comes twice, or is an array")
        return mapping

    try:
        tree = untag(json.loads(data), 0)
    except (TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(f"its structure is malformed: {error!r:.80}") from None
    if found != count:
        raise ValueError(f"its structure has {found} arrays, and it describes {count}")
    if not has_only_names:
        _check_hashes(path for path, _ in _leaves(tree))
    return tree


def _check_hashes(keys: Iterable[Any]) -> None:
    """Only strings have random hashes. Other keys could be chosen to make a dict take hours."""
    if max(Counter(map(hash, keys)).values(), default=0) > _MOST_COLLISIONS:
        raise ValueError(f"over {_MOST_COLLISIONS} of its keys or paths have the same hash")
