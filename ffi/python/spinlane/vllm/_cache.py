"""A worker's KV cache as the engine sees it: registered views, and vLLM's block ids in the views' terms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

import spinlane

from ._model import Model, digest
from ._params import Stage

# These keep each token's keys and values together. Others, such as the CPU's, arrange a block in their own way, so
# both sides must have kernel blocks of one size.
_BACKENDS_BY_TOKEN = {"FLASH_ATTN", "TRITON_ATTN"}


@dataclass(frozen=True)
class _Layer:
    number: int
    group: int
    view: torch.Tensor
    is_attention: bool


@dataclass(frozen=True)
class Pull:
    group: int
    layers: range
    positions: range
    ids: list[int]


class Cache:
    def __init__(self, config: KVCacheConfig, views: dict[str, torch.Tensor], *, is_stage: bool) -> None:
        self._block_sizes = [group.block_size for group in config.kv_cache_groups]
        # vLLM does not zero the blocks of a load. Where it zeroes others, the prefiller's zeroed tail must come too.
        self._pulls_whole_blocks: bool = config.needs_kv_cache_zeroing
        specs = {
            name: (index, spec)
            for index, group in enumerate(config.kv_cache_groups)
            for name, spec in group.kv_cache_specs.items()
        }
        self._layers = [
            _Layer(number, specs[name][0], views[name], isinstance(specs[name][1], AttentionSpec))
            for number, name in _number_layers(list(specs), is_stage=is_stage)
        ]
        # A view counts kernel blocks, several of which may make one of the scheduler's. A stage may lack a group.
        self._kernel_blocks = [0] * len(self._block_sizes)
        for layer in self._layers:
            count, rest = divmod(layer.view.shape[0], config.num_blocks)
            if layer.view.dim() != 4 or rest or self._kernel_blocks[layer.group] not in (0, count):
                raise ValueError(f"SpinlaneConnector does not support a cache of the shape {tuple(layer.view.shape)}")
            self._kernel_blocks[layer.group] = count
        self.device: torch.device = self._layers[0].view.device
        self.first_layer, self.last_layer = self._layers[0].number, self._layers[-1].number

    def register(
        self, lane: spinlane.Lane, model: Model, tp_rank: int, backends: list[str], *, direct: bool
    ) -> spinlane.KvCache:
        kernel_blocks = {(layer.group, layer.view.shape[2]) for layer in self._layers if layer.is_attention}
        block_sizes = None if _BACKENDS_BY_TOKEN.issuperset(backends) else sorted(kernel_blocks)
        shard = model.shard_of(tp_rank)
        return lane.register(
            [layer.view for layer in self._layers],
            groups=[layer.group for layer in self._layers],
            layer_numbers=[layer.number for layer in self._layers],
            dims=["BHNC" if layer.is_attention else None for layer in self._layers],
            first_head=[shard * layer.view.shape[1] if layer.is_attention else 0 for layer in self._layers],
            fingerprint=int(digest(model.fingerprint, sorted(backends), block_sizes)[:16], 16),
            direct=direct,
        )

    def allocations(self) -> list[torch.Tensor]:
        """The memory that the views lie in, as bytes."""
        storages = {layer.view.untyped_storage().data_ptr(): layer.view.untyped_storage() for layer in self._layers}
        return [torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage) for storage in storages.values()]

    def kernel_ids(self, block_ids: list[list[int]]) -> list[list[int]]:
        return [
            ids if count == 1 else [block * count + part for block in ids for part in range(count)]
            for ids, count in zip(block_ids, self._kernel_blocks, strict=True)
        ]

    def is_covered_by(self, stages: tuple[Stage, ...]) -> bool:
        return all(any(stage.has(layer.number) for stage in stages) for layer in self._layers)

    def pulls(
        self, stage: Stage, tokens: int, first_positions: list[int], block_ids: list[list[int]]
    ) -> Iterator[Pull]:
        """What this cache takes from one stage of a prefiller, group by group."""
        shared = [layer for layer in self._layers if stage.has(layer.number)]
        for group, ids in enumerate(self.kernel_ids(block_ids)):
            numbers = [layer.number for layer in shared if layer.group == group]
            if not numbers or not ids:
                continue
            count, block_size = self._kernel_blocks[group], self._block_sizes[group]
            if not self._pulls_whole_blocks:
                # Kernel blocks beyond the last token may lie beyond the offer too, if its blocks are smaller.
                ids = ids[: len(ids) - (-tokens % block_size) * count // block_size]
            first = first_positions[group] * count
            yield Pull(group, range(numbers[0], numbers[-1] + 1), range(first, first + len(ids)), ids)


def _number_layers(names: list[str], *, is_stage: bool) -> list[tuple[int, str]]:
    """Gives each cache the number in its name, which every pipeline stage agrees on. They come in that order."""
    indexed = sorted(([int(part) for part in name.split(".") if part.isdigit()], name) for name in names)
    numbered = [(indices[0], name) for indices, name in indexed if len(indices) == 1]
    if len({number for number, _ in numbered}) == len(names):
        return numbered
    if is_stage:
        raise ValueError("SpinlaneConnector does not support pipeline parallelism with several caches in one layer")
    return list(enumerate(name for _, name in indexed))
