"""Path records, the partitions that they name, and the acknowledgement timeout's encoding."""

import errno
import math
import socket
from dataclasses import dataclass
from struct import Struct
from typing import Any, Final, Self

from ..._model.addresses import MTUS
from ..._model.errors import RdmaError
from ..._model.options import PARTITION
from . import abi
from .context import Context
from .failures import failed
from .library import load

#: ibv_path_record, in network order: service_id, dgid, sgid, dlid, slid, flowlabel_hoplimit,
#: tclass, reversible_numpath, pkey, qosclass_sl, mtu, rate, packetlifetime.
_RECORD: Final = Struct(">8x16s16sHHIBBHHBBB7x")
#: What precedes it in ibv_path_data: flags.
_FLAGS: Final = Struct("I4x")
_PRIMARY: Final = (
    abi.IBV_PATH_FLAG_GMP | abi.IBV_PATH_FLAG_PRIMARY | abi.IBV_PATH_FLAG_BIDIRECTIONAL
)
_REVERSIBLE: Final = 0x80
#: The selector that makes a value exact, and no bound.
_EXACTLY: Final = 2 << 6
_TIMEOUT_UNIT: Final = 4.096e-6


@dataclass(frozen=True, slots=True, kw_only=True)
class Path:
    """The way to a peer on InfiniBand or RoCE. Both ends of a connection take it from here."""

    peer_gid: bytes
    gid: bytes
    peer_lid: int
    lid: int
    flow_label: int
    hop_limit: int
    traffic_class: int
    partition_key: int
    service_level: int
    #: In bytes.
    mtu: int
    rate: int
    lifetime: int

    @classmethod
    def read(cls, raw: Any) -> Self:
        """Copy a ``struct ibv_sa_path_rec``."""
        buffer = load().ffi.buffer
        return cls(
            peer_gid=buffer(raw.dgid)[:],
            gid=buffer(raw.sgid)[:],
            peer_lid=socket.ntohs(raw.dlid),
            lid=socket.ntohs(raw.slid),
            flow_label=socket.ntohl(raw.flow_label),
            hop_limit=raw.hop_limit,
            traffic_class=raw.traffic_class,
            partition_key=socket.ntohs(raw.pkey),
            service_level=raw.sl,
            mtu=MTUS[raw.mtu - 1] if 1 <= raw.mtu <= len(MTUS) else MTUS[0],
            rate=raw.rate,
            lifetime=raw.packet_life_time,
        )

    def to_bytes(self) -> bytes:
        """Return a ``struct ibv_path_data``."""
        return _FLAGS.pack(_PRIMARY) + _RECORD.pack(
            self.peer_gid,
            self.gid,
            self.peer_lid,
            self.lid,
            self.flow_label << 8 | self.hop_limit,
            self.traffic_class,
            _REVERSIBLE | 1,
            self.partition_key,
            self.service_level,
            _EXACTLY | MTUS.index(self.mtu) + 1,
            _EXACTLY | self.rate,
            _EXACTLY | self.lifetime,
        )


def timeout_code(seconds: float) -> int:
    """Return the least code that waits this long. Zero would wait for ever."""
    return max(1, math.ceil(math.log2(seconds / _TIMEOUT_UNIT)))


def needs_global_route(context: Context, port: int) -> bool:
    """Say whether a LID is not enough, as on a virtual function, which shares its LID."""
    return bool(context._raw_port(port).flags & abi.IBV_QPF_GRH_REQUIRED)


def partition_index(context: Context, port: int, key: int) -> int:
    """Return where the port's table has this key, or else another of the same partition."""
    ffi, verbs, _ = load()
    where = f"{context.name} port {port}"
    entry = ffi.new("uint16_t *")
    keys = []
    for index in range(context._raw_port(port).pkey_tbl_len):
        if verbs.ibv_query_pkey(context._pointer, port, index, entry):
            raise failed(f"ibv_query_pkey on {where}", ffi.errno or errno.EIO)
        keys.append(socket.ntohs(entry[0]))
    # People name a partition without the top bit, so a full membership is tried first.
    for candidate in (key | ~PARTITION & 0xFFFF, key & PARTITION):
        if candidate in keys:
            return keys.index(candidate)
    known = ", ".join(f"{each:#06x}" for each in keys if each & PARTITION) or "none"
    raise RdmaError(
        errno.EINVAL,
        f"Options.partition_key (ANYRDMA_PARTITION_KEY) is {key:#06x}, and {where} has only "
        f"{known}; the subnet manager assigns them, and RoCE has no others",
    )
