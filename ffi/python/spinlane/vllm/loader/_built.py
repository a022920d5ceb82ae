"""What a new model shows of itself and its key cannot: the kernels that it chose, and the sizes of its buffers."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn
from vllm.model_inspection import collect_layer_backends

from ._settings import NAME
from ._tensors import Modules, named_tensors


class Built(NamedTuple):
    # These decide the weights' layout, and depend on the packages that are installed.
    kernels: list[str]
    # Of all tensors but the parameters. A few models size theirs by the server's limits.
    shapes: dict[str, list[int]]

    @classmethod
    def of(cls, model: nn.Module) -> Built:
        shapes = {name: list(tensor.shape) for name, kind, tensor in named_tensors(model) if kind != "parameter"}
        return cls(_kernels(model), shapes)

    def check(self, modules: Modules) -> None:
        """Refuses a new model that was built otherwise."""
        if (kernels := _kernels(modules[""])) != self.kernels:
            raise ValueError(
                f"{NAME}: the weights were stored for the kernels {self.kernels}, and this server has {kernels}. "
                "Restart the store's daemon"
            )
        for name, stored in self.shapes.items():
            prefix, _, leaf = name.rpartition(".")
            if (shape := list(getattr(getattr(modules.get(prefix), leaf, None), "shape", stored))) != stored:
                raise ValueError(
                    f"{NAME}: the model's {name} has the shape {shape}, and was stored with {stored}. Use the first "
                    "server's --max-model-len, --max-num-seqs and --max-num-batched-tokens, or restart the daemon"
                )


def _kernels(model: nn.Module) -> list[str]:
    layers = [each for each in collect_layer_backends(model) if each.kind != "attention"]
    return [f"{each.backend} in {len(each.modules)} layers" for each in layers]
