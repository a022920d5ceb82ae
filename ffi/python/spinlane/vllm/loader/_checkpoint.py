"""Loading a checkpoint as vLLM does by default, and moving the result into the store."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import gc
from collections.abc import Iterator

import torch
from torch import nn
from vllm.compilation.wrapper import remove_bytecode_hooks
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_cache.protocol import UnsupportedQuantForIPCError, check_ipc_quant_support
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

import spinlane

from ._built import Built
from ._read_only import new_model
from ._settings import NAME
from ._tensors import View, describe

# One shard at a time is held twice. More of them would make each restart map more allocations.
_SHARDS = 32


@dataclasses.dataclass
class Loaded:
    """All that remains of a model that was loaded from its checkpoint."""

    built: Built
    views: list[View]
    storages: dict[str, torch.Tensor]

    def move_to(self, store: spinlane.Store) -> None:
        sizes = {name: storage.numel() for name, storage in self.storages.items()}
        # The largest tensor is held twice in any case.
        shard_bytes = max(sum(sizes.values()) // _SHARDS, *sizes.values())
        shards: list[list[str]] = [[]]
        room = shard_bytes
        for name, size in sizes.items():
            if size > room:
                shards.append([])
                room = shard_bytes
            shards[-1].append(name)
            room -= size
        for names in shards:
            store.load({name: self.storages.pop(name) for name in names})
            torch.accelerator.empty_cache()


def default_loader(load_config: LoadConfig) -> DefaultModelLoader:
    return DefaultModelLoader(_default(load_config))


def check_storable(config: VllmConfig, device: torch.device) -> None:
    """Refuses what shows in a model that has no weights yet."""
    with _without_trace(config, device) as config, set_default_torch_dtype(config.model_config.dtype):
        model = new_model(config)
        remove_bytecode_hooks(model)
        _check_new(model, config.model_config)


def load(config: VllmConfig, device: torch.device) -> Loaded:
    with _without_trace(config, device) as config:
        loader = _FirstLoader(config.load_config)
        model = loader.load_model(config, config.model_config)
        remove_bytecode_hooks(model)
    if any(hasattr(layer, "cpu_linear") and not layer.weight.numel() for layer in model.modules()):
        raise ValueError(f"{NAME} does not support CPU kernels that keep the weights to themselves, as oneDNN's do")
    loaded = Loaded(loader.built, *describe(model, loader.built.shapes))
    if added := {name.rpartition(".")[0] for view in loaded.views for name in view.names} - loader.module_names:
        raise ValueError(f"{NAME} does not support a model that adds the module {min(added)} while it is loaded")

    # Whatever still refers to the model must not keep its memory.
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)
    del model
    gc.collect()
    return loaded


@contextlib.contextmanager
def _without_trace(config: VllmConfig, device: torch.device) -> Iterator[VllmConfig]:
    """Gives the config for a model that the process forgets, since it goes on to build it again."""
    # Layers enter themselves in the config, and some models change it.
    config = copy.deepcopy(config)
    config.load_config = _default(config.load_config)
    had_workspace = workspace.is_workspace_manager_initialized()
    if not had_workspace:
        workspace.init_workspace_manager(device)
    with set_current_vllm_config(config):
        yield config
    config.compilation_config.static_forward_context.clear()
    _ROPE_DICT.clear()
    if not had_workspace:
        workspace.reset_workspace_manager()


def _default(load_config: LoadConfig) -> LoadConfig:
    return dataclasses.replace(load_config, load_format="auto", model_loader_extra_config={})


def _check_new(model: nn.Module, model_config: ModelConfig) -> None:
    try:
        check_ipc_quant_support(model)
    except UnsupportedQuantForIPCError as error:
        raise ValueError(f"{NAME} does not support this quantisation or kernel: {error}") from None
    for source in getattr(model, "secondary_weights", ()):
        if source.model_or_path != model_config.model:
            raise ValueError(f"{NAME} does not support a model that also loads {source.model_or_path!r}")
    if any(getattr(vars(module).get("impl"), "alibi_slopes", None) is not None for module in model.modules()):
        raise ValueError(f"{NAME} does not support a model whose attention backend keeps ALiBi slopes")


class _FirstLoader(DefaultModelLoader):
    """Refuses a model that cannot be stored before it reads any weights."""

    built: Built
    module_names: set[str]

    def create_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> nn.Module:
        model = super().create_model(vllm_config, model_config, prefix)
        _check_new(model, model_config)
        self.built = Built.of(model)
        self.module_names = {name for name, _ in model.named_modules(remove_duplicate=False)}
        return model
