"""The entry point."""

import errno
from typing import Final

from .._model.addresses import Address
from .._model.errors import UnsupportedError
from .._model.options import DEFAULT_TRAFFIC, Traffic
from .._model.provider import Device, LinkChange, LinkEvent
from .device import SoftDevice
from .direct import SoftDirectLink
from .link import SoftLink
from .listener import SoftListener
from .sockets import system_error


class SoftProvider:
    """iWARP over TCP. With ``crc``, it asks peers for CRC32C; it always agrees when they ask."""

    name: Final = "soft"

    def __init__(self, *, crc: bool = False) -> None:
        try:
            self._device = SoftDevice(crc)
        except OSError as error:
            raise system_error("open", error) from None
        self.channel = self._device.channel

    def open_device(self, name: str | None) -> SoftDevice:
        if name not in (None, self._device.name):
            raise UnsupportedError(
                errno.ENODEV, f"the soft provider has no device {name!r}; its only one is 'soft'"
            )
        return self._device

    def resolve(
        self,
        address: Address,
        source: str | None = None,
        traffic: Traffic = DEFAULT_TRAFFIC,
    ) -> SoftLink:
        link = SoftLink(self._device, address, source)
        self.channel.report(LinkEvent(LinkChange.RESOLVED, link))
        return link

    def open_direct(
        self, device: Device, host: str | None, port: int | None, gid_index: int | None, psn: int
    ) -> SoftDirectLink:
        if port not in (None, 1):
            raise ValueError(f"device_port is {port}, and soft has only port 1")
        if gid_index not in (None, 0):
            raise ValueError(f"gid_index is {gid_index}, and soft has only 0; pass address instead")
        return SoftDirectLink(self._device, host or "127.0.0.1", psn)

    def listen(
        self, address: Address, backlog: int, traffic: Traffic = DEFAULT_TRAFFIC
    ) -> SoftListener:
        return SoftListener(self._device, address, backlog)

    def close(self) -> None:
        self._device.close()
