"""A prefiller and a decoder in two network namespaces, between which only NIXL can carry the cache."""

import json

import pytest
from hosts import can_make_hosts, two_hosts
from servers import NO_TOKENIZER, Server, eventually, new_prompt, running


@pytest.fixture(scope="module")
def pair(short_model, logs):
    if not can_make_hosts():
        pytest.skip("this user cannot make network namespaces")
    with two_hosts() as (near, far):
        eventually("the link is up", lambda: near.is_up() and far.is_up())
        settings = {"address": f"{far.address}:7700"}
        prefiller = Server(short_model, "kv_producer", logs, *NO_TOKENIZER, host=far, settings=settings)
        # The decoder has no setting, only the token.
        with running(prefiller, Server(short_model, "kv_consumer", logs, *NO_TOKENIZER, host=near)) as pair:
            yield pair


def test_a_silent_host_fails_a_first_load_before_the_dial_is_given_up(pair):
    prompt = new_prompt(40, "silent")
    parameters = pair.prefill(prompt)
    with pair.prefiller.host.silent():
        assert pair.decoder.post(prompt, kv_transfer_params=parameters).status_code == 500
    eventually("it is counted", lambda: pair.decoder.metric("spinlane_failures_total", kind="TimedOut") == 1)
    # The release may have given up too, and the lease then waits for a reader.
    pair.decoder.post(prompt, kv_transfer_params=parameters)
    pair.wait_until_blocks_return()


@pytest.mark.parametrize("length", [33, 200])
def test_the_cache_crosses_the_cable(pair, short_model, length):
    config = json.loads((short_model / "config.json").read_text())
    head_bytes = config["hidden_size"] // config["num_attention_heads"] * 4
    token_bytes = config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * head_bytes
    received = pair.decoder.host.received_bytes()
    pair.check_hand_over(new_prompt(length, "cable"))
    assert pair.decoder.host.received_bytes() - received >= (length - 1) * token_bytes
    assert pair.decoder.metric("spinlane_transfer_bytes_total", path="nixl") >= (length - 1) * token_bytes
