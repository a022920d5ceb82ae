"""The relays. A put gets a credit from its receiver's `Credits`, and then room in one of the relay's `Pools`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import math
import os
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from sglang_omni.relay.base import Relay

from .._errors import Error, make
from .._native import Endpoint, KvCache, Lane, Peer
from .._settings import Nixl
from ._credits import Credits
from ._operations import Get, Put, abandon
from ._pools import FIRST_POOL_BYTES, MAX_OPERATIONS, MIB, Pool, Pools, Use

# How long a message that the pipeline has lost is kept, in seconds.
EXPIRY = 600.0
CONNECT_TIMEOUT = 10.0
MAX_REMEMBERED_PEERS = 4096
# The pipeline names a chunk's further tensors by the chunk's id, this, and a number.
FURTHER_TENSOR = ":meta:"
# The engine copies GPU tensors of up to this size through pinned host memory, even if it has a device pool.
MAX_PINNED_TENSOR_BYTES = 64 * MIB
# The most host memory beside a device pool. It serves readers that cannot map the GPU's memory.
MAX_PINNED_POOL_BYTES = 256 * MIB


class _Relay(Relay):
    # On one host a ticket needs nothing of its owner, so no thread is needed, and none is quicker.
    has_worker: ClassVar[bool] = False
    has_device_pools: ClassVar[bool] = False
    nixl: ClassVar[Nixl | None] = None
    path: ClassVar[str | None] = None

    def __init__(self, engine_id: str, budget_bytes: int, max_messages: float, device: str) -> None:
        self.engine_id, self.device = engine_id, str(device)
        self._budget_bytes, self._max_messages = budget_bytes, max_messages
        gpu = f"cuda:{torch.cuda.current_device()}" if self.device == "cuda" else self.device
        first = _open_pool(gpu, self.has_worker, self.nixl, FIRST_POOL_BYTES, "host")
        self._lane_device = first.lane.device
        # Not a method, so that the pools do not keep the relay alive.
        open_pool = functools.partial(_open_pool, self._lane_device, self.has_worker, self.nixl)
        self._lane, self._pools = first.lane, Pools(first, open_pool, budget_bytes)
        # A lane has at most one endpoint with NIXL.
        self._inbox: Endpoint = first.endpoint if self.nixl else self._lane.open(pool_bytes=4096, device_pool_bytes=0)
        # Puts that name no receiver may be for any number of them, so only memory limits those.
        self._credits: dict[str | None, Credits] = {None: Credits(MAX_OPERATIONS, budget_bytes)}
        self._connections: dict[str | bytes, asyncio.Future[Peer]] = {}

    def _outbox(self) -> Pools:
        return self._pools

    async def _peer(self, target: str | bytes) -> Peer:
        connection = self._connections.get(target)
        # An attempt may have failed, or ended with its event loop, while nobody waited for it.
        if connection is None or (connection.done() and (connection.cancelled() or connection.exception())):
            if len(self._connections) == MAX_REMEMBERED_PEERS:
                del self._connections[next(iter(self._connections))]
            connecting = self._inbox.connect(target, timeout=CONNECT_TIMEOUT, path=self.path)
            connection = self._connections[target] = asyncio.ensure_future(connecting)
        return connection.result() if connection.done() else await asyncio.shield(connection)

    def _forget(self, target: str | bytes, error: Error) -> None:
        if error.kind in ("PeerGone", "Unreachable", "Protocol", "Closed"):
            self._connections.pop(target, None)

    def _on_lane_gpu(self, tensor: torch.Tensor) -> bool:
        return str(tensor.device) == self._lane_device

    async def put_async(
        self,
        tensor: torch.Tensor,
        request_id: str | None = None,
        dst_rank: int | None = None,
        receiver_id: str | None = None,
    ) -> Put:
        size = tensor.nbytes
        if request_id is None and receiver_id is None and size > self._budget_bytes:
            limit = f"the relay's pool_bytes (slot_size_mb times credits), which is {self._budget_bytes}"
            raise make("TooLarge", f"a put of {size} bytes needs a request_id or a receiver_id above {limit}", None)
        credits = self._credits.get(receiver_id)
        if credits is None:
            credits = self._credits[receiver_id] = Credits(self._max_messages, math.inf)
        message = credits.join(
            request_id.partition(FURTHER_TENSOR)[0] if isinstance(request_id, str) else object(), size
        )
        put = None
        try:
            if message.turn is not None:
                await message.turn.wait()
            source = (
                tensor if tensor.is_cpu or self._on_lane_gpu(tensor) else tensor.to(self._lane_device)
            ).contiguous()
            pool = self._pools.first
            if not pool.take(size):
                stays_on_gpu = size > MAX_PINNED_TENSOR_BYTES and self.has_device_pools and source.is_cuda
                pool = await self._pools.take(size, "gpu" if stays_on_gpu else "host")
            put = pool.endpoint.put(source, timeout=EXPIRY)
            pool.add(put, size)
            # The first question polls the lane, which is enough to copy a small tensor.
            if put.done() or not put.released().done():
                await put.released()
                if put.done():
                    # Nobody has its ticket yet, so it has failed.
                    put.wait()
        except BaseException as error:
            credits.give_up(message)
            if put is not None and isinstance(error, asyncio.CancelledError):
                await abandon(put)
            raise
        credits.add(message, put)
        # The pipeline has no other way to introduce two relays over NIXL. A receiver loads each owner once.
        details = {"ticket": put.ticket} if pool.owner is None else {"ticket": put.ticket, "owner": pool.owner}
        metadata = {"engine_id": self.engine_id, "transfer_info": {"size": size}, "spinlane": details}
        return Put(put, metadata, request_id, receiver_id, credits)

    async def get_async(
        self, metadata: dict[str, Any], dest_tensor: torch.Tensor, request_id: str | None = None
    ) -> Get:
        if "spinlane" not in metadata:
            raise _built_in_peer()
        details, size = metadata["spinlane"], metadata["transfer_info"]["size"]
        if size > dest_tensor.nbytes:
            raise make("TooSmall", f"the message has {size} bytes, but its destination {dest_tensor.nbytes}", None)
        owner = details.get("owner")
        if owner is not None:
            await self._peer(owner)
        staged = dest_tensor
        if not (dest_tensor.is_contiguous() and (dest_tensor.is_cpu or self._on_lane_gpu(dest_tensor))):
            staged = dest_tensor.to(self._lane_device, memory_format=torch.contiguous_format, copy=True)
        get = Get(self._inbox.get(details["ticket"], staged), metadata, request_id)
        if staged is not dest_tensor:
            get.on_success = functools.partial(dest_tensor.copy_, staged)
        if owner is not None:
            get.on_failure = functools.partial(self._forget, owner)
        return get

    def cleanup(self, request_id: str) -> None:
        """Does nothing: it also follows each successful read, and each transfer ends by its own handle."""

    def close(self) -> None:
        self._pools.close()


def _built_in_peer() -> Error:
    return make("Incompatible", "the peer has a built-in relay; call spinlane.omni.install() there too", None)


def _open_pool(device: str, has_worker: bool, nixl: Nixl | None, nbytes: int, use: Use) -> Pool:
    lane = Lane(device, worker=has_worker, max_operations=MAX_OPERATIONS)
    host_bytes = min(nbytes, MAX_PINNED_POOL_BYTES) if use == "gpu" else nbytes
    # For pages that is the engine's default, which is no device pool on a lane without a GPU.
    device_bytes = {"host": 0, "gpu": nbytes, "pages": None}[use]
    try:
        endpoint = lane.open(pool_bytes=host_bytes, device_pool_bytes=device_bytes, nixl=nixl)
        return Pool(lane, endpoint, nbytes, use, endpoint.metadata() if nixl else None)
    except BaseException:
        lane.close()
        raise


class ShmRelay(_Relay):
    def __init__(self, engine_id: str, slot_size_mb: int = 64, credits: int = 2, device: str = "cpu") -> None:
        super().__init__(engine_id, slot_size_mb * credits * MIB, credits, device)


class NixlRelay(_Relay):
    # The owner confirms each read, also while its event loop is busy.
    has_worker = True
    nixl = Nixl()

    def __init__(self, engine_id: str, slot_size_mb: int = 64, credits: int = 2, device: str = "cuda") -> None:
        super().__init__(engine_id, slot_size_mb * credits * MIB, credits, device)


class CudaIpcRelay(_Relay):
    # The owner gathers the pages that a reader pulls, also while its event loop is busy.
    has_worker = True
    has_device_pools = True

    def __init__(
        self,
        engine_id: str,
        device: str = "cuda",
        slot_size_mb: int | None = 512,
        credits: int | None = 2,
        slot_size_kb: int = 64,
        pool_size_mb: int | None = None,
    ) -> None:
        credits = credits or 2
        super().__init__(engine_id, (pool_size_mb or (slot_size_mb or 512) * credits) * MIB, credits, device)
        self._kv_pools: dict[str, tuple[Any, KvCache]] = {}

    def register_kv_pool(self, pool: Any) -> None:
        known = self._kv_pools.get(pool.pool_id)
        if known is None or known[0] is not pool:
            pages = [buffer.byte_view().view(-1, buffer.bytes_per_page) for buffer in pool.buffers]
            meaning = repr((pool.layout_id, pool.page_size, [buffer.name for buffer in pool.buffers])).encode()
            fingerprint = int.from_bytes(hashlib.sha256(meaning).digest()[:8], "little")
            self._kv_pools[pool.pool_id] = pool, self._lane.register(pages, fingerprint=fingerprint)

    def _kv_pool(self, pool_id: str) -> tuple[Any, KvCache]:
        if pool_id not in self._kv_pools:
            raise KeyError(f"no KV pool is registered as {pool_id!r}")
        return self._kv_pools[pool_id]

    def prepare_kv_destination(self, pool_id: str) -> dict[str, dict[str, str]]:
        self._kv_pool(pool_id)
        return {"spinlane": {"pool_id": pool_id}}

    async def put_kv_pages(
        self,
        *,
        source_pool_id: str,
        source_page_indices: Sequence[int],
        destination_ref: dict[str, Any],
        transfer_id: str | None = None,
    ) -> Put:
        if "spinlane" not in destination_ref:
            raise _built_in_peer()
        (pool, cache), key = self._kv_pool(source_pool_id), os.urandom(16)
        outbox = (await self._pools.take(0, "pages")).endpoint
        offer = outbox.offer(key, cache, source_page_indices, timeout=EXPIRY)
        size = len(source_page_indices) * sum(buffer.bytes_per_page for buffer in pool.buffers)
        details = {"address": outbox.address, "key": key}
        return Put(
            offer, {"engine_id": self.engine_id, "transfer_info": {"size": size}, "spinlane": details}, transfer_id
        )

    async def get_kv_pages(
        self,
        metadata: dict[str, Any],
        *,
        destination_pool_id: str,
        source_page_indices: Sequence[int],
        destination_page_indices: Sequence[int],
        request_id: str,
        transfer_id: str | None = None,
    ) -> Get:
        if "spinlane" not in metadata:
            raise _built_in_peer()
        details, (_, cache) = metadata["spinlane"], self._kv_pool(destination_pool_id)
        peer = await self._peer(details["address"])
        pull = peer.pull(details["key"], cache, range(len(source_page_indices)), destination_page_indices)
        get = Get(pull, metadata, request_id)

        def release() -> None:
            # If this fails, the pipeline's acknowledgement ends the offer.
            with contextlib.suppress(Error):
                peer.release_lease(details["key"], timeout=CONNECT_TIMEOUT)

        # Only then, since a release makes the put succeed. After a cancelled pull the pages can be pulled again.
        get.on_success = release
        get.on_failure = functools.partial(self._forget, details["address"])
        return get


RELAYS: dict[str, type[_Relay]] = {"shm": ShmRelay, "nixl": NixlRelay, "cuda_ipc": CudaIpcRelay}
