"""A model's tensors as views of storages, which is how they are stored.

Kernels depend on ties, overlaps and padded strides, and some use dtypes that no file format has. So the store gets each
storage as bytes, under the name of its first tensor, and the views are described in the metadata.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

import spinlane

Kind = Literal["parameter", "buffer", "attribute"]
# A model's modules by all of their names. Walking it costs as much as mapping it, so that is done once.
Modules = dict[str, nn.Module]


class View(NamedTuple):
    kind: Kind
    names: list[str]
    storage: str
    device_type: str
    dtype: str
    shape: list[int]
    strides: list[int]
    offset: int


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Kind, torch.Tensor]]:
    """Gives every name of a tensor, and also those that a module keeps as plain attributes."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for kind in ("parameter", "buffer", "attribute"):
            for name, tensor in table_of(module, kind).items():
                if isinstance(tensor, torch.Tensor):
                    yield f"{prefix}.{name}" if prefix else name, kind, tensor


def table_of(module: nn.Module, kind: Kind) -> dict[str, Any]:
    return module._parameters if kind == "parameter" else module._buffers if kind == "buffer" else vars(module)


def describe(model: nn.Module, built: Container[str]) -> tuple[list[View], dict[str, torch.Tensor]]:
    """Returns the views, and the storages as bytes. Attributes that were not `built` are derived again later."""
    views: dict[tuple[Kind, int], View] = {}
    storages: dict[str, torch.Tensor] = {}
    name_at: dict[tuple[torch.device, int], str] = {}
    for name, kind, tensor in named_tensors(model):
        if tensor.is_meta or (kind == "attribute" and name not in built):
            continue
        if known := views.get((kind, id(tensor))):
            known.names.append(name)
            continue
        storage = tensor.untyped_storage()
        first = name_at.setdefault((tensor.device, storage.data_ptr()), name) if storage.nbytes() else name
        if first == name:
            storages[name] = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        dtype = str(tensor.dtype).removeprefix("torch.")
        place = list(tensor.shape), list(tensor.stride()), tensor.storage_offset()
        views[kind, id(tensor)] = View(kind, [name], first, tensor.device.type, dtype, *place)
    return list(views.values()), storages


def bind(modules: Modules, views: list[View], mapped: dict[str, spinlane.Tensor]) -> dict[str, torch.Tensor]:
    """Gives a model on the meta device its tensors, and returns the parameters' data.

    A storage that holds no parameter is copied, since vLLM writes to buffers.
    """
    parameters: dict[str, torch.Tensor] = {}
    shared = {view.storage for view in views if view.kind == "parameter"}
    storages: dict[str, torch.UntypedStorage] = {}
    for view in views:
        if view.storage not in storages:
            stored = mapped[view.storage]
            data = torch.from_dlpack(stored) if stored.nbytes else torch.empty(0, device=stored.device)
            storages[view.storage] = data.to(view.device_type, copy=view.storage not in shared).untyped_storage()
        storage = storages[view.storage]
        tensor = torch.empty(0, dtype=getattr(torch, view.dtype), device=storage.device)
        tensor.set_(storage, view.offset, view.shape, view.strides)
        if view.kind == "parameter":
            parameters |= dict.fromkeys(view.names, tensor)
            tensor = nn.Parameter(tensor, requires_grad=False)
        for name in view.names:
            prefix, _, leaf = name.rpartition(".")
            for kind in ("parameter", "buffer", "attribute"):
                table = table_of(modules[prefix], kind)
                old = table.get(leaf) if kind == view.kind else table.pop(leaf, None)
                if isinstance(old, torch.Tensor) and old.is_meta:
                    # The constructor may have handed it on, as attention's sinks go to the backend.
                    torch._C._swap_tensor_impl(old, tensor.detach())
            table_of(modules[prefix], view.kind)[leaf] = tensor
    return parameters
