"""What the scheduler and its workers tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata, KVConnectorMetadata

from ._params import Params


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """Where a worker listens, and the layers that it has."""

    address: str
    first_layer: int
    last_layer: int


@dataclass
class Load:
    """One request's pulls. Each list has an entry for each KV cache group."""

    request_id: str
    params: Params
    first_positions: list[int]
    """Where in the offer the request's first block lies."""
    block_ids: list[list[int]]


@dataclass
class Step(KVConnectorMetadata):
    """The workers' tasks in one step of the scheduler."""

    offers: dict[str, list[list[int]]] = field(default_factory=dict)
    """By key, each group's blocks, which this step's forward pass completes."""
    handed_out: dict[str, str] = field(default_factory=dict)
    """By key, the request whose parameters have left. Its blocks are held until the offer ends."""
    withdrawn: list[str] = field(default_factory=list)
    """Keys that never left the scheduler. Nobody can pull them, so their blocks need not be held."""
    loads: list[Load] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    """By request, the kind of failure of a load that must not be tried."""
    renewals: list[Params] = field(default_factory=list)
    releases: list[Params] = field(default_factory=list)
    is_idle: bool = False
    """The step has no forward pass."""
