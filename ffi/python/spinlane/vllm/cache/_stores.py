"""Which blocks a step stores, and the references that keep vLLM from reusing them while they are copied.

A block is referenced from the step that completes it until every worker has finished with it. So it does not matter
whether its request ends, is preempted, or leaves it behind a window.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from ._keys import Keys
from ._messages import Chain


@dataclass
class _Store:
    blocks: list[KVCacheBlock]
    """The last come first, as vLLM frees them, so that it evicts a chain's tail before its head."""
    workers_left: int


class Stores:
    def __init__(self, manager: KVCacheManager, worker_count: int) -> None:
        self._manager, self._pool, self._worker_count = manager, manager.block_pool, worker_count
        self._groups = manager.kv_cache_config.kv_cache_groups
        self._numbers = itertools.count()
        self._stores: dict[int, _Store] = {}

    @property
    def is_empty(self) -> bool:
        return not self._stores

    @property
    def will_free_blocks(self) -> bool:
        references = Counter(block.block_id for store in self._stores.values() for block in store.blocks)
        return any(self._pool.blocks[block_id].ref_cnt == count for block_id, count in references.items())

    def attention_chains(self, request_id: str, keys: Keys, start: int, end: int) -> Iterator[Chain]:
        """The blocks that end after `start` tokens and by `end`, and that a window has not left behind."""
        tables = self._manager.get_blocks(request_id).blocks
        for index, (group, table) in enumerate(zip(self._groups, tables, strict=True)):
            if group.manager_cls is MambaManager:
                continue
            first = stop = end // group.block_size
            while first > start // group.block_size and not table[first - 1].is_null:
                first -= 1
            if first < stop:
                block_ids = [block.block_id for block in table[first:stop]]
                yield keys.chain(index, group.block_size, range(first, stop), block_ids)

    def state_chains(
        self, request_id: str, keys: Keys, offered: list[tuple[int, int, int]], end: int
    ) -> Iterator[Chain]:
        """Mamba's states change in place, so these are only the ones that vLLM has set aside for its own cache."""
        tables = self._manager.get_blocks(request_id).blocks
        for group, block_id, tokens in offered:
            size = self._groups[group].block_size
            place = tokens // size - 1
            if tokens % size or tokens > end or place >= len(tables[group]):
                continue
            block = tables[group][place]
            if block.block_id == block_id and block.block_hash_num_tokens == tokens:
                yield Chain(group, keys.join(size, range(place, place + 1)), [block_id])

    def begin(self, chains: list[Chain]) -> int:
        """Returns the store's number."""
        blocks = [self._pool.blocks[block_id] for chain in chains for block_id in reversed(chain.block_ids)]
        self._pool.touch(blocks)
        number = next(self._numbers)
        self._stores[number] = _Store(blocks, self._worker_count)
        return number

    def end(self, ended: Mapping[int, int]) -> None:
        for number, workers in sorted(ended.items(), reverse=True):
            store = self._stores[number]
            store.workers_left -= workers
            if not store.workers_left:
                self._pool.free_blocks(self._stores.pop(number).blocks)

    @contextlib.contextmanager
    def unreferenced(self) -> Iterator[None]:
        """vLLM refuses to reset its cache while any block is referenced. Nothing may be allocated meanwhile."""
        blocks = [block for store in self._stores.values() for block in store.blocks]
        self._pool.free_blocks(blocks)
        try:
            yield
        finally:
            self._pool.touch(blocks)
