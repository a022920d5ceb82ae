"""A worker's part: it runs the scheduler's steps on a lane, and reports each request exactly once."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

import spinlane

from ._cache import Cache
from ._endpoints import Endpoints
from ._log import logger
from ._messages import Handshake, Load, Step
from ._metrics import Stats
from ._model import Model
from ._params import Params
from ._settings import Settings

_Operation = spinlane.Operation[spinlane.Completion]

# An offer is made before its key leaves the prefiller, so one that is not there by now will never be. It is also
# how long a prefiller may take to answer a first call.
_OFFER_SECONDS = 0.7
_PULL_SECONDS = 30.0
# A step with no forward pass waits this long for its loads, which saves them a turn of the scheduler.
_IDLE_WAIT_SECONDS = 0.005
# Every request in the queue may have a renewal in flight.
_MAX_OPERATIONS = 16384
_POOLED_PATHS = ("host-slot", "device-slot", "nixl-staged")


@dataclass
class _Offered:
    operation: _Operation | None = None
    """None once the offer has ended."""
    failure: spinlane.Error | None = None
    request_id: str | None = None
    """None until the scheduler has handed the key out. The offer may end before the worker hears of that."""
    is_withdrawn: bool = False


@dataclass
class _Loading:
    request_id: str
    pulls: list[_Operation] = field(default_factory=list)
    pending: int = 0
    completions: list[spinlane.Completion] = field(default_factory=list)
    failure: spinlane.Error | None = None


class Worker:
    def __init__(self, config: VllmConfig, settings: Settings, model: Model, cache: Cache) -> None:
        self._settings, self._model, self._cache = settings, model, cache
        parallel, roles = config.parallel_config, config.kv_transfer_config
        self._worker_count: int = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        self._rank: int = parallel.rank % self._worker_count
        self._tp_rank = self._rank % model.tp_size
        self._is_producer: bool = roles.is_kv_producer
        self._backends = [backend.get_name() for backend in get_current_attn_backends(config) if not backend.is_ssm()]
        self._step = Step()
        self._offers: dict[str, _Offered] = {}
        self._loads: dict[str, _Loading] = {}
        self._is_registered = False
        self._results = KVConnectorTransferResults()
        self._stats = Stats()
        # vLLM gives a load only blocks that no kernel in flight writes, so pulls need not wait for the model's stream.
        self._pull_stream = torch.cuda.Stream(cache.device) if cache.device.type == "cuda" else None

        # The lane has a thread of its own, so that pulls go on and are answered during a forward pass.
        self._lane = spinlane.Lane(cache.device, worker=True, max_operations=_MAX_OPERATIONS)
        try:
            worker_index = parallel.data_parallel_index * self._worker_count + self._rank
            self._endpoints = Endpoints.open(self._lane, settings, roles, worker_index)
            self.register()
        except BaseException:
            self._lane.close()
            raise

    def register(self) -> None:
        """Gives the engine the cache, at the start and after each sleep."""
        if self._is_registered:
            return
        if (with_nixl := self._endpoints.with_nixl) is not None:
            for allocation in self._cache.allocations():
                with_nixl.register_memory(allocation)
        register = partial(self._cache.register, self._lane, self._model, self._tp_rank, self._backends)
        local_path = "direct"
        try:
            self._registered = register(direct=self._is_producer)
        except spinlane.Error as error:
            if error.kind != "PathUnavailable":
                raise
            self._registered = register(direct=False)
            local_path = "device-slot" if self._cache.device.type == "cuda" else "host-slot"
            logger.warning("spinlane: decoders on this host will pull through a pool, which is slower: %s", error)
        self._is_registered = True
        logger.info(
            "spinlane %s: rank %d %s; the path on this host is %s, and between hosts %s",
            spinlane.__version__,
            self._rank,
            f"offers at {self._endpoints.offering.address}" if self._is_producer else "pulls",
            local_path if self._is_producer else "direct where the prefiller allows it",
            "nixl" if self._endpoints.reaches_other_hosts else "there is none",
        )

    def unregister(self) -> None:
        """The cache is about to lose its memory, so whatever still uses it fails first."""
        if not self._is_registered:
            return
        operations = [offered.operation for offered in self._offers.values() if offered.operation is not None]
        operations += [pull for loading in self._loads.values() for pull in loading.pulls]
        for operation in operations:
            operation.cancel()
        for operation in operations:
            operation.released().wait()
        self._collect(0)
        self._registered.close()
        if (with_nixl := self._endpoints.with_nixl) is not None:
            for allocation in self._cache.allocations():
                with_nixl.unregister_memory(allocation)
        self._is_registered = False

    def handshake(self) -> Handshake:
        return Handshake(self._endpoints.offering.address, self._cache.first_layer, self._cache.last_layer)

    def close(self) -> None:
        self._lane.close()

    def before_forward(self, step: Step) -> None:
        self._step = step
        for key in step.withdrawn:
            self._withdraw(key)
        for key, request_id in step.handed_out.items():
            self._offers[key].request_id = request_id
            self._report_offer(key)
        for request_id, kind in step.refused.items():
            self._fail_load(request_id, kind)
        for load in step.loads:
            self._start_load(load)

    def after_forward(self) -> None:
        """Does what need not delay the launch of the forward pass."""
        step, self._step = self._step, Step()
        self._offer(step.offers)
        for params in step.renewals:
            self._ask_owners(params, partial(spinlane.Peer.renew, key=params.key, seconds=params.lease_seconds))
        for params in step.releases:
            self._ask_owners(params, partial(spinlane.Peer.release_lease, key=params.key))
        deadline = time.monotonic() + _IDLE_WAIT_SECONDS
        while step.is_idle and step.loads and self._loads and (seconds := deadline - time.monotonic()) > 0:
            self._collect(seconds)

    def _offer(self, offers: dict[str, list[list[int]]]) -> None:
        """Each offer follows the model's stream, so nobody reads its blocks before they are written."""
        for key, block_ids in offers.items():
            offered = self._offers[key] = _Offered()
            try:
                ids = self._cache.kernel_ids(block_ids)
                offer = self._endpoints.offering.offer(
                    key, self._registered, *ids, once=True, timeout=self._settings.lease_seconds
                )
                offered.operation = offer.track(partial(self._offer_ended, key))
            except spinlane.Error as error:
                offered.failure = error

    def take_results(self) -> KVConnectorTransferResults:
        self._collect(0)
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def take_stats(self) -> Stats | None:
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, Stats()
        return stats

    def _collect(self, seconds: float) -> None:
        """The lane gives an operation back only when nothing touches its blocks any more, also after a failure."""
        for on_end, operation in self._lane.finished(timeout=seconds):
            on_end(operation)

    def _withdraw(self, key: str) -> None:
        offered = self._offers[key]
        offered.is_withdrawn = True
        if offered.operation is not None:
            offered.operation.cancel()
        self._report_offer(key)

    def _offer_ended(self, key: str, operation: _Operation) -> None:
        offered = self._offers[key]
        offered.operation = None
        try:
            operation.wait()
        except spinlane.Error as error:
            offered.failure = error
        self._report_offer(key)

    def _report_offer(self, key: str) -> None:
        offered = self._offers[key]
        if offered.operation is not None or (offered.request_id is None and not offered.is_withdrawn):
            return
        del self._offers[key]
        if offered.request_id is None:
            return
        self._results.finished_sending.add(offered.request_id)
        if offered.failure is not None:
            self._stats.add_failure("offer", offered.failure.kind)
            logger.warning(
                "spinlane: the lease of request %s was not released: %s", offered.request_id, offered.failure
            )

    def _start_load(self, load: Load) -> None:
        params = load.params
        if not self._cache.is_covered_by(params.stages):
            # Anybody can make parameters that match their own key. Only a pull proves that a prefiller made them.
            logger.warning("spinlane: request %s cannot load its KV: no prefiller has some layers", load.request_id)
            self._fail_load(load.request_id, "Mismatch")
            return
        loading = self._loads[load.request_id] = _Loading(load.request_id)
        try:
            for stage in params.stages:
                owners = self._model.owners_of(self._tp_rank, len(stage.addresses))
                for pull in self._cache.pulls(stage, params.tokens, load.first_positions, load.block_ids):
                    for owner in owners:
                        operation = self._endpoints.pulling.peer_at(stage.addresses[owner]).pull(
                            params.key,
                            self._registered,
                            pull.positions,
                            pull.ids,
                            group=pull.group,
                            layers=pull.layers,
                            stream=self._pull_stream,
                            offer_timeout=_OFFER_SECONDS,
                            timeout=_PULL_SECONDS,
                        )
                        loading.pulls.append(operation.track(partial(self._pull_ended, loading)))
                        loading.pending += 1
        except spinlane.Error as error:
            loading.failure = error
        self._report_load(loading)

    def _pull_ended(self, loading: _Loading, operation: _Operation) -> None:
        loading.pending -= 1
        try:
            loading.completions.append(operation.wait())
        except spinlane.Error as error:
            if loading.failure is None:
                loading.failure = error
                for pull in loading.pulls:
                    pull.cancel()
        self._report_load(loading)

    def _report_load(self, loading: _Loading) -> None:
        if loading.pending:
            return
        del self._loads[loading.request_id]
        if loading.failure is not None:
            logger.warning("spinlane: request %s cannot load its KV: %s", loading.request_id, loading.failure)
            if loading.failure.kind == "Unavailable":
                logger.warning_once(
                    "spinlane: to pull from other hosts, install nixl and set SPINLANE_TOKEN or allowed_hosts"
                )
            self._fail_load(loading.request_id, loading.failure.kind)
            return
        self._results.finished_recving.add(loading.request_id)
        if loading.completions:
            slowest = max(loading.completions, key=lambda completion: completion.duration or 0)
            nbytes = sum(completion.nbytes for completion in loading.completions)
            self._stats.add_transfer(str(slowest.path), slowest.duration or 0, nbytes)
            if slowest.path in _POOLED_PATHS:
                logger.warning_once("spinlane: KV arrives by the slower path %s, through a pool", slowest.path)

    def _fail_load(self, request_id: str, kind: str) -> None:
        self._results.finished_recving.add(request_id)
        self._results.failed_recving.add(request_id)
        self._stats.add_failure("pull", kind)

    def _ask_owners(self, params: Params, ask: Callable[..., _Operation]) -> None:
        """Each owner hears from one worker. Nobody waits for the answer: a lease that is gone fails its pull."""
        for address in params.addresses[self._rank :: self._worker_count]:
            try:
                ask(self._endpoints.pulling.peer_at(address), offer_timeout=_OFFER_SECONDS, timeout=_PULL_SECONDS)
            except spinlane.Error as error:
                logger.debug("spinlane: %s cannot be asked about a lease: %s", address, error)
