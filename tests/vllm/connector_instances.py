"""Instances of vLLM without a model: its own configuration, cache, scheduler and aggregator, around the connector.

In place of a forward pass, each step writes a value for every layer, head and token that depends on the whole prefix.
Before that it checks every value that attention would read, so KV that is missing or foreign fails the test.
"""

import copy
import itertools
import json
import pickle
import time
from collections import deque
from dataclasses import dataclass

import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.utils import record_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    HiddenStateCacheSpec,
    KVQuantMode,
    MambaSpec,
    MLAAttentionSpec,
    SparseCacheRole,
)
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

import spinlane.vllm

HEADS, HEAD_SIZE, LAYERS, WINDOW = 4, 8, 4, 48
LIMIT_SECONDS = 60
REQUEST_NUMBERS = itertools.count()


def write_model(folder):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 1000}
    config |= {"num_hidden_layers": LAYERS, "num_attention_heads": 8, "num_key_value_heads": HEADS}
    config |= {"hidden_size": 8 * HEAD_SIZE, "intermediate_size": 64, "max_position_embeddings": 1024}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class BackendName(AttentionLayerBase):
    """Stands where a model's layers would, to name their attention backend."""

    def __init__(self, name):
        self.backend = AttentionBackendEnum[name].get_class()

    def get_attn_backend(self):
        return self.backend

    def get_kv_cache_config(self, vllm_config):
        raise NotImplementedError


def layer_config(kind, block_size, tp, caches_prefixes):
    heads = max(1, HEADS // tp)
    usual = {"block_size": block_size, "num_kv_heads": heads, "head_size": HEAD_SIZE, "dtype": torch.float32}
    if kind == "mla":
        latent = {"num_kv_heads": 1, "max_tp_shards": 1, "head_size_v": 0}
        return FullAttentionManager.layer_config(MLAAttentionSpec(**usual | latent))
    if kind in ("fp8", "nvfp4"):
        mode = KVQuantMode.FP8_PER_TENSOR if kind == "fp8" else KVQuantMode.NVFP4
        return FullAttentionManager.layer_config(AttentionSpec(**usual | {"dtype": torch.uint8}, kv_quant_mode=mode))
    if kind in ("compressed", "sparse"):
        unusual = {"tokens_per_state": 2} if kind == "compressed" else {"cache_role": next(iter(SparseCacheRole))}
        return FullAttentionManager.layer_config(AttentionSpec(**usual | unusual))
    if kind == "hidden states":
        return FullAttentionManager.layer_config(HiddenStateCacheSpec(**usual))
    if kind == "window":
        return SlidingWindowManager.layer_config(AttentionSpec(**usual), sliding_window=WINDOW)
    if kind == "replayed window":
        return SlidingWindowManager.layer_config(AttentionSpec(**usual), sliding_window=WINDOW, bounded_replay=True)
    if kind == "chunked":
        return ChunkedLocalAttentionManager.layer_config(AttentionSpec(**usual), attention_chunk_size=WINDOW)
    if kind in ("mamba", "checkpointed mamba"):
        page = AttentionSpec(**usual).page_size_bytes
        spec = MambaSpec(block_size if caches_prefixes else 1024, ((24,),), (torch.float32,), page_size_padded=page)
        checkpoints = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 1} if kind != "mamba" else {}
        return MambaManager.layer_config(spec, enable_prefix_caching=caches_prefixes, **checkpoints)
    return FullAttentionManager.layer_config(AttentionSpec(**usual))


@dataclass
class Result:
    request: Request
    params: dict | None = None
    is_finished: bool = False
    computed_tokens: int = 0
    """How many tokens this instance ran its forward pass on."""


class Rank:
    """One worker."""

    def __init__(self, config, cache_config, rank, kernel_block_size):
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = rank
        self.tp_size = config.parallel_config.tensor_parallel_size
        self.pp_rank, self.tp_rank = divmod(rank, self.tp_size)
        self.groups = cache_config.kv_cache_groups
        layout = config.cache_config.get_resolved_kv_cache_layout()
        sizes = [
            group.block_size if group.manager_cls is MambaManager else kernel_block_size or group.block_size
            for group in self.groups
        ]
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        self.views = allocate_kv_cache(cache_config, torch.device("cpu"), layout, sizes)
        self.connector.register_kv_caches(self.views)

    def run(self, metadata, chunks):
        """Makes the calls of vLLM's model runner, in its order."""
        metadata = pickle.loads(pickle.dumps(metadata))
        self.connector.handle_preemptions(metadata)
        self.connector.bind_connector_metadata(metadata)
        for chunk in chunks:
            self.forward(*chunk)
        self.connector.start_load_kv(None)
        self.connector.wait_for_save()
        results = self.connector.get_transfer_results(set())
        stats = self.connector.get_kv_connector_stats()
        self.connector.clear_connector_metadata()
        return KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_stats=stats,
        )

    def forward(self, tokens, start, tables):
        prefixes = torch.tensor(list(itertools.accumulate(tokens, lambda h, token: (h * 31 + token) % 1000003)))
        for group, table in zip(self.groups, tables, strict=True):
            for name, spec in group.kv_cache_specs.items():
                values, view = prefixes + 7919 * int(name.split(".")[2]), self.views[name]
                if isinstance(spec, MambaSpec):
                    states = view.flatten(1).view(torch.float32)
                    if start:
                        state = states[table[(start - 1) // spec.block_size]]
                        assert (state == values[start - 1] + self.tp_rank).all(), f"{name} has a wrong state"
                    # A block in the middle of a step is the null block, unless a state is to be saved in it.
                    for place in range(start // spec.block_size, (len(tokens) - 1) // spec.block_size + 1):
                        states[table[place]] = float(values[: (place + 1) * spec.block_size][-1] + self.tp_rank)
                    continue
                heads = view.shape[1]
                first_head = 0 if isinstance(spec, MLAAttentionSpec) else self.tp_rank * HEADS // self.tp_size
                cells = values[:, None, None] + 101 * (first_head + torch.arange(heads))[:, None]
                cells = cells + torch.arange(view.shape[3])
                cells = (cells % 251 if view.dtype == torch.uint8 else cells).to(view.dtype)
                places = torch.arange(len(tokens))
                slots = torch.tensor(table)[places // spec.block_size] * spec.block_size + places % spec.block_size
                blocks, offsets = slots // view.shape[2], slots % view.shape[2]
                read = slice(max(0, start - WINDOW + 1) if group.manager_cls is SlidingWindowManager else 0, start)
                assert torch.equal(view[blocks[read], :, offsets[read]], cells[read]), f"{name} has wrong KV"
                view[blocks[start:], :, offsets[start:]] = cells[start:]


class Instance:
    """`kinds` repeats through the layers, and `connector` names another. Other keywords are vLLM's own arguments.

    `multi_connector` lists the children of one, with None for this connector. `change` gets vLLM's configuration and
    the first rank's of the cache, to set what the CPU platform would refuse or override.
    """

    rank_class = Rank

    def __init__(
        self,
        model,
        role,
        *,
        kinds=("full",),
        tp=1,
        pp=1,
        blocks=64,
        block_size=16,
        kernel_block_size=None,
        layout="LBNHC",
        backend="TRITON_ATTN",
        policy="fail",
        settings=None,
        connector=None,
        multi_connector=None,
        change=None,
        caches_in_a_layer=1,
        overlap=False,
        **arguments,
    ):
        spinlane.vllm.register()
        transfer = {"kv_connector": "SpinlaneConnector", "kv_role": role}
        transfer["kv_connector_extra_config"] = {"lease_seconds": 3000} | (settings or {})
        transfer |= connector or {}
        if multi_connector:
            children = [dict(transfer) if child is None else child for child in multi_connector]
            transfer |= {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": children}}
        usual = {"max_model_len": 1024, "max_num_batched_tokens": 64, "max_num_seqs": 4, "enable_prefix_caching": True}
        config = EngineArgs(
            model=str(model),
            skip_tokenizer_init=True,
            dtype="float32",
            enforce_eager=True,
            tensor_parallel_size=tp,
            pipeline_parallel_size=pp,
            num_gpu_blocks_override=blocks,
            kv_transfer_config=KVTransferConfig(**transfer, kv_load_failure_policy=policy),
            **usual | arguments,
        ).create_engine_config()
        # The CPU platform would override these.
        config.cache_config.block_size = block_size
        config.scheduler_config.async_scheduling = overlap
        config.model_config.max_model_len = min(1024, (blocks - 1) * block_size // len(kinds))
        record_kv_cache_layout(config.cache_config, layout)
        config.compilation_config.static_forward_context["backend"] = BackendName(backend)

        caches_prefixes = config.cache_config.enable_prefix_caching
        layers = [
            (
                f"model.layers.{number // caches_in_a_layer}.attn{'_' * (number % caches_in_a_layer)}",
                layer_config(kinds[number % len(kinds)], block_size, tp, caches_prefixes),
            )
            for number in range(LAYERS)
        ]
        by_rank = [dict(layers[stage * LAYERS // pp :][: LAYERS // pp]) for stage in range(pp) for _ in range(tp)]
        groups = planning.get_global_kv_cache_groups(config, by_rank)
        rank_configs = planning.get_kv_cache_configs(config, by_rank, [1 << 30] * len(by_rank), groups)
        cache_config = kv_cache_utils.generate_scheduler_kv_cache_config(rank_configs)
        config.cache_config.num_gpu_blocks = cache_config.num_blocks
        sizes = kv_cache_utils.resolve_kv_cache_block_sizes(cache_config, config)
        alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(cache_config, config, *sizes)
        for each in (*rank_configs, cache_config):
            each.hash_block_size, each.cache_hit_alignment_tokens = sizes[1], alignment

        if change:
            change(config, rank_configs[0])
        self.ranks = [self.rank_class(config, each, rank, kernel_block_size) for rank, each in enumerate(rank_configs)]
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=cache_config,
            structured_output_manager=StructuredOutputManager(config),
            block_size=sizes[0],
            hash_block_size=sizes[1],
            collect_stats=True,
        )
        handshakes = {(rank.pp_rank, rank.tp_rank): rank.connector.get_handshake_metadata() for rank in self.ranks}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshakes)
        self.aggregator = KVOutputAggregator.from_connector(self.scheduler.connector, len(self.ranks))
        kv_cache_utils.init_none_hash(sha256)
        self.hasher = kv_cache_utils.get_request_block_hasher(sizes[1], sha256)
        self.overlap, self.in_flight, self.results = overlap, deque(), {}
        self.transfers, self.failures, self.open_leases = [], [], 0

    def add(self, prompt, params=None, *, request_id=None, max_tokens=1, salt=None):
        # Parameters cross two HTTP requests as JSON.
        extra_args = {"kv_transfer_params": json.loads(json.dumps(params))}
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=extra_args)
        request_id = request_id or f"cmpl-{next(REQUEST_NUMBERS)}"
        request = Request(request_id, list(prompt), sampling, None, cache_salt=salt, block_hasher=self.hasher)
        self.scheduler.add_request(request)
        self.results[request_id] = Result(request)
        return self.results[request_id]

    def abort(self, result):
        self.scheduler.finish_requests(result.request.request_id, RequestStatus.FINISHED_ABORTED)

    def step(self):
        """With `overlap`, the scheduler hears of a step only after it has scheduled the next, as in vLLM's engine."""
        if has_work := self.scheduler.has_requests():
            self.in_flight.append(self.execute(self.scheduler.schedule()))
        if len(self.in_flight) > (self.overlap and has_work):
            for outputs in self.scheduler.update_from_output(*self.in_flight.popleft()).values():
                self.record(outputs)

    def execute(self, scheduled):
        chunks, sampled = [], []
        for request_id, count in scheduled.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            end = request.num_computed_tokens
            # Every sampled token is 1.
            tokens = (list(request.prompt_token_ids) + [1] * end)[:end]
            chunks.append((tokens, end - count, self.scheduler.kv_cache_manager.get_block_ids(request_id)))
            sampled.append([1] if end >= request.num_tokens else [])
            self.results[request_id].computed_tokens += count
        outputs = [
            ModelRunnerOutput(
                req_ids=list(scheduled.num_scheduled_tokens),
                sampled_token_ids=sampled,
                kv_connector_output=rank.run(scheduled.kv_connector_metadata, chunks),
            )
            for rank in self.ranks
        ]
        return scheduled, self.aggregator.aggregate(outputs)

    def record(self, outputs):
        for output in outputs.outputs:
            if output.finish_reason is not None:
                result = self.results[output.request_id]
                result.is_finished, result.params = True, output.kv_transfer_params
        stats = (outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats) or {}
        stats = stats.get("SpinlaneConnector", stats)
        self.transfers += stats.get("transfers", [])
        self.failures += stats.get("failures", [])
        self.open_leases = stats.get("open_leases", [self.open_leases])[-1]

    def is_idle(self):
        return not self.in_flight and not self.scheduler.has_requests() and self.scheduler.kv_cache_manager.usage == 0

    def close(self):
        for rank in self.ranks:
            rank.connector.shutdown()


def run_until(condition, *instances):
    deadline = time.monotonic() + LIMIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the instances did not get there"
        for instance in instances:
            instance.step()
        time.sleep(0.001)


def run_until_idle(*instances):
    """Leases last far longer than this waits, so the blocks of an idle prefiller were released."""
    run_until(lambda: all(instance.is_idle() for instance in instances), *instances)
