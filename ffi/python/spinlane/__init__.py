"""Moves tensors, KV-cache blocks and small requests between processes, GPUs and hosts.

Each call that moves something starts an `Operation` and returns at once. `.wait()` blocks for its result, and `await`
yields to asyncio instead:

    with spinlane.Lane() as lane:
        peer = lane.open().connect("shm://decoder", timeout=10).wait()
        peer.send(hidden_states).wait()
"""

# The native half needs these in the middle of a wait, when there may be no descriptor left to import them with.
from . import _asyncio, _unawaited  # noqa: F401
from ._errors import ArgumentError, Error, PeerError, Timeout
from ._native import VERSION as __version__
from ._native import (
    CacheClient,
    Completion,
    Endpoint,
    KvCache,
    Lane,
    Operation,
    Peer,
    RpcClient,
    RpcRequest,
    Tensor,
    find_store,
    metrics,
    serve_store,
    zeros,
)
from ._servers import RpcServer, Store
from ._settings import Nixl, Slice

__all__ = [
    "ArgumentError",
    "CacheClient",
    "Completion",
    "Endpoint",
    "Error",
    "KvCache",
    "Lane",
    "Nixl",
    "Operation",
    "Peer",
    "PeerError",
    "RpcClient",
    "RpcRequest",
    "RpcServer",
    "Slice",
    "Store",
    "Tensor",
    "Timeout",
    "__version__",
    "find_store",
    "metrics",
    "serve_store",
    "zeros",
]
