"""Lets vLLM's own wheel, which has only CUDA kernels, serve greedy requests on a CPU.

It selects vLLM's CPU runner that needs no Triton, and gives the C++ kernels of that runner a body in torch. The
scheduler, the KV manager, the connectors and the server are untouched. A feature that needs another kernel fails with
AttributeError.
"""

import os

import torch


def install():
    """Every process of vLLM calls this, as a plugin."""
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        return
    from vllm import _cpu_ops
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    # On x86 vLLM insists on triton-cpu, which PyPI lacks.
    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    # Even an eager server would compile its functions for log probabilities.
    torch.compiler.set_stance("force_eager")
    for name, kernel in globals().items():
        if name.endswith("_cpu") or name.startswith("cpu_att"):
            setattr(_cpu_ops, name, kernel)
    if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "fork":
        keep_forking(CpuPlatform)


def keep_forking(platform):
    """The CPU platform insists on spawning, and then each process spends most of its start on importing vLLM anew."""
    from vllm.utils import system_utils

    system_utils._maybe_force_spawn = lambda: None
    update = platform.check_and_update_config

    def update_and_fork(cls, config):
        update(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    platform.check_and_update_config = classmethod(update_and_fork)


def spans(rows, starts):
    starts = starts.tolist()
    return [(row, starts[i], starts[i + 1]) for i, row in enumerate(rows.tolist())]


def gather_block_table_cpu(table, out, rows, counts, _padded):
    for i, row in enumerate(rows.tolist()):
        n = int(counts[row])
        out[i, :n] = table[row, :n]


def compute_slot_mapping_cpu(table, slots, rows, starts, positions, size, enabled, pad):
    slots.fill_(pad)
    for row, a, b in spans(rows, starts) if enabled else ():
        at = positions[a:b]
        slots[a:b] = table[row, at // size].long() * size + at % size


def prepare_prefill_inputs_cpu(ids, _next, rows, starts, tokens, prompt_len, computed):
    for row, a, b in spans(rows, starts):
        done = int(computed[row])
        if done < prompt_len[row]:
            ids[a:b] = tokens[row, done : done + b - a]


def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for i, (row, a, b) in enumerate(spans(rows, starts)):
        done = int(computed[row])
        positions[a:b] = torch.arange(done, done + b - a)
        lengths[i] = done + b - a


def combine_sampled_and_draft_tokens_cpu(ids, rows, last, starts, lengths, prompt_len, *_):
    for i, (row, _a, b) in enumerate(spans(rows, starts)):
        if lengths[i] > prompt_len[row]:
            ids[b - 1] = int(last[row])
    return starts[1 : len(rows) + 1].long() - 1


def post_update_cpu(rows, computed, last, _bins, sampled, count, _rejected, starts, tokens, total):
    for i, row in enumerate(rows.tolist()):
        if row >= 0 and count[i]:
            last[row] = tokens[row, int(total[row])] = int(sampled[i, 0])
            total[row] += 1
        if row >= 0 and starts is not None:
            computed[row] += starts[i + 1] - starts[i]


def apply_logit_bias_cpu(*_):
    pass  # vllm-router sends min_tokens to the prefiller, whose token nobody reads.


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_, **__):
    live = (slots >= 0).nonzero().flatten()
    block, offset = slots[live] // keys.shape[2], slots[live] % keys.shape[2]
    keys[block, :, offset], values[block, :, offset] = key[live], value[live]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, **_
):
    starts, size = query_start_loc.tolist(), key_cache.shape[2]
    for i, n in enumerate(seq_lens.tolist()):
        a, b = starts[i], starts[i + 1]
        if a == b:
            continue
        blocks = block_table[i, : -(-n // size)].long()
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n] for c in (key_cache, value_cache))
        age = torch.arange(n - (b - a), n)[:, None] - torch.arange(n)
        mask = (age >= 0) & (age < (sliding_window if sliding_window > 0 else n))
        q = query[a:b].transpose(0, 1)[None]
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        output[a:b] = out[0].transpose(0, 1)


def cpu_attn_get_scheduler_metadata(**_):
    return None
