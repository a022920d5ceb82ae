"""A prefiller with three tensor-parallel ranks, one for each of the model's KV heads, and a decoder with one."""

import pytest
from servers import Server, new_prompt, running


@pytest.fixture(scope="module")
def pair(model, logs):
    prefiller = Server(model, "kv_producer", logs, "--tensor-parallel-size=3", apart=True)
    with running(prefiller, Server(model, "kv_consumer", logs)) as pair:
        yield pair


def test_the_decoder_gathers_its_heads_from_every_rank(pair):
    pair.check_hand_over(new_prompt(70, "ranks"))
