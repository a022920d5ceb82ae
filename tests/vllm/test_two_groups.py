"""A model with full and sliding-window layers, whose scheduler and worker are separate processes, as in production.

The prefiller has three tensor-parallel ranks, one for each KV head, and the decoder gathers its heads from them all.
"""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from models import SHORT_LAYERS, variant
from servers import NO_TOKENIZER, Server, new_prompt, running

WINDOW_TOKENS = 64


@pytest.fixture(scope="module")
def pair(short_model, logs, tmp_path_factory):
    config = {"architectures": ["MinistralForCausalLM"], "model_type": "ministral", "head_dim": 64}
    config |= {
        "sliding_window": WINDOW_TOKENS,
        "layer_types": ["full_attention", "sliding_attention"] * (SHORT_LAYERS // 2),
    }
    hybrid = variant(short_model, tmp_path_factory.mktemp("hybrid"), **config)
    prefiller = Server(hybrid, "kv_producer", logs, *NO_TOKENIZER, "--tensor-parallel-size=3", apart=True)
    with running(prefiller, Server(hybrid, "kv_consumer", logs, *NO_TOKENIZER, apart=True)) as pair:
        yield pair


def test_the_scheduler_and_the_worker_are_apart(pair):
    for server in (pair.prefiller, pair.decoder):
        (scheduler,) = (each for each in psutil.Process(server.process.pid).children() if "EngineCore" in each.name())
        assert any("Worker" in each.name() for each in scheduler.children())


def test_prompts_within_and_beyond_the_window_cross(pair):
    prompts = [new_prompt(length, "window") for length in (20, WINDOW_TOKENS, WINDOW_TOKENS + 1, 97, 128, 270)]
    with ThreadPoolExecutor(len(prompts)) as clients:
        expected = list(clients.map(pair.expected, prompts))
        with pair.crossing(prompts):
            answers = clients.map(
                lambda each: pair.decoder.answer(each, kv_transfer_params=pair.prefill(each)), prompts
            )
            assert list(answers) == expected


def test_a_prefix_hit_pulls_the_rest_of_both_groups(pair):
    prompt = new_prompt(170, "prefix")
    pair.check_hand_over(prompt[:129])
    expected = pair.expected(prompt)
    with pair.crossing([prompt[128:]]):
        hits = pair.decoder.prompt_tokens("local_cache_hit")
        assert pair.decoder.answer(prompt, kv_transfer_params=pair.prefill(prompt)) == expected
    assert pair.decoder.prompt_tokens("local_cache_hit") - hits == 128


def test_a_replay_fails_where_that_is_the_policy(pair):
    prompt = new_prompt(100, "replay")
    with pair.crossing([prompt]):
        parameters = pair.prefill(prompt)
        pair.decoder.answer(prompt, kv_transfer_params=parameters)
    pair.decoder.forget_prefixes()
    assert pair.decoder.post(prompt, kv_transfer_params=parameters).status_code == 500
    pair.check_hand_over(new_prompt(100, "after the failure"))
