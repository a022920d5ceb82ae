"""vLLM's interface to the cache's connector. Each call goes to the scheduler's or the worker's part."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ._gate import steps_touch_free_blocks
from ._hooks import hooks_of
from ._messages import Handshake, Report, Step
from ._metrics import CacheStats, PromMetrics
from ._namespaces import check_supported, shards
from ._scheduler import Scheduler
from ._settings import Settings
from ._worker import Worker


class SpinlaneCacheConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one in the scheduler, and one in each worker."""

    _cache_hit_source = CacheHitSource.HOST

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        check_supported(vllm_config, kv_cache_config)
        self._part: Scheduler | Worker | None = None

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> CacheStats:
        # vLLM gives the same lists to its log and to Prometheus, and the log adds to its own.
        return CacheStats({name: list(observations) for name, observations in (data or {}).items()})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> PromMetrics:
        return PromMetrics(*arguments)

    def get_kv_connector_stats(self) -> CacheStats | None:
        return self._part.take_stats() if self._part else None

    def shutdown(self) -> None:
        if self._part:
            self._part.close()
            self._part = None

    # The scheduler calls these.

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._part = self._scheduler = Scheduler(self._vllm_config, self._settings, kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Handshake]) -> None:
        self._scheduler.set_workers(metadata.values())

    def on_new_request(self, request: Request) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = self._scheduler.missing_tokens(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.update(connector_output.kv_connector_worker_meta, connector_output.finished_recving or ())

    def request_finished_all_groups(self, request: Request, block_ids: tuple[list[int], ...]) -> tuple[bool, None]:
        self._scheduler.finish(request)
        return False, None

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.will_free_blocks

    def has_pending_push_work(self) -> bool:
        """Keeps an engine with no requests stepping until its stores have given their blocks back."""
        return self._scheduler.has_work

    def reset_cache(self) -> bool:
        """vLLM has just reset its prefix cache, which has changed every key."""
        return True

    # A worker calls these.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        hooks = hooks_of(self._vllm_config.parallel_config.rank, self._settings)
        self._part = self._worker = Worker(
            hooks,
            shards(self._vllm_config, self._kv_cache_config, kv_caches),
            loads_follow_steps=steps_touch_free_blocks(hooks.server_config, self._kv_cache_config),
        )

    def on_kv_cache_ready(self) -> None:
        self._worker.wait_until_pinned()

    def unregister_kv_caches(self) -> None:
        self._worker.unregister()

    def restore_kv_caches(self) -> None:
        self._worker.register()

    def get_handshake_metadata(self) -> Handshake:
        return self._worker.handshake()

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.before_forward(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        """Loads have started already, since this is called only after the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only when all its layers have arrived."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any) -> None:
        """A chunk has all layers of its block."""

    def wait_for_save(self) -> None:
        self._worker.after_forward()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_results()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()
