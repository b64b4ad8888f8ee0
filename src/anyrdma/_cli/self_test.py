"""Finding out how each active port can reach itself, and trying that."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

import anyio

import anyrdma
from anyrdma import DeviceInfo, LinkLayer, PortInfo, PortState, Transport

from .._util.interfaces import local_addresses
from .findings import Finding, Status
from .trial import CHECK, Trial

INTERFACES = Path("/sys/class/net")

_Addresses = list[tuple[str, IPv4Address | IPv6Address]]

_IN_A_CONTAINER = "a container needs --network host, or a macvlan or SR-IOV interface on the device"


def try_ports(devices: list[DeviceInfo], lack: Status, timeout: float) -> Iterator[Finding]:
    """Test every active port. That none can be tested counts as ``lack``."""
    addresses = local_addresses()
    steps = [
        step
        for device in devices
        for port in device.ports
        if port.state is PortState.ACTIVE
        for step in _plan(device, port, addresses, timeout)
    ]
    any_tested = any(map(callable, steps))
    for step in steps:
        if callable(step):
            yield step()
        else:
            yield step if any_tested else replace(step, status=lack)


def _plan(
    device: DeviceInfo, port: PortInfo, addresses: _Addresses, timeout: float
) -> Iterator[Finding | Callable[[], Finding]]:
    """Yield what keeps a port from a full test, and the test that it can have."""
    subject = f"{device.name} port {port.number}"
    trial = Trial(subject, "verbs", timeout)

    def warning(detail: str, remedy: str, check: str = "addresses") -> Finding:
        return Finding(check, "warning", f"{subject} {detail}", remedy)

    if device.transport is Transport.OTHER:
        yield warning("has no reliable connections", "use the soft provider", CHECK)
    elif (host := _address_of(device, port, addresses)) is not None:
        yield partial(trial.at_address, host)
    elif device.transport is Transport.IWARP:
        yield warning("has no IP address here", f"give its interface one; {_IN_A_CONTAINER}")
    elif port.link_layer is not LinkLayer.ETHERNET:
        yield warning(
            "has no IPoIB address, so streams go over TCP and only out-of-band connections use it",
            "modprobe ib_ipoib, give the new interface an IP address, and connect to that address",
        )
        yield partial(trial.out_of_band, device.name, port.number)
    elif not port.gids:
        yield warning(
            "has no GID, so RoCE is turned off",
            "turn it on; for mlx5, set enable_roce with `devlink dev param` and reload the device",
        )
    elif _is_elsewhere(port, addresses):
        yield warning("has its interface in another network namespace", _IN_A_CONTAINER)
    else:
        yield warning(
            "has no routable IP address, which streams need",
            f"ip address add ADDRESS/PREFIX dev {port.gids[0].interface or 'INTERFACE'}",
        )
        yield partial(trial.out_of_band, device.name, port.number)


def _address_of(device: DeviceInfo, port: PortInfo, addresses: _Addresses) -> str | None:
    """Return a local address that this port serves."""
    on_roce = port.link_layer is LinkLayer.ETHERNET and device.transport is not Transport.IWARP
    for interface, address in addresses:
        if address.version == 6 and address.is_link_local:
            continue
        if on_roce:
            serves = any((gid.interface, gid.address) == (interface, address) for gid in port.gids)
        else:
            serves = (len(device.ports) == 1 or _port_of(interface) == port.number) and (
                anyio.run(anyrdma.choose_provider, address, "auto").device == device.name
            )
        if serves:
            return str(address)
    return None


def _port_of(interface: str) -> int | None:
    try:
        return int((INTERFACES / interface / "dev_port").read_text()) + 1
    except OSError:
        return None


def _is_elsewhere(port: PortInfo, addresses: _Addresses) -> bool:
    """Say whether a RoCE port's GIDs belong to interfaces that this process cannot use."""
    if any((gid.interface, gid.address) in addresses for gid in port.gids):
        return False
    # An interface without any address still has a link-local GID. A name proves little, since a
    # container's interface is often named like the host's.
    routable = any(gid.address and not gid.address.is_link_local for gid in port.gids)
    name = port.gids[0].interface
    return routable or not (name and (INTERFACES / name).exists())
