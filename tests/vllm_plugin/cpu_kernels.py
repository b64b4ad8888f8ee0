"""A vLLM plug-in with which its official wheel decodes greedily on the CPU.

That wheel is built for CUDA, and lacks the C++ kernels of vLLM's CPU runner. These do their work in
plain PyTorch. They replace internals, so they suit only the version that the tests pin.
"""

import os
from unittest import mock

import torch


def _batch(rows, starts):
    """Yield each request's place in the batch, its row in the runner's state, and its tokens."""
    starts = starts.tolist()
    for place, row in enumerate(rows.tolist()):
        if row >= 0:
            yield place, row, slice(starts[place], starts[place + 1])


def _length(span):
    return span.stop - span.start


def gather_block_table_cpu(table, output, rows, counts, padded_size):
    for place, row in enumerate(rows.tolist()):
        output[place, : counts[row]] = table[row, : counts[row]]


def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, is_enabled, pad):
    slots[:] = pad
    if is_enabled:
        for _, row, span in _batch(rows, starts):
            blocks = table[row][positions[span] // block_size]
            slots[span] = blocks * block_size + positions[span] % block_size


def prepare_prefill_inputs_cpu(inputs, next_tokens, rows, starts, tokens, prompt_sizes, computed):
    for _, row, span in _batch(rows, starts):
        rest = tokens[row, computed[row] : prompt_sizes[row]]
        if len(rest):
            inputs[span] = rest[: _length(span)]
        if len(rest) > _length(span):
            next_tokens[..., row] = rest[_length(span)]


def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths[:] = 0
    for place, row, span in _batch(rows, starts):
        positions[span] = computed[row] + torch.arange(_length(span))
        lengths[place] = computed[row] + _length(span)


def combine_sampled_and_draft_tokens_cpu(inputs, rows, latest, starts, lengths, prompt_sizes, *_):
    for place, row, span in _batch(rows, starts):
        if lengths[place] > prompt_sizes[row]:
            inputs[span.stop - 1] = int(latest[row])
    return (starts[1 : len(rows) + 1] - 1).long()


def post_update_cpu(rows, computed, latest, _, sampled, counts, rejected, starts, tokens, sizes):
    for place, row, span in _batch(rows, starts):
        computed[row] += _length(span) - rejected[place]
        if counts[place]:
            latest[row] = tokens[row, sizes[row]] = sampled[place, 0]
            sizes[row] += 1


def gumbel_sample_cpu(logits, *_):
    return torch.argmax(logits, dim=-1)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    slots, block_size = slots[: len(keys)], key_cache.size(2)
    is_real = slots >= 0
    blocks, places = slots[is_real] // block_size, slots[is_real] % block_size
    for cache, new in (key_cache, keys), (value_cache, values):
        cache[blocks, :, places] = new[: len(slots)][is_real]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    block_size, repeats = key_cache.size(2), query.size(1) // key_cache.size(1)
    for place, _, span in _batch(torch.arange(len(query_start_loc) - 1), query_start_loc):
        positions = torch.arange(seq_lens[place])
        where = block_table[place][positions // block_size], slice(None), positions % block_size
        keys = key_cache[where].repeat_interleave(repeats, dim=1)
        values = value_cache[where].repeat_interleave(repeats, dim=1)
        scores = torch.einsum("qhd,khd->hqk", query[span], keys) * scale
        is_later = positions > positions[len(positions) - _length(span) :, None]
        shares = scores.masked_fill(is_later, -torch.inf).softmax(dim=-1)
        output[span] = torch.einsum("hqk,khd->qhd", shares, values)


def install():
    from vllm import _cpu_ops, triton_utils
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils import system_utils

    for name, kernel in globals().items():
        if name.startswith("cpu_") or name.endswith("_cpu"):
            assert hasattr(_cpu_ops, name), name
            setattr(_cpu_ops, name, kernel)
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    # For the sake of CUDA, which nothing here uses, vLLM would import itself in more processes.
    registry._run_in_subprocess = lambda function: function()
    system_utils.cuda_is_in_bad_fork = lambda: False
    update_config = CpuPlatform.check_and_update_config

    def update_config_without_triton(config):
        # On x86 vLLM demands Triton for the CPU, though its standalone runner makes no use of it.
        with mock.patch.object(triton_utils, "HAS_TRITON", True):
            update_config(config)
        # A worker that is spawned takes many seconds to import vLLM again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = os.environ.get("TEST_START_METHOD", "spawn")

    CpuPlatform.check_and_update_config = staticmethod(update_config_without_triton)
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)
