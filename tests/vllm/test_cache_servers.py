"""The cache's connector in real vLLM servers. Most have a tiny model with full and sliding-window layers."""

import json

import pytest
import torch
from cache_daemon import Daemon
from models import random_model
from safetensors.torch import save_file
from servers import BLOCK_TOKENS, NO_TOKENIZER, SEEDS, Server, eventually, new_prompt, running
from test_other_caches import MODELS

WIDTH, RANK = 128, 8
HYBRID = {"model_type": "ministral", "hidden_size": WIDTH, "head_dim": 64, "num_hidden_layers": 4, "sliding_window": 64}
HYBRID |= {"layer_types": ["full_attention", "sliding_attention"] * 2}


def write_adapter(folder, seed):
    folder.mkdir()
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    down, up = torch.randn(2, RANK, WIDTH, generator=torch.Generator().manual_seed(seed)) / 4
    name = "base_model.model.model.layers.0.self_attn.v_proj"
    weights = {f"{name}.lora_A.weight": down.clone(), f"{name}.lora_B.weight": up.T.contiguous()}
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


class CacheServer(Server):
    def __init__(self, model, name, logs, daemon, *options, **keywords):
        transfer = f"--kv-transfer-config={json.dumps(daemon.connector())}"
        super().__init__(model, name, logs, *NO_TOKENIZER, *options, **keywords)
        self.arguments = [transfer if each.startswith("--kv-transfer-config") else each for each in self.arguments]

    def expected(self, prompt, **options):
        """The salt keeps it from sharing blocks with any other request."""
        return self.loads(0, prompt, cache_salt=f"alone-{next(SEEDS)}", **options)

    def loads(self, tokens, prompt, **options):
        """The answer, once its blocks are stored. Equal answers alone would prove nothing: a miss has them too."""
        before = self.prompt_tokens("external_kv_transfer")
        answer = self.answer(prompt, **options)
        eventually("the stores have ended", lambda: not self.holds_blocks())
        assert self.prompt_tokens("external_kv_transfer") - before == tokens
        return answer

    def warnings(self):
        return [line for line in self.log.read_text().splitlines() if "WARNING" in line and "spinlane:" in line]

    def wait_for_daemon(self):
        eventually("it uses the daemon", lambda: self.answer([5]) and self.metric("spinlane_cache_connected"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture(scope="module")
def servers(files, logs, daemon):
    """They start before any daemon, with different hashes for their blocks and different adapters of one name."""
    model, one, other = (
        random_model(files / "model", **HYBRID),
        write_adapter(files / "1", 1),
        write_adapter(files / "2", 2),
    )
    lora = ["--enable-lora", "--lora-modules", f"same={one}"]
    first = CacheServer(model, "first", logs, daemon, *lora, f"unlike={one}", "--no-enable-prefix-caching", apart=True)
    second = CacheServer(
        model, "second", logs, daemon, *lora, f"unlike={other}", "--prefix-caching-hash-algo=sha256_cbor"
    )
    with running(first, second):
        yield first, second


def test_servers_start_without_a_daemon_and_take_up_the_first(servers, daemon):
    prompt = new_prompt(100, "no daemon")
    assert servers[0].loads(0, prompt) == servers[0].loads(0, prompt) == servers[1].loads(0, prompt)
    daemon.start()
    for server in servers:
        assert server.metric("spinlane_cache_connected") == 0
        server.wait_for_daemon()
        assert len(server.warnings()) == 1


def test_adapters_hit_by_their_weights(servers):
    first, second = servers
    prompt = new_prompt(100, "adapters")
    answer = first.loads(0, prompt, model="unlike")
    assert second.loads(0, prompt) != answer
    assert second.loads(0, prompt, model="unlike") != answer
    assert second.loads(96, prompt, model="same") == answer


def test_a_server_hits_what_a_killed_one_stored_also_after_the_daemon_was_killed(servers, daemon):
    first, second = servers
    prompts = [new_prompt(length, "killed") for length in (33, 150, 300, 333)]
    answers = [first.loads(0, prompt) for prompt in prompts]
    first.kill()
    for prompt, answer in zip(prompts, answers, strict=True):
        if prompt is prompts[2]:
            daemon.kill()
            unseen = new_prompt(100, "between daemons")
            assert second.loads(0, unseen) == second.expected(unseen)
            daemon.start()
            second.wait_for_daemon()
        assert second.loads(len(prompt) // BLOCK_TOKENS * BLOCK_TOKENS, prompt) == answer
    assert second.metric("spinlane_cache_transfer_bytes_total", operation="load") > 0
    assert second.metric("spinlane_cache_failures_total", operation="load") == 0
    assert len(second.warnings()) == 2


def test_nothing_hits_after_the_weights_were_reloaded(servers, files):
    _, server = servers
    prompt = new_prompt(100, "reloaded")
    old = server.loads(0, prompt)
    stored = server.metric("spinlane_cache_transfer_bytes_total", operation="store")
    call = {
        "method": "reload_weights",
        "kwargs": {"weights_path": str(random_model(files / "tuned", seed=1, **HYBRID))},
    }
    assert server.client.post("/collective_rpc", json=call).is_success
    new = server.expected(prompt)
    assert new != old and server.metric("spinlane_cache_transfer_bytes_total", operation="store") == stored
    server.forget_prefixes()
    assert server.loads(0, prompt) == new
    assert server.metric("spinlane_cache_transfer_bytes_total", operation="store") > stored


@pytest.mark.parametrize(
    ("name", "first_options"), [("mla", ["--tensor-parallel-size=2"]), ("mamba", [])], ids=["mla", "mamba"]
)
def test_other_kinds_of_cache_hit(name, first_options, files, logs):
    config, options = MODELS[name]
    model = random_model(files / name, **config)
    with Daemon() as daemon:
        daemon.start()
        first = CacheServer(model, f"{name}-first", logs, daemon, *options, *first_options, apart=bool(first_options))
        second = CacheServer(model, f"{name}-second", logs, daemon, *options)
        with running(first, second):
            for one, other in ((first, second), (second, first)):
                prompt = new_prompt(260, one.log.stem)
                assert one.loads(0, prompt) == other.loads(256, prompt)
