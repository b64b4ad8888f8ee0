"""What one transfer moves and what befalls it. Both ends draw the same plan from its header."""

import enum
import random
from itertools import accumulate
from typing import Any, NamedTuple

from anyrdma.transfer import Pages


class Fate(enum.Enum):
    NONE = "left alone"
    SCOPE = "cancelled by a scope"
    TASK = "cancelled by Task.cancel, or on trio by a scope"
    DECLINE = "declined"


CANCELLATIONS = (Fate.SCOPE, Fate.TASK)


class Side(NamedTuple):
    """One end's part in a plan."""

    fate: Fate
    pinned: bool
    #: The offset and the size of each array or layer, in this end's memory.
    arrays: list[tuple[int, int]]
    #: The indices, if they are pages.
    pages: list[int] | None


class Plan:
    def __init__(self, header: bytes, room: int) -> None:
        self.header = header
        self.dice = dice = random.Random(header)
        #: Where its bytes start in the noise.
        self.start = dice.randrange(room)
        self.shape = dice.choice(["one", "one", "list", "small", "pages"])
        # Half are long enough to be striped. For the rest, each order of magnitude is as likely.
        size = dice.randint(room // 2, room) if dice.random() < 0.5 else int(room ** dice.random())
        self.page_bytes, pages = 0, 0
        if self.shape == "pages":
            layers, self.page_bytes = dice.randint(1, 4), dice.choice([24, 4096, 70_000])
            pages = min(max(size // layers // self.page_bytes, 2), room >> 14)
            sizes = [pages * self.page_bytes] * layers
        elif self.shape == "small":
            sizes = [dice.choice([0, 1, 100, 3000]) for _ in range(dice.randint(1, room >> 14))]
        elif self.shape == "list":
            sizes = [dice.randint(0, size // 3) for _ in range(3)]
        else:
            sizes = [size]
        taken = dice.randint(1, pages) if pages else 0

        def side(*fates: Fate) -> Side:
            starts = accumulate(sizes, initial=dice.randint(0, room - sum(sizes)) % 5000)
            return Side(
                dice.choice([*fates, *[Fate.NONE] * 4]),
                dice.random() < 0.5,
                list(zip(starts, sizes, strict=False)),
                dice.sample(range(pages), taken) if pages else None,
            )

        self.sender = side(*CANCELLATIONS)
        self.reader = side(*CANCELLATIONS, Fate.DECLINE)

    def arrays(self, side: Side, memory: bytearray) -> Any:
        """Return what to pass to ``send`` or ``read_into``."""
        views = [memoryview(memory)[start : start + size] for start, size in side.arrays]
        if side.pages is not None:
            return Pages(views, side.pages, self.page_bytes)
        if self.shape == "small":
            return {f"layer.{number}": view for number, view in enumerate(views)}
        return views[0] if self.shape == "one" else views

    def extents(self, side: Side) -> list[tuple[int, int, int]]:
        """Return where each run of bytes is in this end's memory and in the noise, and its size."""
        runs, page = side.arrays, self.page_bytes
        if side.pages is not None:
            runs = [(start + index * page, page) for start, _ in runs for index in side.pages]
        sources = accumulate((size for _, size in runs), initial=self.start)
        return [(start, source, size) for (start, size), source in zip(runs, sources, strict=False)]

    def __str__(self) -> str:
        size = sum(size for _, _, size in self.extents(self.sender))
        sender, reader = (
            f"{'pinned' if side.pinned else 'unpinned'} and {side.fate.value}"
            for side in (self.sender, self.reader)
        )
        return f"{self.header.decode()} ({self.shape}, {size} bytes; send {sender}; read {reader})"
