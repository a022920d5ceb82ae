"""The connector's figures, on their way into vLLM's log and its `/metrics`."""

from __future__ import annotations

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics

from .._metrics import BUCKET_SECONDS, Stats


class CacheStats(Stats):
    """A transfer is labelled with its operation, `load` or `store`."""

    def set_connected(self, is_connected: bool) -> None:
        self.data["connected"] = [int(is_connected)]

    def reduce(self) -> dict[str, int | float]:
        summary: dict[str, int | float] = {}
        for operation in ("load", "store"):
            if sizes := [nbytes for name, _, nbytes in self.data.get("transfers", ()) if name == operation]:
                summary |= {f"{operation}s": len(sizes), f"{operation} MiB": round(sum(sizes) / 2**20, 1)}
        summary.update(Counter(f"failed {operation}s ({kind})" for operation, kind in self.data.get("failures", ())))
        if states := self.data.get("connected"):
            summary["connected"] = states[-1]
        return summary


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        labels = self._labelnames
        self._seconds = self._histogram_cls(
            name="vllm:spinlane_cache_transfer_seconds",
            documentation="How long one rank took to load or store a request's blocks.",
            labelnames=[*labels, "operation"],
            buckets=BUCKET_SECONDS,
        )
        self._bytes = self._counter_cls(
            name="vllm:spinlane_cache_transfer_bytes",
            documentation="Bytes of KV that were loaded from the host's cache, or stored there.",
            labelnames=[*labels, "operation"],
        )
        self._failures = self._counter_cls(
            name="vllm:spinlane_cache_failures",
            documentation="Loads and stores that failed, for each rank.",
            labelnames=[*labels, "operation", "kind"],
        )
        self._connected = self._gauge_cls(
            name="vllm:spinlane_cache_connected",
            documentation="Whether the cache's daemon answered at the scheduler's last step.",
            labelnames=labels,
            multiprocess_mode="mostrecent",
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for operation, seconds, nbytes in transfer_stats_data.get("transfers", ()):
            self._seconds.labels(*engine, operation).observe(seconds)
            self._bytes.labels(*engine, operation).inc(nbytes)
        for operation, kind in transfer_stats_data.get("failures", ()):
            self._failures.labels(*engine, operation, kind).inc()
        if states := transfer_stats_data.get("connected"):
            self._connected.labels(*engine).set(states[-1])
