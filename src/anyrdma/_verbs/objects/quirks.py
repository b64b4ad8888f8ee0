"""Where Soft-RoCE departs from the verbs, and must be worked around."""

import functools

from ..._model.devices import PortState
from .completions import CompletionFlags
from .context import Context

_RXE_VENDOR = 0xFFFFFF


@functools.cache
def is_rxe(context: Context) -> bool:
    return bool(context._raw_device().vendor_id == _RXE_VENDOR)


def settled_port_state(context: Context, port: int) -> PortState:
    # When its interface goes down, rxe flushes queue pairs before it changes the port's state. A
    # query reads that state and only then waits for the kernel's interface lock, so one query
    # is the barrier and the next has the answer.
    if is_rxe(context):
        context.query_port(port, gids=False)
    return context.query_port(port, gids=False).state


def completion_flags(context: Context, raw: int) -> CompletionFlags:
    # rxe reports an invalidation with the kernel's bit, which in user space means a checksum.
    if raw & CompletionFlags.IP_CSUM_OK and is_rxe(context):
        raw ^= CompletionFlags.IP_CSUM_OK | CompletionFlags.WITH_INV
    return CompletionFlags(raw)
