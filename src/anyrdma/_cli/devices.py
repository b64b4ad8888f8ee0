"""``anyrdma devices``."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import click
from rich.text import Text

import anyrdma

from .._util import topology
from .output import print_json, print_table
from .parameters import json_option

_HEADINGS = ("DEVICE", "PORT", "STATE", "RATE", "INDEX", "GID", "IP", "TYPE", "INTERFACE")


@click.command()
@json_option
def devices(as_json: bool) -> None:
    """List RDMA devices, their ports, GID tables and nearest GPUs."""
    found = anyrdma.devices()
    places = _places(found)
    if as_json:
        print_json([_device_json(device) | places[device.name]._asdict() for device in found])
    elif found:
        rows = ([*row, *places[device.name].cells()] for device in found for row in _rows(device))
        print_table([*_HEADINGS, "NUMA", "GPUS"], rows)
    else:
        click.echo("No RDMA devices. The soft provider needs none; see `anyrdma doctor`.", err=True)


class _Place(NamedTuple):
    numa_node: int | None
    nearest_gpus: list[str]

    def cells(self) -> list[str]:
        node = "-" if self.numa_node is None else str(self.numa_node)
        return [node, ",".join(self.nearest_gpus) or "-"]


def _places(found: list[anyrdma.DeviceInfo]) -> dict[str, _Place]:
    """Give each device its node, and the GPUs whose memory a transfer would prefer it for."""
    locations = {device.name: topology.locate_nic(device.name) for device in found}
    places = {name: _Place(location.node, []) for name, location in locations.items()}
    active = [
        device.name
        for device in found
        if any(port.state is anyrdma.PortState.ACTIVE for port in device.ports)
    ]
    for gpu in topology.gpus():
        nics = [locations[name] for name in active]
        distances = topology.distances_from_gpu(topology.locate_gpu(gpu), nics)
        for name, distance in zip(active, distances, strict=True):
            if not distance:
                places[name].nearest_gpus.append(gpu)
    return places


def _rows(device: anyrdma.DeviceInfo) -> Iterator[list[str | Text]]:
    for port in device.ports:
        colour = "green" if port.state is anyrdma.PortState.ACTIVE else "red"
        rate = f"{port.rate:g} Gb/s" if port.rate else "-"
        start: list[str | Text] = [
            device.name,
            str(port.number),
            Text(port.state.name, colour),
            rate,
        ]
        if not port.gids:
            yield [*start, "-", "-", "-", device.transport.value, "-"]
        for entry in port.gids:
            # The kernel gives iWARP's GIDs, which are MAC addresses, the type of InfiniBand's.
            kind = device.transport if entry.type is anyrdma.GidType.IB else entry.type
            address, interface = str(entry.address or "-"), entry.interface or "-"
            yield [*start, str(entry.index), entry.gid.hex(":", 2), address, kind.value, interface]


def _device_json(device: anyrdma.DeviceInfo) -> dict[str, object]:
    return {
        "name": device.name,
        "transport": device.transport.value,
        # Text, because many JSON readers keep only 53 bits of a number.
        "guid": device.guid.to_bytes(8).hex(":", 2),
        "firmware": device.firmware,
        "vendor_id": device.vendor_id,
        "part_id": device.part_id,
        "capabilities": [capability.name for capability in device.capabilities],
        "limits": dataclasses.asdict(device.limits),
        "ports": [_port_json(port) for port in device.ports],
    }


def _port_json(port: anyrdma.PortInfo) -> dict[str, object]:
    return dataclasses.asdict(port) | {
        "state": port.state.name,
        "link_layer": port.link_layer.value,
        "gids": [
            {
                "index": entry.index,
                "gid": entry.gid.hex(":", 2),
                "type": entry.type.value,
                "address": entry.address and str(entry.address),
                "interface": entry.interface,
            }
            for entry in port.gids
        ],
    }
