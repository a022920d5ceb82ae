"""All that gives a worker's KV its meaning, and the combinations whose KV cannot be kept."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch
from vllm import __version__ as vllm_version
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from .._model import digest, max_shards, unsupported
from .._weights import weights_digest

# It changes with the meaning of keys or chunks, so that a release never reads what another meant otherwise.
_VERSION = 1
# These settings change what an encoder makes of the same media.
_MEDIA_SETTINGS = (
    "media_io_kwargs",
    "mm_device_do_normalize",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)


@dataclass(frozen=True)
class Shard:
    """One worker's part of one group."""

    namespace: str
    layers: list[list[torch.Tensor]]
    """Views whose first dimension is the scheduler's block id."""
    block_bytes: int
    copies: int
    """How many ranks have the same bytes."""
    copy: int
    """Which of those this rank is."""


def check_supported(config: VllmConfig, cache_config: KVCacheConfig) -> None:
    if refused := dict.fromkeys([*unsupported(config, cache_config), *_uncacheable(config, cache_config)]):
        raise ValueError(f"SpinlaneCacheConnector does not support {'; '.join(refused)}")


def _uncacheable(config: VllmConfig, cache_config: KVCacheConfig) -> Iterator[str]:
    model, caches_prefixes = config.model_config, config.cache_config.enable_prefix_caching
    if model.runner_type != "generate" or model.is_diffusion:
        yield "pooling and diffusion models"
    if not caches_prefixes and not config.scheduler_config.enable_chunked_prefill and not model.use_mla:
        # That is how vLLM runs a model whose KV depends on later tokens, and also MLA on a CPU.
        yield "turning off both prefix caching and chunked prefill"
    if cache_config.has_mamba_layers and not caches_prefixes:
        yield "Mamba layers without prefix caching, which keeps their states at the ends of blocks"
    if cache_config.has_mamba_layers and config.speculative_config is not None:
        yield "Mamba layers with speculative decoding"
    if config.parallel_config.enable_fault_tolerance or config.ec_transfer_config is not None:
        # With these a step may fail after it has written KV, and the server goes on.
        yield "fault tolerance and encoder cache connectors"


def shards(config: VllmConfig, cache_config: KVCacheConfig, views: dict[str, torch.Tensor]) -> dict[int, Shard]:
    """This worker's, by group."""
    tp_size = config.parallel_config.tensor_parallel_size
    tp_rank = config.parallel_config.rank % tp_size
    model = _describe_model(config, cache_config)
    kind = re.sub(r"\W", "", config.model_config.hf_config.model_type, flags=re.ASCII)[:64]
    found = {}
    for index, group in enumerate(cache_config.kv_cache_groups):
        if not group.kv_cache_specs:
            continue
        parts = _parts(config, group)
        copies = tp_size // parts
        layers = {name: _by_block(views[name], cache_config.num_blocks) for name in sorted(group.kv_cache_specs)}
        formats = [(name, group.kv_cache_specs[name], _format(layer)) for name, layer in layers.items()]
        namespace = f"vllm-{kind}-{digest(model, parts, formats)}-group{index}-shard{tp_rank // copies}"
        block_bytes = sum(view[0].nbytes for layer in layers.values() for view in layer)
        found[index] = Shard(namespace, list(layers.values()), block_bytes, copies, tp_rank % copies)
    return found


def _parts(config: VllmConfig, group: KVCacheGroup) -> int:
    """Into how many different parts tensor parallelism splits a group. All ranks have the same cache of MLA."""
    tp_size: int = config.parallel_config.tensor_parallel_size
    counts = {min(tp_size, max_shards(config, spec) or tp_size) for spec in group.distinct_specs}
    return counts.pop() if len(counts) == 1 else tp_size


def _by_block(view: torch.Tensor, blocks: int) -> list[torch.Tensor]:
    """A view counts kernel blocks, several of which may make one of the scheduler's."""
    count, rest = divmod(view.shape[0], blocks)
    if view.dim() != 4 or rest:
        raise ValueError(f"SpinlaneCacheConnector does not support a cache of the shape {tuple(view.shape)}")
    return [view[part::count] for part in range(count)]


def _format(layer: list[torch.Tensor]) -> object:
    """It leaves out the strides, which depend on the cache's size."""
    view = layer[0]
    order = sorted((dim for dim in range(view.dim()) if view.shape[dim] > 1), key=view.stride)
    return len(layer), view.dtype, view.shape[1:], order


def _describe_model(config: VllmConfig, cache_config: KVCacheConfig) -> str:
    model, cache, speculative = config.model_config, config.cache_config, config.speculative_config
    architecture = _without_paths(model.hf_config.to_dict())
    return digest(
        _VERSION,
        vllm_version,
        weights_digest(config).hex(),
        architecture,
        [model.dtype, model.quantization, model.quantization_config, model.disable_sliding_window],
        [model.model_impl, model.model_class_overrides, model.code_revision],
        # LongRoPE chooses its factors by the longest sequence that the server accepts.
        "long_factor" in str(architecture) and model.max_model_len,
        [getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS],
        [cache.cache_dtype, cache.kv_cache_dtype_skip_layers, cache.kv_cache_layout, cache.use_replayssm],
        config.num_hash_lookahead_tokens,
        speculative and speculative.draft_model_config and speculative.method,
        sorted(backend.get_name() for backend in get_current_attn_backends(config)),
        [(group.block_size, asdict(group.manager_config.params)) for group in cache_config.kv_cache_groups],
    )


def _without_paths(value: object) -> object:
    """Two containers may see the same files at different places."""
    if not isinstance(value, dict):
        return value
    return {str(key): _without_paths(item) for key, item in value.items() if key != "_name_or_path"}
