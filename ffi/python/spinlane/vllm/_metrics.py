"""The connector's figures, on their way into vLLM's log and its `/metrics`."""

from __future__ import annotations

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

_BUCKET_SECONDS = [0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10]


class Stats(KVConnectorStats):
    """Each entry of `data` is a list of observations, in the order of their making."""

    def add_transfer(self, path: str, seconds: float, nbytes: int) -> None:
        self.data.setdefault("transfers", []).append((path, seconds, nbytes))

    def add_failure(self, operation: str, kind: str) -> None:
        self.data.setdefault("failures", []).append((operation, kind))

    def set_open_leases(self, count: int) -> None:
        self.data["open_leases"] = [count]

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> Stats:
        for name, observations in other.data.items():
            self.data.setdefault(name, []).extend(observations)
        return self

    def reduce(self) -> dict[str, int | float]:
        summary: dict[str, int | float] = {}
        if transfers := self.data.get("transfers"):
            paths, seconds, sizes = zip(*transfers, strict=True)
            summary.update({f"transfers by {path}": count for path, count in Counter(paths).items()})
            summary["mean ms"] = round(1e3 * sum(seconds) / len(seconds), 2)
            summary["slowest ms"] = round(1e3 * max(seconds), 2)
            summary["MiB"] = round(sum(sizes) / 2**20, 1)
        summary.update(Counter(f"failed {operation}s ({kind})" for operation, kind in self.data.get("failures", ())))
        if counts := self.data.get("open_leases"):
            summary["open leases"] = counts[-1]
        return summary


class TransferMetrics(KVConnectorPromMetrics):
    """The series that both connectors have: transfers by one label, failures, and one gauge."""

    prefix: str
    transfer_label: str
    gauge: str
    """Its name after the prefix, and in the stats."""
    descriptions: dict[str, str]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

        def make(kind: Any, name: str, *labels: str, **options: Any) -> Any:
            return kind(
                name=f"{self.prefix}_{name}",
                documentation=self.descriptions[name],
                labelnames=[*self._labelnames, *labels],
                **options,
            )

        self._seconds = make(self._histogram_cls, "transfer_seconds", self.transfer_label, buckets=_BUCKET_SECONDS)
        self._bytes = make(self._counter_cls, "transfer_bytes", self.transfer_label)
        self._failures = make(self._counter_cls, "failures", "operation", "kind")
        self._gauge = make(self._gauge_cls, self.gauge, multiprocess_mode="mostrecent")

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for label, seconds, nbytes in transfer_stats_data.get("transfers", ()):
            self._seconds.labels(*engine, label).observe(seconds)
            self._bytes.labels(*engine, label).inc(nbytes)
        for operation, kind in transfer_stats_data.get("failures", ()):
            self._failures.labels(*engine, operation, kind).inc()
        if values := transfer_stats_data.get(self.gauge):
            self._gauge.labels(*engine).set(values[-1])


class PromMetrics(TransferMetrics):
    prefix, transfer_label, gauge = "vllm:spinlane", "path", "open_leases"
    descriptions = {
        "transfer_seconds": "How long one rank took to pull a request's KV.",
        "transfer_bytes": "Bytes of KV that were pulled.",
        "failures": "Pulls that failed and offers that were not released, for each rank.",
        "open_leases": "Finished prefills whose blocks are held for a decoder.",
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        for engine in self.per_engine_labelvalues.values():
            self._gauge.labels(*engine).set(0)
