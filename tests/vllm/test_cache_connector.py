"""The cache's connector between vLLM's own schedulers and caches and a real daemon, with checked values for a model."""

import itertools
import json
import logging
import random
import shutil
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from cache_daemon import Daemon
from cache_instances import CacheInstance
from connector_instances import HEAD_SIZE, HEADS, LAYERS, WINDOW, run_until, run_until_idle, write_model
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from vllm.config import SpeculativeConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import core
from vllm.v1.request import Request, RequestStatus

import spinlane.vllm
from spinlane.vllm.cache._keys import Keys

TOKEN_BYTES = LAYERS * HEADS * 2 * HEAD_SIZE * 4
HYBRID, MAMBA = ("full", "window"), ("full", "mamba")
SEEDS = itertools.count()


def write_weights(folder):
    """Nothing reads them, but the connector must find them."""
    folder.mkdir(exist_ok=True)
    (folder / "pytorch_model.bin").write_bytes(b"weights")
    return write_model(folder)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def daemon():
    with Daemon("64M") as daemon:
        yield daemon.start()


@pytest.fixture
def start(tiny, daemon):
    instances = []

    def start(model=tiny, connector=None, **options):
        instances.append(CacheInstance(model, connector or daemon.connector(), **options))
        return instances[-1]

    yield start
    for instance in instances:
        instance.close()


@pytest.fixture
def warnings():
    handler, messages = logging.Handler(logging.WARNING), []
    handler.emit = lambda record: messages.append(record.getMessage())
    loggers = [logging.getLogger(name) for name in ("vllm.spinlane", "spinlane")]
    for logger in loggers:
        logger.addHandler(handler)
    yield messages
    for logger in loggers:
        logger.removeHandler(handler)


def new_prompt(length):
    return random.Random(next(SEEDS)).choices(range(2, 1000), k=length)


def check_hits(writer, reader):
    prompt = new_prompt(100)
    assert writer.computes(prompt) == 100
    assert reader.computes(prompt) == 4


def check_misses(writer, reader):
    """The reader also hits what it stores itself, so it does not miss for lack of a cache."""
    prompt = new_prompt(100)
    assert writer.computes(prompt) == 100
    assert reader.computes(prompt) == 100
    reader.forget()
    assert reader.computes(prompt) == 4
    assert not reader.failures


CASES = {
    "plain": {},
    "no prefix caching": {"enable_prefix_caching": False},
    "asynchronous scheduling": {"overlap": True},
    "windows": {"kinds": HYBRID, "overlap": True},
    "only windows": {"kinds": ("window",)},
    "windows without prefix caching": {"kinds": HYBRID, "enable_prefix_caching": False},
    "Mamba": {"kinds": MAMBA, "overlap": True},
    "fp8": {"kinds": ("fp8",)},
    "ranks and stages": {"tp": 2, "pp": 2, "overlap": True},
    "more ranks than heads": {"tp": 8},
    "Mamba in ranks and stages": {"kinds": MAMBA, "tp": 2, "pp": 2},
    "stages that lack a group": {"kinds": HYBRID, "pp": 4},
    "kernel blocks": {"kernel_block_size": 8},
    **{layout: {"layout": layout} for layout in ("LBHNC", "LHBNC", "BLNHC", "BLHNC", "BHLNC")},
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_one_instance_hits_what_another_stored(start, case):
    writer, reader = start(blocks=128, **case), start(blocks=100, **case)
    for length in (16, 17, WINDOW + 1, 130):
        prompt = new_prompt(length)
        assert writer.computes(prompt) == length
        assert reader.computes(prompt) == (length % 16 or 16)
    # The next turn of a conversation has a hit in vLLM's own cache, and a longer one in the host's.
    prompt += new_prompt(70)
    writer.computes(prompt)
    assert reader.computes(prompt + new_prompt(5)) == 13
    assert not writer.failures and not reader.failures


def test_a_whole_prompt_is_loaded_only_with_full_attention(start):
    for kinds, computed in ((("full",), 1), (HYBRID, 16), (MAMBA, 16)):
        instance, prompt = start(kinds=kinds), new_prompt(64)
        instance.computes(prompt)
        instance.forget()
        assert instance.computes(prompt) == computed


@pytest.mark.parametrize("kinds", [("full",), HYBRID])
def test_generated_tokens_and_any_start_of_a_prompt_hit(start, kinds):
    writer, reader, prompt = start(kinds=kinds, overlap=True), start(kinds=kinds), new_prompt(150)
    writer.computes(prompt, max_tokens=50)
    assert reader.computes(prompt[:90] + new_prompt(10)) == 20
    assert reader.computes(prompt + [1] * 50) == 8


def test_a_load_leaves_out_the_local_hit_and_what_lies_before_the_window(start):
    writer, reader, prompt = start(kinds=HYBRID), start(kinds=HYBRID), new_prompt(200)
    reader.computes(prompt[:33])
    writer.computes(prompt)
    reader.computes(prompt)
    assert reader.bytes_of("load") == (192 - 32 + WINDOW) * TOKEN_BYTES // 2
    assert reader.bytes_of("store") == 32 * TOKEN_BYTES


def test_a_hit_ends_at_the_last_state_that_was_stored(start):
    writer, reader, prompt = start(kinds=MAMBA), start(kinds=MAMBA), new_prompt(200)
    writer.computes(prompt[:40])
    writer.computes(prompt)
    assert reader.computes(prompt[:150]) == 150 - 32


def test_mla_is_kept_once_for_any_number_of_ranks(start):
    alone, writer, reader = (start(kinds=("mla",), tp=tp) for tp in (1, 4, 2))
    check_hits(writer, reader)
    check_hits(alone, reader)
    assert writer.bytes_of("store") == alone.bytes_of("store") == 96 * LAYERS * HEAD_SIZE * 4
    assert len({rank.connector.get_handshake_metadata().namespaces[0] for rank in writer.ranks}) == 1


def test_servers_that_hash_blocks_differently_hit_each_other(start, monkeypatch):
    writer, prompt = start(), new_prompt(100)
    writer.computes(prompt)
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    reader = start(prefix_caching_hash_algo="sha256_cbor", enable_prefix_caching=False, max_num_seqs=2)
    assert reader.computes(prompt) == 4


UNLIKE = {
    "cache's dtype": {"kinds": ("fp8",)},
    "kind of layers": {"kinds": HYBRID},
    "rotary settings": {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}},
    "other overrides": {"hf_overrides": {"rms_norm_eps": 0.1}},
    "dtype": {"change": lambda config, _: setattr(config.model_config, "dtype", torch.bfloat16)},
    "quantisation": {"change": lambda config, _: setattr(config.model_config, "quantization", "fp8")},
    "backend": {"backend": "CPU_ATTN"},
    "layout": {"layout": "LBHNC"},
    "kernel blocks": {"kernel_block_size": 8},
    "block size": {"block_size": 32},
    "ranks": {"tp": 2},
    "stages": {"pp": 2},
}


def test_an_unlike_server_misses(start):
    writer = start()
    for options in UNLIKE.values():
        check_misses(writer, start(**options))


def test_a_fine_tune_misses_and_the_same_files_elsewhere_hit(start, tiny, tmp_path):
    (tmp_path / "link").symlink_to(tiny)
    tuned = write_weights(tmp_path / "tuned")
    writer = start(tuned)
    check_misses(start(), writer)
    check_hits(start(), start(tmp_path / "link"))
    (tuned / "pytorch_model.bin").write_bytes(b"Weights")
    check_misses(writer, start(tuned))


def test_salts_keep_apart(start):
    writer, reader, prompt = start(), start(), new_prompt(100)
    writer.computes(prompt, cache_salt="a")
    assert [reader.computes(prompt, cache_salt=salt) for salt in ("b", None, "a")] == [100, 100, 4]


def test_media_are_part_of_the_keys_from_their_block_on():
    def keys(identifier, offset=40, lookahead=0, last_token=5):
        features = [MultiModalFeatureSpec(None, "image", identifier, PlaceholderRange(offset, 20))]
        request = Request("id", [5] * 80 + [last_token], SamplingParams(), None, mm_features=features)
        keys = Keys(request, None, "", 16, lookahead)
        return [keys.join(16, range(place, place + 1)) for place in range(keys.covered(81) // 16)]

    def shared(ours, theirs):
        return [one == other for one, other in zip(ours, theirs, strict=True)].count(True)

    assert shared(keys("content:a"), keys("content:a")) == 5
    assert shared(keys("content:a"), keys("content:b")) == shared(keys("content:a"), keys("content:a", 41)) == 2
    assert [len(keys(name)) for name in ("uuid:a", "img0", "uuid:content:a", "1f:content:a")] == [2, 2, 2, 5]
    # A draft's KV depends on the token after its block.
    assert shared(keys("content:a", 48, lookahead=1), keys("content:b", 48, lookahead=1)) == 2
    assert shared(keys("content:a", lookahead=1), keys("content:a", lookahead=1, last_token=6)) == 4


def test_embeddings_and_prompt_log_probabilities_never_hit(start):
    instance, prompt = start(enable_prefix_caching=False), new_prompt(100)
    instance.computes(prompt, prompt_embeds=torch.zeros(100, 8))
    assert not instance.transfers
    instance.computes(prompt)
    assert instance.computes(prompt, prompt_embeds=torch.zeros(100, 8)) == 100
    assert instance.computes(prompt, sampling={"prompt_logprobs": 1}) == 100


def write_adapter(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8}))
    (folder / "adapter_model.safetensors").write_bytes(weights)
    return str(folder)


def load_adapter(instance, lora):
    for rank in instance.ranks:
        rank.worker.model_runner.lora_manager._load_adapter(lora)
    return lora


def test_an_adapter_is_known_by_its_files_and_not_by_its_name(start, tmp_path):
    one, other = write_adapter(tmp_path / "one", b"1"), write_adapter(tmp_path / "other", b"2")
    writer, reader, prompt = start(enable_lora=True), start(enable_lora=True), new_prompt(100)
    writer.computes(prompt, lora_request=load_adapter(writer, LoRARequest("sql", 1, one)))
    assert reader.computes(prompt) == 100
    assert reader.computes(prompt, lora_request=load_adapter(reader, LoRARequest("sql", 1, other))) == 100
    assert reader.computes(prompt, lora_request=load_adapter(reader, LoRARequest("renamed", 2, one))) == 4
    in_part = start(enable_lora=True, lora_target_modules=["o_proj"])
    assert in_part.computes(prompt, lora_request=load_adapter(in_part, LoRARequest("sql", 1, one))) == 100


def test_an_evicted_adapter_whose_files_have_changed_loads_nothing(start, tmp_path):
    instance, prompt = start(enable_lora=True, enable_prefix_caching=False), new_prompt(100)
    lora = load_adapter(instance, LoRARequest("sql", 1, write_adapter(tmp_path / "adapter", b"old")))
    instance.computes(prompt, lora_request=lora)
    instance.ranks[0].worker.adapters.clear()
    assert instance.computes(prompt, lora_request=lora) == 4
    write_adapter(tmp_path / "adapter", b"newer")
    assert instance.computes(prompt, lora_request=lora) == 100


@pytest.mark.parametrize("reloads", [False, True], ids=["on disk", "in the worker too"])
def test_an_adapter_whose_files_change_is_not_cached(start, tmp_path, reloads):
    lora = LoRARequest("sql", 1, write_adapter(tmp_path / "adapter", b"old"))
    writer, reader, prompt = start(enable_lora=True), start(enable_lora=True), new_prompt(100)
    load_adapter(writer, lora)
    if reloads:
        writer.computes(prompt[:50], lora_request=lora)
    write_adapter(tmp_path / "adapter", b"newer")
    if reloads:
        lora = load_adapter(writer, LoRARequest("sql", 2, lora.lora_path))
    writer.computes(prompt, lora_request=lora)
    assert set(writer.failures) == {("store", "WeightsChanged")}
    assert reader.computes(prompt, lora_request=load_adapter(reader, lora)) == 100
    shutil.rmtree(lora.lora_path)
    assert reader.computes(prompt, lora_request=LoRARequest("gone", 3, lora.lora_path)) == 100


@pytest.mark.parametrize("reset_connector", [False, True])
def test_nothing_hits_across_a_reset(start, reset_connector):
    one, other, prompt = start(), start(), new_prompt(100)
    one.computes(prompt)
    for instance in (one, other):
        assert instance.scheduler.reset_prefix_cache(reset_connector=reset_connector)
    assert one.computes(prompt) == 100
    check_misses(one, other)
    check_misses(one, start())


def test_a_reset_succeeds_while_stores_hold_blocks(start, daemon):
    writer, reader, prompt = start(blocks=9), start(), new_prompt(60)
    with daemon.stopped():
        result = writer.add(prompt, max_tokens=30)
        writer.step()
        assert writer.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
        assert writer.scheduler.kv_cache_manager.usage > 0
        writer.step()
    run_until_idle(writer)
    assert result.is_finished
    assert reader.computes(prompt + [1] * 30) == 90 - 48


def update_weights(instance):
    for rank in instance.ranks:
        rank.worker.model.load_weights([])


def test_new_weights_turn_the_cache_off_until_a_reset(start, warnings):
    updated, other = start(tp=2, overlap=True), start(tp=2)
    old, new = new_prompt(100), new_prompt(100)
    other.computes(old)
    update_weights(updated)
    assert updated.computes(old) == 100
    updated.computes(new)
    assert other.computes(new) == 100 and not updated.bytes_of("store")
    assert len(warnings) == 1 and "weights have changed" in warnings[0]

    running = updated.add(new, max_tokens=30)
    updated.step()
    assert not updated.scheduler.reset_prefix_cache()
    run_until_idle(updated)
    assert running.is_finished and not updated.bytes_of("store")

    # A trainer resets first, and updates while nothing runs.
    assert updated.scheduler.reset_prefix_cache()
    update_weights(updated)
    updated.failures.clear()
    check_misses(other, updated)


def test_a_sleep_waits_for_stores_and_a_wake_stores_again(start):
    writer, reader, prompt = start(), start(), new_prompt(60)
    writer.add(prompt)
    writer.step()
    (rank,) = writer.ranks
    for _ in range(2):
        rank.connector.unregister_kv_caches()
    for view in rank.views.values():
        view.zero_()
    for _ in range(2):
        rank.connector.restore_kv_caches()
    assert reader.computes(prompt) == 12
    check_hits(writer, reader)


def test_a_pause_waits_for_stores_but_not_for_queued_requests(start):
    instance = start()
    instance.add(new_prompt(60))
    instance.step()
    instance.add(new_prompt(60))
    instance.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    run_until_idle(instance)
    assert instance.bytes_of("store") == 48 * TOKEN_BYTES


PRESSED = {
    "plain": {"blocks": 10, "overlap": True},
    "no prefix caching": {"blocks": 10, "enable_prefix_caching": False},
    "windows": {"blocks": 17, "kinds": HYBRID, "overlap": True, "max_num_batched_tokens": 24},
    "Mamba": {"blocks": 15, "kinds": MAMBA, "overlap": True},
    "stages": {"blocks": 10, "pp": 2, "overlap": True},
}


@pytest.mark.parametrize("name", PRESSED)
def test_slow_stores_keep_their_blocks_through_preemptions_and_aborts(start, daemon, name, monkeypatch):
    """The daemon is stopped for several steps at a time, so each copy starts long after it was asked for."""
    monkeypatch.setattr("spinlane.vllm.cache._worker._STORE_BYTES_IN_A_STEP", 1)
    rng, writer, reader = random.Random(name), start(**PRESSED[name]), start(**PRESSED[name] | {"blocks": 64})
    prompts, results = [new_prompt(20)], []
    for turn in range(6):
        prompts.append(rng.choice(prompts)[: rng.randrange(40)] + new_prompt(rng.randrange(5, 40)))
        results.append(writer.add(prompts[-1], max_tokens=30))
        with daemon.stopped():
            for step in range(6):
                if step == 1 and turn % 3 == 2:
                    writer.abort(results[-2])
                writer.step()
        run_until(lambda: not writer.has_stores(), writer)
    # These start together and cannot all end so, however quick the stores are.
    run_until_idle(writer)
    for _ in range(4):
        prompts.append(new_prompt(28))
        results.append(writer.add(prompts[-1], max_tokens=30))
    with daemon.stopped():
        for _ in range(12):
            writer.step()
    run_until_idle(writer)
    assert any(result.request.num_preemptions for result in results)
    for prompt, result in zip(prompts[1:], results, strict=True):
        reader.forget()
        computed = reader.computes(prompt + [1] * 30)
        assert writer.failures or not result.is_finished or computed < 30 + 16
    assert reader.bytes_of("load") and not reader.failures


def test_a_long_store_is_spread_over_the_next_steps(start, monkeypatch):
    monkeypatch.setattr("spinlane.vllm.cache._worker._STORE_BYTES_IN_A_STEP", 32 * TOKEN_BYTES)
    writer, reader, prompt = start(max_num_batched_tokens=128), start(), new_prompt(100)
    writer.add(prompt, max_tokens=10)
    for stored in (0, 32, 64, 96):
        writer.step()
        run_until(lambda stored=stored: reader.hit(prompt) == stored)
    run_until_idle(writer)
    assert reader.computes(prompt) == 4 and len(writer.transfers) == 1


def test_the_engine_does_not_sleep_between_a_load_and_its_first_token(start, daemon, monkeypatch):
    instance, prompt, sleeps = start(overlap=True), new_prompt(100), []
    instance.computes(prompt)
    instance.forget()

    def step():
        computed = result.computed_tokens
        instance.step()
        return None, result.computed_tokens > computed

    engine = SimpleNamespace(step_fn=step, post_step=lambda _: None, scheduler=instance.scheduler)
    with daemon.stopped(), monkeypatch.context() as patches:
        patches.setattr(time, "sleep", sleeps.append)
        result = instance.add(prompt)
        core.EngineCoreProc._process_engine_step(engine)
        core.time.sleep(0.5)
    assert sleeps == [0, 0.5]
    with monkeypatch.context() as patches:
        patches.setattr(time, "sleep", sleeps.append)
        while not result.computed_tokens:
            core.EngineCoreProc._process_engine_step(engine)
    assert result.computed_tokens == 4 and set(sleeps[2:]) == {0}

    # An engine that waits for a store still sleeps.
    with daemon.stopped(), monkeypatch.context() as patches:
        patches.setattr(time, "sleep", sleeps.append)
        result = instance.add(new_prompt(50))
        for _ in range(4):
            core.EngineCoreProc._process_engine_step(engine)
    assert sleeps[-1] == 0.001


def test_blocks_that_stores_hold_cause_no_preemption(start, daemon):
    instance = start(blocks=9)
    with daemon.stopped():
        instance.add(new_prompt(49))
        instance.step()
        result = instance.add(new_prompt(75), max_tokens=10)
        for _ in range(15):
            instance.step()
    run_until_idle(instance)
    assert result.is_finished and not result.request.num_preemptions


def draft_ngrams(config, _):
    config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=5)


def test_rejected_draft_tokens_are_not_stored(start):
    writer, prompt = start(change=draft_ngrams), new_prompt(30)
    writer.drafts = [1, 1, 7, 7, 7]
    assert writer.computes(prompt, max_tokens=45) > 100
    assert start().computes(prompt + [1] * 36) == 2


@pytest.mark.parametrize(
    "case", [{}, {"kinds": HYBRID, "overlap": True}, {"kinds": MAMBA, "tp": 2}], ids=["plain", "windows", "Mamba"]
)
def test_a_failed_load_is_computed_whatever_the_policy_and_not_tried_again(start, daemon, case, monkeypatch):
    instance, prompt = start(policy="fail", **case), new_prompt(100)
    instance.computes(prompt[:40])
    instance.computes(prompt)
    instance.forget()
    instance.computes(prompt[:40])
    # The look-up goes on hitting, and the last rank's loads miss.
    worker = instance.ranks[-1].connector._worker
    submit = worker._submit
    monkeypatch.setattr(worker, "_submit", lambda load, chain: submit(load, chain._replace(keys=chain.keys[::-1])))
    assert instance.computes(prompt, max_tokens=3) == 100 - 32 + 2
    assert instance.failures == [("load", "Stale")]


@pytest.mark.parametrize("fails", [False, True])
def test_a_request_that_is_aborted_while_it_loads_gives_its_blocks_back(start, daemon, fails):
    writer, reader, prompt = start(tp=2), start(tp=2), new_prompt(100)
    writer.computes(prompt)
    with daemon.stopped():
        result = reader.add(prompt)
        reader.step()
        assert result.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        reader.abort(result)
        reader.step()
        assert reader.scheduler.kv_cache_manager.usage > 0
        if fails:
            daemon.kill()
    run_until_idle(reader)
    assert len(reader.failures) == 2 * fails


def test_without_a_daemon_there_are_misses_and_one_warning_and_the_next_is_used(start, daemon, warnings):
    daemon.kill()
    instance, prompt = start(tp=2, enable_prefix_caching=False), new_prompt(100)
    assert [instance.computes(prompt) for _ in range(3)] == [100] * 3
    assert len(warnings) == 1 and daemon.socket in warnings[0]
    assert instance.is_connected == 0 and not instance.failures
    daemon.start()
    run_until(lambda: instance.computes(prompt) == 4)
    assert instance.is_connected == 1


def test_a_daemon_that_stays_stopped_costs_a_request_only_time(start, daemon):
    instance, prompt = start(enable_prefix_caching=False), new_prompt(100)
    instance.computes(prompt)
    with daemon.stopped():
        assert instance.computes(prompt) == 100
    run_until(lambda: instance.computes(prompt) == 4)


def test_a_producer_only_stores_and_a_consumer_only_loads(start, daemon):
    producer, consumer = (start(connector=daemon.connector(role)) for role in ("kv_producer", "kv_consumer"))
    check_hits(producer, consumer)
    prompt = new_prompt(100)
    consumer.computes(prompt)
    assert start().computes(prompt) == producer.computes(prompt) == 100


def multi_connector(role, *children):
    return {"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": {"connectors": [*children]}}


def test_a_load_overtakes_the_running_step_only_where_no_step_touches_a_free_block(start, daemon):
    def overtakes(**options):
        instance = start(overlap=True, **options)
        connector = instance.ranks[0].connector
        while not isinstance(connector, spinlane.vllm.SpinlaneCacheConnector):
            (connector,) = connector._connectors
        assert connector._worker._gate.follows_steps or instance.scheduler.defer_block_free
        return not connector._worker._gate.follows_steps

    in_producer = multi_connector("kv_producer", daemon.connector())
    assert overtakes() and overtakes(connector=in_producer)
    # vLLM looks only one level deep for a connector that loads.
    assert not overtakes(connector=multi_connector("kv_producer", in_producer))
    assert not any(overtakes(**options) for options in ({"kinds": HYBRID}, {"kinds": MAMBA}, {"change": draft_ngrams}))


def beside_pair(daemon, role, is_first):
    pair = {"kv_connector": "SpinlaneConnector", "kv_role": role, "kv_connector_extra_config": {"lease_seconds": 3000}}
    return multi_connector(role, *[daemon.connector(), pair][:: 1 if is_first else -1])


@pytest.mark.parametrize("is_first", [True, False], ids=["first", "second"])
@pytest.mark.parametrize("kinds", [("full",), HYBRID, MAMBA], ids=["plain", "windows", "Mamba"])
def test_beside_the_connector_for_prefill_and_decode(start, daemon, is_first, kinds):
    prefiller, decoder = (
        start(connector=beside_pair(daemon, role, is_first), kinds=kinds, overlap=True, policy="recompute")
        for role in ("kv_producer", "kv_consumer")
    )

    def hand_over(prompt, max_tokens, change=dict):
        prefill = prefiller.add(prompt, {"do_remote_decode": True})
        run_until(lambda: prefill.is_finished and not prefiller.has_stores(), prefiller)
        decode = decoder.add(prompt, change(prefill.params), max_tokens=max_tokens)
        run_until_idle(prefiller, decoder)
        assert decode.request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return prefill.computed_tokens + (kinds != ("full",)), decode.computed_tokens - max_tokens + 1

    prompt = new_prompt(100)
    assert hand_over(prompt, 40) == (100, 1)
    assert not decoder.bytes_of("load")
    # The prefiller takes the next turn's start from the cache, with what the decoder generated if it has its state.
    prompt += [1] * 40 + new_prompt(30)
    prefiller.forget()
    assert hand_over(prompt, 3) == (170 - (96 if kinds == MAMBA else 128), 1)

    # After a failed pull the decoder turns to the cache, and stores nothing of the pull.
    prompt = new_prompt(100)
    assert hand_over(prompt, 3, lambda params: params | {"spinlane": params["spinlane"] | {"tokens": 7}}) == (100, 4)
    assert start(kinds=kinds).computes(prompt) == 4


def test_nothing_is_stored_beside_synchronous_loads(start, daemon, warnings):
    """vLLM's connector for benchmarks fills blocks with a constant."""
    filler = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    instance = start(connector=multi_connector("kv_both", daemon.connector(), filler))
    instance.add(new_prompt(100))
    scheduled = instance.scheduler.schedule()
    assert scheduled.has_sync_kv_loads and not scheduled.kv_connector_metadata.metadata[0].stores
    assert len(warnings) == 1


@pytest.mark.parametrize(
    ("options", "settings", "words"),
    [
        ({"kinds": ("chunked",)}, {}, "ChunkedLocalAttentionManager"),
        ({"kinds": MAMBA, "enable_prefix_caching": False}, {}, "Mamba layers without prefix caching"),
        (
            {"enable_prefix_caching": False, "enable_chunked_prefill": False, "max_num_batched_tokens": 1024},
            {},
            "both prefix caching and chunked prefill",
        ),
        ({}, {"sockets": "a"}, "no setting 'sockets'"),
        ({}, {"socket": ""}, "socket is ''"),
        ({}, {"allow_users": ["root"]}, "allow_users"),
    ],
)
def test_what_cannot_work_is_refused_by_name(start, daemon, options, settings, words):
    connector = daemon.connector()
    connector["kv_connector_extra_config"] |= settings
    with pytest.raises(ValueError, match=f"SpinlaneCacheConnector.*{words}"):
        start(connector=connector, **options)


def test_ranks_on_another_host_are_refused(start):
    instance = start()
    handshake = instance.ranks[0].connector.get_handshake_metadata()
    handshake.host += "-2"
    with pytest.raises(ValueError, match="several hosts"):
        instance.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshake})


def test_figures_reach_prometheus_and_the_log(start):
    writer, reader = start(), start()
    check_hits(writer, reader)
    data = {"transfers": writer.transfers + reader.transfers, "failures": [["load", "Stale"]], "connected": [0, 1]}
    registry, connector = CollectorRegistry(), spinlane.vllm.SpinlaneCacheConnector
    types = {kind: partial(kind, registry=registry) for kind in (Counter, Gauge, Histogram)}
    connector.build_prom_metrics(reader.scheduler.vllm_config, types, ["engine"], {0: ["0"]}).observe(data)

    def sample(name, **labels):
        return registry.get_sample_value(f"vllm:spinlane_cache_{name}", labels | {"engine": "0"})

    for operation in ("load", "store"):
        assert sample("transfer_bytes_total", operation=operation) == 96 * TOKEN_BYTES
        assert sample("transfer_seconds_sum", operation=operation) > 0
    assert sample("failures_total", operation="load", kind="Stale") == sample("connected") == 1
    summary = connector.build_kv_connector_stats(data).aggregate(connector.build_kv_connector_stats(data)).reduce()
    assert summary.items() >= {"loads": 2, "failed loads (Stale)": 2, "connected": 1}.items()
