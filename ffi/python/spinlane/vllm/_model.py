"""What the connector needs to know of a model and its cache, and the combinations that it refuses."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict

from vllm import __version__ as vllm_version
from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheSpec,
    KVQuantMode,
    MambaSpec,
    MLAAttentionSpec,
)

# It changes with the meaning of the parameters, so that two releases which disagree refuse each other.
_PROTOCOL = 1


def digest(*facts: object) -> str:
    """Hashes values that JSON can hold, alike in every process."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


class Model:
    """The scheduler and every worker of an instance derive the same one."""

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig) -> None:
        refused = list(dict.fromkeys(unsupported(config, cache_config)))
        if config.speculative_config is not None:
            refused.append("speculative decoding")
        if refused:
            raise ValueError(f"SpinlaneConnector does not support {'; '.join(refused)}")
        groups = cache_config.kv_cache_groups
        self.tp_size: int = config.parallel_config.tensor_parallel_size
        self.has_mamba = any(group.manager_cls is MambaManager for group in groups)
        # The decoder always computes the prompt's last token. A window or a state must be as it was before that one.
        self.tokens_left_to_decoder = int(any(group.manager_cls is not FullAttentionManager for group in groups))
        splits = {max_shards(config, spec) for group in groups for spec in group.distinct_specs}
        # None means that only a peer of the same tensor-parallel size has the same shards.
        self._max_shards = splits.pop() if len(splits) == 1 else None

        model = config.model_config
        self.fingerprint = digest(
            _PROTOCOL,
            vllm_version,
            model.model,
            model.revision,
            model.quantization,
            model.dtype,
            config.cache_config.cache_dtype,
            getattr(model.hf_text_config, "rope_parameters", None),
            model.get_total_num_hidden_layers(),
            model.get_total_num_kv_heads(),
            [_describe(group) for group in groups],
            # A smaller offered block would leave part of a loaded one neither written nor zeroed.
            cache_config.needs_kv_cache_zeroing and [group.block_size for group in groups],
            self._max_shards or f"tensor-parallel size {self.tp_size}",
        )

    def _shard_count(self, tp_size: int) -> int:
        return min(tp_size, self._max_shards or tp_size)

    def shard_of(self, tp_rank: int) -> int:
        """Which part of the heads a rank has. Ranks beyond the number of heads have copies."""
        return tp_rank * self._shard_count(self.tp_size) // self.tp_size

    def owners_of(self, tp_rank: int, owner_tp_size: int) -> list[int]:
        """The prefiller's ranks that together have a rank's heads, each head once."""
        ours, theirs = self._shard_count(self.tp_size), self._shard_count(owner_tp_size)
        shard, copies = self.shard_of(tp_rank), owner_tp_size // theirs
        overlapping = range(shard * theirs // ours, -(-(shard + 1) * theirs // ours))
        return [index * copies + tp_rank % copies for index in overlapping]


def max_shards(config: VllmConfig, spec: KVCacheSpec) -> int | None:
    """Into how many parts tensor parallelism can split a layer's cache by whole heads, if it does so."""
    if not isinstance(spec, AttentionSpec) or spec.num_heads != spec.num_kv_heads:
        return None
    if isinstance(spec, MLAAttentionSpec):
        return 1 if spec.max_tp_shards == 1 else None
    heads: int = config.model_config.get_total_num_kv_heads()
    return heads if spec.num_kv_heads == max(1, heads // config.parallel_config.tensor_parallel_size) else None


def _describe(group: KVCacheGroup) -> object:
    if group.manager_cls is FullAttentionManager:
        return "full"
    # A state is copied as bytes, so the engine cannot see what it holds.
    states = [(spec.shapes, spec.dtypes) for spec in group.distinct_specs if isinstance(spec, MambaSpec)]
    # With unequal blocks, a window's first block would be filled in part, and then enter the prefix cache.
    return group.manager_cls.__name__, group.block_size, asdict(group.manager_config.params), states


def unsupported(config: VllmConfig, cache_config: KVCacheConfig) -> Iterator[str]:
    """What neither connector can serve."""
    parallel = config.parallel_config
    if config.device_config.device_type not in ("cpu", "cuda"):
        yield f"the device {config.device_config.device_type}"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism"
    if parallel.distributed_executor_backend == "external_launcher":
        yield "the external launcher"
    if config.aux_output_config.enabled:
        yield "auxiliary outputs"
    media = config.model_config.multimodal_config
    if media and media.mm_processor_cache_gb == 0 and not config.cache_config.enable_prefix_caching:
        # vLLM then numbers media and does not hash them, so a key would not tell two images apart.
        yield "a multimodal model with both --mm-processor-cache-gb 0 and no prefix caching"
    for group in cache_config.kv_cache_groups:
        if group.manager_cls not in (FullAttentionManager, SlidingWindowManager, MambaManager):
            yield f"KV cache groups of {group.manager_cls.__name__}"
        if not group.enable_kv_transfer or group.host_resident:
            yield "KV cache groups that lie on the host or are not transferred"
        if group.prefix_replay_tokens:
            yield "bounded replay of sliding windows"
        for spec in group.distinct_specs:
            if type(spec) not in (AttentionSpec, MLAAttentionSpec, MambaSpec):
                yield f"caches of {type(spec).__name__}"
            elif isinstance(spec, AttentionSpec):
                if spec.kv_quant_mode not in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR):
                    yield f"the KV cache quantisation {spec.kv_quant_mode.name}"
                if spec.tokens_per_state != 1 or spec.cache_role is not None:
                    yield "compressed or sparse attention"
