"""How much of a request the cache has, and which blocks a load fills."""

from __future__ import annotations

import math

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request

import spinlane

from .._blocks import live_ranges
from ._keys import Keys
from ._messages import Chain


class Loads:
    def __init__(self, manager: KVCacheManager, client: spinlane.CacheClient, namespaces: list[list[str]]) -> None:
        """For each group, `namespaces` has that of every stage and shard."""
        self._manager, self._client, self._namespaces = manager, client, namespaces
        groups = manager.kv_cache_config.kv_cache_groups
        self._block_sizes: list[int] = [group.block_size for group in groups]
        self._alignment = math.lcm(*self._block_sizes)
        is_full = [group.manager_cls is FullAttentionManager for group in groups]
        self._has_only_full_attention = all(is_full)
        # One look-up in full attention rules out what would take many in a window or a state.
        self._order = sorted(range(len(groups)), key=lambda group: not is_full[group])

    def longest_hit(self, request: Request, keys: Keys, local_tokens: int) -> int:
        """The most tokens after which every group has all that the next token reads. It counts vLLM's own hit too."""
        # vLLM computes the last token again, which a window or a state would be past. Nor is one block worth a load.
        may_load_all = self._has_only_full_attention and request.num_tokens - local_tokens > self._alignment
        tokens = min(keys.covered(request.num_tokens), request.num_tokens - (not may_load_all))
        while (tokens := tokens // self._alignment * self._alignment) > local_tokens:
            gap = self._first_gap(keys, self._wanted(local_tokens, tokens))
            if gap is None:
                return tokens
            # Every longer hit would need the missing block as well.
            tokens = gap
        return local_tokens

    def chains(self, keys: Keys, tables: tuple[list[int], ...], local_tokens: int, tokens: int) -> list[Chain]:
        return [
            keys.chain(group, self._block_sizes[group], places, tables[group][places.start : places.stop])
            for group, places in enumerate(self._wanted(local_tokens, tokens))
        ]

    def _wanted(self, local_tokens: int, tokens: int) -> list[range]:
        """Leaves out the blocks of vLLM's own hit, which other requests may be reading."""
        return [
            range(max(places.start, local_tokens // size), places.stop)
            for places, size in zip(live_ranges(self._manager, tokens), self._block_sizes, strict=True)
        ]

    def _first_gap(self, keys: Keys, wanted: list[range]) -> int | None:
        """The token at which a missing block starts."""
        for group in self._order:
            places, size = wanted[group], self._block_sizes[group]
            joined = keys.join(size, places)
            found = min(self._client.lookup(namespace, joined) for namespace in self._namespaces[group])
            if found < len(places):
                return (places.start + found) * size
        return None
