"""The verbs themselves: typed, synchronous objects over libibverbs and librdmacm.

Children keep their parents alive, so objects can be closed in any order, and twice. Nothing is
closed by the garbage collector. rdma-core is loaded when the first object is made.
"""

from .._verbs.objects.address_handle import AddressHandle, Destination
from .._verbs.objects.async_events import AsyncEvent, AsyncEventChannel, AsyncEventType
from .._verbs.objects.completion_queue import CompletionChannel, CompletionQueue
from .._verbs.objects.completions import Completion, CompletionFlags, Opcode
from .._verbs.objects.connection_manager import CmChannel, CmEvent, CmEventType, CmId
from .._verbs.objects.context import Context
from .._verbs.objects.memory_window import MemoryWindow
from .._verbs.objects.protection_domain import MemoryRegion, ProtectionDomain, Span
from .._verbs.objects.queue_pair import QueuePair, SendBatch
from .._verbs.objects.queue_states import QueuePairAttributes, QueuePairState, QueuePairType
from .._verbs.objects.receiving import SharedReceiveQueue
from ._awaitable import AsyncCompletionQueue

__all__ = [
    "AddressHandle",
    "AsyncCompletionQueue",
    "AsyncEvent",
    "AsyncEventChannel",
    "AsyncEventType",
    "CmChannel",
    "CmEvent",
    "CmEventType",
    "CmId",
    "Completion",
    "CompletionChannel",
    "CompletionFlags",
    "CompletionQueue",
    "Context",
    "Destination",
    "MemoryRegion",
    "MemoryWindow",
    "Opcode",
    "ProtectionDomain",
    "QueuePair",
    "QueuePairAttributes",
    "QueuePairState",
    "QueuePairType",
    "SendBatch",
    "SharedReceiveQueue",
    "Span",
]
