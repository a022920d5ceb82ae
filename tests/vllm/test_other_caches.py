"""Tiny random models whose caches do not hold keys and values, in whole servers."""

import pytest
from models import random_model
from servers import NO_TOKENIZER, Server, new_prompt, running

# vLLM's kernel for a CPU knows only this size of a latent vector.
MLA = {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 2, "q_lora_rank": 32}
MLA |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
MAMBA = {"model_type": "granitemoehybrid", "num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
MAMBA |= {"num_local_experts": 0, "shared_intermediate_size": 64, "attention_multiplier": 0.2}
MAMBA |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 32}
MODELS = {"mla": (MLA, ["--attention-backend=CPU_MLA", "--block-size=16"]), "mamba": (MAMBA, [])}


@pytest.fixture(scope="module", params=MODELS)
def pair(request, logs, tmp_path_factory):
    config, options = MODELS[request.param]
    model = random_model(tmp_path_factory.mktemp(request.param), **config)
    with running(
        *(Server(model, role, logs, *NO_TOKENIZER, *options) for role in ("kv_producer", "kv_consumer"))
    ) as pair:
        yield pair


def test_prompts_cross(pair):
    for length in (2, 32, 33, 70, 200):
        pair.check_hand_over(new_prompt(length, "other caches"))


def test_a_longer_prompt_with_the_same_start_crosses(pair):
    prompt = new_prompt(300, "same start")
    pair.check_hand_over(prompt[:257])
    expected = pair.expected(prompt)
    with pair.crossing([prompt[257:]]):
        assert pair.decoder.answer(prompt, kv_transfer_params=pair.prefill(prompt)) == expected
