"""A prefiller and a decoder in two network namespaces, between which only NIXL can carry the cache."""

import json

import pytest
from hosts import can_make_hosts, two_hosts
from servers import Server, eventually, new_prompt, running


@pytest.fixture(scope="module")
def pair(model, logs):
    if not can_make_hosts():
        pytest.skip("this user cannot make network namespaces")
    with two_hosts() as (near, far):
        eventually("the link is up", lambda: near.is_up() and far.is_up())
        prefiller = Server(model, "kv_producer", logs, host=far, settings={"address": f"{far.address}:7700"})
        settings = {"allowed_hosts": [f"{far.address}/32"]}
        with running(prefiller, Server(model, "kv_consumer", logs, host=near, settings=settings)) as pair:
            yield pair


@pytest.mark.parametrize("length", [33, 200])
def test_the_cache_crosses_the_cable(pair, model, length):
    config = json.loads((model / "config.json").read_text())
    head_bytes = config["hidden_size"] // config["num_attention_heads"] * 4
    token_bytes = config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * head_bytes
    received = pair.decoder.host.received_bytes()
    pair.check_hand_over(new_prompt(length, "cable"))
    assert pair.decoder.host.received_bytes() - received >= (length - 1) * token_bytes
    assert pair.decoder.metric("spinlane_transfer_bytes_total", path="nixl") >= (length - 1) * token_bytes
