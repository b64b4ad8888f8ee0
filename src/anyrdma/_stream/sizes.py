"""How many buffers a stream has, how small they start, and how far they may grow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from .._model.options import KIB, Options
from .._model.provider import Device
from .wire import HEADER_SIZE, LEAST_SLOTS, Greeting

PAGE: Final = 4096
#: Data starts this far into a buffer, just after its header, since aligned copies are quicker.
DATA_OFFSET: Final = 64

#: A stream starts with two send buffers, so that one can be filled while the other is sent.
FIRST_SEND_BUFFERS: Final = 2
#: Once grown it has up to this many: more than there are slots, so that a sender waits for its
#: peer's credit, and need not be woken by its own completions too.
GROWN_SEND_BUFFERS: Final = 11
#: The stream's reservations in the send queue.
MESSAGE_DEPTH: Final = 64
KEEPALIVE_DEPTH: Final = 1

SLOTS: Final = 10
#: Memory that is not pinned costs nothing until it is used, so there the slots start larger.
_FIRST_PINNED_SLOT: Final = PAGE
_FIRST_UNPINNED_SLOT: Final = 4 * PAGE
_FIRST_SEND_BUFFER: Final = 2 * PAGE
#: Registering a larger buffer would hold up the event loop for milliseconds.
_LARGEST_BUFFER: Final = 4096 * KIB


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    slots: int
    #: The memory that each of the first buffers takes. A send buffer of 0 means that none is used.
    first_slot: int
    first_send_buffer: int
    #: A grown buffer takes at most ``2 ** largest_scale`` bytes of data.
    largest_scale: int

    @property
    def first_memory(self) -> int:
        return self.slots * self.first_slot + FIRST_SEND_BUFFERS * self.first_send_buffer

    @property
    def slot_size(self) -> int:
        """The longest message that one of the first slots takes."""
        return self.first_slot - DATA_OFFSET + HEADER_SIZE

    def greeting(self, options: Options) -> Greeting:
        return Greeting(self.slots, self.slot_size, options.stream_window)


def grown_memory(scale: int) -> int:
    """Return the memory that a buffer for ``2 ** scale`` bytes of data takes."""
    return (1 << scale) + PAGE


def queue_depths(options: Options) -> tuple[int, int]:
    """Return the send and receive depth of a stream's queue pair."""
    return options.send_depth + MESSAGE_DEPTH + KEEPALIVE_DEPTH, SLOTS


def choose_sizes(options: Options, device: Device, *, send_buffers: bool) -> Sizes:
    slots, cap = SLOTS, options.stream_buffer_size
    slot = _FIRST_PINNED_SLOT if device.pins_memory else _FIRST_UNPINNED_SLOT
    send_buffer = _FIRST_SEND_BUFFER if send_buffers else 0
    # A whole window of full messages can wait in the slots, and so is copied only once.
    largest = -(-options.stream_window // (slots - LEAST_SLOTS))
    scale = (min(largest, _LARGEST_BUFFER) - 1).bit_length()
    while (1 << scale) + HEADER_SIZE > device.limits.message_size:
        scale -= 1
    if cap is not None:
        # The device pins whole pages.
        spare = cap - cap % PAGE - FIRST_SEND_BUFFERS * send_buffer
        slot = min(slot, spare // slots // DATA_OFFSET * DATA_OFFSET)
        spare -= -(-slots * slot // PAGE) * PAGE
        growing = slots + (GROWN_SEND_BUFFERS if send_buffers else 0)
        while scale and growing * grown_memory(scale) > spare:
            scale -= 1
    return Sizes(slots=slots, first_slot=slot, first_send_buffer=send_buffer, largest_scale=scale)
