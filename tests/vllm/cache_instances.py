"""The instances of connector_instances.py, with the cache's connector."""

import copy
import itertools
from types import SimpleNamespace

import torch
from connector_instances import REQUEST_NUMBERS, Instance, Rank, Result, run_until_idle
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from spinlane.vllm.cache import _extra_configs
from spinlane.vllm.cache._hooks import start_worker


class ModelessWorker:
    """Has the methods of vLLM's worker that the connector watches. The tests with servers have the real one."""

    device = torch.device("cpu")

    def __init__(self, config):
        self.vllm_config = config
        self.model = SimpleNamespace(load_weights=lambda weights: None)
        self.adapters = set()
        manager = SimpleNamespace(_load_adapter=lambda request: self.adapters.add(request.lora_int_id))
        self.model_runner = SimpleNamespace(lora_manager=manager)

    def list_loras(self):
        return self.adapters

    def get_model(self):
        return self.model


class CacheRank(Rank):
    def __init__(self, config, cache_config, rank, *arguments):
        own_config = copy.copy(config)
        own_config.parallel_config = SimpleNamespace(rank=rank)
        self.worker = ModelessWorker(own_config)
        for extra_config in _extra_configs(vars(config.kv_transfer_config)):
            start_worker(self.worker, extra_config)
        super().__init__(config, cache_config, rank, *arguments)
        self.connector.on_kv_cache_ready()

    def run(self, *arguments):
        output = super().run(*arguments)
        output.kv_connector_worker_meta = self.connector.build_connector_worker_meta()
        return output


class CacheInstance(Instance):
    rank_class = CacheRank

    def __init__(self, model, connector, **options):
        super().__init__(model, connector["kv_role"], connector=connector, **options)
        self.is_connected, self.drafts = None, []

    def execute(self, scheduled):
        """With `drafts`, each step after the prompt verifies them. Only those up to the first that is not 1 stand."""
        if not self.drafts:
            return super().execute(scheduled)
        chunks, sampled = [], []
        for request_id, count in scheduled.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            drafts = scheduled.scheduled_spec_decode_tokens.get(request_id, [])
            tokens = [*request.all_token_ids, *drafts]
            chunks.append((tokens, len(tokens) - count, self.scheduler.kv_cache_manager.get_block_ids(request_id)))
            sampled.append([1, *itertools.takewhile(lambda token: token == 1, drafts)])
            self.results[request_id].computed_tokens += count
            request.spec_token_ids = list(self.drafts)
        (rank,) = self.ranks
        return scheduled, ModelRunnerOutput(
            req_ids=list(scheduled.num_scheduled_tokens),
            sampled_token_ids=sampled,
            kv_connector_output=rank.run(scheduled.kv_connector_metadata, chunks),
        )

    def add_with(self, prompt, *, max_tokens=1, sampling=None, **options):
        """The other keywords are those of vLLM's request."""
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **sampling or {})
        request = Request(
            f"cmpl-{next(REQUEST_NUMBERS)}", list(prompt), sampling, None, block_hasher=self.hasher, **options
        )
        self.scheduler.add_request(request)
        self.results[request.request_id] = Result(request)
        return self.results[request.request_id]

    def computes(self, prompt, **options):
        """Serves a prompt, whose KV the forward pass checks. Returns how many tokens it ran on."""
        result = self.add_with(prompt, **options)
        run_until_idle(self)
        assert result.request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return result.computed_tokens

    def hit(self, prompt):
        """How many tokens a request would load."""
        result = self.add_with(prompt)
        tokens, _ = self.scheduler.connector.get_num_new_matched_tokens(result.request, 0)
        self.abort(result)
        return tokens

    def forget(self):
        """Evicts all of vLLM's own cache, as other requests would."""
        manager = self.scheduler.kv_cache_manager
        manager.evict_blocks(set(range(manager.kv_cache_config.num_blocks)))

    def has_stores(self):
        return self.scheduler.connector.has_pending_push_work()

    def bytes_of(self, operation):
        return sum(nbytes for name, _, nbytes in self.transfers if name == operation)

    def record(self, outputs):
        if stats := outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats:
            is_multi = any(name.startswith("Spinlane") for name in stats)
            stats = outputs.scheduler_stats.kv_connector_stats = (
                stats.get("SpinlaneCacheConnector", {}) if is_multi else stats
            )
            self.is_connected = stats.get("connected", [self.is_connected])[-1]
        super().record(outputs)

    def close(self):
        super().close()
        self.scheduler.connector.shutdown()
