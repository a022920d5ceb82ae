"""The key of a rank's weights: all that decides their bytes, as named parts so that a refusal can say what differs."""

from __future__ import annotations

import dataclasses
import re

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.config.utils import normalize_value
from vllm.model_executor.model_loader.weight_cache.utils import build_weight_cache_key

from .._model import digest

Key = dict[str, str]

# It changes with the meaning of what is stored.
_VERSION = 2

# Many variables choose a kernel, and so a layout. These differ between servers that can share weights.
_UNRELATED_VARIABLE = re.compile("_(PORT|HOST|IP|TIMEOUT|LOG|PLUGINS|COMPILE|CUDAGRAPH|BIND|PROCESS_NAME|DP_RANK)(_|$)")


def settings_key(config: VllmConfig) -> Key:
    """All parts but the checkpoint. It must be taken before a model is built, since models change their config."""
    model, parallel, media = config.model_config, config.parallel_config, config.model_config.multimodal_config
    # This has the ranks, the dtypes, the quantisation and the kernels' backends.
    parts = dataclasses.asdict(build_weight_cache_key(config, model))
    del parts["checkpoint"], parts["revision"]
    parts |= {
        "loader_version": _VERSION,
        "torch_version": torch.__version__,
        "model_config": normalize_value(model.hf_config),
        "model_class": [model.model_impl, model.runner_type, model.convert_type, model.model_class_overrides],
        "code_revision": model.trust_remote_code and [model.code_revision, getattr(model.revision, "resolved", None)],
        "context_parallelism": [parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size],
        "communication": [parallel.all2all_backend, parallel.dcp_q_replicate, parallel.enable_hc_sp],
        "attention_backend": [config.attention_config.backend, config.attention_config.backend_per_kind],
        "encoder": media and [media.mm_encoder_tp_mode, media.is_multimodal_pruning_enabled()],
        "lora": config.lora_config is not None,
        "speculative_method": config.speculative_config and config.speculative_config.method,
        "additional_config": normalize_value(config.additional_config),
    }
    parts |= {name: value for name, value in envs.compile_factors().items() if not _UNRELATED_VARIABLE.search(name)}
    return {name: digest(value) for name, value in parts.items()}


def differences(ours: Key, stored: Key) -> list[str]:
    return [name for name in ours | stored if ours.get(name) != stored.get(name)]
