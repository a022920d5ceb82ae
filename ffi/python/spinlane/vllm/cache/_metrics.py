"""The connector's figures, on their way into vLLM's log and its `/metrics`."""

from __future__ import annotations

from collections import Counter

from .._metrics import Stats, TransferMetrics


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


class PromMetrics(TransferMetrics):
    prefix, transfer_label, gauge = "vllm:spinlane_cache", "operation", "connected"
    descriptions = {
        "transfer_seconds": "How long one rank took to load or store a request's blocks.",
        "transfer_bytes": "Bytes of KV that were loaded from the host's cache, or stored there.",
        "failures": "Loads and stores that failed, for each rank.",
        "connected": "Whether the cache's daemon answered at the scheduler's last step.",
    }
