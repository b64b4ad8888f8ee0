"""The path to a peer, as ``struct ibv_ah_attr``, checked against the local port."""

import errno
import ipaddress
from typing import Any

from ..._model.devices import LinkLayer, PortInfo
from ..._util.fields import unsigned
from .context import Context
from .paths import needs_global_route

#: Enough to cross routers. The usual examples' 1 confines RoCE v2 to one subnet.
HOP_LIMIT = 64

_UNREACHABLE = (errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENXIO, errno.ENODEV)


def build(
    context: Context,
    port: PortInfo,
    *,
    lid: int,
    gid: bytes,
    gid_index: int | None,
    hop_limit: int,
    service_level: int,
    traffic_class: int,
) -> dict[str, Any]:
    """Return the members. Without ``gid_index`` the route is by LID."""
    where = f"{context.name} port {port.number}"
    members: dict[str, Any] = {
        "dlid": unsigned("lid", lid, 16),
        "sl": unsigned("service_level", service_level, 4),
        "port_num": port.number,
    }
    if gid_index is None:
        if port.link_layer is LinkLayer.ETHERNET:
            raise ValueError(f"gid_index is needed on {where}, since RoCE cannot route by LID")
        if needs_global_route(context, port.number):
            raise ValueError(
                f"gid_index is needed on {where}, which takes only global routes, as virtual "
                f"functions do; it is usually 0, and the peer must pass one too"
            )
        if not lid:
            raise ValueError("the peer's lid is 0; pass gid_index to route by GID instead")
        return members
    source = next((entry for entry in port.gids if entry.index == gid_index), None)
    if source is None:
        known = ", ".join(str(entry.index) for entry in port.gids) or "none"
        raise ValueError(f"gid_index {gid_index} is not in use on {where}, which has {known}")
    if len(gid) != 16:
        raise ValueError(f"the peer's gid must have 16 bytes, not {len(gid)}")
    if not any(gid):
        raise ValueError("the peer's gid is all zeros; it must send the GID of its port")
    if port.link_layer is LinkLayer.ETHERNET and _is_ipv4(gid) != _is_ipv4(source.gid):
        raise ValueError(
            f"gid_index {gid_index} of {where} is {_text(source.gid)}, and the peer's gid is "
            f"{_text(gid)}; both must be IPv4, or both IPv6"
        )
    members["is_global"] = 1
    members["grh"] = {
        "dgid": memoryview(gid).cast("Q").tolist(),
        "sgid_index": unsigned("gid_index", gid_index, 8),
        "hop_limit": unsigned("hop_limit", hop_limit, 8),
        "traffic_class": unsigned("traffic_class", traffic_class, 8),
    }
    return members


def diagnose(code: int, lid: int, gid: bytes, gid_index: int | None) -> str | None:
    """Say what an errno means, once everything that can be checked here has been."""
    if code not in (errno.EINVAL, errno.ENODATA, *_UNREACHABLE):
        return None
    if gid_index is None:
        return f"the device refused the peer's lid {lid}; check that the subnet manager runs"
    return (
        f"the peer's gid {_text(gid)} cannot be reached from gid_index {gid_index}; "
        f"choose an index on the peer's network, and check the route"
    )


def _is_ipv4(gid: bytes) -> bool:
    return ipaddress.IPv6Address(gid).ipv4_mapped is not None


def _text(gid: bytes) -> str:
    address = ipaddress.IPv6Address(gid)
    return str(address.ipv4_mapped or address)
