"""What vLLM's interface does not tell a connector: that a worker starts, and that its weights or adapters change."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.worker.worker_base import WorkerBase

import spinlane

from .._weights import adapter_digest
from ._messages import Adapter
from ._settings import Settings

_WEIGHT_METHODS = ("reload_weights", "reset_weights", "start_weight_update", "update_weights", "finish_weight_update")
_started: dict[tuple[int, Settings], WorkerHooks] = {}


def start_worker(worker: WorkerBase, extra_config: Mapping[str, Any]) -> None:
    """Called when a worker has its device. The arena is then pinned while the model loads, before any connector."""
    settings = Settings.parse(extra_config)
    _started[worker.vllm_config.parallel_config.rank, settings] = WorkerHooks(worker, settings)


def hooks_of(rank: int, settings: Settings) -> WorkerHooks:
    if (rank, settings) not in _started:
        raise RuntimeError(
            "SpinlaneCacheConnector needs spinlane's plugin in each worker; see that VLLM_PLUGINS has it"
        )
    return _started[rank, settings]


class WorkerHooks:
    def __init__(self, worker: WorkerBase, settings: Settings) -> None:
        self._worker, self.server_config = worker, worker.vllm_config
        self.client = spinlane.CacheClient(settings.socket, worker.device, allow_users=settings.allow_users)

    def before_weights_change(self, callback: Callable[[], None]) -> None:
        """Trainers call the worker's methods, or the model's `load_weights` from an extension of the worker."""
        methods = [(self._worker, name) for name in _WEIGHT_METHODS] + [(self._worker.get_model(), "load_weights")]
        for owner, name in methods:
            if hasattr(owner, name):
                setattr(owner, name, _preceded(getattr(owner, name), callback))

    def after_adapter_loads(self, callback: Callable[[LoRARequest, bytes | None], None]) -> None:
        """The callback gets the digest of the files that were read, or None if that is in doubt."""
        manager = getattr(self._worker.model_runner, "lora_manager", None)
        if manager is None:
            return
        load = manager._load_adapter

        def load_and_tell(request: LoRARequest) -> object:
            started_ns = time.time_ns()
            adapter = load(request)
            # A trainer's subclass of the request brings its own tensors.
            is_from_files = type(request) is LoRARequest
            callback(request, adapter_digest(self._worker.vllm_config, request, started_ns) if is_from_files else None)
            return adapter

        manager._load_adapter = load_and_tell

    def would_read_other_files(self, adapter: Adapter) -> bool:
        """vLLM reads an adapter that it lacks, or has evicted, only after the request's KV has been loaded."""
        if adapter.request.lora_int_id in self._worker.list_loras():
            return False
        return adapter_digest(self._worker.vllm_config, adapter.request, time.time_ns()) != adapter.digest


def _preceded(method: Callable[..., object], callback: Callable[[], None]) -> Callable[..., object]:
    @functools.wraps(method)
    def wrapper(*arguments: object, **options: object) -> object:
        callback()
        return method(*arguments, **options)

    return wrapper
