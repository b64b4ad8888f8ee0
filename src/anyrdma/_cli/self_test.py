"""Connecting this host to itself through each active port, with a stream, a WRITE and a READ."""

import errno
import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from ipaddress import IPv4Address, IPv6Address
from logging.handlers import BufferingHandler
from pathlib import Path

import anyio
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream

import anyrdma
from anyrdma import (
    Access,
    Connection,
    DeviceInfo,
    Fabric,
    LinkLayer,
    PortInfo,
    PortState,
    RdmaAttribute,
    ReadWorkRequest,
    Transport,
    WriteWorkRequest,
)

from .._util.interfaces import local_addresses
from .output import FAILURES, Finding, Status, from_error
from .roles import time_limit

INTERFACES = Path("/sys/class/net")

_Addresses = list[tuple[str, IPv4Address | IPv6Address]]

_IN_A_CONTAINER = "a container needs --network host, or a macvlan or SR-IOV interface on the device"


CHECK = "self-test"

#: Several packets at any MTU, and little enough that a stream takes it before its peer reads.
_SIZE = 32 * 1024
_GENERAL_REMEDY = "see the kernel log, and check the firewall and the MTU"


@dataclass
class SelfTest:
    """One connection to ourselves."""

    #: What it goes through, such as "mlx5_0 port 1".
    subject: str
    provider: str
    timeout: float
    _step: str = "connecting"

    def at_address(self, host: str) -> Finding:
        success = f"a stream, a WRITE and a READ work at {host}"
        return anyio.run(self._run, lambda fabric: self._by_stream(fabric, host), success)

    def out_of_band(self, device: str, port: int) -> Finding:
        success = "a WRITE and a READ work out of band"
        return anyio.run(self._run, lambda fabric: self._by_hand(fabric, device, port), success)

    async def _run(self, work: Callable[[Fabric], Awaitable[None]], success: str) -> Finding:
        # A listener only logs why it turned a peer away, and the peer hears just that it was.
        logger, log = logging.getLogger("anyrdma"), BufferingHandler(capacity=100)
        log.setLevel(logging.ERROR)
        logger.addHandler(log)
        try:
            with time_limit(self.timeout, f"no answer in {self.timeout:g} s"):
                async with anyrdma.open_fabric(self.provider) as fabric:
                    await work(fabric)
                    self._step = "closing"
        # ValueError says that the device allows less than was asked of it.
        except (*FAILURES, anyio.IncompleteRead, ValueError) as error:
            cause = OSError(log.buffer[0].getMessage()) if log.buffer else error
            finding = from_error(CHECK, "error", cause, f"{self.subject}: {self._step} failed: ")
            return replace(finding, remedy=finding.remedy or _GENERAL_REMEDY)
        finally:
            logger.removeHandler(log)
        return Finding(CHECK, "ok", f"{self.subject}: {success}")

    async def _by_stream(self, fabric: Fabric, host: str) -> None:
        listener = await fabric.listen(host, 0)
        client = await fabric.connect(host, listener.extra(SocketAttribute.local_port))
        server = await listener.accept()
        self._step = "the stream"
        for sender, receiver in (client, server), (server, client):
            await sender.send(data := os.urandom(_SIZE))
            _compare(await BufferedByteReceiveStream(receiver).receive_exactly(_SIZE), data)
        await self._write_and_read(
            client.extra(RdmaAttribute.connection), server.extra(RdmaAttribute.connection)
        )

    async def _by_hand(self, fabric: Fabric, device: str, port: int) -> None:
        one = await fabric.prepare_handshake(device, device_port=port)
        other = await fabric.prepare_handshake(device, device_port=port)
        await self._write_and_read(
            await one.handshake(other.endpoint), await other.handshake(one.endpoint)
        )

    async def _write_and_read(self, here: Connection, there: Connection) -> None:
        self._step = "registering memory"
        written, read = os.urandom(_SIZE), os.urandom(_SIZE)
        # Each side sends its first half, into the other's second half.
        near = await here.register(bytearray(written + bytes(_SIZE)))
        rights = Access.REMOTE_READ | Access.REMOTE_WRITE
        far = await there.register(bytearray(read + bytes(_SIZE)), rights)
        self._step = "the WRITE"
        await here.execute(WriteWorkRequest(near.gather(0, _SIZE), far.remote.sub_region(_SIZE)))
        self._step = "the READ"
        await here.execute(ReadWorkRequest(near.scatter(_SIZE, _SIZE), far.remote))
        _compare(near.buffer[_SIZE:].tobytes(), read)
        # On iWARP only the READ that followed it shows that the WRITE has arrived.
        self._step = "the WRITE"
        _compare(far.buffer[_SIZE:].tobytes(), written)


def _compare(arrived: bytes, sent: bytes) -> None:
    if arrived != sent:
        raise OSError(errno.EIO, "the data arrived changed; suspect the driver or the firmware")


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
    test = SelfTest(subject, "verbs", timeout)

    def warning(detail: str, remedy: str, check: str = "addresses") -> Finding:
        return Finding(check, "warning", f"{subject} {detail}", remedy)

    if device.transport is Transport.OTHER:
        yield warning("has no reliable connections", "use the soft provider", CHECK)
    elif (host := _address_of(device, port, addresses)) is not None:
        yield partial(test.at_address, host)
    elif device.transport is Transport.IWARP:
        yield warning("has no IP address here", f"give its interface one; {_IN_A_CONTAINER}")
    elif port.link_layer is not LinkLayer.ETHERNET:
        yield warning(
            "has no IPoIB address, so streams go over TCP and only out-of-band connections use it",
            "modprobe ib_ipoib, give the new interface an IP address, and connect to that address",
        )
        yield partial(test.out_of_band, device.name, port.number)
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
        yield partial(test.out_of_band, device.name, port.number)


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
