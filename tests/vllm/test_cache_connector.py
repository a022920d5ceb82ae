"""The cache's connector between vLLM's own schedulers and caches and a real daemon, with checked values for a model."""

import random
import time
from functools import partial
from types import SimpleNamespace

import pytest
from cache_hits import HYBRID, MAMBA, check_hits, new_prompt
from connector_instances import HEAD_SIZE, HEADS, LAYERS, WINDOW, run_until, run_until_idle
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from vllm.config import SpeculativeConfig
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import core
from vllm.v1.request import RequestStatus

import spinlane.vllm

pytest_plugins = ["cache_hits"]

TOKEN_BYTES = LAYERS * HEADS * 2 * HEAD_SIZE * 4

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
def test_one_instance_hits_what_another_stored(start_cached, case):
    writer, reader = start_cached(blocks=128, **case), start_cached(blocks=100, **case)
    for length in (16, 17, WINDOW + 1, 130):
        prompt = new_prompt(length)
        assert writer.computes(prompt) == length
        assert reader.computes(prompt) == (length % 16 or 16)
    # The next turn of a conversation has a hit in vLLM's own cache, and a longer one in the host's.
    prompt += new_prompt(70)
    writer.computes(prompt)
    assert reader.computes(prompt + new_prompt(5)) == 13
    assert not writer.failures and not reader.failures


def test_a_whole_prompt_is_loaded_only_with_full_attention(start_cached):
    for kinds, computed in ((("full",), 1), (HYBRID, 16), (MAMBA, 16)):
        instance, prompt = start_cached(kinds=kinds), new_prompt(64)
        instance.computes(prompt)
        instance.forget()
        assert instance.computes(prompt) == computed


@pytest.mark.parametrize("kinds", [("full",), HYBRID])
def test_generated_tokens_and_any_start_of_a_prompt_hit(start_cached, kinds):
    writer, reader, prompt = start_cached(kinds=kinds, overlap=True), start_cached(kinds=kinds), new_prompt(150)
    writer.computes(prompt, max_tokens=50)
    assert reader.computes(prompt[:90] + new_prompt(10)) == 20
    assert reader.computes(prompt + [1] * 50) == 8


def test_a_load_leaves_out_the_local_hit_and_what_lies_before_the_window(start_cached):
    writer, reader, prompt = start_cached(kinds=HYBRID), start_cached(kinds=HYBRID), new_prompt(200)
    reader.computes(prompt[:33])
    writer.computes(prompt)
    reader.computes(prompt)
    assert reader.bytes_of("load") == (192 - 32 + WINDOW) * TOKEN_BYTES // 2
    assert reader.bytes_of("store") == 32 * TOKEN_BYTES


def test_a_hit_ends_at_the_last_state_that_was_stored(start_cached):
    writer, reader, prompt = start_cached(kinds=MAMBA), start_cached(kinds=MAMBA), new_prompt(200)
    writer.computes(prompt[:40])
    writer.computes(prompt)
    assert reader.computes(prompt[:150]) == 150 - 32


def test_mla_is_kept_once_for_any_number_of_ranks(start_cached):
    alone, writer, reader = (start_cached(kinds=("mla",), tp=tp) for tp in (1, 4, 2))
    check_hits(writer, reader)
    check_hits(alone, reader)
    assert writer.bytes_of("store") == alone.bytes_of("store") == 96 * LAYERS * HEAD_SIZE * 4
    assert len({rank.connector.get_handshake_metadata().namespaces[0] for rank in writer.ranks}) == 1


def test_servers_that_hash_blocks_differently_hit_each_other(start_cached, monkeypatch):
    writer, prompt = start_cached(), new_prompt(100)
    writer.computes(prompt)
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    reader = start_cached(prefix_caching_hash_algo="sha256_cbor", enable_prefix_caching=False, max_num_seqs=2)
    assert reader.computes(prompt) == 4


def test_a_sleep_waits_for_stores_and_a_wake_stores_again(start_cached):
    writer, reader, prompt = start_cached(), start_cached(), new_prompt(60)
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


def test_a_pause_waits_for_stores_but_not_for_queued_requests(start_cached):
    instance = start_cached()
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
def test_slow_stores_keep_their_blocks_through_preemptions_and_aborts(start_cached, daemon, name, monkeypatch):
    """The daemon is stopped for several steps at a time, so each copy starts long after it was asked for."""
    monkeypatch.setattr("spinlane.vllm.cache._worker._STORE_BYTES_IN_A_STEP", 1)
    writer, reader = start_cached(**PRESSED[name]), start_cached(**PRESSED[name] | {"blocks": 64})
    rng, prompts, results = random.Random(name), [new_prompt(20)], []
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


def test_a_long_store_is_spread_over_the_next_steps(start_cached, monkeypatch):
    monkeypatch.setattr("spinlane.vllm.cache._worker._STORE_BYTES_IN_A_STEP", 32 * TOKEN_BYTES)
    writer, reader, prompt = start_cached(max_num_batched_tokens=128), start_cached(), new_prompt(100)
    writer.add(prompt, max_tokens=10)
    for stored in (0, 32, 64, 96):
        writer.step()
        run_until(lambda stored=stored: reader.hit(prompt) == stored)
    run_until_idle(writer)
    assert reader.computes(prompt) == 4 and len(writer.transfers) == 1


def test_the_engine_does_not_sleep_between_a_load_and_its_first_token(start_cached, daemon, monkeypatch):
    instance, prompt, sleeps = start_cached(overlap=True), new_prompt(100), []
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


def test_blocks_that_stores_hold_cause_no_preemption(start_cached, daemon):
    instance = start_cached(blocks=9)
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


def test_rejected_draft_tokens_are_not_stored(start_cached):
    writer, prompt = start_cached(change=draft_ngrams), new_prompt(30)
    writer.drafts = [1, 1, 7, 7, 7]
    assert writer.computes(prompt, max_tokens=45) > 100
    assert start_cached().computes(prompt + [1] * 36) == 2


@pytest.mark.parametrize(
    "case", [{}, {"kinds": HYBRID, "overlap": True}, {"kinds": MAMBA, "tp": 2}], ids=["plain", "windows", "Mamba"]
)
def test_a_failed_load_is_computed_whatever_the_policy_and_not_tried_again(start_cached, daemon, case, monkeypatch):
    instance, prompt = start_cached(policy="fail", **case), new_prompt(100)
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
def test_a_request_that_is_aborted_while_it_loads_gives_its_blocks_back(start_cached, daemon, fails):
    writer, reader, prompt = start_cached(tp=2), start_cached(tp=2), new_prompt(100)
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


def test_without_a_daemon_there_are_misses_and_one_warning_and_the_next_is_used(start_cached, daemon, warnings):
    daemon.kill()
    instance, prompt = start_cached(tp=2, enable_prefix_caching=False), new_prompt(100)
    assert [instance.computes(prompt) for _ in range(3)] == [100] * 3
    assert len(warnings) == 1 and daemon.socket in warnings[0]
    assert instance.is_connected == 0 and not instance.failures
    daemon.start()
    run_until(lambda: instance.computes(prompt) == 4)
    assert instance.is_connected == 1


def test_a_daemon_that_stays_stopped_costs_a_request_only_time(start_cached, daemon):
    instance, prompt = start_cached(enable_prefix_caching=False), new_prompt(100)
    instance.computes(prompt)
    with daemon.stopped():
        assert instance.computes(prompt) == 100
    run_until(lambda: instance.computes(prompt) == 4)


def test_a_producer_only_stores_and_a_consumer_only_loads(start_cached, daemon):
    producer, consumer = (start_cached(connector=daemon.connector(role)) for role in ("kv_producer", "kv_consumer"))
    check_hits(producer, consumer)
    prompt = new_prompt(100)
    consumer.computes(prompt)
    assert start_cached().computes(prompt) == producer.computes(prompt) == 100


def multi_connector(role, *children):
    return {"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": {"connectors": [*children]}}


def test_a_load_overtakes_the_running_step_only_where_no_step_touches_a_free_block(start_cached, daemon):
    def overtakes(**options):
        instance = start_cached(overlap=True, **options)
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
def test_beside_the_connector_for_prefill_and_decode(start_cached, daemon, is_first, kinds):
    prefiller, decoder = (
        start_cached(connector=beside_pair(daemon, role, is_first), kinds=kinds, overlap=True, policy="recompute")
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
    assert start_cached(kinds=kinds).computes(prompt) == 4


def test_nothing_is_stored_beside_synchronous_loads(start_cached, daemon, warnings):
    """vLLM's connector for benchmarks fills blocks with a constant."""
    filler = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    instance = start_cached(connector=multi_connector("kv_both", daemon.connector(), filler))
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
def test_what_cannot_work_is_refused_by_name(start_cached, daemon, options, settings, words):
    connector = daemon.connector()
    connector["kv_connector_extra_config"] |= settings
    with pytest.raises(ValueError, match=f"SpinlaneCacheConnector.*{words}"):
        start_cached(connector=connector, **options)


def test_ranks_on_another_host_are_refused(start_cached):
    instance = start_cached()
    handshake = instance.ranks[0].connector.get_handshake_metadata()
    handshake.host += "-2"
    with pytest.raises(ValueError, match="several hosts"):
        instance.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshake})


def test_figures_reach_prometheus_and_the_log(start_cached):
    writer, reader = start_cached(), start_cached()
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
