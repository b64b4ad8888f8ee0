"""Listing the host's devices."""

import errno

from .._model.devices import DeviceInfo
from . import discovery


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
