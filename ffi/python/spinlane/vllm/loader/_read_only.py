"""Keeps vLLM from writing to the stored weights, which other servers use and which a GPU maps read-only."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import utils
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.model_executor.utils import weights_already_processed
from vllm.v1.worker import gpu_worker

from ._settings import NAME
from ._tensors import Modules


def refuse(what: str) -> NoReturn:
    raise ValueError(f"{NAME} does not support {what}: the weights are shared, and read-only")


def new_model(config: VllmConfig) -> nn.Module:
    """Builds it with no memory, and without vLLM's record for reloading, which is slow to make."""
    record, utils.record_metadata_for_reloading = utils.record_metadata_for_reloading, lambda model: None
    try:
        with torch.device("meta"):
            return utils.initialize_model(config)
    except (NotImplementedError, RuntimeError) as error:
        raise ValueError(f"{NAME} does not support a model that cannot be built on the meta device: {error}") from error
    finally:
        utils.record_metadata_for_reloading = record


def refuse_updates(model: nn.Module) -> None:
    model.add_module("_spinlane_read_only", _RefusesReloads())
    # vLLM has no hook before this write.
    gpu_worker.zero_weights = lambda model: refuse("reset_weights")


def prepare_layers(
    modules: Modules, stored: dict[str, torch.Tensor], config: ModelConfig, device: torch.device
) -> None:
    """Runs vLLM's hooks for weights that are processed already, which set up kernels and derive small tensors."""
    # The ties are restored already, and vLLM would copy the embeddings to the host to compare them.
    modules[""]._word_embeddings_tie_checked = True
    with weights_already_processed(), _SkipsWrites(stored.values()):
        utils.process_weights_after_loading(modules[""], config, device)
    for name, data in stored.items():
        prefix, _, leaf = name.rpartition(".")
        parameter = modules[prefix]._parameters.get(leaf)
        if parameter is not None and not parameter.is_set_to(data):
            if not _has_same_bytes(parameter, data):
                raise ValueError(f"{NAME} does not support a model that processes its {name} again at every start")
            parameter.data = data
    for prefix, module in modules.items():
        for helper in ("impl", "quant_method"):
            for name, value in getattr(vars(module).get(helper), "__dict__", {}).items():
                if isinstance(value, torch.Tensor) and value.is_meta:
                    raise ValueError(f"{NAME} does not support a model that keeps a tensor in {prefix}.{helper}.{name}")
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and tensor.is_meta:
                    # The first server's model had dropped it by the end of its loading.
                    table[name] = None


def _has_same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    return bool(torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (one, other))))


class _RefusesReloads(nn.Module, WeightReloadValidator):
    def validate_weight_reload(self) -> None:
        refuse("reload_weights, which no level of sleep needs here")


class _SkipsWrites(TorchDispatchMode):
    """Some hooks, such as latent attention's, write a parameter again. The store has its final value already."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors} - {0}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_in_place = operator._schema.name.endswith("_") and torch.Tag.inplace_view not in operator.tags
        if is_in_place and torch.is_tensor(args[0]) and args[0].untyped_storage().data_ptr() in self._addresses:
            return args[0]
        return operator(*args, **(kwargs or {}))
