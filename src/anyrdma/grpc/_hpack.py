"""Header compression that remembers its results, since most calls repeat the same few blocks.

A block that only refers to the table leaves it unchanged, and so means the same until a block of
another kind comes by.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import hpack

from ._frames import MAX_HEADERS

#: A field that is an index, and nothing more, has the top bit set in its first byte.
_INDEXED = 0x80
_MOST_BLOCKS = 32
_LONGEST_BLOCK = 32


def _is_reusable(block: bytes) -> bool:
    return 0 < len(block) <= _LONGEST_BLOCK and min(block) >= _INDEXED


class Encoder(hpack.Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[tuple[Any, ...], bytes] = {}

    @property
    def header_table_size(self) -> int:
        return super().header_table_size

    @header_table_size.setter
    def header_table_size(self, value: int) -> None:
        self._blocks.clear()
        size = min(value, MAX_HEADERS)  # h2 would let the peer choose up to 4 GiB.
        hpack.Encoder.header_table_size.__set__(self, size)  # type: ignore[attr-defined]

    def encode(self, headers: Any, huffman: bool = True) -> bytes:
        fields = tuple(headers)
        if (block := self._blocks.get(fields)) is None:
            # Huffman coding in Python takes far longer than sending the bytes that it saves.
            block = super().encode(fields, huffman=False)
            if _is_reusable(block) and len(self._blocks) < _MOST_BLOCKS:
                self._blocks[fields] = block
            else:
                self._blocks.clear()
        return block


class Decoder(hpack.Decoder):
    def __init__(self) -> None:
        super().__init__(MAX_HEADERS)
        self._blocks: dict[tuple[bytes, bool], Iterable[hpack.HeaderTuple]] = {}

    def decode(self, data: bytes, raw: bool = False) -> Iterable[hpack.HeaderTuple]:
        if (fields := self._blocks.get((data, raw))) is None:
            fields = tuple(super().decode(data, raw))
            if _is_reusable(data) and len(self._blocks) < _MOST_BLOCKS:
                self._blocks[data, raw] = fields
            else:
                self._blocks.clear()
        return fields
