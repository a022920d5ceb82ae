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
        self._full = [index for index, group in enumerate(groups) if group.manager_cls is FullAttentionManager]
        self._others = [index for index in range(len(groups)) if index not in self._full]

    def longest_hit(self, request: Request, keys: Keys, local_tokens: int) -> int:
        """The most tokens after which every group has all that the next token reads. It counts vLLM's own hit too."""
        # vLLM computes the last token again, which a window or a state would be past. Nor is one block worth a load.
        may_load_all = not self._others and request.num_tokens - local_tokens > self._alignment
        tokens = min(keys.covered(request.num_tokens), request.num_tokens - (not may_load_all))
        # Full attention has every start of its hit, so one look-up does. A window or a state must be sought.
        for group in self._full:
            tokens = self._before_gap(group, keys, local_tokens, tokens)
        previous = None
        while tokens != previous:
            previous = tokens
            for group in self._others:
                tokens = self._before_gap(group, keys, local_tokens, tokens)
        return max(tokens, local_tokens)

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

    def _before_gap(self, group: int, keys: Keys, local_tokens: int, tokens: int) -> int:
        """Where the first block starts that a hit of `tokens` would miss. Every longer hit needs that block too."""
        tokens -= tokens % self._alignment
        if tokens <= local_tokens:
            return tokens
        places, size = self._wanted(local_tokens, tokens)[group], self._block_sizes[group]
        joined = keys.join(size, places)
        found = min(self._client.lookup(namespace, joined) for namespace in self._namespaces[group])
        return (places.start + found) * size // self._alignment * self._alignment
