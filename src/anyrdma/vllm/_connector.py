"""The KV connector as vLLM sees it. It makes one in the scheduler, and one in each worker."""

from __future__ import annotations

import hashlib
import logging
import math
from collections import OrderedDict
from dataclasses import dataclass, fields
from itertools import count
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
)
from vllm.utils.network_utils import get_ip
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request, RequestStatus

from ..transfer import AgentStatistics
from ._borrowing import Load
from ._cache import cache_of, check_kind
from ._protocol import Address, Lease, Rank, Ticket
from ._worker import Orders, Worker

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput

logger = logging.getLogger("anyrdma.vllm")

_COMPLETED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED
#: A request's samples arrive close together, so only the latest tickets need be remembered.
_SPENT_KEPT = 1024


@dataclass(frozen=True)
class Settings:
    """What ``kv_connector_extra_config`` may hold."""

    kv_lease_duration: float = 30
    load_timeout: float = 30
    port: int = 0

    @classmethod
    def parse(cls, extra: dict[str, Any]) -> Self:
        names = [each.name for each in fields(cls)]
        for name, value in extra.items():
            if name not in names:
                raise ValueError(f"AnyRdmaConnector has no {name!r}, only {', '.join(names)}")
            if name == "port":
                if type(value) is not int or not 0 <= value < 1 << 16:
                    raise ValueError(f"port must be an integer from 0 to 65535, not {value!r}")
            elif type(value) not in (int, float) or not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")
        return cls(**extra)


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):
    address: Address


@dataclass
class _Wanted:
    """The tokens of a request that prefill has, and those that decode had when it last looked."""

    remote: int
    local: int = 0


def _digest_of(request: Request, tokens: int) -> str:
    digest = hashlib.sha256()
    if request.prompt_token_ids is not None:
        digest.update(np.array(request.prompt_token_ids[:tokens], "<i8").tobytes())
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds[:tokens].contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _check_prompt(ticket: Ticket, request: Request) -> None:
    """vLLM gives each prompt of a batch the ticket of the first, whose blocks are not its."""
    # For a request that it rejects, vLLM adds and aborts a stand-in, so that prefill is released.
    if ticket.prompt is None or request.abort_immediately:
        return
    if ticket.prompt != _digest_of(request, ticket.lease.tokens):
        raise ValueError(
            "its kv_transfer_params are another prompt's; send both engines the same prompt, "
            "and one in each request"
        )


class AnyRdmaConnector(KVConnectorBase_V1):
    """Has decode read a request's KV blocks from prefill, while both engines go on stepping."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_kind(vllm_config, kv_cache_config)
        assert vllm_config.kv_transfer_config is not None
        self._config = vllm_config
        self._roles = vllm_config.kv_transfer_config
        self._settings = Settings.parse(self._roles.kv_connector_extra_config)
        self._block_size = kv_cache_config.kv_cache_groups[0].block_size
        self._worker: Worker | None = None
        #: Those that the scheduler is collecting, or that a worker has yet to carry out.
        self._orders = Orders()
        # The rest is the scheduler's.
        self._addresses: tuple[Address, ...] = ()
        self._serials = count(1)
        self._wanted: dict[str, _Wanted] = {}
        #: By request, until it ends.
        self._tickets: dict[str, Ticket | str] = {}
        self._loading: dict[str, Ticket | str] = {}
        #: Those that the workers have been told to load or drop, and so may have released.
        self._spent: OrderedDict[Ticket | str, None] = OrderedDict()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """With heads outside tokens, some of a block's heads are one run of bytes."""
        return None if vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        return KVCacheAccess.REGISTERS

    # In the scheduler.

    def set_xfer_handshake_metadata(
        self, metadata: dict[int, KVConnectorHandshakeMetadata]
    ) -> None:
        handshakes = (metadata[rank] for rank in sorted(metadata))
        self._addresses = tuple(each.address for each in handshakes if isinstance(each, _Handshake))

    def on_new_request(self, request: Request) -> None:
        params = request.kv_transfer_params
        if not (isinstance(params, dict) and params.get("do_remote_prefill")):
            return
        ticket: Ticket | str
        try:
            if not self._roles.is_kv_consumer:
                raise ValueError("this engine's kv_role is kv_producer")
            ticket = Ticket.from_params(params)
            _check_prompt(ticket, request)
            tokens = min(ticket.lease.tokens, request.num_prompt_tokens)
        except ValueError as error:
            # It becomes a load that fails, so that vLLM's policy decides what happens.
            ticket, tokens = str(error), request.num_prompt_tokens
        self._tickets[request.request_id] = ticket
        if isinstance(ticket, Ticket) and ticket in self._spent:
            # This sample comes after another of its request, which leaves the blocks in the
            # prefix cache. Prefill may have freed its own by now.
            return
        self._orders.claims[request.request_id] = ticket
        self._wanted[request.request_id] = _Wanted(tokens)

    def may_load_async(self, request: Request) -> bool:
        return request.request_id in self._wanted

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        wanted = self._wanted.get(request.request_id)
        if wanted is None:
            # None has vLLM ask again, so a late sample waits for the load of an earlier one.
            ticket = self._tickets.get(request.request_id)
            return (None if ticket and ticket in self._loading.values() else 0), False
        if wanted.remote <= num_computed_tokens:
            return 0, False
        wanted.local = num_computed_tokens
        return wanted.remote - wanted.local, True

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        # A ticket serves once. After a failed load or a preemption, decode computes the blocks.
        if (wanted := self._wanted.pop(request.request_id, None)) is None:
            return
        if num_external_tokens:
            first = wanted.local // self._block_size
            end = math.ceil((wanted.local + num_external_tokens) / self._block_size)
            load = Load(first, blocks.get_block_ids()[0][first:end])
            self._orders.loads[request.request_id] = load
            self._loading[request.request_id] = self._tickets[request.request_id]
        else:
            self._orders.drops.append(request.request_id)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        for request_id in connector_output.finished_recving or ():
            self._loading.pop(request_id, None)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        request_id, params = request.request_id, request.kv_transfer_params
        self._tickets.pop(request_id, None)
        if self._wanted.pop(request_id, None) or request_id in self._loading:
            self._orders.drops.append(request_id)
        if not (isinstance(params, dict) and params.get("do_remote_decode")):
            return False, None
        if not self._addresses:
            logger.error("cannot lend request %s: this engine's kv_role is kv_consumer", request_id)
            return False, None
        tokens = min(request.num_computed_tokens, request.num_prompt_tokens)
        if request.status not in _COMPLETED or not tokens:
            return False, None
        lease = Lease(request_id, next(self._serials), tokens)
        blocks = self._orders.leases[lease] = block_ids[: math.ceil(tokens / self._block_size)]
        ticket = Ticket(lease, self._addresses, _digest_of(request, tokens))
        return True, ticket.as_params() | {
            "remote_engine_id": self._roles.engine_id,
            "remote_block_ids": [blocks],
        }

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        orders, self._orders = self._orders, Orders()
        for request_id in *orders.loads, *orders.drops:
            if ticket := self._tickets.get(request_id):
                self._spent[ticket] = None
        while len(self._spent) > _SPENT_KEPT:
            self._spent.popitem(last=False)
        return orders

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        parallel, settings = self._config.parallel_config, self._settings
        rank = Rank(get_tensor_model_parallel_rank(), parallel.tensor_parallel_size)
        cache = cache_of(self._config, self._block_size, rank, kv_caches)
        port = None
        if self._roles.is_kv_producer:
            offset = parallel.data_parallel_index * rank.size + rank.number
            port = settings.port and settings.port + offset
        self.shutdown()
        self._worker = Worker(
            cache, get_ip(), port, settings.kv_lease_duration, settings.load_timeout
        )
        self._worker.pin()

    def unregister_kv_caches(self) -> None:
        """vLLM is about to put other memory behind the cache's addresses, as it does to sleep."""
        if self._worker:
            self._worker.unpin()

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.pin()

    def get_handshake_metadata(self) -> KVConnectorHandshakeMetadata | None:
        address = self._worker and self._worker.address
        return _Handshake(address) if address else None

    def bind_connector_metadata(self, connector_metadata: KVConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        assert isinstance(connector_metadata, Orders)
        self._orders = connector_metadata

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        assert self._worker is not None
        orders, self._orders = self._orders, Orders()
        self._worker.carry_out(orders)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        assert self._worker is not None
        return self._worker.results()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only once all of its layers are loaded."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any
    ) -> None:
        """Decode reads the blocks where they are."""

    def wait_for_save(self) -> None:
        """Nothing is saved."""

    def statistics(self) -> AgentStatistics:
        """Say what this worker has moved, and over which rails."""
        if self._worker is None:
            raise RuntimeError("only a worker's connector has statistics, once it has its cache")
        return self._worker.statistics()

    def shutdown(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.close()
