"""vLLM's interface to the connector. Each call goes to the prefiller's, the decoder's or the worker's part."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig, get_current_vllm_config_or_none
from vllm.config.kv_transfer import KVCacheAccess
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

from ._cache import Cache
from ._decode import Decoder
from ._log import logger
from ._messages import Handshake, Step
from ._metrics import PromMetrics, Stats
from ._model import Model
from ._params import has_flag
from ._prefill import Prefiller
from ._settings import Settings
from ._worker import Worker


class SpinlaneConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one in the scheduler, and one in each worker."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        self._model = Model(vllm_config, kv_cache_config)
        self._reported_leases = 0
        self._worker: Worker | None = None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        """Direct pulls map an ordinary tensor by CUDA IPC, and the extensible cache by descriptors.

        Asking for descriptors outright would make vLLM refuse every setting that rules the extensible cache out. So
        this asks only in a worker that is about to allocate one, when vLLM has chosen and the choice can be seen.
        """
        config = get_current_vllm_config_or_none()
        if kv_transfer_config.is_kv_producer and config is not None and config.cache_config.enable_extensible_kv_cache:
            return KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FD
        return KVCacheAccess.REGISTERS

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        # vLLM gives the same lists to its log and to Prometheus, and the log adds to its own.
        return Stats({name: list(observations) for name, observations in (data or {}).items()})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> PromMetrics:
        return PromMetrics(*arguments)

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role is KVConnectorRole.WORKER:
            return self._worker.take_stats() if self._worker else None
        if self._prefiller.open_leases == self._reported_leases:
            return None
        stats, self._reported_leases = Stats(), self._prefiller.open_leases
        stats.set_open_leases(self._reported_leases)
        return stats

    # The scheduler calls these.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._prefiller = Prefiller(self._vllm_config, self._settings, self._model, kv_cache_manager)
        self._decoder = Decoder(self._vllm_config, self._settings, self._model, kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Handshake]) -> None:
        self._prefiller.set_workers(metadata)

    def on_new_request(self, request: Request) -> None:
        roles = self._kv_transfer_config
        if has_flag(request, "do_remote_prefill"):
            if roles.is_kv_consumer:
                self._decoder.add(request)
            else:
                logger.warning_once("spinlane: a kv_producer loads no KV, so it computes a decoder's request itself")
        elif has_flag(request, "do_remote_decode"):
            if roles.is_kv_producer:
                self._prefiller.add(request)
            else:
                logger.warning_once("spinlane: a kv_consumer offers no KV, so its decoder computes the prompt again")

    def may_load_async(self, request: Request) -> bool:
        return self._decoder.will_load(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        """A load within the step would save 3 ms, but hold up every request, for a second if the peer is silent.

        vLLM would also cache its blocks before they arrived, and cannot hear of its failure with several groups.
        """
        tokens = self._decoder.missing_tokens(request, num_computed_tokens)
        return tokens, tokens > 0

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        if self._decoder.will_load(request):
            self._decoder.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        step = Step(is_idle=scheduler_output.total_num_scheduled_tokens == 0)
        self._prefiller.fill(step, scheduler_output)
        self._decoder.fill(step)
        return step

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        for request_id in connector_output.finished_sending or ():
            self._prefiller.lease_ended(request_id)
        for request_id in connector_output.finished_recving or ():
            self._decoder.end_load(request_id)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._decoder.finish(request)
        return self._prefiller.finish(request, block_ids)

    def has_pending_push_work(self) -> bool:
        """Keeps an engine with no requests stepping until its loads have ended and their leases are released."""
        return self._decoder.has_work

    # A worker calls these.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        is_stage = self._vllm_config.parallel_config.pipeline_parallel_size > 1
        cache = Cache(self._kv_cache_config, kv_caches, is_stage=is_stage)
        self.shutdown()
        self._worker = Worker(self._vllm_config, self._settings, self._model, cache)

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.unregister()

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.register()

    def get_handshake_metadata(self) -> Handshake | None:
        return self._worker.handshake() if self._worker else None

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.before_forward(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        """Loads have started already, since this is called only after the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only when all its layers have arrived."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any) -> None:
        """Blocks are offered where they lie."""

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.after_forward()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_results() if self._worker else KVConnectorTransferResults()

    def shutdown(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None
