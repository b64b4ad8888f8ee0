"""What can be asked of the ``verbs`` provider without opening it, such as its devices."""

import errno
from contextlib import suppress

from .._model.addresses import Address
from .._model.devices import DeviceInfo
from .._model.provider import Coverage, Provider
from . import discovery
from .objects import library


class VerbsKind:
    name = "verbs"

    def may_block(self) -> bool:
        return discovery.has_subsystem()

    def active_device(self) -> str | None:
        return discovery.active_device()

    def source_on(self, device: str, peer: Address) -> str | None:
        return discovery.source_on(device, peer)

    def is_loaded(self) -> bool:
        return library.is_declared()

    def load(self) -> None:
        from .objects.context import Context

        # Opening the provider meets the same errors, and explains them.
        with suppress(OSError):
            Context.all()

    def device_names(self) -> list[str]:
        return discovery.device_names()

    def coverage(self, address: Address | None) -> Coverage:
        names = discovery.device_names()
        if not names:
            return Coverage(None, "this host has no RDMA device that supports reliable connections")
        if address is None or address.is_wildcard:
            listed = ", ".join(names)
            device = discovery.device_with_address()
            if device is None and address is None:
                device = discovery.device_without_address()
            if device is None:
                return Coverage(
                    None, f"no local address belongs to an RDMA device (the kernel lists {listed})"
                )
            return Coverage(device, f"this host has RDMA devices: {listed}")
        host = address.host
        if (device := discovery.device_for(host)) is None:
            return Coverage(
                None, f"{host} is not on, or routed through, an RDMA device's interface"
            )
        return Coverage(device, f"{host} is on, or routed through, the interface of {device}")

    def open(self) -> Provider:
        # Imported late, so that a program pays only for the provider that it uses.
        from .provider import VerbsProvider

        return VerbsProvider()


def devices() -> list[DeviceInfo]:
    """Describe the RDMA devices that this process can open, sorted by name.

    On a host without any the list is empty, whether or not rdma-core is installed.

    :raises UnsupportedError: if the host has devices and none can be opened. It gives the remedy.
    """
    if not discovery.has_devices():
        return []
    # Imported late, since `import anyrdma` imports this module.
    from .objects.context import Context
    from .objects.failures import no_device

    contexts = Context.all()
    if not contexts:
        raise no_device("devices", errno.ENODEV)
    return [context.info() for context in contexts]
