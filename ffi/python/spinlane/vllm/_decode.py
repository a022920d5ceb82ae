"""The scheduler's part in a decoder: it checks parameters, plans loads, and renews and releases leases.

A lease is released here and not by the workers that pull it, since only the scheduler knows when every rank, and every
request with the same parameters, is done with it.
"""

from __future__ import annotations

import time
from collections import OrderedDict
from dataclasses import dataclass, field

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from ._blocks import live_ranges, parent_of, select
from ._log import logger
from ._messages import Load, Step
from ._model import Model
from ._params import Params, prompt_digest
from ._settings import Settings

_RENEWALS_IN_A_LEASE = 6
# The samples of a request with `n > 1` arrive one by one, and none says how many there are.
_NEXT_SAMPLE_SECONDS = 0.5
_REMEMBERED_PARENTS = 4096


@dataclass
class _Lease:
    request_ids: set[str] = field(default_factory=set)
    renew_at: float = float("inf")
    keep_until: float = 0.0


@dataclass
class _Decode:
    """A request whose load has not ended."""

    params: Params | None
    """None if they are malformed, or name an address that is not allowed."""
    refusal: tuple[str, str] | None
    """The kind of failure and its reason, if the load must not be tried."""
    is_loading: bool = False


class Decoder:
    def __init__(self, config: VllmConfig, settings: Settings, model: Model, manager: KVCacheManager) -> None:
        self._settings, self._model, self._manager = settings, model, manager
        # A sample that comes after the release computes what the prefix cache lacks. That is less than a block, unless
        # prefixes are not cached, a window or a state is needed, or the sample is at another data-parallel rank.
        self._waits_for_samples: bool = (
            not config.cache_config.enable_prefix_caching
            or model.tokens_left_to_decoder > 0
            or config.parallel_config.data_parallel_size > 1
        )
        # By the parent of recent samples, the key of their lease.
        self._parents: OrderedDict[str, str] = OrderedDict()
        self._decodes: dict[str, _Decode] = {}
        self._leases: dict[Params, _Lease] = {}
        self._loads: list[Load] = []
        self._refused: dict[str, str] = {}

    @property
    def has_work(self) -> bool:
        """Requests that only queue do not count, since a pause waits for this and does not start their loads."""
        is_loading = any(decode.is_loading for decode in self._decodes.values())
        return is_loading or not all(lease.request_ids for lease in self._leases.values())

    def add(self, request: Request) -> None:
        decode, parent = self._check(request), parent_of(request.request_id)
        if parent is not None and decode.params is not None and decode.refusal is None:
            if self._parents.get(parent) == decode.params.key and decode.params not in self._leases:
                return  # Its siblings have released the lease. It is no replay, so it must not fail.
            self._parents[parent] = decode.params.key
            if len(self._parents) > _REMEMBERED_PARENTS:
                self._parents.popitem(last=False)
        self._decodes[request.request_id] = decode
        if decode.params is None:
            return
        lease = self._leases.setdefault(decode.params, _Lease())
        lease.request_ids.add(request.request_id)
        if decode.refusal is None:
            # The first renewal is at once: the router may have taken long, and the owner learns whose death to heed.
            lease.renew_at = 0.0
        if parent is not None and self._waits_for_samples:
            lease.keep_until = time.monotonic() + _NEXT_SAMPLE_SECONDS

    def _check(self, request: Request) -> _Decode:
        try:
            params = Params.parse(request.kv_transfer_params)
        except ValueError as error:
            return _Decode(None, ("InvalidArgument", str(error)))
        for address in params.addresses:
            if objection := self._settings.objection_to(address):
                return _Decode(None, ("PermissionDenied", objection))
        if params.fingerprint != self._model.fingerprint:
            return _Decode(params, ("Mismatch", "the prefiller has another model, kind of cache or version"))
        if params.tokens != self._tokens_to_load(request) or not params.is_for(prompt_digest(request)):
            return _Decode(params, ("Mismatch", "kv_transfer_params were made for another prompt, or were changed"))
        return _Decode(params, None)

    def _tokens_to_load(self, request: Request) -> int:
        return int(request.num_prompt_tokens - self._model.tokens_left_to_decoder)

    def will_load(self, request: Request) -> bool:
        decode = self._decodes.get(request.request_id)
        return decode is not None and not decode.is_loading

    def missing_tokens(self, request: Request, computed_tokens: int) -> int:
        """A refused load counts too. It then fails in the workers, which is how vLLM's failure policy hears of it."""
        return max(0, self._tokens_to_load(request) - computed_tokens) if self.will_load(request) else 0

    def allocated(self, request: Request, tables: tuple[list[int], ...], external_tokens: int) -> None:
        request_id = request.request_id
        if external_tokens == 0:
            self.end_load(request_id)
            return
        decode = self._decodes[request_id]
        decode.is_loading = True
        if decode.params is not None and decode.refusal is None:
            if load := self._plan(request_id, decode.params, tables, external_tokens):
                self._loads.append(load)
                return
        kind, reason = decode.refusal or ("Mismatch", "its blocks do not line up with the prefiller's")
        logger.warning("spinlane: request %s cannot load its KV: %s", request_id, reason)
        self._refused[request_id] = kind

    def _plan(self, request_id: str, params: Params, tables: tuple[list[int], ...], tokens: int) -> Load | None:
        """Leaves out the blocks of a prefix hit, which other requests may be reading."""
        offered = live_ranges(self._manager, params.tokens)
        hits = [(params.tokens - tokens) // group.block_size for group in self._manager.kv_cache_config.kv_cache_groups]
        wanted = [range(max(places.start, hit), places.stop) for places, hit in zip(offered, hits, strict=True)]
        block_ids = select(tables, wanted)
        if block_ids is None:
            return None
        first_positions = [ours.start - theirs.start for ours, theirs in zip(wanted, offered, strict=True)]
        return Load(request_id, params, first_positions, block_ids)

    def finish(self, request: Request) -> None:
        """A request that is aborted while it loads keeps its lease and its blocks until the workers have stopped."""
        if self.will_load(request):
            self.end_load(request.request_id)

    def end_load(self, request_id: str) -> None:
        """From here on the request is an ordinary one, so it is computed locally after a failure or a preemption."""
        decode = self._decodes.pop(request_id, None)
        if decode is not None and decode.params is not None:
            self._leases[decode.params].request_ids.discard(request_id)

    def fill(self, step: Step) -> None:
        step.loads, self._loads = self._loads, []
        step.refused, self._refused = self._refused, {}
        now = time.monotonic()
        for params, lease in self._leases.items():
            if not lease.request_ids and now >= lease.keep_until:
                step.releases.append(params)
            elif now >= lease.renew_at:
                step.renewals.append(params)
                lease.renew_at = now + params.lease_seconds / _RENEWALS_IN_A_LEASE
        for params in step.releases:
            del self._leases[params]
