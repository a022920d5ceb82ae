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
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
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
    torch.ops._C.causal_conv1d_update_cpu_vec = causal_conv1d_update_cpu_vec
    # Only Triton saves a state from the middle of a step. Without that, the scheduler ends a step there.
    MambaMixer2.get_cache_checkpoint_alignment = lambda self: None
    if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "fork":
        keep_forking(CpuPlatform)


def keep_forking(platform):
    """The CPU platform insists on spawning, and then each process spends most of its start on importing vLLM anew."""
    from vllm.utils import system_utils
    from vllm.v1.executor import multiproc_executor

    system_utils._maybe_force_spawn = multiproc_executor._maybe_force_spawn = lambda: None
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


def mla_decode_kvcache_cpu(out, query, cache, scale, block_tables, seq_lens):
    for i, n in enumerate(seq_lens.tolist()):
        latents = cache[block_tables[i, : -(-n // cache.shape[-2])].long()].flatten(0, -2)[:n]
        out[i] = (query[i] @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]


def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, _starts, _pad):
    slots = slots.flatten().long()
    window = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = window[..., 1:]
    out = (window * weight).sum(-1) + (0 if bias is None else bias)
    return torch.nn.functional.silu(out) if activation else out


def ssm_step(state, x, dt, a, b, c):
    """One token's update of states `[head, channel, state]`, and what it reads from them. Heads share `b` and `c`."""
    b, c = (each.repeat_interleave(len(x) // len(each), 0)[:, None] for each in (b, c))
    state.mul_((dt[..., None] * a).exp()).add_((dt * x)[..., None] * b)
    return (state * c).sum(-1)


def mamba_chunk_scan_fwd_cpu(out, states, x, dt, a, b, c, d, _z, starts):
    for row, first, end in spans(torch.arange(len(states)), starts):
        for i in range(first, end):
            out[i] = ssm_step(states[row], x[i], dt[i, :, None], a[:, None, None], b[i], c[i]) + d[:, None] * x[i]


def selective_state_update_cpu(states, x, dt, a, b, c, d, _z, dt_bias, _softplus, sources, targets, _null, out, *_):
    dt = torch.nn.functional.softplus(dt + dt_bias)
    for i, source in enumerate(sources.flatten().tolist()):
        state = states[source].clone()
        out[i] = ssm_step(state, x[i], dt[i], a, b[i], c[i]) + d * x[i]
        states[source if targets is None else targets.flatten()[i]] = state


def cpu_attn_get_scheduler_metadata(**_):
    return None
