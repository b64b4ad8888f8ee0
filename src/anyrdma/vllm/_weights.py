"""Weight transfer: each trainer rank publishes what it has, and vLLM's workers pull from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import torch
import torch.distributed as dist
import vllm.distributed.weight_transfer.base as base
from vllm.utils.network_utils import get_ip, join_host_port

from .. import weights

_T = TypeVar("_T")


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    #: The publishers, each as ``"host:port"``.
    sources: list[str]
    #: In seconds, for the version to be whole, and then for each few tensors.
    timeout: float = 120


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    version: int

    def __post_init__(self) -> None:
        if type(self.version) is not int:
            raise TypeError(f"version must be an integer, not {self.version!r}")


class AnyRdmaWeightTransferEngine(base.WeightTransferEngine[InitInfo, UpdateInfo]):
    """The workers' end, which ``weight_transfer_config={"backend": "anyrdma"}`` chooses."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo

    _subscriber: weights.BlockingSubscriber | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self.shutdown()
        self._subscriber = weights.open_blocking_subscriber(init_info.sources)
        self._timeout = init_info.timeout

    def start_weight_update(self) -> None:
        # As in vLLM's own engines, this import is deferred: it loads the layers of every model.
        from vllm.model_executor.model_loader.reload import start_reload

        self._subscribed()
        start_reload(self.model)

    def receive_weights(self, update_info: UpdateInfo) -> None:
        model: Any = self.model
        model.load_weights(self._pull(update_info.version))

    def finish_weight_update(self) -> None:
        from vllm.model_executor.model_loader.reload import finish_reload

        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        if subscriber := self._subscriber:
            self._subscriber = None
            subscriber.close()

    def _subscribed(self) -> weights.BlockingSubscriber:
        if self._subscriber is None:
            raise RuntimeError('call init_weight_transfer_engine first, with {"sources": [...]}')
        return self._subscriber

    def _pull(self, version: int) -> Iterator[tuple[str, torch.Tensor]]:
        subscriber = self._subscribed()
        # Any other version will not do, since each of an engine's workers pulls on its own.
        newer_than = version - 1 if version else None
        for name, tensor in subscriber.pull(newer_than, like="torch", timeout=self._timeout):
            if subscriber.version != version:
                raise ValueError(
                    f"version {version} was asked for, but the sources have gone on to "
                    f"{subscriber.version}; publish the next only after update_weights returns"
                )
            yield name, tensor


@dataclass
class AnyRdmaTrainerInitInfo(base.TrainerInitInfo):
    """What each trainer rank passes to vLLM's ``WeightTransferTrainerFactory.trainer_init``."""

    backend: ClassVar[str] = "anyrdma"

    #: This rank's address, as the workers reach it. By default it is the one that vLLM would use.
    host: str | None = None
    port: int = 0
    #: What to cast floating-point tensors to before they move. That takes a copy of them.
    dtype: torch.dtype | None = None
    #: The ranks that take part: by default, all those of ``torch.distributed``.
    group: dist.ProcessGroup | None = None
    #: How many seconds a worker waits for the version to be whole, and then for each few tensors.
    timeout: float = InitInfo.timeout


class AnyRdmaTrainerEngine(base.TrainerWeightTransferEngine[AnyRdmaTrainerInitInfo]):
    """The trainer's end. Every rank makes each call, and if one fails they all raise."""

    init_info_cls = AnyRdmaTrainerInitInfo

    _publisher: weights.BlockingPublisher | None = None

    def __init__(
        self,
        init_info: AnyRdmaTrainerInitInfo,
        client: base.VLLMWeightSyncClient,
        source: base.WeightSource,
    ) -> None:
        super().__init__(
            client=client, source=source, is_sender=init_info.is_sender, rank=init_info.rank
        )
        self._info = init_info
        self._source = source
        #: That of the latest :meth:`send_weights`. The first is 1.
        self.version = 0

    @classmethod
    def trainer_init(
        cls,
        init_info: AnyRdmaTrainerInitInfo,
        *,
        client: base.VLLMWeightSyncClient,
        source: base.WeightSource | None = None,
    ) -> Self:
        if source is None:
            raise ValueError("anyrdma needs the weights: pass source=ModuleSource(model)")
        engine = cls(init_info, client, source)

        def listen() -> str:
            host = init_info.host or get_ip()
            engine._publisher = weights.open_blocking_publisher(host, init_info.port)
            return join_host_port(host, engine._publisher.port)

        def introduce() -> None:
            if engine.is_sender:
                client.init_weight_transfer_engine(
                    {"sources": sources, "timeout": init_info.timeout}
                )

        try:
            sources = engine._on_every_rank(listen)
            engine._on_every_rank(introduce)
        except BaseException:
            engine.shutdown()
            raise
        return engine

    def send_weights(self) -> None:
        """Return when the workers have the weights, which they read where they are."""
        if (publisher := self._publisher) is None:
            raise RuntimeError("the engine has been shut down")
        self.version += 1

        def publish() -> None:
            dtype, parts = self._info.dtype, dict(_parts_of(self._source, self.rank))
            publisher.publish(parts, self.version, dtype=dtype, snapshot=dtype is not None)

        def update() -> None:
            if self.is_sender:
                self.client.start_weight_update()
                self.client.update_weights({"version": self.version})
                self.client.finish_weight_update()

        try:
            self._on_every_rank(publish)
            self._on_every_rank(update)
        finally:
            publisher.withdraw()

    def shutdown(self) -> None:
        if publisher := self._publisher:
            self._publisher = None
            publisher.close()

    def _on_every_rank(self, function: Callable[[], _T]) -> list[_T]:
        """Wait for every rank's result, so that none goes on alone or waits for one that failed."""
        if not dist.is_initialized():
            return [function()]
        group = self._info.group
        outcomes: list[Any] = [None] * dist.get_world_size(group)
        try:
            result = function()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, f"rank {self.rank} failed: {error!r}"), group)
            raise
        dist.all_gather_object(outcomes, (result, None), group)
        if failures := [failure for _, failure in outcomes if failure]:
            raise RuntimeError(failures[0])
        return [result for result, _ in outcomes]


def _parts_of(source: base.WeightSource, rank: int) -> Iterator[tuple[str, Any]]:
    described = {meta.name: meta for meta in source.metadata}
    if source.implements_iter_local():
        for name, tensor in source.iter_local():
            meta = described[name]
            yield name, weights.Shard(tensor.detach(), meta.shape, _offset_of(meta, rank))
        return
    # Each tensor is gathered whole, so its owners take turns to keep one.
    turns = {name: turn for turn, name in enumerate(described)}
    for name, tensor in source.iter_full():
        owners = described[name].owners
        if owners is None or owners[turns[name] % len(owners)] == rank:
            yield name, tensor.detach()


def _offset_of(meta: base.ParamMeta, rank: int) -> list[int]:
    """Split as ``torch.chunk`` does, along each dimension of the mesh from the outermost."""
    offset, size = [0] * len(meta.shape), list(meta.shape)
    if meta.owners and meta.mesh_shape and meta.placements:
        position, stride = meta.owners.index(rank), len(meta.owners)
        for ranks, placement in zip(meta.mesh_shape, meta.placements, strict=True):
            stride //= ranks
            coordinate, position = divmod(position, stride)
            if isinstance(placement, base.Shard):
                dim = placement.dim
                chunk = -(-size[dim] // ranks)
                start = min(coordinate * chunk, size[dim])
                offset[dim] += start
                size[dim] = min(chunk, size[dim] - start)
    return offset
