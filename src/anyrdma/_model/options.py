"""Settings for connections, streams and listeners."""

import errno
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Final

from .._util.fields import integer, seconds
from .._util.typed import parse_seconds, variable
from .errors import UnsupportedError

KIB = 1024
#: The bits of a partition key that name the partition. The top bit marks a full member.
PARTITION: Final = 0x7FFF


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """Settings for a connection, a stream or a listener. Times are in seconds, sizes in bytes."""

    #: SENDs, WRITEs, READs and atomics that can be in flight. More wait for room.
    send_depth: int = 256
    #: Receives that can be posted. More wait for room.
    receive_depth: int = 512
    #: Buffers that the connection keeps posted for :meth:`Connection.receive`.
    receive_buffers: int = 0
    #: The size of each of those buffers.
    max_message_size: int = 64 * KIB
    #: READs and atomics on the wire at once. By default 16, or what the device allows.
    max_reads: int | None = None
    #: Gather or scatter elements in one request. By default 8, or what the device allows.
    max_elements: int | None = None
    #: How long closing waits for a peer that takes nothing of what was sent, before it aborts.
    close_timeout: float = 120.0
    #: How long a cancelled ``execute`` waits for its work before it aborts the connection. By
    #: default 10 seconds, or ``close_timeout`` if that is less.
    cancel_timeout: float | None = None
    #: How often an idle stream is probed. ``None`` turns that off.
    keepalive: float | None = 10.0
    #: How long connecting may take.
    connect_timeout: float = 60.0
    #: How long a listener gives a peer to finish connecting.
    handshake_timeout: float = 10.0
    #: Streams that a listener holds, half made or not yet accepted. More peers wait their turn.
    backlog: int = 128
    #: The most memory that a stream may register, from 32 KiB up. By default there is no cap of its
    #: own: it starts small, grows while bulk data flows, and shrinks again.
    stream_buffer_size: int | None = None
    #: What a stream's peer may send ahead of ``receive``, from 64 KiB up. It is not pinned.
    stream_window: int = 6144 * KIB
    #: The traffic class of the packets that this end sends: the whole byte, as for ``IP_TOS``, so
    #: four times the DSCP. By default ``ANYRDMA_TRAFFIC_CLASS``, or else the system's choice.
    traffic_class: int | None = None
    #: InfiniBand's service level, from 0 to 15. By default ``ANYRDMA_SERVICE_LEVEL``, or else the
    #: route's.
    service_level: int | None = None
    #: InfiniBand's partition key, such as ``0x8001``. By default ``ANYRDMA_PARTITION_KEY``, or else
    #: the route's.
    partition_key: int | None = None
    #: How long a device waits for an acknowledgement before it sends again, rounded up to what it
    #: can do. By default ``ANYRDMA_ACK_TIMEOUT``, or else the route's: on RoCE, about half a
    #: second. TCP, and so iWARP and ``soft``, has its own.
    ack_timeout: float | None = None
    #: How often it sends again before the connection fails, from 0 to 7. By default
    #: ``ANYRDMA_RETRIES``, or else 6.
    retries: int | None = None
    #: Whether a transfer between two processes of one user on one host goes through shared memory,
    #: where it would otherwise go over TCP. By default ``ANYRDMA_SHARED_MEMORY``, or else true.
    shared_memory: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.shared_memory, bool | None):
            raise TypeError(f"Options.shared_memory must be a bool, not {self.shared_memory!r}")
        for name, (least, most) in _COUNT_RANGES.items():
            value = getattr(self, name)
            if value is None and name in _OPTIONAL:
                continue
            # Older versions of NumPy let their booleans pass for integers.
            if isinstance(value, bool) or str(getattr(value, "dtype", "")) == "bool":
                raise TypeError(f"Options.{name} must be an integer, not {value!r}")
            object.__setattr__(self, name, value := integer(f"Options.{name}", value))
            if not least <= value <= most:
                raise ValueError(f"Options.{name} must be from {least} to {most}, not {value}")
        for name in _TIMES:
            value = getattr(self, name)
            if value is None and name in _OPTIONAL:
                continue
            if isinstance(value, bool):
                raise TypeError(f"Options.{name} must be a number of seconds, not {value!r}")
            object.__setattr__(self, name, value := seconds(f"Options.{name}", value))
            if not (value > 0 or (value == 0 and name in ("close_timeout", "cancel_timeout"))):
                raise ValueError(f"Options.{name} must be positive, not {value}")
        if self.ack_timeout is not None and self.ack_timeout > _LONGEST_ACK_TIMEOUT:
            raise ValueError(
                f"Options.ack_timeout must be at most {_LONGEST_ACK_TIMEOUT} seconds, "
                f"not {self.ack_timeout}"
            )
        if self.partition_key is not None and not self.partition_key & PARTITION:
            raise ValueError(
                f"Options.partition_key must name a partition, and {self.partition_key:#06x} does "
                f"not; it is the key and not its index, and the default partition's is 0xffff"
            )
        if self.receive_buffers > self.receive_depth:
            raise ValueError(
                f"Options.receive_buffers ({self.receive_buffers}) cannot exceed "
                f"receive_depth ({self.receive_depth}); raise receive_depth too"
            )


#: 4.096 µs times two to the 31st, which is the most that a queue pair can be told.
_LONGEST_ACK_TIMEOUT = 8796
_OPTIONAL = {
    "max_reads",
    "max_elements",
    "cancel_timeout",
    "keepalive",
    "stream_buffer_size",
    "traffic_class",
    "service_level",
    "partition_key",
    "ack_timeout",
    "retries",
}
_TIMES = (
    "close_timeout",
    "cancel_timeout",
    "keepalive",
    "connect_timeout",
    "handshake_timeout",
    "ack_timeout",
)
_COUNT_RANGES = {
    "send_depth": (1, 2**31),
    "receive_depth": (1, 2**31),
    "receive_buffers": (0, 2**31),
    "max_message_size": (1, 2**31),
    "max_reads": (1, 2**31),
    "max_elements": (1, 2**31),
    "backlog": (1, 2**31),
    "stream_buffer_size": (32 * KIB, 2**30),
    "stream_window": (64 * KIB, 2**30),
    "traffic_class": (0, 255),
    "service_level": (0, 15),
    "partition_key": (0, 0xFFFF),
    "retries": (0, 7),
}


def short_timeout(options: Options) -> float:
    """Return how long to wait for a peer where giving up drops no data in silence."""
    return min(options.close_timeout, 10.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Traffic:
    """The options that providers act on. ``None`` leaves the choice to the provider."""

    traffic_class: int | None = None
    service_level: int | None = None
    partition_key: int | None = None
    ack_timeout: float | None = None
    retries: int | None = None


DEFAULT_TRAFFIC: Final = Traffic()


def check_for_tcp(traffic: Traffic, device: str) -> None:
    """Refuse what TCP has no place for. Level 0 and the default partition ask for nothing."""
    if traffic.service_level:
        setting = f"service_level (ANYRDMA_SERVICE_LEVEL) is {traffic.service_level}"
        remedy = "set traffic_class instead"
    elif traffic.partition_key is not None and traffic.partition_key & PARTITION != PARTITION:
        setting = f"partition_key (ANYRDMA_PARTITION_KEY) is {traffic.partition_key:#06x}"
        remedy = "connect over a VLAN instead"
    else:
        return
    raise UnsupportedError(
        errno.EOPNOTSUPP,
        f"Options.{setting}, but {device} runs over TCP, which has no such thing; {remedy}",
    )


def _integer(text: str) -> int:
    try:
        # Base 0 would refuse a leading zero.
        return int(text, 10 if text.isdecimal() else 0)
    except ValueError:
        raise ValueError("it must be a whole number, in decimal or after 0x") from None


_PARSERS: Final[dict[str, Callable[[str], Any]]] = {
    "traffic_class": _integer,
    "service_level": _integer,
    "partition_key": _integer,
    "ack_timeout": parse_seconds,
    "retries": _integer,
}


def with_environment(options: Options) -> Options:
    """Return ``options``, with each field that is ``None`` taken from its variable, if it is set.

    This is done when options are used, since they may have been made in another process.
    """
    for name, parse in _PARSERS.items():
        source = f"ANYRDMA_{name.upper()}"
        text = variable(source)
        if text and getattr(options, name) is None:
            try:
                options = replace(options, **{name: parse(text.lower())})
            except ValueError as error:
                reason = str(error).replace(f"Options.{name}", "it")
                raise ValueError(f"{source} is {text!r}, but {reason}") from None
    return options
