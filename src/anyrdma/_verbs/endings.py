"""The errors that the connection manager's failure events stand for."""

import errno
import os

from .._model.addresses import MTUS, Address
from .._model.errors import ConnectionRejectedError, RdmaError
from .objects.connection_manager import CmEvent, CmEventType
from .objects.failures import failed_at

#: The events after which an id is of no more use, if they come in a state where they count.
ENDINGS = frozenset(
    {
        CmEventType.ADDR_ERROR,
        CmEventType.ROUTE_ERROR,
        CmEventType.CONNECT_ERROR,
        CmEventType.UNREACHABLE,
        CmEventType.REJECTED,
        CmEventType.DISCONNECTED,
        CmEventType.DEVICE_REMOVAL,
    }
)

# Reasons for rejection, from the InfiniBand specification.
_INVALID_SERVICE_ID = 8
_CONSUMER_REJECT = 28
# librdmacm gives this, which is no errno, when it cannot act on the peer's reply.
_REPLY_UNUSABLE = -1
# The private data of a rejection. It is text so that it also tells people who use other clients.
_MTU_NOTICE = b"anyrdma: the path MTU is too large; at most %d"


def mtu_notice(mtu: int) -> bytes:
    return _MTU_NOTICE % mtu


def noticed_mtu(event: CmEvent) -> int | None:
    """Return the MTU that the peer asks for, if that is why it rejected the connection."""
    if event.type is not CmEventType.REJECTED:
        return None
    notice = event.private_data.rstrip(b"\0")
    return next((mtu for mtu in MTUS if notice == mtu_notice(mtu)), None)


def mtu_too_large(peer: Address, own: int, most: int) -> RdmaError:
    return RdmaError(
        errno.EMSGSIZE,
        f"rdma_connect: the RoCE MTU is {own} here and {most} at {peer}; give both interfaces the "
        f"same MTU, or connect again, for which this fabric will use {most}",
    )


def refused(peer: Address) -> ConnectionRefusedError:
    return ConnectionRefusedError(
        errno.ECONNREFUSED, f"rdma_connect: nothing listens for RDMA at {peer}"
    )


def silent(call: str, peer: Address) -> TimeoutError:
    return TimeoutError(
        errno.ETIMEDOUT,
        f"{call}: {peer} did not answer; check that it is up and has the same kind of RDMA device",
    )


def gave_up(call: str, peer: Address) -> ConnectionResetError:
    return ConnectionResetError(errno.ECONNRESET, f"{call}: {peer} gave up connecting")


def removed(address: Address) -> RdmaError:
    return RdmaError(errno.ENODEV, f"the RDMA device for {address} was removed")


def explain(event: CmEvent, peer: Address, *, passive: bool) -> OSError | None:
    """Return the error that one of ``ENDINGS`` stands for, or ``None`` for a disconnection."""
    code = -event.status if event.status < 0 else errno.EHOSTUNREACH
    match event.type:
        case CmEventType.DISCONNECTED:
            return None
        case CmEventType.DEVICE_REMOVAL:
            return removed(peer)
        case CmEventType.REJECTED if passive:
            return gave_up("rdma_accept", peer)
        case CmEventType.REJECTED:
            return _rejection(event, peer)
        case CmEventType.CONNECT_ERROR if not passive and event.status == _REPLY_UNUSABLE:
            return ConnectionResetError(
                errno.ECONNRESET,
                f"rdma_connect: {peer} accepted, but the connection could not be completed; "
                f"it may have given up while this event loop was blocked",
            )
        case CmEventType.ADDR_ERROR:
            call = "rdma_resolve_addr"
        case CmEventType.ROUTE_ERROR:
            call = "rdma_resolve_route"
        case _:
            call = "rdma_accept" if passive else "rdma_connect"
    return silent(call, peer) if code == errno.ETIMEDOUT else failed_at(call, peer, code)


def _rejection(event: CmEvent, peer: Address) -> OSError:
    status, data = event.status, event.private_data
    rejected, closed = -errno.ECONNRESET, -errno.ECONNREFUSED
    context = event.id.context
    if context is not None and context._vendor.resets_for_closed_port:
        rejected, closed = closed, rejected
    # Whatever an iWARP driver calls it, only a rejection has private data.
    if status in (_CONSUMER_REJECT, rejected) or (status < 0 and data):
        return ConnectionRejectedError(f"rdma_connect: {peer} rejected the connection", data)
    if status in (_INVALID_SERVICE_ID, closed):
        return refused(peer)
    reason = os.strerror(-status) if status < 0 else f"InfiniBand reject reason {status}"
    return ConnectionRefusedError(
        errno.ECONNREFUSED, f"rdma_connect: {peer} refused the connection ({reason})"
    )
