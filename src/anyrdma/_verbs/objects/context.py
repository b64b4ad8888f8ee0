"""Open devices."""

from __future__ import annotations

import errno
from dataclasses import dataclass, fields
from typing import Any

from . import abi
from .failures import failed, no_device
from .library import load


@dataclass(frozen=True, slots=True)
class DeviceAttributes:
    """Members of ``struct ibv_device_attr``."""

    max_qp_wr: int
    max_sge: int
    max_sge_rd: int
    max_cqe: int
    max_qp_rd_atom: int
    max_qp_init_rd_atom: int
    atomic_cap: int
    phys_port_cnt: int


@dataclass(frozen=True, slots=True)
class PortAttributes:
    """Members of ``struct ibv_port_attr``."""

    state: int
    max_msg_sz: int


class Context:
    """An open device. librdmacm owns it and shares it across the process, so it has no close."""

    def __init__(self, pointer: Any) -> None:
        self._pointer = pointer
        self.name: str = load().ffi.string(pointer.device.name).decode()
        #: A value of ``enum ibv_transport_type``. RoCE counts as InfiniBand.
        self.transport: int = pointer.device.transport_type

    @classmethod
    def all(cls) -> list[Context]:
        """Return every device that librdmacm can open."""
        ffi, _, cm = load()
        count = ffi.new("int *")
        pointers = cm.rdma_get_devices(count)
        if not pointers:
            raise no_device("rdma_get_devices", ffi.errno or errno.ENODEV)
        try:
            return [cls(pointers[index]) for index in range(count[0])]
        finally:
            cm.rdma_free_devices(pointers)

    @property
    def is_iwarp(self) -> bool:
        return self.transport == abi.IBV_TRANSPORT_IWARP

    def query_device(self) -> DeviceAttributes:
        ffi, verbs, _ = load()
        raw = ffi.new("struct ibv_device_attr *")
        if code := verbs.ibv_query_device(self._pointer, raw):
            raise failed(f"ibv_query_device on {self.name}", code)
        return DeviceAttributes(*(getattr(raw, field.name) for field in fields(DeviceAttributes)))

    def query_port(self, port: int) -> PortAttributes:
        ffi, verbs, _ = load()
        raw = ffi.new("struct ibv_port_attr *")
        if code := verbs.ibv_query_port(self._pointer, port, raw):
            raise failed(f"ibv_query_port on {self.name} port {port}", code)
        return PortAttributes(raw.state, raw.max_msg_sz)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Context) and bool(self._pointer == other._pointer)

    def __hash__(self) -> int:
        return hash(self._pointer)

    def __repr__(self) -> str:
        return f"<Context {self.name}>"
