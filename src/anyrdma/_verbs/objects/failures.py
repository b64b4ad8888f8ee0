"""Turning an errno into an error that names the call, the cause and the remedy."""

import errno
import os
import resource
from collections.abc import Iterable
from pathlib import Path

from ..._model.addresses import Address
from ..._model.errors import RdmaError, UnsupportedError, shortage_remedy
from .. import discovery

DEVICE_NODES = Path("/dev/infiniband")

_REMEDIES = {
    errno.EADDRINUSE: "choose another port, or stop the program that has this one",
    errno.EADDRNOTAVAIL: "use an address of an RDMA device's interface (see `rdma link`)",
    errno.ENODEV: "use an address on an RDMA device's network (see `rdma link`)",
    errno.EIO: "the device may have been removed; see the kernel log",
    errno.ENETUNREACH: "check the address and the routing table",
    errno.EHOSTUNREACH: "check that the peer is up, and on an RDMA device's network",
}


def failed(call: str, code: int, remedy: str | None = None) -> RdmaError:
    """Explain an errno. Zero means that a constructor failed and left errno alone."""
    remedy = shortage_remedy(code) or remedy or _REMEDIES.get(code)
    reason = os.strerror(code) if code else "the driver refused, and gave no reason"
    message = f"{call}: {reason}" + (f"; {remedy}" if remedy else "")
    lacking = code in (errno.EOPNOTSUPP, errno.ENOSYS, errno.ENODEV)
    return (UnsupportedError if lacking else RdmaError)(code or errno.EINVAL, message)


def failed_at(call: str, address: Address, code: int) -> RdmaError:
    """Explain the failure of a call that concerns an address."""
    call = f"{call} for {address}"
    # librdmacm also says ENODEV when a device exists and this user may not open it.
    shut_out = code == errno.ENODEV and _forbidden(DEVICE_NODES.glob("uverbs*"))
    if shut_out and (name := discovery.device_for(address.host)):
        return no_device(call, code, name)
    return failed(call, code)


def _forbidden(nodes: Iterable[Path]) -> list[Path]:
    return [node for node in nodes if not os.access(node, os.R_OK | os.W_OK)]


def pinning_failed(call: str, code: int, remedy: str | None = None) -> RdmaError:
    """Explain the failure of a call that locks memory, as registrations and queues do."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if code in (0, errno.ENOMEM, errno.EPERM) and limit != resource.RLIM_INFINITY:
        advice = (
            f"the locked-memory limit (RLIMIT_MEMLOCK) is {limit // 1024} KiB; raise it with "
            f"`ulimit -l`, systemd's LimitMEMLOCK= or Docker's --ulimit memlock=-1, "
            f"or register less"
        )
        # Without a reason, the limit is only one of the suspects.
        remedy = f"{remedy}; also, {advice}" if remedy and not code else advice
    return failed(call, code, remedy)


def post_failed(call: str, code: int, last_errno: int) -> RdmaError:
    # siw returns negative errnos, or -1 and sets errno when its doorbell fails.
    code = (last_errno or errno.EIO) if code == -1 else abs(code)
    remedy = {
        errno.ENOMEM: "the queue is full; reap completions first",
        errno.EINVAL: "the connection is not established, or the device lacks this operation",
        errno.EACCES: "the process changed its user after opening the device; do that first",
    }.get(code)
    return failed(call, code, remedy)


def no_device(call: str, code: int, name: str | None = None) -> RdmaError:
    """Work out why rdma-core finds no usable device, or not the named one."""
    if code in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        return failed(call, code)
    names = discovery.device_names()
    nodes = [DEVICE_NODES / "rdma_cm", *DEVICE_NODES.glob("uverbs*")]
    forbidden = _forbidden(nodes)
    if not names:
        code = errno.ENODEV
        reason = (
            "this host has no RDMA device with reliable connections (EFA and usNIC have none); "
            'load the driver, add one with `rdma link add`, or use provider="soft"'
        )
    elif name is not None and name not in names:
        code = errno.ENODEV
        reason = f"no device with reliable connections is named {name!r}; try {', '.join(names)}"
    elif len(nodes) == 1 or not nodes[0].exists():
        code = errno.ENOENT
        reason = (
            f"{DEVICE_NODES} lacks rdma_cm or uverbs*; run `modprobe -a ib_uverbs rdma_ucm`, "
            f"and pass that folder into any container"
        )
    elif forbidden:
        code = errno.EACCES
        reason = f"this user may not open {forbidden[0]}; grant read and write access to it"
    else:
        reason = (
            f"libibverbs cannot open {name or ', '.join(names)} ({os.strerror(code)}); usually "
            f"the driver's plug-in is missing, so install ibverbs-providers or the vendor's package"
        )
    return UnsupportedError(code, f"{call}: {reason}")
