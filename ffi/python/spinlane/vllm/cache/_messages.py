"""What the scheduler and the workers say to each other."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)
from vllm.lora.request import LoRARequest

_KEY_BYTES = 32


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    host: str
    namespaces: dict[int, str]
    """By group. A pipeline stage may lack some."""


class Adapter(NamedTuple):
    """A request's LoRA adapter, with the digest of the files that the scheduler found at its path."""

    request: LoRARequest
    digest: bytes


class Chain(NamedTuple):
    """Blocks of one group that follow each other, with their keys end to end."""

    group: int
    keys: bytes
    block_ids: list[int]
    parent: bytes | None = None

    def split(self, count: int) -> tuple[Chain, Chain]:
        """Its first blocks, and the rest."""
        cut = count * _KEY_BYTES
        head = Chain(self.group, self.keys[:cut], self.block_ids[:count], self.parent)
        return head, Chain(self.group, self.keys[cut:], self.block_ids[count:], head.keys[-_KEY_BYTES:])


class Transfer(NamedTuple):
    adapter: Adapter | None
    chains: list[Chain]


@dataclass
class Step(KVConnectorMetadata):
    resets: int
    """How often vLLM's prefix cache has been emptied."""
    has_tokens: bool
    loads: dict[str, Transfer] = field(default_factory=dict)
    """By request."""
    stores: dict[int, Transfer] = field(default_factory=dict)
    """By a number that counts up."""


@dataclass
class Report(KVConnectorWorkerMetadata):
    ended_stores: Counter[int] = field(default_factory=Counter)
    """How many workers have finished with each."""
    failed_loads: set[str] = field(default_factory=set)
    needed_resets: int = 0
    """Until there have been this many, vLLM's cache may have KV from before a change of the weights."""

    def __bool__(self) -> bool:
        return bool(self.ended_stores or self.failed_loads or self.needed_resets)

    def aggregate(self, other: Report) -> Report:
        return Report(
            self.ended_stores + other.ended_stores,
            self.failed_loads | other.failed_loads,
            max(self.needed_resets, other.needed_resets),
        )
