"""The connector between vLLM's own schedulers and caches, with checked values in place of a model."""

import copy
import time
from functools import partial

import pytest
import vllm
from connector_instances import HEAD_SIZE, HEADS, LAYERS, WINDOW, run_until, run_until_idle, write_model
from hand_overs import PREFILL, check_fails, check_pulled, hand_over, new_prompt, prefill
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from vllm.config import MultiModalConfig, SpeculativeConfig, set_current_vllm_config
from vllm.config.kv_transfer import KVCacheAccess
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

import spinlane.vllm
from spinlane.vllm._params import Params, Stage, prompt_digest

pytest_plugins = ["hand_overs"]

TOKEN_BYTES = LAYERS * HEADS * 2 * HEAD_SIZE * 4
HYBRID, MAMBA = ("full", "window"), ("full", "mamba")


def fill_decoder(decoder):
    """Makes later requests queue."""
    running = [decoder.add([5, index], max_tokens=900) for index in range(4)]
    decoder.step()
    return running


LENGTHS = (2, 16, 17, WINDOW, WINDOW + 1, 63, 64, 65, 130)
CASES = {
    "plain": {},
    "asynchronous scheduling": {"overlap": True},
    "no prefix cache": {"enable_prefix_caching": False},
    "windows": {"kinds": HYBRID},
    "windows, asynchronous": {"kinds": HYBRID, "overlap": True},
    "windows alone": {"kinds": ("window",)},
    "fp8": {"kinds": ("fp8",), "prefiller": {"tp": 2}},
    "mla 2 to 1": {"kinds": ("mla",), "prefiller": {"tp": 2}},
    "mla 2 to 4": {"kinds": ("mla",), "prefiller": {"tp": 2}, "decoder": {"tp": 4}},
    "mamba": {"kinds": MAMBA, "tp": 2},
    "mamba that saves states within a step": {"kinds": ("full", "checkpointed mamba"), "overlap": True},
    "mamba, no prefix cache": {"kinds": MAMBA, "enable_prefix_caching": False, "overlap": True},
    **{
        f"tp {p} to {d}": {"prefiller": {"tp": p}, "decoder": {"tp": d}}
        for p, d in [(2, 2), (1, 4), (4, 2), (8, 1), (2, 8)]
    },
    **{f"pp {p} to {d}": {"prefiller": {"pp": p}, "decoder": {"pp": d}} for p, d in [(2, 1), (1, 2), (4, 2)]},
    "stages that lack a group": {"kinds": HYBRID, "prefiller": {"pp": 4, "tp": 2}, "decoder": {"pp": 2}},
    "larger blocks": {"decoder": {"block_size": 64}},
    "smaller blocks": {"prefiller": {"block_size": 48, "tp": 2}},
    "kernel blocks": {"decoder": {"block_size": 64, "kernel_block_size": 16}},
    "kernel blocks of windows": {"kinds": HYBRID, "block_size": 32, "prefiller": {"kernel_block_size": 16}},
    **{layout: {"decoder": {"layout": layout, "tp": 2}} for layout in ("LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC")},
    "in a MultiConnector": {"multi_connector": [None]},
    "at a network address": {"settings": {"address": "127.0.0.1", "allowed_hosts": ["127.0.0.0/8"]}},
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_prompts_cross(pair, case):
    prefiller, decoder = pair(blocks=128, **case)
    hand_over(prefiller, decoder, *(new_prompt(length) for length in LENGTHS))
    assert len(decoder.transfers) == len(LENGTHS) * len(decoder.ranks)
    # Both sides now have prefix hits: of a whole prompt, and of a start.
    hand_over(prefiller, decoder, new_prompt(130), new_prompt(130)[:128] + new_prompt(70), new_prompt(64))


def test_one_instance_serves_both_roles(start):
    one, other = start("kv_both"), start("kv_both")
    hand_over(one, other, new_prompt(40))
    hand_over(other, one, new_prompt(50))


# vLLM's connector for benchmarks claims every prompt, and fills its blocks with values that the forward pass refuses.
FILLER = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}


@pytest.mark.parametrize("kinds", [("full",), HYBRID])
def test_the_first_child_of_a_multi_connector_loads(pair, kinds):
    hand_over(*pair(kinds=kinds, decoder={"multi_connector": [None, FILLER]}), new_prompt(40), new_prompt(100))


def test_a_lease_is_released_when_another_child_loads(pair):
    prefiller, decoder = pair(decoder={"multi_connector": [FILLER, None]})
    decoder.ranks[0].forward = lambda *_: None
    result = decoder.add(new_prompt(40), prefill(prefiller, new_prompt(40)))
    run_until_idle(prefiller, decoder)
    assert result.is_finished and not (decoder.transfers or decoder.failures or prefiller.failures)


def test_a_prefix_hit_is_not_pulled(pair):
    prefiller, decoder = pair()
    hand_over(prefiller, decoder, new_prompt(64))
    hand_over(prefiller, decoder, new_prompt(64) + new_prompt(32))
    assert [nbytes for _, _, nbytes in decoder.transfers] == [64 * TOKEN_BYTES, 32 * TOKEN_BYTES]


def test_blocks_that_vllm_would_zero_are_pulled_whole(pair):
    prefiller, decoder = pair(kinds=MAMBA, block_size=64, kernel_block_size=16)
    hand_over(prefiller, decoder, new_prompt(5), new_prompt(64))
    short, full = (nbytes for _, _, nbytes in decoder.transfers)
    assert short == full


def test_a_pause_waits_for_no_request_that_only_queues(pair):
    prefiller, decoder = pair()
    decoder.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    result = decoder.add(new_prompt(40), prefill(prefiller, new_prompt(40)), max_tokens=3)
    decoder.step()
    assert not decoder.scheduler.has_requests()
    decoder.scheduler.set_pause_state(PauseState.UNPAUSED)
    run_until_idle(prefiller, decoder)
    check_pulled(result)


def test_a_hit_of_all_that_is_offered_only_releases(pair):
    prefiller, decoder = pair(kinds=HYBRID)
    for _ in range(2):
        hand_over(prefiller, decoder, new_prompt(65))
    assert len(decoder.transfers) == 1


def test_the_offer_is_there_before_the_prefillers_next_step(pair):
    prefiller, decoder = pair()
    result = decoder.add(new_prompt(100), prefill(prefiller, new_prompt(100)))
    assert prefiller.open_leases == 1
    run_until_idle(decoder)
    check_pulled(result)
    run_until_idle(prefiller)
    assert prefiller.open_leases == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_a_decoder_that_preempts_computes_the_request_again(pair, overlap):
    prefiller, decoder = pair(decoder={"blocks": 12, "overlap": overlap})
    prompts = [new_prompt(60, seed) for seed in range(2)]
    results = [decoder.add(prompt, prefill(prefiller, prompt), max_tokens=70) for prompt in prompts]
    run_until_idle(prefiller, decoder)
    assert any(result.request.num_preemptions for result in results)
    assert all(result.request.num_output_tokens == 70 for result in results)
    assert len(decoder.transfers) == 2 and not decoder.failures


def test_a_prefill_that_is_preempted_after_its_last_chunk_offers_its_new_blocks(pair):
    prefiller, decoder = pair(prefiller={"overlap": True})
    result = prefiller.add(new_prompt(40), PREFILL)
    prefiller.step()
    prefiller.scheduler.reset_prefix_cache(reset_running_requests=True)
    prefiller.add(new_prompt(500))
    run_until(lambda: result.is_finished, prefiller)
    assert result.request.num_preemptions == 1
    prefiller.add(new_prompt(900))
    decoded = decoder.add(new_prompt(40), result.params)
    run_until_idle(prefiller, decoder)
    check_pulled(decoded)


def test_a_prefill_that_is_aborted_after_its_last_chunk_holds_nothing(start):
    prefiller = start("kv_producer", overlap=True)
    result = prefiller.add(new_prompt(40), PREFILL)
    prefiller.step()
    prefiller.abort(result)
    run_until_idle(prefiller)
    assert result.params is None and not prefiller.failures


@pytest.mark.parametrize("kinds", [("full",), HYBRID])
def test_samples_share_one_lease(pair, kinds):
    prefiller, decoder = pair(kinds=kinds, decoder={"tp": 2, "enable_prefix_caching": False})
    prompt = new_prompt(70)
    prefills = [prefiller.add(prompt, PREFILL, request_id=f"{index}_cmpl-p") for index in range(3)]
    run_until(lambda: all(each.is_finished for each in prefills), prefiller)
    # There are more samples than the decoder runs at once.
    samples = [decoder.add(prompt, prefills[-1].params, request_id=f"{index}_cmpl-d") for index in range(6)]
    run_until_idle(prefiller, decoder)
    for sample in samples:
        check_pulled(sample)


def test_a_lease_waits_for_a_sample_that_arrives_after_the_first_has_loaded(pair, monkeypatch):
    monkeypatch.setattr("spinlane.vllm._decode._NEXT_SAMPLE_SECONDS", 3000)
    prefiller, decoder = pair(enable_prefix_caching=False)
    params = prefill(prefiller, new_prompt(70))
    for index in range(2):
        sample = decoder.add(new_prompt(70), params, request_id=f"{index}_cmpl-d")
        run_until(lambda: sample.is_finished, prefiller, decoder)  # noqa: B023
        check_pulled(sample)


def test_with_a_prefix_cache_no_lease_waits_and_a_late_sample_computes_the_last_block(pair, monkeypatch):
    monkeypatch.setattr("spinlane.vllm._decode._NEXT_SAMPLE_SECONDS", 3000)
    prefiller, decoder = pair()
    params = prefill(prefiller, new_prompt(70))
    for index, computed_tokens in enumerate([1, 70 % 16]):
        sample = decoder.add(new_prompt(70), params, request_id=f"{index}_cmpl-d")
        run_until_idle(prefiller, decoder)
        assert sample.request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        assert sample.computed_tokens == computed_tokens
    check_fails(decoder, new_prompt(70), params, "Stale", request_id="0_cmpl-replay")


@pytest.mark.parametrize("steps", [0, 1], ids=["queued", "loading"])
def test_an_abort_frees_both_sides(pair, steps):
    prefiller, decoder = pair(tp=2, overlap=True)
    result = decoder.add(new_prompt(100), prefill(prefiller, new_prompt(100)))
    for _ in range(steps):
        decoder.step()
    assert result.request.status == (RequestStatus.WAITING_FOR_REMOTE_KVS if steps else RequestStatus.WAITING)
    decoder.abort(result)
    run_until_idle(prefiller, decoder)
    assert not prefiller.failures


def test_a_rejected_request_releases_every_owner(pair):
    prefiller, decoder = pair(prefiller={"tp": 2, "pp": 2})
    # This is how vLLM's server tells the connector.
    decoder.abort(decoder.add([0], prefill(prefiller, new_prompt(100))))
    run_until_idle(prefiller, decoder)
    assert not prefiller.failures and not decoder.failures


def test_a_replay_fails(pair):
    prefiller, decoder = pair(enable_prefix_caching=False, blocks=9, decoder={"tp": 2})
    params = prefill(prefiller, new_prompt(100))
    decoder.add(new_prompt(100), params)
    run_until_idle(prefiller, decoder)
    prefill(prefiller, new_prompt(120))
    check_fails(decoder, new_prompt(100), params, "Stale")


@pytest.mark.parametrize("kinds", [("full",), HYBRID, MAMBA])
def test_a_failed_load_is_computed_where_that_is_the_policy(pair, kinds):
    prefiller, decoder = pair(kinds=kinds, policy="recompute")
    params = prefill(prefiller, new_prompt(100))
    prefiller.close()
    result = decoder.add(new_prompt(100), params)
    run_until_idle(decoder)
    assert result.request.status == RequestStatus.FINISHED_LENGTH_CAPPED and result.computed_tokens == 100


def test_the_loss_of_one_owner_fails_the_load_and_frees_the_other(pair):
    prefiller, decoder = pair(prefiller={"tp": 2})
    params = prefill(prefiller, new_prompt(100))
    prefiller.step()
    prefiller.ranks[1].connector.shutdown()
    check_fails(decoder, new_prompt(100), params, "Unreachable")
    run_until(lambda: prefiller.ranks[0].connector.get_transfer_results(set()).finished_sending)


def test_a_prefiller_that_restarts_at_its_port_knows_no_earlier_key(start):
    settings = {"address": "127.0.0.1"}
    prefiller, decoder = start("kv_producer", settings=settings), start("kv_consumer", settings=settings)
    hand_over(prefiller, decoder, new_prompt(30))
    params = prefill(prefiller, new_prompt(100))
    prefiller.close()
    (address,) = params["spinlane"]["stages"][0]["addresses"]
    prefiller = start("kv_producer", settings={"address": address.removeprefix("auto://")})
    check_fails(decoder, new_prompt(100), params, "TimedOut")
    hand_over(prefiller, decoder, new_prompt(100))


@pytest.mark.parametrize("other", [{"prompt": new_prompt(100, "other")}, {"prompt": new_prompt(90)}, {"salt": "other"}])
def test_the_parameters_of_another_request_fail(pair, other):
    prefiller, decoder = pair()
    params = prefill(prefiller, new_prompt(100))
    check_fails(decoder, other.get("prompt", new_prompt(100)), params, "Mismatch", salt=other.get("salt"))
    run_until_idle(prefiller)


def test_parameters_that_were_changed_fail(pair):
    prefiller, decoder = pair(tp=2)
    params, other = (prefill(prefiller, new_prompt(100, seed)) for seed in range(2))
    (stage,) = params["spinlane"]["stages"]
    changes = [
        ("Mismatch", {"key": other["spinlane"]["key"]}),
        ("Mismatch", {"stages": [stage | {"addresses": stage["addresses"][::-1]}]}),
        ("Mismatch", {"stages": [stage | {"last_layer": 1}]}),
        ("Mismatch", {"tokens": 50}),
        ("PermissionDenied", {"stages": [stage | {"addresses": ["shm://another-service"]}]}),
        ("InvalidArgument", {"stages": []}),
        ("InvalidArgument", {"tokens": "many"}),
        ("InvalidArgument", {"key": "k" * 500}),
    ]
    for kind, change in changes:
        changed = copy.deepcopy(params)
        changed["spinlane"] |= change
        check_fails(decoder, new_prompt(100), changed, kind)
    check_fails(decoder, new_prompt(100), {"do_remote_prefill": True, "remote_block_ids": [1]}, "InvalidArgument")


@pytest.mark.parametrize(("last_layer", "kind"), [(-1, "Mismatch"), (1, "Mismatch"), (LAYERS - 1, "TimedOut")])
def test_parameters_that_a_client_made_for_its_own_prompt_fail(pair, last_layer, kind):
    prefiller, decoder = pair()
    real = Params.parse(prefill(prefiller, new_prompt(100)))
    prompt = prompt_digest(prefiller.add(new_prompt(100, "own")).request)
    stages = (Stage(0, last_layer, real.stages[0].addresses),)
    made = Params.new(prompt, real.fingerprint, real.tokens, real.lease_seconds, stages)
    check_fails(decoder, new_prompt(100, "own"), made.to_dict(), kind)


@pytest.mark.parametrize("settings", [{}, {"address": "127.0.0.1"}], ids=["local", "with NIXL"])
def test_a_sleep_ends_open_leases_and_a_wake_serves_again(pair, settings):
    prefiller, decoder = pair(settings=settings)
    hand_over(prefiller, decoder, new_prompt(30))
    params = prefill(prefiller, new_prompt(100))
    for instance in (prefiller, decoder):
        (rank,) = instance.ranks
        for _ in range(2):
            rank.connector.unregister_kv_caches()
        for view in rank.views.values():
            view.zero_()
        for _ in range(2):
            rank.connector.restore_kv_caches()
    check_fails(decoder, new_prompt(100), params, "Stale")
    run_until_idle(prefiller)
    assert prefiller.failures == [("offer", "Cancelled")]
    prefiller.failures.clear()
    hand_over(prefiller, decoder, new_prompt(90))


UNLIKE = {
    "kind of cache": {"decoder": {"kinds": HYBRID}},
    "dtype": {"decoder": {"kinds": ("fp8",)}},
    "backend": {"decoder": {"backend": "CPU_ATTN"}},
    "blocks of a backend that does not store by token": {"backend": "CPU_ATTN", "decoder": {"block_size": 32}},
    "kernel blocks of such a backend": {"backend": "CPU_ATTN", "block_size": 32, "decoder": {"kernel_block_size": 16}},
    "blocks of windows": {"kinds": HYBRID, "decoder": {"block_size": 32}},
    "ranks of mamba": {"kinds": MAMBA, "decoder": {"tp": 2}},
}


@pytest.mark.parametrize("case", UNLIKE.values(), ids=UNLIKE)
def test_caches_that_cannot_be_converted_fail(pair, case):
    prefiller, decoder = pair(**case)
    check_fails(decoder, new_prompt(100), prefill(prefiller, new_prompt(100)), "Mismatch")
    run_until_idle(prefiller)


def test_another_model_of_the_same_shape_fails(pair, tmp_path):
    prefiller, decoder = pair(decoder={"model": write_model(tmp_path)})
    check_fails(decoder, new_prompt(100), prefill(prefiller, new_prompt(100)), "Mismatch")
    run_until_idle(prefiller)


def test_a_lease_that_nobody_renews_expires(pair):
    prefiller, decoder = pair(prefiller={"settings": {"lease_seconds": 1}})
    params = prefill(prefiller, new_prompt(100))
    run_until_idle(prefiller)
    assert prefiller.failures == [("offer", "TimedOut")]
    check_fails(decoder, new_prompt(100), params, "Stale")


def test_a_lease_is_renewed_while_its_request_queues(pair):
    lease_seconds = 4
    prefiller, decoder = pair(prefiller={"settings": {"lease_seconds": lease_seconds}, "tp": 2}, blocks=256)
    running = fill_decoder(decoder)
    result = decoder.add(new_prompt(100), prefill(prefiller, new_prompt(100)))
    for _ in range(15):
        decoder.step()
        time.sleep(lease_seconds / 10)
    assert result.request.status == RequestStatus.WAITING
    for each in running:
        decoder.abort(each)
    run_until_idle(prefiller, decoder)
    check_pulled(result)


def test_a_decoder_that_ends_with_a_queued_request_frees_the_prefiller(pair):
    prefiller, decoder = pair(prefiller={"tp": 2})
    fill_decoder(decoder)
    decoder.add(new_prompt(100), prefill(prefiller, new_prompt(100)))
    # The later request's renewal follows the first one's on each link, and its release follows that.
    later = decoder.add([0], prefill(prefiller, new_prompt(20)))
    decoder.step()
    decoder.abort(later)
    run_until(lambda: prefiller.open_leases == 1, prefiller, decoder)
    decoder.close()
    run_until_idle(prefiller)
    assert prefiller.failures == [("offer", "PeerGone")] * 2


def setting(part, **values):
    """The options of an instance that has these values in a part of vLLM's configuration, or in its first group."""

    def change(config, cache_config):
        for name, value in values.items():
            setattr(cache_config.kv_cache_groups[0] if part == "group" else getattr(config, part), name, value)

    return {"change": change}


NGRAMS = SpeculativeConfig(method="ngram", num_speculative_tokens=2)
SPECULATIVE = {"change": lambda config, _: setattr(config, "speculative_config", NGRAMS)}
UNHASHED_MEDIA = setting("model_config", multimodal_config=MultiModalConfig(mm_processor_cache_gb=0))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kinds": ("nvfp4",)}, "NVFP4"),
        ({"kinds": ("full", "chunked")}, "ChunkedLocalAttentionManager"),
        ({"kinds": ("compressed",)}, "compressed or sparse"),
        ({"kinds": ("sparse",)}, "compressed or sparse"),
        ({"kinds": ("hidden states",)}, "HiddenStateCacheSpec"),
        (SPECULATIVE, "speculative decoding"),
        (setting("device_config", device_type="xpu"), "the device xpu"),
        (setting("parallel_config", decode_context_parallel_size=2), "context parallelism"),
        (setting("parallel_config", prefill_context_parallel_size=2), "context parallelism"),
        (setting("parallel_config", distributed_executor_backend="external_launcher"), "external launcher"),
        (setting("aux_output_config", enable_return_routed_experts=True), "auxiliary outputs"),
        (UNHASHED_MEDIA | {"enable_prefix_caching": False}, "mm-processor-cache-gb 0"),
        (setting("group", enable_kv_transfer=False), "not transferred"),
        (setting("group", host_resident=True), "on the host"),
        ({"kinds": ("replayed window",)}, "bounded replay"),
        ({"settings": {"adress": "127.0.0.1"}}, "no setting 'adress'"),
        ({"settings": {"address": "tcp://127.0.0.1"}}, "HOST:PORT"),
        ({"settings": {"allowed_hosts": "127.0.0.1"}}, "a list"),
        ({"settings": {"lease_seconds": 0}}, "lease_seconds"),
    ],
)
def test_what_cannot_work_is_refused_by_name(start, options, words):
    with pytest.raises(ValueError, match=f"SpinlaneConnector.*{words}"):
        start("kv_both", **options)


def test_a_cache_of_another_shape_is_refused(start):
    (rank,) = start("kv_both").ranks
    with pytest.raises(ValueError, match="SpinlaneConnector.*the shape"):
        rank.connector.register_kv_caches({name: view.flatten(1, 2) for name, view in rank.views.items()})


def test_pipeline_stages_refuse_several_caches_in_one_layer(start):
    hand_over(*(start(role, caches_in_a_layer=2) for role in ("kv_producer", "kv_consumer")), new_prompt(40))
    with pytest.raises(ValueError, match="SpinlaneConnector.*several caches in one layer"):
        start("kv_both", caches_in_a_layer=2, pp=2)


@pytest.mark.parametrize(("role", "is_exported"), [("kv_producer", True), ("kv_both", True), ("kv_consumer", False)])
def test_descriptors_are_asked_for_only_once_vllm_has_chosen_the_extensible_cache(start, role, is_exported):
    config = start(role).scheduler.vllm_config
    access = config.kv_transfer_config.kv_cache_access
    assert access() == KVCacheAccess.REGISTERS
    with set_current_vllm_config(config):
        assert access() == KVCacheAccess.REGISTERS
        config.cache_config.enable_extensible_kv_cache = True
        assert (KVCacheAccess.EXPORTS_FD in access()) == is_exported


def test_figures_reach_prometheus_and_the_log(pair):
    prefiller, decoder = pair()
    hand_over(prefiller, decoder, new_prompt(64))
    data = {"transfers": decoder.transfers, "failures": [["pull", "Stale"]], "open_leases": [3, 2]}
    registry, connector = CollectorRegistry(), spinlane.vllm.SpinlaneConnector
    types = {kind: partial(kind, registry=registry) for kind in (Counter, Gauge, Histogram)}
    connector.build_prom_metrics(decoder.scheduler.vllm_config, types, ["engine"], {0: ["0"]}).observe(data)

    def sample(name, **labels):
        return registry.get_sample_value(f"vllm:spinlane_{name}", labels | {"engine": "0"})

    assert sample("transfer_bytes_total", path="host-slot") == 64 * TOKEN_BYTES
    assert sample("transfer_seconds_sum", path="host-slot") > 0
    assert sample("failures_total", operation="pull", kind="Stale") == 1
    assert sample("open_leases") == 2
    summary = connector.build_kv_connector_stats(data).aggregate(connector.build_kv_connector_stats(data)).reduce()
    assert summary.items() >= {"transfers by host-slot": 2, "failed pulls (Stale)": 2, "open leases": 2}.items()


def test_another_version_of_vllm_is_refused(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.0")
    with pytest.raises(RuntimeError, match="0.35 only, and this is vLLM 0.36.0"):
        spinlane.vllm.SpinlaneConnector  # noqa: B018
