"""Where Soft-RoCE departs from the verbs, and must be worked around."""

import functools

from .completions import CompletionFlags
from .context import Context

_RXE_VENDOR = 0xFFFFFF


@functools.cache
def is_rxe(context: Context) -> bool:
    return bool(context._raw_device().vendor_id == _RXE_VENDOR)


def completion_flags(context: Context, raw: int) -> CompletionFlags:
    # rxe reports an invalidation with the kernel's bit, which in user space means a checksum.
    if raw & CompletionFlags.IP_CSUM_OK and is_rxe(context):
        raw ^= CompletionFlags.IP_CSUM_OK | CompletionFlags.WITH_INV
    return CompletionFlags(raw)
