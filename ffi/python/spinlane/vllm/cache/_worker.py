"""A worker's part: it runs the scheduler's loads and stores on a lane, and reports each exactly once."""

from __future__ import annotations

import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.lora.request import LoRARequest

import spinlane

from .._log import logger
from . import _idle
from ._gate import LoadGate
from ._hooks import WorkerHooks
from ._messages import Adapter, Chain, Handshake, Report, Step, Transfer
from ._metrics import CacheStats
from ._namespaces import Shard

# It covers the wait for the model's stream and for the disk. A silent daemon is noticed far sooner.
_TRANSFER_SECONDS = 60.0
_PINNING_SECONDS = 600.0
# Every running request may have stores of several steps and groups in flight.
_MAX_OPERATIONS = 16384
# A step's sampled tokens reach the host behind a store, so one that outlasts the next step stalls the GPU.
_STORE_BYTES_IN_A_STEP = 64 << 20


@dataclass(eq=False)
class _Running:
    """One load or store. It has an operation for each chain, or for each part of one."""

    operation: str
    on_end: Callable[[bool], None]
    pending: int = 0
    """Its operations in flight, and its chains that wait for a step."""
    nbytes: int = 0
    started: float = field(default_factory=time.monotonic)
    failure: str | None = None


class Worker:
    def __init__(self, hooks: WorkerHooks, shards: dict[int, Shard], *, loads_follow_steps: bool) -> None:
        self._hooks, self._client, self._shards = hooks, hooks.client, shards
        self._caches: dict[int, spinlane.KvCache] = {}
        self._running: set[_Running] = set()
        self._loading: set[str] = set()
        self._unstored: deque[tuple[_Running, Chain]] = deque()
        self._step = Step(resets=0, has_tokens=False)
        self._is_idle = False
        self._resets_at_last_write = 0
        self._needed_resets = 0
        # Digests, by an adapter's number and by its name and path.
        self._adapters: dict[int | tuple[str, str], bytes | None] = {}
        self._results, self._report, self._stats = KVConnectorTransferResults(), Report(), CacheStats()
        hooks.before_weights_change(self._weights_change)
        hooks.after_adapter_loads(self._adapter_loaded)
        # The lane has a thread of its own, so that copies go on during a forward pass.
        device = next(iter(shards.values())).layers[0][0].device
        self._gate = LoadGate(device, follows_steps=loads_follow_steps)
        self._lane = spinlane.Lane(device, worker=True, max_operations=_MAX_OPERATIONS)
        try:
            self.register()
        except BaseException:
            self.close()
            raise

    def register(self) -> None:
        """Gives the engine the cache, at the start and after each sleep."""
        if not self._caches:
            self._caches = {group: self._lane.register(shard.layers) for group, shard in self._shards.items()}

    def unregister(self) -> None:
        self._drain()
        for cache in self._caches.values():
            cache.close()
        self._caches = {}

    def wait_until_pinned(self) -> None:
        """Pinning stalls the process's kernel launches, so it ends before the first request."""
        start = time.monotonic()
        if self._client.wait_ready(_PINNING_SECONDS):
            logger.info(
                "spinlane %s: this rank waited %.1f s for the cache's memory, and uses %s",
                spinlane.__version__,
                time.monotonic() - start,
                ", ".join(shard.namespace for shard in self._shards.values()),
            )

    def handshake(self) -> Handshake:
        return Handshake(socket.gethostname(), {group: shard.namespace for group, shard in self._shards.items()})

    def close(self) -> None:
        self._lane.close()
        self._client.close()

    def before_forward(self, step: Step) -> None:
        """A store follows the model's stream, where earlier steps write its blocks."""
        self._is_idle = not step.has_tokens and not self._step.has_tokens
        self._step = step
        if step.has_tokens or step.loads:
            self._resets_at_last_write = step.resets
        for request_id, load in step.loads.items():
            self._loading.add(request_id)
            running = self._begin("load", partial(self._load_ended, request_id), load)
            for chain in load.chains:
                if chain.group in self._shards:
                    self._submit(running, chain)
            self._end_if_done(running)
        if self._unstored:
            # A step that fills many blocks is long. Storing as many keeps the queue within one step's worth.
            filled = sum(self._bytes_of(chain) for number in step.stores for chain in self._our_chains(number))
            self._store(_STORE_BYTES_IN_A_STEP + filled if step.has_tokens else sys.maxsize)

    def after_forward(self) -> None:
        for number, store in self._step.stores.items():
            running = self._begin("store", partial(self._store_ended, number), store)
            for chain in self._our_chains(number):
                self._unstored.append((running, chain))
                running.pending += 1
            self._end_if_done(running)
        deadline = time.monotonic() + _idle.WAIT_SECONDS
        while self._is_idle and self._loading and not self._results.finished_recving:
            if (seconds := deadline - time.monotonic()) <= 0:
                break
            self._collect(seconds)

    def take_results(self) -> KVConnectorTransferResults:
        if self._running:
            self._collect(0)
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def take_report(self) -> Report | None:
        if not self._report:
            return None
        report, self._report = self._report, Report()
        return report

    def take_stats(self) -> CacheStats | None:
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, CacheStats()
        return stats

    def _weights_change(self) -> None:
        """The scheduler hears of this a step late, so the worker refuses what it has planned meanwhile."""
        # vLLM may lend the cache's memory to the update.
        self._drain()
        self._needed_resets = self._report.needed_resets = self._resets_at_last_write + 1

    def _adapter_loaded(self, request: LoRARequest, digest: bytes | None) -> None:
        self._adapters[request.lora_int_id] = digest
        # vLLM's own cache knows an adapter by its name and path, so it may now give one's KV to the other.
        known_as = (request.lora_name, request.lora_path)
        self._adapters[known_as] = digest if self._adapters.get(known_as, digest) == digest else None

    def _has(self, adapter: Adapter) -> bool:
        """Whether the keys name the adapter that this worker uses."""
        if self._hooks.would_read_other_files(adapter):
            return False
        names = (adapter.request.lora_int_id, (adapter.request.lora_name, adapter.request.lora_path))
        return all(self._adapters.get(name, adapter.digest) == adapter.digest for name in names)

    def _our_chains(self, number: int) -> list[Chain]:
        """Ranks with the same bytes take turns."""
        return [
            chain
            for chain in self._step.stores[number].chains
            if (shard := self._shards.get(chain.group)) and number % shard.copies == shard.copy
        ]

    def _bytes_of(self, chain: Chain) -> int:
        return len(chain.block_ids) * self._shards[chain.group].block_bytes

    def _begin(self, operation: str, on_end: Callable[[bool], None], transfer: Transfer) -> _Running:
        running = _Running(operation, on_end)
        self._running.add(running)
        if self._step.resets < self._needed_resets or (transfer.adapter and not self._has(transfer.adapter)):
            running.failure = "WeightsChanged"
        return running

    def _store(self, nbytes: int) -> None:
        """Starts about so many bytes of the oldest stores."""
        while self._unstored and nbytes > 0:
            running, chain = self._unstored.popleft()
            count = -(-nbytes // self._shards[chain.group].block_bytes)
            if count < len(chain.block_ids):
                chain, rest = chain.split(count)
                self._unstored.appendleft((running, rest))
            else:
                running.pending -= 1
            nbytes -= self._bytes_of(chain)
            self._submit(running, chain)
            self._end_if_done(running)

    def _submit(self, running: _Running, chain: Chain) -> None:
        if running.failure is not None:
            return
        namespace, cache = self._shards[chain.group].namespace, self._caches[chain.group]
        arguments = (self._client, namespace, chain.keys, cache, chain.block_ids)
        try:
            if running.operation == "load":
                operation = self._lane.load_blocks(*arguments, stream=self._gate.stream(), timeout=_TRANSFER_SECONDS)
            else:
                operation = self._lane.store_blocks(*arguments, parent=chain.parent, timeout=_TRANSFER_SECONDS)
        except spinlane.Error as error:
            self._fail(running, error)
        else:
            operation.track(running)
            running.pending += 1

    def _collect(self, seconds: float | None) -> None:
        """The lane gives an operation back only when nothing touches its blocks any more, also after a failure."""
        for running, operation in self._lane.finished(timeout=seconds):
            running.pending -= 1
            try:
                running.nbytes += operation.wait().nbytes
            except spinlane.Error as error:
                self._fail(running, error)
            self._end_if_done(running)

    def _drain(self) -> None:
        """Leaves the cache's memory to vLLM."""
        self._gate.follow_once()
        self._store(sys.maxsize)
        while self._running:
            self._collect(None)

    def _fail(self, running: _Running, error: spinlane.Error) -> None:
        running.failure = running.failure or error.kind
        logger.debug("spinlane: a %s has failed: %s", running.operation, error)

    def _end_if_done(self, running: _Running) -> None:
        if running.pending:
            return
        self._running.remove(running)
        if running.failure is not None:
            self._stats.add_failure(running.operation, running.failure)
        elif running.nbytes:
            self._stats.add_transfer(running.operation, time.monotonic() - running.started, running.nbytes)
        running.on_end(running.failure is None)

    def _load_ended(self, request_id: str, has_succeeded: bool) -> None:
        self._loading.remove(request_id)
        self._results.finished_recving.add(request_id)
        if not has_succeeded:
            # In `failed_recving` it would end the request, under vLLM's default policy.
            self._report.failed_loads.add(request_id)

    def _store_ended(self, number: int, _has_succeeded: bool) -> None:
        self._report.ended_stores[number] += 1
