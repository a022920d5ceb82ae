"""The scheduler's part in a prefiller: it decides what is offered, and hands out the parameters.

Blocks are offered in the step that completes the prompt, so the offer is there before any client knows its key.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from ._blocks import live_ranges, parent_of, select
from ._log import logger
from ._messages import Handshake, Step
from ._model import Model
from ._params import Params, Stage, prompt_digest
from ._settings import Settings


@dataclass
class _Offer:
    params: Params
    block_ids: list[list[int]]
    preemptions: int


@dataclass
class _Prefill:
    request: Request
    prompt: str
    offer: _Offer | None = None


class Prefiller:
    def __init__(self, config: VllmConfig, settings: Settings, model: Model, manager: KVCacheManager) -> None:
        self._config, self._settings, self._model, self._manager = config, settings, model, manager
        self._stages: tuple[Stage, ...] = ()
        self._prefills: dict[str, _Prefill] = {}
        # By request, the leases whose parameters have left, each with its entry in `_shared`.
        self._open: dict[str, tuple[str | None, str]] = {}
        # By parent and prompt. A client gets the parameters of only one of n samples, so they share one lease.
        self._shared: dict[tuple[str | None, str], Params] = {}
        self._handed_out: dict[str, str] = {}
        self._withdrawn: list[str] = []

    @property
    def open_leases(self) -> int:
        return len(self._open)

    def set_workers(self, workers: dict[tuple[int, int], Handshake]) -> None:
        stages = []
        for pp_rank in range(self._config.parallel_config.pipeline_parallel_size):
            ranks = [workers[pp_rank, tp_rank] for tp_rank in range(self._model.tp_size)]
            stages.append(Stage(ranks[0].first_layer, ranks[0].last_layer, tuple(rank.address for rank in ranks)))
        self._stages = tuple(stages)

    def add(self, request: Request) -> None:
        # A decoder loads nothing for a request that wants the prompt's log probabilities.
        if request.skip_reading_external_kv or request.resumable:
            return
        if request.num_prompt_tokens <= self._model.tokens_left_to_decoder:
            return
        self._prefills[request.request_id] = _Prefill(request, prompt_digest(request))
        if self._model.tokens_left_to_decoder:
            self._drop_last_token(request)

    def _drop_last_token(self, request: Request) -> None:
        """A second output token would move the window or the state on, so the request also ends after its first."""
        if request.prompt_token_ids is not None:
            del request.prompt_token_ids[-1:]
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:-1]
        if request.prompt_is_token_ids is not None:
            request.prompt_is_token_ids = request.prompt_is_token_ids[:-1]
        del request._all_token_ids[-1:]
        request.num_prompt_tokens -= 1
        request.max_tokens = 1
        hash_block_size = self._manager.kv_cache_config.hash_block_size
        request.truncate_block_hashes(hash_block_size, self._config.num_hash_lookahead_tokens)

    def fill(self, step: Step, scheduled: SchedulerOutput) -> None:
        for request_id, count in scheduled.num_scheduled_tokens.items():
            if prefill := self._prefills.get(request_id):
                request = prefill.request
                if request.num_computed_tokens < request.num_prompt_tokens <= request.num_computed_tokens + count:
                    self._offer(prefill, step)
        step.handed_out, self._handed_out = self._handed_out, {}
        step.withdrawn, self._withdrawn = self._withdrawn, []

    def _offer(self, prefill: _Prefill, step: Step) -> None:
        # A request that was preempted completes its prompt again, in other blocks.
        self._withdraw(prefill)
        request, tokens = prefill.request, prefill.request.num_prompt_tokens
        block_ids = select(self._manager.get_block_ids(request.request_id), live_ranges(self._manager, tokens))
        if block_ids is not None:
            seconds = self._settings.lease_seconds
            params = Params.new(prefill.prompt, self._model.fingerprint, tokens, seconds, self._stages)
            prefill.offer = _Offer(params, block_ids, request.num_preemptions)
            step.offers[params.key] = block_ids

    def _withdraw(self, prefill: _Prefill) -> None:
        if prefill.offer is not None:
            self._withdrawn.append(prefill.offer.params.key)
            prefill.offer = None

    def finish(self, request: Request, tables: tuple[list[int], ...]) -> tuple[bool, dict[str, Any] | None]:
        """Says whether the request's blocks must be held, and gives the parameters for its client."""
        prefill = self._prefills.pop(request.request_id, None)
        if prefill is None:
            return False, None
        if request.status not in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED):
            self._withdraw(prefill)
            return False, None
        parent = parent_of(request.request_id)
        samples = (parent, prefill.prompt)
        if shared := self._shared.get(samples):
            self._withdraw(prefill)
            return False, shared.to_dict()
        offer = prefill.offer
        if offer is None or not self._is_intact(offer, request, tables):
            logger.warning("spinlane: request %s has lost its prompt's KV, so none is offered", request.request_id)
            self._withdraw(prefill)
            return False, None
        self._handed_out[offer.params.key] = request.request_id
        self._open[request.request_id] = samples
        if parent is not None:
            self._shared[samples] = offer.params
        return True, offer.params.to_dict()

    def _is_intact(self, offer: _Offer, request: Request, tables: tuple[list[int], ...]) -> bool:
        """Whether the request has held the offered blocks ever since, and has not overwritten them."""
        tokens = offer.params.tokens
        if self._model.has_mamba and request.num_computed_tokens != tokens:
            return False
        held = select(tables, live_ranges(self._manager, tokens))
        return request.num_preemptions == offer.preemptions and held == offer.block_ids

    def lease_ended(self, request_id: str) -> None:
        if samples := self._open.pop(request_id, None):
            self._shared.pop(samples, None)
