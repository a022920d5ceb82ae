"""Binding a torch module to a store's tensors."""

from __future__ import annotations

import copy
import re
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ._errors import Error, make, warn

State = dict[str, torch.Tensor]
Copies = MutableMapping[torch.UntypedStorage, torch.UntypedStorage]
_NAMES_SHOWN = 5


def bind(
    module: Callable[[], nn.Module],
    stored: State,
    device: str,
    private: Iterable[str],
    shared: Iterable[str],
    copies: Copies,
) -> nn.Module:
    """Adds each private storage that it makes to `copies`, with the stored one that it was copied from."""
    if not isinstance(module, nn.Module):
        module = _build_without_parameters(module)
    if not isinstance(module, nn.Module):
        raise TypeError(f"bind takes a torch module or a function that returns one, and got a {type(module).__name__}")
    own = module.state_dict(keep_vars=True)
    to_copy = (_matching(module, private) | _written(module)) - _matching(module, shared)
    state = _with_ties(own, _with_names_of(module, own, stored))
    try:
        # Unlike assigning by name, this runs the module's own hooks, which may rename an older checkpoint's tensors.
        missing, unused = module.load_state_dict(state, strict=False, assign=True)
    except RuntimeError as error:
        raise make("Mismatch", f"the store holds another model: {error}", None) from None
    if missing:
        others = f", and has {_listed(unused)} that the module lacks" if unused else ""
        raise make("Mismatch", f"the store lacks the module's {_listed(missing)}{others}", None)
    _settle(module, {_storage(tensor) for tensor in stored.values()}, to_copy, device, copies)
    ignored = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    if unused := [name for name in unused if not any(re.search(pattern, name) for pattern in ignored)]:
        warn(f"the module does not use the store's {_listed(unused)}")
    return module


def _build_without_parameters(build: Callable[[], nn.Module]) -> nn.Module:
    """Under `torch.device("meta")` the buffers would have no values either, and a checkpoint lacks some of them."""
    builder, placeholders = threading.get_ident(), WeakTensorKeyDictionary()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        # The hook sees every thread's modules. A parameter that is on meta already is being tied.
        if threading.get_ident() != builder or type(parameter) is not nn.Parameter or parameter.is_meta:
            return parameter
        # Its maker may give it to several modules.
        if parameter not in placeholders:
            placeholders[parameter] = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        placeholder: nn.Parameter = placeholders[parameter]
        return placeholder

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return build()


def _tensors_of(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def _matching(module: nn.Module, patterns: Iterable[str]) -> set[str]:
    names = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (found := {name for name, _ in _tensors_of(module) if fnmatchcase(name, pattern)}):
            raise _invalid(f"the module has no parameter or buffer that matches {pattern!r}")
        names |= found
    return names


def _written(module: nn.Module) -> set[str]:
    """What a forward pass may write: any buffer, and an embedding that is renormalised in place."""
    names = {name for name, _ in module.named_buffers(remove_duplicate=False)}
    for prefix, part in module.named_modules(remove_duplicate=False):
        if isinstance(part, (nn.Embedding, nn.EmbeddingBag)) and part.max_norm is not None:
            names |= {name for name, _ in part.named_parameters(prefix)}
    return names


def _with_names_of(module: nn.Module, own: State, stored: State) -> State:
    """A checkpoint of transformers may be of a model with its head or without, which differ by a prefix."""
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    is_in_module, is_in_store = (any(name.startswith(prefix) for name in names) for names in (own, stored))
    if is_in_module and not is_in_store:
        return {name if name in own else prefix + name: tensor for name, tensor in stored.items()}
    if is_in_store and not is_in_module:
        return {name.removeprefix(prefix): tensor for name, tensor in stored.items()}
    return stored


def _with_ties(own: State, stored: State) -> State:
    """Gives a name that the store lacks the tensor that the module ties it to, since a checkpoint has only one of them.

    A name that the store has keeps its own tensor, even an equal one: a later commit may have been trained untied.
    """
    first = {id(tensor): stored[name] for name, tensor in reversed(own.items()) if name in stored}
    tensors = ((name, tensor) for name, tensor in own.items() if isinstance(tensor, torch.Tensor))
    return {name: first[id(tensor)] for name, tensor in tensors if id(tensor) in first} | stored


def _settle(module: nn.Module, in_store: set[int], to_copy: set[str], device: str, copies: Copies) -> None:
    """Makes tied parameters one object, copies what may be written, and moves what the store lacks to its device."""
    tensors = list(_tensors_of(module))
    if empty := [name for name, tensor in tensors if tensor.is_meta]:
        raise _invalid(
            f"the module's {_listed(empty)} are on the meta device and not in the store; give bind a function that "
            'builds the module, and do not use torch.device("meta")'
        )
    # Whatever shares a storage with a private tensor sees its writes, so the storage is copied whole, and once.
    private = {_storage(tensor) for name, tensor in tensors if name in to_copy}
    memo: dict[int, object] = {}
    settled: dict[object, torch.Tensor] = {}
    for name, tensor in tensors:
        is_stored = tensor.numel() > 0 and _storage(tensor) in in_store
        key = (type(tensor), _place(tensor)) if is_stored else id(tensor)
        if key not in settled:
            values = tensor.detach()
            if not is_stored:
                values = values.to(device)
            elif _storage(tensor) in private:
                values = copy.deepcopy(values, memo)
                copies[values.untyped_storage()] = tensor.untyped_storage()
            settled[key] = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, settled[key])


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more


def _invalid(text: str) -> Error:
    return make("InvalidArgument", text, None)
