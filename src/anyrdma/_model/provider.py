"""What the core needs from an RDMA implementation.

A provider is synchronous and never calls upward: it reports through a :class:`Channel`. Each
fabric has provider objects of its own and calls them from one thread. No call blocks, except
those that say so, which the core runs in worker threads.

Every ``close`` may be called twice and never raises. Failures of the system are ``RdmaError``
(with ``errno`` where there is one), and name the call, the cause and the remedy. The core checks
arguments against :class:`Limits` and counts queue slots before it calls.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .addresses import Address, Endpoint
from .operations import Completion, Operation, Segment
from .options import DEFAULT_TRAFFIC, Traffic


# The values are those of enum ibv_access_flags.
class Access(enum.Flag):
    """What may be done to a memory region, besides reading it locally."""

    #: No rights for peers.
    NONE = 0
    #: Receives and READs may land in it. This is implied where the buffer is writable.
    LOCAL_WRITE = 1
    #: Peers may WRITE to it.
    REMOTE_WRITE = 2
    #: Peers may READ it.
    REMOTE_READ = 4
    #: Peers may use atomics on it.
    REMOTE_ATOMIC = 8
    #: The device may reorder its accesses on the PCIe bus, which can be faster. Data is still
    #: whole when its completion arrives. A device without this ignores it.
    RELAXED_ORDERING = 1 << 20


class Capability(enum.Flag):
    """Operations that some transports lack. Standard iWARP has neither."""

    #: SENDs and WRITEs that carry 32 bits of immediate data.
    IMMEDIATE = 1
    #: Fetch-and-add and compare-and-swap.
    ATOMIC = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The most that a device allows."""

    queue_depth: int
    elements: int
    read_elements: int
    #: READs and atomics in flight, in either direction.
    reads: int
    message_size: int
    connect_private_data: int
    accept_private_data: int
    reject_private_data: int
    #: The longest message that the driver copies into a receive's buffer with the CPU.
    copied_receive: int = 0
    #: Whether it runs over TCP, and so has no service levels or partitions.
    over_tcp: bool = False
    #: Whether all of a message's packets share one count of retries, which progress does not reset.
    retries_per_message: bool = False
    #: Whether a READ's success is certain only once a later request has succeeded too.
    completes_broken_reads: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueShape:
    """The size of a queue pair, and how its packets travel."""

    send_depth: int
    receive_depth: int
    elements: int
    reads: int
    #: Whether the core will at times want to hear only of receives, which may take a second
    #: completion queue.
    quiet_sends: bool = False
    traffic: Traffic = DEFAULT_TRAFFIC


class LinkChange(enum.Enum):
    #: ``resolve`` has found the route, so the link has its device.
    RESOLVED = enum.auto()
    #: A peer has reached a listener and not yet said what it wants. The link is new, and can only
    #: be closed. REQUESTED or ENDED follows, if the peer ever speaks. Not every provider has this.
    ARRIVED = enum.auto()
    #: A peer asks to connect. The link, new or ARRIVED, has its device and addresses.
    REQUESTED = enum.auto()
    #: ``connect`` or ``accept`` has succeeded.
    ESTABLISHED = enum.auto()
    #: A listener lacks the descriptors or the memory for its next peer, which is left waiting.
    #: It tries again after ``admit``.
    STARVED = enum.auto()
    #: The link or listener is of no more use, and must still be closed.
    ENDED = enum.auto()


@dataclass(frozen=True, slots=True)
class LinkEvent:
    """News of a link. It is not ordered with that link's completions."""

    change: LinkChange
    link: Link | Listener
    #: With ARRIVED and REQUESTED.
    listener: Listener | None = None
    #: With REQUESTED, and with ESTABLISHED on the connecting side.
    private_data: bytes = b""
    #: With STARVED, and with ENDED unless the peer simply disconnected. No listener is
    #: ``ConnectionRefusedError``, a rejection ``ConnectionRejectedError``,
    #: and silence ``TimeoutError``.
    error: OSError | None = None
    #: With ARRIVED: for how many seconds the peer had been connected already.
    waited: float = 0.0


class IdleLinks(Protocol):
    """Links whose news does not show on their channel's descriptor, but on this one."""

    def fileno(self) -> int: ...

    def recall(self) -> None:
        """Move those that have news back to the channel."""


class Channel(Protocol):
    """A descriptor to wait on, and the news behind it."""

    @property
    def needs_arming(self) -> bool:
        """Whether its queue pairs complete work by themselves, and not only during ``fetch``."""

    def fileno(self) -> int:
        """Return a descriptor that is readable for as long as ``fetch`` has something to do."""

    def fetch(self) -> Sequence[QueuePair | LinkEvent]:
        """Do a bounded amount of pending work; return link events and queue pairs to poll.

        A queue pair that is returned is no longer armed. Closed objects are never returned.
        """

    def park(self) -> Sequence[IdleLinks]:
        """Hear that a sleep is coming, and set idle links aside if they would make it dearer.

        Return the new sets, which the caller waits on until it is done with the channel.
        """


class Registration(Protocol):
    """Registered memory. It holds its buffer until it is closed."""

    @property
    def address(self) -> int: ...
    @property
    def lkey(self) -> int: ...
    @property
    def rkey(self) -> int: ...

    def close(self) -> None:
        """Revoke the keys. Afterwards the device does not touch the memory.

        Where the device pins memory, this may be called in a worker thread.
        """


class ProtectionDomain(Protocol):
    def register(self, buffer: memoryview, access: Access) -> Registration:
        """Register a flat, non-empty view of bytes with exactly these rights.

        **Blocks** in proportion to the size where the device pins memory.
        """

    def register_address(
        self, address: int, length: int, access: Access, *, owner: object
    ) -> Registration:
        """As ``register``, for memory that the CPU must never touch. It holds ``owner``."""

    def register_dmabuf(
        self, fd: int, length: int, access: Access, *, offset: int, address: int, owner: object
    ) -> Registration:
        """As ``register_address``, for part of a dma-buf, whose first byte is at ``address``."""

    def close(self) -> None:
        """Release the domain, as soon as nothing that was made in it remains."""


class QueuePair(Protocol):
    """A reliable connected queue pair, and completion queues that it cannot overflow.

    Receives may be posted from the start, and the rest once the link is established. A slot of
    the send queue is free again when its completion, or a later one, has been polled. A request
    that fails completes whether it was signalled or not. If a post raises, part of it may have
    been queued; the core then closes the link.
    """

    @property
    def capabilities(self) -> Capability:
        """What works with this peer. It may shrink when the link is established."""

    @property
    def max_inline(self) -> int:
        """The longest message that ``send_inline`` takes; perhaps zero."""

    def post(
        self, wr_id: int, operation: Operation, signalled: bool, interim: bool = False
    ) -> None:
        """Post one request, inline where that is possible and faster.

        :param interim: the caller will check a later operation, so a READ needs no guard here
        """

    def encode(self, first_wr_id: int, operations: Sequence[Operation]) -> Any:
        """Prepare a chain, with an id for each request and only the last one signalled."""

    def post_chain(self, chain: Any, interim: bool = False) -> None:
        """Post what ``encode`` returned. It can be posted again once it has completed.

        :param interim: as for ``post``
        """

    def send_inline(
        self, wr_id: int, header: bytes, payload: bytes | memoryview, signalled: bool
    ) -> None:
        """SEND unregistered bytes, header first. They are not needed after the call."""

    def post_receive(self, wr_id: int, segments: tuple[Segment, ...]) -> None: ...

    def poll(self) -> Sequence[Completion]:
        """Return all the completions that there are."""

    def arm(self) -> None:
        """Have the device's channel return this queue pair after its next completion.

        That happens once, and not for completions that are already there. A new queue pair is
        armed.
        """

    def poll_receives(self) -> Sequence[Completion]:
        """As ``poll``, but it may leave the completions of the send queue where they are."""

    def arm_receives(self) -> None:
        """As ``arm``, but the send queue need not count. That is how ``quiet_sends`` starts."""

    def failure(self) -> OSError | None:
        """Say why work is being flushed, if that is known and is no plain disconnection."""


class Device(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def limits(self) -> Limits: ...

    @property
    def channel(self) -> Channel:
        """Where this device's queue pairs report. It may be the provider's own channel."""

    @property
    def pins_memory(self) -> bool: ...

    @property
    def reads_need_remote_write(self) -> bool:
        """Whether the destination of a READ needs ``REMOTE_WRITE``, as on iWARP hardware."""

    def create_domain(self) -> ProtectionDomain: ...


class Link(Protocol):
    """One end of a connection, as the connection manager sees it."""

    @property
    def device(self) -> Device: ...
    @property
    def local_address(self) -> Address: ...
    @property
    def remote_address(self) -> Address: ...
    @property
    def connect_blocks(self) -> bool: ...

    def create_queue_pair(self, domain: ProtectionDomain, shape: QueueShape) -> QueuePair:
        """Make the link's one queue pair, which is closed with it."""

    def connect(self, private_data: bytes) -> None:
        """Start to connect. It raises what ENDED would carry, or ESTABLISHED or ENDED follows.

        **Blocks** if ``connect_blocks``, and ``close`` may then be called meanwhile.
        """

    def accept(self, private_data: bytes) -> None:
        """Accept a request. ESTABLISHED or ENDED follows, perhaps after the first completions."""

    def reject(self, private_data: bytes) -> None:
        """Turn a request down. ``close`` may follow at once."""

    def keep_alive(self, interval: float) -> bool:
        """Have the transport look out for a lost peer; say whether it can.

        Called when the link is established, and again after each ``interval``.
        """

    def close(self) -> None:
        """Disconnect, and destroy the queue pair with its unpolled completions.

        Afterwards the device is done with every posted buffer. Where an unfinished ``connect``
        would make that block, the link lets go in a thread of its own instead, having first
        made sure that no posted buffer can be written.
        """


class DirectLink(Link, Protocol):
    """A link that is made out of band, by ``join``, and never by ``connect`` or ``accept``.

    Its addresses are the IP addresses that the GIDs stand for, or else ``::``, with port 0.
    """

    @property
    def endpoint(self) -> Endpoint:
        """Known once the link has its queue pair."""

    @property
    def awaits_peer(self) -> bool:
        """Whether work would wait for the peer's ``join`` without ever failing by itself."""

    def join(self, peer: Endpoint) -> None:
        """Make the queue pair ready to send, without waiting for the peer or for an event.

        **Blocks** briefly if ``connect_blocks``. A ``close`` meanwhile waits for it.
        """


class Listener(Protocol):
    @property
    def local_address(self) -> Address: ...

    @property
    def device(self) -> Device | None:
        """The device that all its peers come through, if there is just one."""

    def admit(self, count: int) -> None:
        """Report at most ``count`` more peers as ARRIVED, and leave the rest with the kernel."""

    def close(self) -> None:
        """Stop listening. Links that ``fetch`` has returned are the core's to close."""


class Provider(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def channel(self) -> Channel:
        """Where links and listeners report."""

    def open_device(self, name: str | None) -> Device:
        """Return the named device or the first usable one: always the object that links have."""

    def resolve(
        self,
        address: Address,
        source: str | None = None,
        traffic: Traffic = DEFAULT_TRAFFIC,
    ) -> Link:
        """Start to find the route to a peer. RESOLVED or ENDED follows.

        :param source: the local address to leave from, of the peer's family
        :param traffic: as the queue pair will have it, since the route depends on it
        """

    def open_direct(
        self, device: Device, host: str | None, port: int | None, gid_index: int | None, psn: int
    ) -> DirectLink:
        """Start a link out of band. ``host`` is a local address, or a peer's to route to.

        What is ``None`` is chosen: an active port, and the GID of ``host`` or a routable one.
        """

    def listen(
        self, address: Address, backlog: int, traffic: Traffic = DEFAULT_TRAFFIC
    ) -> Listener:
        """Listen on one address family. An address that is taken is ``errno.EADDRINUSE``.

        ``traffic`` is for transports that cannot take it later, from each queue pair's shape.
        """

    def close(self) -> None:
        """Release the devices and channels. The core has closed everything else."""


@dataclass(frozen=True, slots=True)
class Coverage:
    """Whether a provider can serve an address."""

    #: The name of the device that would serve it, if any can.
    device: str | None
    #: Why, as a clause that can follow "because".
    reason: str


class ProviderKind(Protocol):
    """A provider that is yet to be opened. Any thread may ask it about the host."""

    @property
    def name(self) -> str: ...

    def may_block(self) -> bool:
        """Say whether ``load``, and the questions about devices, **block** on this host."""

    def is_loaded(self) -> bool: ...

    def load(self) -> None:
        """Do ahead what would make the process's first ``open`` slow."""

    def active_device(self) -> str | None:
        """Return a device that has an active port."""

    def source_on(self, device: str, peer: Address) -> str | None:
        """Return an address of ``device`` that leads to ``peer``, or None to let routing choose."""

    def device_names(self) -> Sequence[str]: ...

    def coverage(self, address: Address | None) -> Coverage:
        """Answer for a local or a remote address. None, like a wildcard, means the whole host."""

    def open(self) -> Provider: ...
