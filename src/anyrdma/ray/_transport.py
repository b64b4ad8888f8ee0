"""Ray's tensor transport: a source publishes each object under its id, and receivers fetch it."""

from __future__ import annotations

import atexit
import ctypes
import mmap
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from ray.exceptions import RayDirectTransportError
from ray.experimental import CommunicatorMetadata, TensorTransportManager, TensorTransportMetadata
from ray.experimental.rdt.tensor_transport_manager import FetchRequest
from ray.util import get_node_ip_address

from ..transfer import BlockingAgent, BlockingPeer, BlockingPublication, Future, open_blocking_agent
from ._sources import Source, Sources

NAME = "ANYRDMA"

_HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_T = TypeVar("_T")
#: A shape, strides, a dtype, a kind of device, and ``requires_grad``.
_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, str, bool]


@dataclass(kw_only=True)
class Location(TensorTransportMetadata):
    """Where an object's tensors are. Ray gives this to those who hold a reference to it."""

    #: None if it has no tensors.
    source: Source | None
    #: For each tensor, what a dense copy in the same order is like.
    layouts: list[_Layout]


@dataclass
class Ticket(CommunicatorMetadata):
    """Names one transfer, so that aborting it spares the others of the same object."""

    name: str = field(default_factory=secrets.token_hex)


@dataclass
class _Request(FetchRequest):
    location: Location
    ticket: Ticket


class Transport(TensorTransportManager):
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: By host, since a driver may go on to another cluster, which knows it by another address.
        self._lenders: dict[str, tuple[BlockingAgent, Source]] = {}
        self._publications: dict[str, tuple[BlockingPublication, Source]] = {}
        self._sources: Sources | None = None
        #: For each transfer that is under way, a future that ends if it is aborted.
        self._alarms: dict[str, futures.Future[None]] = {}
        #: An abort can overtake a transfer that waits its turn. It can also come after the end,
        #: and those are never claimed, hence the bound.
        self._aborted: deque[str] = deque(maxlen=1 << 14)

    def tensor_transport_backend(self) -> str:
        return NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> Ticket:
        return Ticket()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> Location:
        # Ray asks again if it retries the task, and keeps the tensors of the first attempt.
        if rdt_object and obj_id not in self._publications:
            agent, source = self._lender()
            # These return the tensor itself, unless its memory differs from its values.
            tensors = [tensor.resolve_conj().resolve_neg() for tensor in rdt_object]
            self._publications[obj_id] = agent.publish(obj_id, tensors), source
        return Location(
            tensor_meta=[(tensor.shape, tensor.dtype) for tensor in rdt_object],
            tensor_device=rdt_object[0].device.type if rdt_object else None,
            source=self._publications[obj_id][1] if rdt_object else None,
            layouts=[_layout_of(tensor) for tensor in rdt_object],
        )

    def _lender(self) -> tuple[BlockingAgent, Source]:
        host = get_node_ip_address()
        with self._lock:
            if host not in self._lenders:
                agent = _open_agent(host, 0, secret := secrets.token_hex())
                self._lenders[host] = agent, Source(host, agent.port, secret)
            return self._lenders[host]

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: TensorTransportMetadata, tensors: list[Any]
    ) -> None:
        if found := self._publications.pop(obj_id, None):
            found[0].close()

    def send_multiple_tensors(
        self,
        tensors: list[Any],
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
    ) -> None:
        raise NotImplementedError("the transport is one-sided, so only the receiver acts")

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        request = self.fetch_multiple_tensors(
            obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
        )
        return self.wait_fetch_complete(request)

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> FetchRequest:
        """Start nothing yet.

        When one object of a ``ray.get`` fails, Ray drops the others' requests without a word. A
        read that had started could then write to its targets after the call had raised.
        """
        location, ticket = tensor_transport_metadata, communicator_metadata
        assert isinstance(location, Location)
        assert isinstance(ticket, Ticket)
        tensors = target_buffers or [_new_tensor(*layout) for layout in location.layouts]
        return _Request(obj_id, tensors, location, ticket)

    def wait_fetch_complete(self, fetch_request: FetchRequest, timeout: float = -1) -> list[Any]:
        request = fetch_request
        assert isinstance(request, _Request)
        if (source := request.location.source) is None:
            return []
        deadline = None if timeout < 0 else time.monotonic() + timeout
        what = f"reading object {request.obj_id} from {source.host} port {source.port}"

        def result_of(step: futures.Future[_T]) -> _T:
            left = None if deadline is None else deadline - time.monotonic()
            either: list[futures.Future[Any]] = [step, alarm]
            futures.wait(either, left, futures.FIRST_COMPLETED)
            if alarm.done():
                raise RayDirectTransportError(f"{what} was aborted by Ray")
            if not step.done():
                raise TimeoutError(f"{what} took over {timeout:g} s")
            if isinstance(error := step.exception(), ValueError):
                # A target is unfit. Ray's own checks of targets raise this too.
                raise ValueError(f"{what} failed: {error}") from error
            if error:
                hint = "the object's source may have died"
                raise RayDirectTransportError(f"{what} failed ({hint}): {error!r}") from error
            return step.result()

        def finish(step: futures.Future[_T]) -> _T:
            try:
                return result_of(step)
            finally:
                # Once this returns, nothing more is written to the tensors.
                step.cancel()

        with self._alarm_for(request.ticket) as alarm, self._connection_to(source) as connecting:
            peer = result_of(connecting)
            with finish(peer.start_fetch(request.obj_id, wait=False)) as offer:
                finish(offer.start_read_into(request.tensors))
        return request.tensors

    def _connection_to(self, source: Source) -> AbstractContextManager[Future[BlockingPeer]]:
        with self._lock:
            # This agent does not listen, and proves each source's secret in place of its own.
            self._sources = self._sources or Sources(_open_agent(None, None, False))
        return self._sources.connection_to(source)

    @contextmanager
    def _alarm_for(self, ticket: Ticket) -> Iterator[futures.Future[None]]:
        alarm: futures.Future[None] = futures.Future()
        try:
            with self._lock:
                if ticket.name in self._aborted:
                    self._aborted.remove(ticket.name)
                    alarm.set_result(None)
                else:
                    self._alarms[ticket.name] = alarm
            yield alarm
        finally:
            with self._lock:
                self._alarms.pop(ticket.name, None)

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        ticket = communicator_metadata
        assert isinstance(ticket, Ticket)
        with self._lock:
            if alarm := self._alarms.pop(ticket.name, None):
                alarm.set_result(None)
            else:
                self._aborted.append(ticket.name)


def _layout_of(tensor: torch.Tensor) -> _Layout:
    strides = torch.empty_like(tensor, device="meta").stride()
    return tensor.shape, strides, tensor.dtype, tensor.device.type, tensor.requires_grad


def _new_tensor(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: str, needs_grad: bool
) -> torch.Tensor:
    tensor = torch.empty_strided(
        shape, strides, dtype=dtype, device=device, requires_grad=needs_grad
    )
    if tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        # Faulting in small pages takes longer than the transfer. A kernel may refuse the advice.
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(tensor.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)
    return tensor


def _open_agent(host: str | None, port: int | None, secret: str | Literal[False]) -> BlockingAgent:
    agent = open_blocking_agent(host, port, secret=secret)
    # No header matters by then, and closing gracefully would wait for a peer that is frozen.
    atexit.register(agent.close, abort=True)
    return agent
