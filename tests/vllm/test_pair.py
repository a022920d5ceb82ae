"""A prefiller and a decoder on one host. The tests share them, and each leaves both running and idle."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import BLOCK_TOKENS, MOST_RUNNING, Server, eventually, new_prompt, router_of, running

PREFILLER_BLOCKS = 13
FAILURES = "spinlane_failures_total"


@pytest.fixture(scope="module")
def pair(model, logs):
    prefiller = Server(
        model, "kv_producer", logs, f"--num-gpu-blocks-override={PREFILLER_BLOCKS}", "--max-model-len=256"
    )
    with running(prefiller, Server(model, "kv_consumer", logs, policy="recompute")) as pair:
        yield pair


@pytest.fixture(scope="module")
def router(pair, logs):
    with router_of(pair, logs) as router:
        yield router


@contextlib.contextmanager
def queued(pair, prompt):
    """Hands a prompt over while other requests fill the decoder. The end hangs up on it, and then on those."""
    decoder = pair.decoder
    parameters = pair.prefill(prompt)
    with decoder.stream([1000], n=MOST_RUNNING, max_tokens=1000, temperature=1, logprobs=None):
        eventually("the decoder is full", lambda: decoder.metric("num_requests_running") == MOST_RUNNING)
        with decoder.stream(prompt, kv_transfer_params=parameters) as request:
            eventually("the request queues", lambda: decoder.metric("num_requests_waiting") == 1)
            yield request


def check_recomputed(pair, prompt, parameters, expected):
    """Checks that the decoder pulls nothing by these parameters, and still answers rightly."""
    pair.decoder.forget_prefixes()
    failures = pair.decoder.metric(FAILURES)
    assert pair.decoder.answer(prompt, kv_transfer_params=parameters) == expected
    eventually("the failure is counted", lambda: pair.decoder.metric(FAILURES) == failures + 1)


def test_many_requests_at_once_cross_behind_the_router(pair, router):
    # Together they need more blocks than the prefiller has, so it must reuse some while others are on offer.
    prompts = [new_prompt(length, "many") for length in (2, 7, 20, 31, 32, 33, 40, 64, 65, 127, 160)]
    with ThreadPoolExecutor(len(prompts)) as clients:
        expected = list(clients.map(pair.expected, prompts))
        with pair.crossing(prompts):
            assert list(clients.map(router.answer, prompts)) == expected


def test_a_chat_crosses_behind_the_router(pair, router):
    messages = [{"role": "user", "content": "My parrot is called Admiral. What is my parrot called?"}]
    body = {"model": "model", "messages": messages, "temperature": 0, "max_tokens": 8, "return_token_ids": True}
    expected = pair.prefiller.client.post("/v1/chat/completions", json=body | {"cache_salt": "chat"}).json()
    with pair.crossing([expected["prompt_token_ids"]]):
        answer = router.client.post("/v1/chat/completions", json=body).json()
    assert answer["choices"][0]["message"]["content"] == expected["choices"][0]["message"]["content"]


@pytest.mark.parametrize("more", [40, 1], ids=["blocks", "one token"])
def test_a_prefix_hit_on_the_decoder_pulls_only_the_rest(pair, more):
    prompt = new_prompt(3 * BLOCK_TOKENS + more, "prefix")
    pair.check_hand_over(prompt[: 3 * BLOCK_TOKENS])
    expected = pair.expected(prompt)
    hits, pulled = (pair.decoder.prompt_tokens(source) for source in ("local_cache_hit", "external_kv_transfer"))
    with pair.crossing([prompt[-more:]]):
        assert pair.decoder.answer(prompt, kv_transfer_params=pair.prefill(prompt)) == expected
    assert pair.decoder.prompt_tokens("local_cache_hit") - hits == 3 * BLOCK_TOKENS
    assert pair.decoder.prompt_tokens("external_kv_transfer") - pulled <= more


@pytest.mark.parametrize("routed", [False, True], ids=["one prefill", "router"])
def test_each_of_several_samples_gets_the_cache(pair, router, routed):
    prompt = new_prompt(75, f"samples {routed}")
    expected = pair.expected(prompt)
    failures, computed = pair.decoder.metric(FAILURES), pair.decoder.prompt_tokens("local_compute")
    # vLLM refuses several greedy samples, but the test plugin's sampler is greedy at any temperature.
    options = {"n": 3, "temperature": 1}
    if routed:
        answers = router.answers(prompt, **options)
    else:
        answers = pair.decoder.answers(prompt, kv_transfer_params=pair.prefill(prompt), **options)
    assert answers == [expected] * 3
    pair.wait_until_blocks_return()
    assert pair.decoder.metric(FAILURES) == failures
    # A sample that comes after the first has loaded computes the last block.
    assert pair.decoder.prompt_tokens("local_compute") - computed <= 1 + 2 * (75 % BLOCK_TOKENS)


def test_a_rejected_request_frees_the_prefillers_blocks(pair):
    prompt = new_prompt(50, "rejected")
    parameters = pair.prefill(prompt)
    eventually("the prefiller holds the blocks", pair.prefiller.holds_blocks)
    assert pair.decoder.post(prompt, kv_transfer_params=parameters, max_tokens=5000).status_code == 400
    pair.wait_until_blocks_return()


def test_a_client_that_hangs_up_in_the_queue_frees_the_prefillers_blocks(pair):
    pulled = pair.decoder.metric("spinlane_transfer_bytes_total")
    with queued(pair, new_prompt(50, "abort")) as request:
        eventually("the prefiller holds the blocks", pair.prefiller.holds_blocks)
        request.close()
        eventually("the prefiller's blocks are free", lambda: not pair.prefiller.holds_blocks())
    pair.wait_until_blocks_return()
    assert pair.decoder.metric("spinlane_transfer_bytes_total") == pulled


def test_a_replay_after_the_blocks_were_reused_is_not_answered_from_them(pair):
    prompt = new_prompt(100, "replay")
    with pair.crossing([prompt]):
        parameters = pair.prefill(prompt)
        pair.decoder.answer(prompt, kv_transfer_params=parameters)
    # These fill every block but the null block, and are on offer during the replay.
    others = [new_prompt((PREFILLER_BLOCKS - 1) // 3 * BLOCK_TOKENS - 1, seed) for seed in range(3)]
    expected = pair.expected(prompt)
    offers = [pair.prefill(other) for other in others]
    eventually("every block is reused", lambda: pair.prefiller.metric("kv_cache_usage_perc") == 1)
    check_recomputed(pair, prompt, parameters, expected)
    with pair.crossing(others):
        for other, offer in zip(others, offers, strict=True):
            pair.decoder.answer(other, kv_transfer_params=offer)


def test_the_decoder_outlives_the_prefiller_and_pulls_from_its_successor(pair):
    prompts = [new_prompt(70, seed) for seed in ("dead", "restarted")]
    pair.check_hand_over(new_prompt(70, "before the prefiller dies"))
    expected = [pair.expected(prompt) for prompt in prompts]
    offers = [pair.prefill(prompt) for prompt in prompts]
    pair.prefiller.kill()
    try:
        check_recomputed(pair, prompts[0], offers[0], expected[0])
    finally:
        pair.prefiller.start()
        pair.prefiller.wait_until_ready()
    pair.check_hand_over(new_prompt(70, "after the prefiller's restart"))
    check_recomputed(pair, prompts[1], offers[1], expected[1])


def test_a_dead_decoder_frees_the_prefillers_blocks_and_its_successor_pulls(pair):
    try:
        with queued(pair, new_prompt(50, "dead decoder")):
            eventually("the prefiller holds the blocks", pair.prefiller.holds_blocks)
            pair.decoder.kill()
        eventually("the prefiller's blocks are free", lambda: not pair.prefiller.holds_blocks())
    finally:
        pair.decoder.kill()
        pair.decoder.start()
    pair.decoder.wait_until_ready()
    pair.check_hand_over(new_prompt(70, "after the decoder's restart"))
