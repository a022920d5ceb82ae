"""A worker's endpoints, and which of them has NIXL. That opens ports, so an endpoint has it only if it needs it."""

from __future__ import annotations

import os
from dataclasses import dataclass

from vllm.config import KVTransferConfig

import spinlane

from ._log import logger
from ._settings import Settings, has_token

# vLLM leaves only 512 MiB of a GPU to all that is not torch's. A direct pull needs no pool.
_DEVICE_POOL_BYTES = "64m"


@dataclass(frozen=True)
class Endpoints:
    """They are one, unless a worker with both roles needs NIXL for only one of them."""

    offering: spinlane.Endpoint
    pulling: spinlane.Endpoint
    with_nixl: spinlane.Endpoint | None
    reaches_other_hosts: bool

    @classmethod
    def open(cls, lane: spinlane.Lane, settings: Settings, roles: KVTransferConfig, worker_index: int) -> Endpoints:
        pulls_from_other_hosts = roles.is_kv_consumer and settings.pulls_from_other_hosts
        if settings.has_network_address and not has_token():
            logger.warning("spinlane: without SPINLANE_TOKEN, any host that it reaches can read and write the KV cache")
        if roles.is_kv_producer and settings.address is not None:
            is_on_network = settings.has_network_address or pulls_from_other_hosts
            # UCX would listen on every device.
            parameters = {} if is_on_network or "UCX_NET_DEVICES" in os.environ else {"UCX_NET_DEVICES": "lo"}
            offering = _open_offering(lane, settings.listen_address(worker_index), spinlane.Nixl(parameters=parameters))
            # With NIXL, a pull would show the cache to any host that a client names.
            is_local_puller = roles.is_kv_consumer and not pulls_from_other_hosts
            return cls(offering, _open_pulling(lane) if is_local_puller else offering, offering, is_on_network)
        with_nixl = _open_with_nixl(lane, settings) if pulls_from_other_hosts else None
        offering = (
            _open_offering(lane, settings.listen_address(worker_index))
            if roles.is_kv_producer
            else with_nixl or _open_pulling(lane)
        )
        return cls(offering, with_nixl or offering, with_nixl, with_nixl is not None)


def _open_offering(lane: spinlane.Lane, address: str, nixl: spinlane.Nixl | None = None) -> spinlane.Endpoint:
    return lane.open(address, device_pool_bytes=0 if lane.device == "cpu" else _DEVICE_POOL_BYTES, nixl=nixl)


def _open_pulling(lane: spinlane.Lane, nixl: spinlane.Nixl | None = None) -> spinlane.Endpoint:
    """Only an owner's pools carry blocks."""
    return lane.open(pool_bytes="1m", device_pool_bytes=0, nixl=nixl)


def _open_with_nixl(lane: spinlane.Lane, settings: Settings) -> spinlane.Endpoint | None:
    """A token alone does not say that there are other hosts, so NIXL may then be missing."""
    try:
        return _open_pulling(lane, spinlane.Nixl())
    except spinlane.Error as error:
        if error.kind != "Unavailable" or settings.allowed_hosts is not None or settings.has_network_address:
            raise
        logger.warning("spinlane: only prefillers on this host can be reached: %s", error)
        return None
