"""Typed attributes, for ``extra()``."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from anyio import TypedAttributeSet, typed_attribute
from anyio.abc import SocketAttribute

from .._model.addresses import Address

if TYPE_CHECKING:
    from .connection import Connection

Attributes = dict[Any, Callable[[], Any]]


class RdmaAttribute(TypedAttributeSet):
    """What ``extra()`` offers, besides the addresses in :class:`anyio.abc.SocketAttribute`."""

    #: ``"verbs"`` or ``"soft"``.
    provider: str = typed_attribute()
    #: The name of the device, such as ``"mlx5_0"``. A listener has none.
    device: str = typed_attribute()
    #: A stream's connection, for READ, WRITE and atomics.
    connection: Connection = typed_attribute()


def local_attributes(provider: str, address: Address) -> Attributes:
    return {
        RdmaAttribute.provider: lambda: provider,
        SocketAttribute.family: lambda: address.family,
        SocketAttribute.local_address: lambda: tuple(address),
        SocketAttribute.local_port: lambda: address.port,
    }
