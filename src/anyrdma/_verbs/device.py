"""A device as one provider sees it: its limits, its completion channel and its queue pairs."""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from .._model import provider as model
from .._model.devices import PortState
from .._model.errors import RdmaError
from .._model.operations import Completion
from .._model.provider import Limits, QueueShape
from . import faults
from .faults import Fault
from .objects.async_events import AsyncEventChannel
from .objects.completion_queue import CompletionChannel, CompletionQueue
from .objects.connection_manager import CmId
from .objects.context import Context
from .objects.protection_domain import ProtectionDomain
from .objects.queue_pair import QueuePair
from .selector import Selector

# No call tells the inline capacity, so these are tried in turn. The later ones suit siw and
# first-generation irdma. More than the first would double the size of mlx5's send queue entries,
# which are pinned.
_INLINE_SIZES = (96, 80, 48, 0)
# 0.64 ms. The connection manager's own choice stalls an early SEND for 655 ms.
_RNR_TIMER = 12
_EVENTS_PER_ACKNOWLEDGEMENT = 64


#: With entries of 32 bytes, this many take 0x100000.
_COVER_DEPTH = 32768

_covers_lock = threading.Lock()
#: Offsets belong to a context, which fabrics share. So they share the queue, and count its users.
_covers: dict[Context, tuple[CompletionQueue, int]] = {}


@contextmanager
def _covering_invalid_key(context: Context) -> Iterator[None]:
    """Avoid a fault in siw's library, which can leave a process unable to make more queues.

    The kernel gives each queue the lowest free range of offsets at which to map it. The library
    takes the offset 0x90000 to mean that there is none, so the queue that would start there always
    fails. One completion queue that is larger than that, made before the others, covers that
    offset.
    """
    if not context._vendor.has_invalid_offset:
        yield
        return
    with _covers_lock:
        queue, users = _covers.get(context) or (CompletionQueue(context, _COVER_DEPTH), 0)
        _covers[context] = queue, users + 1
    try:
        yield
    finally:
        with _covers_lock:
            _, users = _covers.pop(context)
            if users > 1:
                _covers[context] = queue, users - 1
            else:
                queue.close()


class VerbsDevice:
    """A device, which is also the channel on which its queue pairs report.

    :param report: hears of the faults that show while queues are polled, armed or fetched
    """

    pins_memory = True
    needs_arming = True

    def __init__(self, context: Context, report: Callable[[VerbsDevice, Fault], None]) -> None:
        device = context._attributes()
        ports = [context.query_port(port + 1, gids=False) for port in range(device.phys_port_cnt)]
        iwarp, vendor = context.is_iwarp, context._vendor
        self.context = context
        self.name = context.name
        self.reads_need_remote_write = iwarp
        slots = vendor.slots_per_request
        self._most_completions = device.max_cqe // slots
        self.limits = Limits(
            # One completion queue may take both the sends and the receives.
            queue_depth=min(device.max_qp_wr // slots, device.max_cqe // 2),
            elements=device.max_sge,
            read_elements=1 if iwarp else max(1, min(device.max_sge_rd, device.max_sge)),
            # The connection manager has one byte for this, in which 255 means "the most".
            reads=min(device.max_qp_rd_atom, device.max_qp_init_rd_atom, 254),
            message_size=min([2**31, *(port.max_message_size or 2**31 for port in ports)]),
            connect_private_data=vendor.iwarp_private_data if iwarp else 56,
            accept_private_data=vendor.iwarp_private_data if iwarp else 196,
            reject_private_data=vendor.iwarp_private_data if iwarp else 148,
            over_tcp=iwarp,
            copied_receive=vendor.copied_receive(),
            retries_per_message=vendor.retries_per_message,
            completes_broken_reads=vendor.completes_broken_reads,
        )
        self.capabilities = context._capabilities
        self._report = report
        #: Why the device is of no more use.
        self.loss: Fault | None = None
        with ExitStack() as stack:
            stack.enter_context(_covering_invalid_key(context))
            self._channel = stack.enter_context(CompletionChannel(context))
            self.events = stack.enter_context(AsyncEventChannel(context))
            self._selector = Selector(self._channel.fileno())
            stack.callback(self._selector.close)
            self._resources = stack.pop_all()
        self._channel._events.on_error = self._fail_to_fetch
        self.fetch = self._channel._events.get

    @property
    def channel(self) -> VerbsDevice:
        return self

    def fileno(self) -> int:
        return self._selector.fileno()

    def _fail_to_fetch(self, error: RdmaError) -> None:
        self.lose(faults.from_error(error, self.name))

    def park(self) -> tuple[()]:
        return ()

    def lose(self, fault: Fault) -> None:
        """Give the device up, and have everything on it ended."""
        if self.loss is None:
            self.loss = fault
            self._selector.drop(self._channel.fileno())
            self._report(self, fault)

    def check_usable(self) -> None:
        if self.loss is not None:
            raise self.loss.error()

    def create_domain(self) -> ProtectionDomain:
        self.check_usable()
        return ProtectionDomain(self.context)

    def create_queue_pair(
        self, cm_id: CmId | None, port: int, domain: model.ProtectionDomain, shape: QueueShape
    ) -> VerbsQueuePair:
        if not isinstance(domain, ProtectionDomain):
            raise ValueError(f"the domain was not made on {self.name}; open one there")
        self.check_usable()
        with ExitStack() as undo:
            depth = shape.send_depth + shape.receive_depth
            if shape.quiet_sends or depth > self._most_completions:
                sends = undo.enter_context(CompletionQueue(self._channel, shape.send_depth))
                receives = undo.enter_context(CompletionQueue(self._channel, shape.receive_depth))
                if not shape.quiet_sends:
                    sends.arm()
            else:
                sends = receives = undo.enter_context(CompletionQueue(self._channel, depth))
            receives.arm()
            queues = self._negotiate_inline(cm_id, domain, sends, receives, shape)
            undo.pop_all()
        return VerbsQueuePair(self, port, queues)

    def close(self) -> None:
        self._resources.close()

    def _negotiate_inline(
        self,
        cm_id: CmId | None,
        domain: ProtectionDomain,
        sends: CompletionQueue,
        receives: CompletionQueue,
        shape: QueueShape,
    ) -> QueuePair:
        sizes: tuple[int, ...] = _INLINE_SIZES
        while True:
            try:
                return QueuePair(
                    domain,
                    sends,
                    receives,
                    cm_id=cm_id,
                    send_depth=shape.send_depth,
                    receive_depth=shape.receive_depth,
                    elements=shape.elements,
                    max_inline=sizes[0],
                )
            except RdmaError:
                # Drivers refuse a size with all sorts of errno, or with none.
                sizes = sizes[1:]
                if not sizes:
                    raise


class VerbsQueuePair:
    """A queue pair, and the one or two completion queues that are its own."""

    def __init__(self, device: VerbsDevice, port: int, queues: QueuePair) -> None:
        self._device = device
        self._port = port
        self.queues = queues
        self._sends, self._receives = queues.send_cq, queues.receive_cq
        for entries in self._sends._entries, self._receives._entries:
            entries.reported_as = self
            entries.on_poll_error, entries.on_arm_error = self._fail_to_poll, self._fail_to_arm
        self._receives._entries.acknowledge_at = _EVENTS_PER_ACKNOWLEDGEMENT
        self.capabilities = device.capabilities
        self.max_inline = queues.max_inline
        #: Why the link ended, if that was no plain disconnection.
        self.error: OSError | None = None
        # Bound methods, so that this class adds no call to the path of a message.
        poster = queues._provider_poster()
        self.post = poster.post
        self.encode = poster.encode
        self.post_chain = poster.post_chain
        self.send_inline = poster.send_inline
        self.post_receive = poster.post_receive
        self.arm_receives = self._receives._entries.arm
        self.poll_receives = self._receives._entries.drain
        self.poll = self.poll_receives if self._sends is self._receives else self._poll_both

    def _poll_both(self) -> list[Completion]:
        return self._sends._entries.drain() + self.poll_receives()

    def _fail_to_poll(self, error: RdmaError) -> None:
        # Drivers give no errno here, so nothing shows that more than this queue pair has failed.
        self._fail(Fault(errno.EIO, error.strerror or str(error), source=self.queues))

    def arm(self) -> None:
        self._sends.arm()
        self._receives.arm()

    def _fail_to_arm(self, error: RdmaError) -> None:
        self._fail(faults.from_error(error, self._device.name, self.queues))

    def failure(self) -> OSError | None:
        if self.error is not None:
            return self.error
        # A flush can be polled before the provider has fetched the event that explains it.
        device = self._device
        pending = [faults.from_event(event, device.name) for event in device.events.peek()]
        for fault in (*pending, device.loss):
            if fault is not None and self.meets(fault):
                return fault.error()
        # The flush can even precede the event, which the kernel sends from a work queue.
        try:
            if device.context._vendor.reports_port_late:
                # A query reads the state and only then waits for the kernel's interface lock, so
                # one query is the barrier and the next has the answer.
                device.context.query_port(self._port, gids=False)
            state = device.context.query_port(self._port, gids=False).state
        except RdmaError as error:
            return faults.from_error(error, device.name).error()
        return (
            faults.port_down(device.name, self._port).error() if state is PortState.DOWN else None
        )

    def meets(self, fault: Fault) -> bool:
        """Say whether a fault of this device concerns this queue pair."""
        if fault.source is not None:
            return fault.source in (self.queues, self._sends, self._receives)
        return fault.port in (None, self._port)

    def _fail(self, fault: Fault) -> None:
        if fault.is_total:
            self._device.lose(fault)
        elif self.error is None:
            self.error = fault.error()
            self._device._report(self._device, fault)

    def shorten_rnr_delay(self) -> None:
        if not self._device.context.is_iwarp:
            # Only speed depends on it, and it fails if the connection has broken already.
            with suppress(RdmaError):
                self.queues.set_min_rnr_timer(_RNR_TIMER)

    def halt(self) -> None:
        """Stop the device from using any posted buffer."""
        self.queues._halt()

    def detach(self) -> None:
        """Stop reporting on the device's channel."""
        self._sends._stop_reporting()
        self._receives._stop_reporting()

    def close(self) -> None:
        self.queues.close()
        self._sends.close()
        self._receives.close()
