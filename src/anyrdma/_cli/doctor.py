"""``anyrdma doctor``, and what it looks at.

The files are read here, and not through rdma-core, because it is often the part that is broken.
"""

from __future__ import annotations

import ctypes
import dataclasses
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import anyio
import click

import anyrdma

from .._util.budget import may_exceed_lock_limit
from .output import Finding, Status, from_error, print_json
from .parameters import Address, AddressType, format_size, json_option, provider_option
from .roles import EVERY_HOST, timeout_option
from .self_test import SelfTest, try_ports

SYSFS = Path("/sys/class/infiniband")
#: The nodes that the kernel offers, whether or not they are in ``NODES``.
OFFERED_NODES = Path("/sys/class/infiniband_verbs")
NODES = Path("/dev/infiniband")
#: Docker, Podman and Kubernetes each leave one of these in a container.
CONTAINER_MARKS = [
    Path("/.dockerenv"),
    Path("/run/.containerenv"),
    Path("/run/secrets/kubernetes.io"),
]
PLUG_INS = Path("/etc/libibverbs.d")
LIBRARIES = {"libibverbs.so.1": "libibverbs1", "librdmacm.so.1": "librdmacm1"}

_ENOUGH_LOCKED_MEMORY = 64 * 2**20
#: What a new or quiet stream pins, with its queues, by the arithmetic of mlx5's driver.
_STREAM_MEMORY = 224 * 2**10
_PASS_THE_NODES = (
    f"give Docker --device {NODES}, or have the pod ask for an RDMA device plugin's resource"
)


_COLOURS = {"ok": "green", "note": "blue", "warning": "yellow", "error": "red"}


def examine(host: str | None, provider: str, timeout: float) -> Iterator[Finding]:
    names = sorted(path.name for path in SYSFS.glob("*"))
    # Lacking something that only verbs needs is no error if that provider will not be used.
    needed = provider == "verbs" or (provider == "auto" and bool(names))
    lack: Status = "error" if needed else "note"

    yield _build()
    yield from _libraries(lack)
    yield _plug_ins(needed)
    if names:
        yield _nodes(lack)
    devices: list[anyrdma.DeviceInfo] = []
    try:
        devices = anyrdma.devices()
    except OSError as error:
        yield from_error("devices", lack, error)
    else:
        yield from _devices(names, devices, lack)
    yield from _ports(devices, lack)
    yield _locked_memory(needed)
    if needed:
        yield from try_ports(devices, lack, timeout)
    else:
        yield SelfTest("soft", "soft", timeout).at_address("127.0.0.1")
    yield _provider(host, provider, devices)


def _build() -> Finding:
    if anyrdma.COMPILED:
        return Finding("build", "ok", "compiled")
    return Finding(
        "build",
        "note",
        "not compiled, so each message costs more",
        "install a C compiler and Python's headers, and then anyrdma again, without -e",
    )


def _libraries(lack: Status) -> Iterator[Finding]:
    for library, package in LIBRARIES.items():
        try:
            ctypes.CDLL(library)
        except OSError as error:
            remedy = f"apt install {package}, or dnf install {library.partition('.')[0]}"
            yield Finding("libraries", lack, str(error), remedy)
        else:
            yield Finding("libraries", "ok", f"{library} loads")


def _plug_ins(needed: bool) -> Finding:
    if drivers := sorted(path.stem for path in PLUG_INS.glob("*.driver")):
        return Finding("plug-ins", "ok", ", ".join(drivers))
    # Never an error by itself: a build of rdma-core may keep them elsewhere.
    return Finding(
        "plug-ins",
        "warning" if needed else "note",
        f"{PLUG_INS} names no driver",
        "apt install ibverbs-providers, or install the vendor's package",
    )


def _nodes(lack: Status) -> Finding:
    manager, verbs = NODES / "rdma_cm", sorted(NODES.glob("uverbs*"))
    if not verbs and any(OFFERED_NODES.glob("uverbs*")):
        detail = f"the host has devices, but this container or sandbox has none in {NODES}"
        return Finding("device nodes", lack, detail, _PASS_THE_NODES)
    if not (verbs and manager.exists()):
        return Finding(
            "device nodes",
            lack,
            f"{NODES} lacks {'rdma_cm' if verbs else 'uverbs*'}",
            f"modprobe -a ib_uverbs rdma_ucm, and pass {NODES} into any container",
        )
    nodes = [manager, *verbs]
    if forbidden := [str(node) for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
        return Finding(
            "device nodes",
            lack,
            f"this user may not open {', '.join(forbidden)}",
            "grant read and write access; rdma-core's udev rules give it to everyone",
        )
    return Finding("device nodes", "ok", f"may open {', '.join(node.name for node in nodes)}")


def _devices(
    names: list[str], devices: list[anyrdma.DeviceInfo], lack: Status
) -> Iterator[Finding]:
    if devices:
        listed = ", ".join(f"{device.name} ({device.transport.value})" for device in devices)
        yield Finding("devices", "ok", listed)
    elif not names and any(map(os.path.exists, CONTAINER_MARKS)):
        remedy = f"if `rdma link` on the host lists one, {_PASS_THE_NODES}"
        yield Finding("devices", lack, "this container has no RDMA device", remedy)
    elif not names:
        yield Finding(
            "devices",
            lack,
            "this host has no RDMA device",
            "load the adapter's driver, or add a software device: "
            "rdma link add rxe0 type rxe netdev INTERFACE",
        )
    if unopened := sorted(set(names) - {device.name for device in devices}):
        yield Finding(
            "devices",
            "warning" if devices else lack,
            f"the kernel has {', '.join(unopened)}, which libibverbs cannot open",
            "install the driver's plug-in, and pass the device's node into any container",
        )


def _is_up(device: anyrdma.DeviceInfo) -> bool:
    return any(port.state is anyrdma.PortState.ACTIVE for port in device.ports)


def _ports(devices: list[anyrdma.DeviceInfo], lack: Status) -> Iterator[Finding]:
    # A spare port without a cable is common.
    inactive: Status = "warning" if any(map(_is_up, devices)) else lack
    for device in devices:
        for port in device.ports:
            detail = f"{device.name} port {port.number} is {port.state.name}"
            if port.state is anyrdma.PortState.ACTIVE:
                yield Finding("ports", "ok", f"{detail}, MTU {port.mtu}")
            elif port.link_layer is anyrdma.LinkLayer.ETHERNET:
                name = next((gid.interface for gid in port.gids if gid.interface), "INTERFACE")
                yield Finding("ports", inactive, detail, f"check the cable; ip link set {name} up")
            elif port.state is anyrdma.PortState.DOWN:
                yield Finding("ports", inactive, detail, "check the cable and the switch")
            else:
                yield Finding("ports", inactive, detail, "start a subnet manager, such as opensm")


def _locked_memory(needed: bool) -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding("locked memory", "ok", "unlimited")
    detail = f"the limit is {format_size(limit)}"
    if may_exceed_lock_limit():
        return Finding("locked memory", "ok", f"{detail}, which CAP_IPC_LOCK lifts")
    detail += f", enough for about {limit // _STREAM_MEMORY} quiet streams in a process"
    if limit >= _ENOUGH_LOCKED_MEMORY:
        return Finding("locked memory", "ok", detail)
    return Finding(
        "locked memory",
        "warning" if needed else "note",
        f"{detail}, and all memory registered with a device counts against it",
        "raise it with ulimit -l, systemd's LimitMEMLOCK= or Docker's --ulimit memlock=-1",
    )


def _provider(host: str | None, provider: str, devices: list[anyrdma.DeviceInfo]) -> Finding:
    try:
        choice = anyio.run(anyrdma.choose_provider, host or EVERY_HOST, provider)
    except OSError as error:
        return from_error("provider", "error", error)
    place = f" on {choice.device}" if choice.device and choice.provider == "verbs" else ""
    detail = f"{choice.provider}{place}: {choice.reason}"
    if choice.provider == "verbs":
        candidates = [device for device in devices if choice.device in (None, device.name)]
        if not any(map(_is_up, candidates)):
            remedy = "that cannot work yet; mend what is listed above, or use the soft provider"
            return Finding("provider", "error", detail, remedy)
    return Finding("provider", "ok", detail)


@click.command()
@click.argument("address", type=AddressType(default_port=0), required=False)
@timeout_option("10", help="How long the test of one port may take.")
@provider_option
@json_option
@click.pass_context
def doctor(
    ctx: click.Context, address: Address | None, timeout: float, provider: str, as_json: bool
) -> None:
    """Check this host's RDMA set-up, and say how to mend it.

    The host connects to itself through each active port, and checks a stream, a WRITE and a READ.
    With ADDRESS, also say which provider would be used for it. Nothing is sent there.
    The exit code is 1 if any check finds an error.
    """
    host = address.host if address else ""
    findings = []
    for finding in examine(host or None, provider, timeout):
        findings.append(finding)
        if not as_json:
            status = click.style(f"{finding.status:9}", fg=_COLOURS[finding.status])
            click.echo(f"{status}{finding.check:15}{finding.detail}")
            if finding.remedy:
                click.echo(f"{'':24}remedy: {finding.remedy}")
    healthy = all(finding.status != "error" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "checks": [dataclasses.asdict(each) for each in findings]})
    ctx.exit(0 if healthy else 1)
