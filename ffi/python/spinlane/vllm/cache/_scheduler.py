"""The scheduler's part: it follows each request, and decides when the cache may be used."""

from __future__ import annotations

import functools
import math
import secrets
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

import spinlane

from .._log import logger
from .._params import has_flag
from .._weights import adapter_digest
from . import _idle
from ._keys import Keys
from ._loads import Loads
from ._messages import Adapter, Handshake, Report, Step, Transfer
from ._metrics import CacheStats
from ._settings import Settings
from ._stores import Stores

_FIRST_CONNECTION_SECONDS = 5.0
_REMEMBERED_ADAPTERS = 4096


@dataclass
class _Tracked:
    request: Request
    adapter: Adapter | None
    may_load: bool
    awaits_prefiller: bool
    """A prefiller has all of its prompt, and `MultiConnector` would prefer our shorter hit if we came first."""
    keys: Keys | None = None
    hit_tokens: int = 0
    """What the last look-up found."""
    stored_tokens: int = 0


class Scheduler:
    def __init__(self, config: VllmConfig, settings: Settings, manager: KVCacheManager) -> None:
        self._config, self._settings, self._manager = config, settings, manager
        self._unit = math.gcd(*(group.block_size for group in manager.kv_cache_config.kv_cache_groups))
        self._tracked: dict[str, _Tracked] = {}
        self._loading: dict[str, _Tracked] = {}
        self._unsent_loads: dict[str, Transfer] = {}
        self._failed_loads: set[str] = set()
        self._only_loads = False
        self._may_store: bool = config.kv_transfer_config.is_kv_producer
        # It is part of every key. All servers share the first, and each reset of the prefix cache draws another.
        self._epoch = ""
        self._resets = self._needed_resets = 0
        self._is_connected = True
        self._reported_connection: bool | None = None
        self._adapter = functools.lru_cache(_REMEMBERED_ADAPTERS)(self._find_adapter)
        parallel = config.parallel_config
        self._stores = Stores(manager, parallel.tensor_parallel_size * parallel.pipeline_parallel_size)
        # vLLM tells a connector only of those resets that ask for it.
        self._reset_prefix_cache = manager.reset_prefix_cache
        manager.reset_prefix_cache = self._reset
        self._client = spinlane.CacheClient(settings.socket, allow_users=settings.allow_users)
        self._client.wait_ready(_FIRST_CONNECTION_SECONDS)
        self._check_connection()
        _idle.skip_sleeps_while(self._awaits_load)

    def set_workers(self, workers: Iterable[Handshake]) -> None:
        namespaces: list[set[str]] = [set() for _ in self._manager.kv_cache_config.kv_cache_groups]
        for worker in workers:
            if worker.host != socket.gethostname():
                raise ValueError("SpinlaneCacheConnector does not support a model whose ranks lie on several hosts")
            for group, namespace in worker.namespaces.items():
                namespaces[group].add(namespace)
        self._loads = Loads(self._manager, self._client, [sorted(names) for names in namespaces])

    def close(self) -> None:
        _idle.forget(self._awaits_load)
        self._client.close()

    @property
    def has_work(self) -> bool:
        return bool(self._loading) or not self._stores.is_empty

    @property
    def will_free_blocks(self) -> bool:
        return self._stores.will_free_blocks

    def add(self, request: Request) -> None:
        # A streaming session takes tokens back, and embeddings have no token ids.
        if request.resumable or request.prompt_embeds is not None:
            return
        adapter = None
        if lora := request.lora_request:
            # Two requests for adapters compare equal whatever their paths.
            adapter = self._adapter(lora, lora.lora_path)
            if adapter is None:
                return
        may_load = self._config.kv_transfer_config.is_kv_consumer and not request.skip_reading_external_kv
        self._tracked[request.request_id] = _Tracked(request, adapter, may_load, has_flag(request, "do_remote_prefill"))

    def finish(self, request: Request) -> None:
        self._tracked.pop(request.request_id, None)

    def may_load(self, request: Request) -> bool:
        tracked = self._tracked.get(request.request_id)
        return tracked is not None and tracked.may_load and not tracked.awaits_prefiller and self._is_usable

    def missing_tokens(self, request: Request, local_tokens: int) -> int:
        """How many tokens beyond vLLM's own hit a load would bring."""
        self._check_connection()
        if not self.may_load(request):
            return 0
        tracked = self._tracked[request.request_id]
        tracked.hit_tokens = self._loads.longest_hit(request, self._keys(tracked), local_tokens)
        return tracked.hit_tokens - local_tokens

    def allocated(self, request: Request, blocks: KVCacheBlocks, external_tokens: int) -> None:
        if (tracked := self._tracked.get(request.request_id)) is None:
            return
        tracked.awaits_prefiller = False
        if external_tokens:
            local_tokens = tracked.hit_tokens - external_tokens
            chains = self._loads.chains(self._keys(tracked), blocks.get_block_ids(), local_tokens, tracked.hit_tokens)
            self._unsent_loads[request.request_id] = Transfer(tracked.adapter, chains)
            self._loading[request.request_id] = tracked
            tracked.stored_tokens = tracked.hit_tokens

    def plan(self, scheduled: SchedulerOutput) -> Step:
        step = Step(self._resets, scheduled.total_num_scheduled_tokens > 0, self._unsent_loads)
        self._unsent_loads = {}
        self._only_loads = bool(self._loading) and not step.has_tokens
        self._check_connection()
        if scheduled.has_sync_kv_loads and self._may_store:
            # Such a load is known to have failed only after its blocks have been used, and stored.
            logger.warning("spinlane: another connector loads synchronously, so nothing is stored from now on")
            self._may_store = False
        if self._may_store and self._is_usable:
            states = scheduled.kv_connector_block_state.boundary_state_offloads
            for request_id, count in scheduled.num_scheduled_tokens.items():
                if tracked := self._tracked.get(request_id):
                    self._plan_store(step, tracked, count, states.get(request_id))
        return step

    def _plan_store(self, step: Step, tracked: _Tracked, count: int, states: list[tuple[int, int, int]] | None) -> None:
        """Only tokens that the request has accepted have keys, so no draft or unknown token's KV is stored."""
        request = tracked.request
        written = request.num_computed_tokens + count
        if written < tracked.stored_tokens + self._unit and not states:
            return
        keys = self._keys(tracked)
        end = keys.covered(written)
        chains = list(self._stores.attention_chains(request.request_id, keys, tracked.stored_tokens, end))
        chains += self._stores.state_chains(request.request_id, keys, states or [], end)
        tracked.stored_tokens = max(tracked.stored_tokens, end)
        if chains:
            step.stores[self._stores.begin(chains)] = Transfer(tracked.adapter, chains)

    def update(self, report: Report | None, received: Iterable[str]) -> None:
        if report:
            self._stores.end(report.ended_stores)
            self._failed_loads |= report.failed_loads
            if self._needed_resets <= self._resets < report.needed_resets:
                logger.warning(
                    "spinlane: the weights have changed, so the cache is off until the prefix cache is reset"
                )
            self._needed_resets = max(self._needed_resets, report.needed_resets)
        for request_id in received:
            tracked = self._loading.pop(request_id, None)
            if tracked is not None and request_id in self._failed_loads:
                self._failed_loads.remove(request_id)
                self._compute_instead(tracked)

    def _compute_instead(self, tracked: _Tracked) -> None:
        """Does what vLLM's policy `recompute` would, before the scheduler takes the request for loaded."""
        tracked.may_load, tracked.stored_tokens = False, 0
        tracked.request.num_computed_tokens = 0
        self._manager.free(tracked.request)

    def take_stats(self) -> CacheStats | None:
        if self._reported_connection == self._is_connected:
            return None
        stats, self._reported_connection = CacheStats(), self._is_connected
        stats.set_connected(self._is_connected)
        return stats

    def _awaits_load(self) -> bool:
        return self._only_loads

    @property
    def _is_usable(self) -> bool:
        return self._is_connected and self._resets >= self._needed_resets

    def _check_connection(self) -> None:
        was_connected, self._is_connected = self._is_connected, self._client.is_ready
        if was_connected and not self._is_connected:
            path, reason = self._settings.socket, self._client.last_error
            logger.warning("spinlane: no cache answers at %r, so all requests miss until one does: %s", path, reason)
        elif self._is_connected and not was_connected:
            logger.info("spinlane: a cache answers at %r", self._settings.socket)

    def _reset(self) -> bool:
        """A reset may follow a change of the weights that no hook has seen. Even one that fails says so."""
        if not self._epoch:
            logger.info("spinlane: after a reset of the prefix cache, this server hits only what it stores from now on")
        self._epoch = secrets.token_hex(16)
        for tracked in self._tracked.values():
            tracked.keys, tracked.stored_tokens = None, 0
        with self._stores.unreferenced():
            is_reset: bool = self._reset_prefix_cache()
        self._resets += is_reset
        return is_reset

    def _keys(self, tracked: _Tracked) -> Keys:
        if tracked.keys is None:
            lookahead = self._config.num_hash_lookahead_tokens
            tracked.keys = Keys(tracked.request, tracked.adapter, self._epoch, self._unit, lookahead)
        return tracked.keys

    def _find_adapter(self, lora: LoRARequest, _path: str) -> Adapter | None:
        """The answer is remembered, although the files may change: each worker compares it with what it has loaded."""
        digest = adapter_digest(self._config, lora, time.time_ns())
        return None if digest is None else Adapter(lora, digest)
