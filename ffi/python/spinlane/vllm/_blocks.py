"""Which of a request's blocks hold its KV, as both schedulers see it."""

from __future__ import annotations

from vllm.v1.core.kv_cache_manager import KVCacheManager

NULL_BLOCK = 0


def live_ranges(manager: KVCacheManager, tokens: int) -> list[range]:
    """For each group, the places in a block table that the token after `tokens` needs. An offer has just those."""
    return [
        range(group.get_num_skipped_tokens(tokens) // group.block_size, -(-tokens // group.block_size))
        for group in manager.coordinator.single_type_managers
    ]


def select(tables: tuple[list[int], ...], ranges: list[range]) -> list[list[int]] | None:
    """The blocks at those places, or None if one is missing."""
    selected = [table[places.start : places.stop] for table, places in zip(tables, ranges, strict=True)]
    whole = all(len(ids) == len(places) and NULL_BLOCK not in ids for ids, places in zip(selected, ranges, strict=True))
    return selected if whole else None


def parent_of(request_id: str) -> str | None:
    """With `n > 1`, vLLM makes n requests and puts an index before their common id. Nothing else tells of it."""
    index, _, parent = request_id.partition("_")
    return parent if index.isdigit() and parent else None
