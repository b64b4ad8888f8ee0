"""One worker's KV cache: which kinds can be transferred, and what two engines must agree on."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import vllm
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MLAAttentionSpec

from ..transfer import Pages
from ._protocol import Rank


@dataclass(frozen=True)
class Cache:
    #: A layer's dimensions are blocks, the kernel's blocks in each, heads, tokens and content.
    layers: dict[str, torch.Tensor]
    rank: Rank
    #: The model's KV heads, on all ranks together.
    heads: int
    traits: dict[str, str]

    def pages(self, blocks: list[int], heads: slice = slice(None)) -> Pages:
        return Pages.of({name: layer[:, :, heads] for name, layer in self.layers.items()}, blocks)


def _refusal(what: str) -> ValueError:
    return ValueError(f"AnyRdmaConnector does not handle {what}")


def check_kind(config: VllmConfig, cache_config: KVCacheConfig) -> None:
    """Refuse unless each worker has every layer, and a block in it for each run of tokens."""
    for kind in "pipeline", "decode_context", "prefill_context":
        if getattr(config.parallel_config, f"{kind}_parallel_size") > 1:
            raise _refusal(f"{kind}_parallel_size above 1; use tensor parallelism")
    if config.num_reprefillable_tokens:
        raise _refusal("speculation with several MTP modules")
    if len(groups := cache_config.kv_cache_groups) != 1:
        raise _refusal(f"a cache of {len(groups)} groups of layers, as hybrid models have")
    if groups[0].manager_cls is not FullAttentionManager:
        raise _refusal(f"a cache under {groups[0].manager_cls.__name__}, only full attention")
    for name, spec in groups[0].kv_cache_specs.items():
        if type(spec) not in (AttentionSpec, MLAAttentionSpec) or spec.tokens_per_state != 1:
            raise _refusal(f"the cache of {name}, which is {spec}")


def cache_of(
    config: VllmConfig, block_size: int, rank: Rank, tensors: dict[str, torch.Tensor]
) -> Cache:
    model = config.model_config
    heads = 1 if model.use_mla else model.get_total_num_kv_heads()
    own = len(rank.share_of(heads))
    layers = {}
    for name, tensor in tensors.items():
        if tensor.dim() != 4 or tensor.shape[1] != own or block_size % tensor.shape[2]:
            raise _refusal(
                f"the cache of {name}, whose shape is {tuple(tensor.shape)} and not "
                f"(blocks, {own} heads, {block_size} tokens, content)"
            )
        layers[name] = tensor.unflatten(0, (-1, block_size // tensor.shape[2]))
    traits = {
        "the model": model.model,
        "the revision": model.revision,
        "the overrides": model.hf_overrides if isinstance(model.hf_overrides, dict) else {},
        "the quantization": model.quantization,
        "the dtype": model.dtype,
        "the cache's dtype": config.cache_config.cache_dtype,
        "the block size": block_size,
        "the number of KV heads": heads,
        # These two decide what the bytes within a block mean.
        "the attention backend": [each.get_name() for each in get_current_attn_backends(config)],
        "vLLM's version": vllm.__version__,
    }
    return Cache(layers, rank, heads, {name: str(value) for name, value in traits.items()})
