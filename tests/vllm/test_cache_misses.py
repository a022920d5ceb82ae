"""What must never hit in the host's cache: the KV of other settings, weights, adapters, salts and media."""

import json
import shutil

import pytest
import torch
from cache_hits import HYBRID, check_hits, check_misses, new_prompt, write_weights
from connector_instances import run_until_idle
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from spinlane.vllm.cache._keys import Keys

pytest_plugins = ["cache_hits"]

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


def test_an_unlike_server_misses(start_cached):
    writer = start_cached()
    for options in UNLIKE.values():
        check_misses(writer, start_cached(**options))


def test_a_fine_tune_misses_and_the_same_files_elsewhere_hit(start_cached, checkpoint, tmp_path):
    (tmp_path / "link").symlink_to(checkpoint)
    tuned = write_weights(tmp_path / "tuned")
    writer = start_cached(tuned)
    check_misses(start_cached(), writer)
    check_hits(start_cached(), start_cached(tmp_path / "link"))
    (tuned / "pytorch_model.bin").write_bytes(b"Weights")
    check_misses(writer, start_cached(tuned))


def test_salts_keep_apart(start_cached):
    writer, reader, prompt = start_cached(), start_cached(), new_prompt(100)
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


def test_embeddings_and_prompt_log_probabilities_never_hit(start_cached):
    instance, prompt = start_cached(enable_prefix_caching=False), new_prompt(100)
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


def test_an_adapter_is_known_by_its_files_and_not_by_its_name(start_cached, tmp_path):
    one, other = write_adapter(tmp_path / "one", b"1"), write_adapter(tmp_path / "other", b"2")
    writer, reader, prompt = start_cached(enable_lora=True), start_cached(enable_lora=True), new_prompt(100)
    writer.computes(prompt, lora_request=load_adapter(writer, LoRARequest("sql", 1, one)))
    assert reader.computes(prompt) == 100
    assert reader.computes(prompt, lora_request=load_adapter(reader, LoRARequest("sql", 1, other))) == 100
    assert reader.computes(prompt, lora_request=load_adapter(reader, LoRARequest("renamed", 2, one))) == 4
    in_part = start_cached(enable_lora=True, lora_target_modules=["o_proj"])
    assert in_part.computes(prompt, lora_request=load_adapter(in_part, LoRARequest("sql", 1, one))) == 100


def test_an_evicted_adapter_whose_files_have_changed_loads_nothing(start_cached, tmp_path):
    instance, prompt = start_cached(enable_lora=True, enable_prefix_caching=False), new_prompt(100)
    lora = load_adapter(instance, LoRARequest("sql", 1, write_adapter(tmp_path / "adapter", b"old")))
    instance.computes(prompt, lora_request=lora)
    instance.ranks[0].worker.adapters.clear()
    assert instance.computes(prompt, lora_request=lora) == 4
    write_adapter(tmp_path / "adapter", b"newer")
    assert instance.computes(prompt, lora_request=lora) == 100


@pytest.mark.parametrize("reloads", [False, True], ids=["on disk", "in the worker too"])
def test_an_adapter_whose_files_change_is_not_cached(start_cached, tmp_path, reloads):
    lora = LoRARequest("sql", 1, write_adapter(tmp_path / "adapter", b"old"))
    writer, reader, prompt = start_cached(enable_lora=True), start_cached(enable_lora=True), new_prompt(100)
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
def test_nothing_hits_across_a_reset(start_cached, reset_connector):
    one, other, prompt = start_cached(), start_cached(), new_prompt(100)
    one.computes(prompt)
    for instance in (one, other):
        assert instance.scheduler.reset_prefix_cache(reset_connector=reset_connector)
    assert one.computes(prompt) == 100
    check_misses(one, other)
    check_misses(one, start_cached())


def test_a_reset_succeeds_while_stores_hold_blocks(start_cached, daemon):
    writer, reader, prompt = start_cached(blocks=9), start_cached(), new_prompt(60)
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


def test_new_weights_turn_the_cache_off_until_a_reset(start_cached, warnings):
    updated, other = start_cached(tp=2, overlap=True), start_cached(tp=2)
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
