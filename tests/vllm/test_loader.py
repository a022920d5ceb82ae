"""`--load-format spinlane`, in real vLLM servers and workers beside a real daemon."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from loader_workers import (
    LOADS,
    Daemon,
    Workers,
    add_a_buffer,
    addresses,
    has_handed_on_its_buffer,
    private_parameters,
    stop_after_two_shards,
    tell_loader,
)
from models import random_model
from servers import NO_TOKENIZER, Server, new_prompt

AT_ONCE = {"timeout_seconds": 0}


@pytest.fixture
def socket():
    """A socket's path is too short for pytest's folders."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "the weights")


@pytest.fixture
def daemon(socket):
    with Daemon(socket) as daemon:
        yield daemon


@pytest.fixture
def start(logs):
    with contextlib.ExitStack() as running:

        def start(model, daemon=None, **options):
            workers = Workers(model, logs / f"workers-{len(list(logs.iterdir()))}.log", daemon, **options)
            running.callback(workers.kill)
            return workers

        yield start


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("tiny"), "llama", num_hidden_layers=2, tie_word_embeddings=True)


@contextlib.contextmanager
def serving(model, name, logs, daemon=None):
    server = Server(model, name, logs, *NO_TOKENIZER)
    server.arguments = [each for each in server.arguments if not each.startswith("--kv-transfer-config")]
    if daemon:
        settings = json.dumps({"socket": daemon.socket})
        server.arguments += ["--load-format=spinlane", f"--model-loader-extra-config={settings}"]
    server.start()
    try:
        yield server
    finally:
        server.kill()


def answer_of(server):
    server.wait_until_ready()
    return server.answer(new_prompt(20, 0))


def fine_tune(folder, name="model.norm.weight"):
    """Changes the signs of a part of one tensor, in the file as it lies."""
    with (folder / "model.safetensors").open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        file.seek(header[name]["data_offsets"][0], 1)
        part = bytearray(file.read(128))
        part[3::4] = bytes(byte ^ 0x80 for byte in part[3::4])
        file.seek(-len(part), 1)
        file.write(part)


def test_a_killed_servers_successor_answers_alike_without_loading_and_a_fine_tune_does_not(
    short_model, daemon, logs, tmp_path
):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(short_model / name, tmp_path)
    with serving(tmp_path, "default", logs) as default, serving(tmp_path, "first", logs, daemon) as first:
        expected = answer_of(default)
        assert answer_of(first) == expected
    assert LOADS in first.log.read_text() and "Loading weights took" in first.log.read_text()
    allocations = daemon.listing()["allocations"]

    with serving(tmp_path, "successor", logs, daemon) as successor:
        assert answer_of(successor) == expected
    assert LOADS not in successor.log.read_text() and "Loading weights took" not in successor.log.read_text()
    assert daemon.listing()["allocations"] == allocations

    fine_tune(tmp_path)
    with serving(tmp_path, "fine-tune", logs, daemon) as tuned:
        assert answer_of(tuned) != expected
    assert "which differ in checkpoint" in tuned.log.read_text()


def test_a_waiting_server_takes_over_from_a_writer_that_is_killed_half_way(tiny, daemon, start):
    default, writer = start(tiny), start(tiny, daemon, before=stop_after_two_shards)
    writer.wait_for_log("stopped half-way")
    waiting = start(tiny, daemon, settings=AT_ONCE)
    waiting.wait_for_log("Waiting for the writer")
    writer.kill()
    assert waiting.state() == default.state()
    assert waiting.has_loaded() and waiting.call(private_parameters) == [[]]


def test_of_two_servers_that_start_together_one_stores_each_ranks_part_and_no_other_size_gets_it(tiny, socket, start):
    with Daemon(socket, ranks=2) as daemon:
        expected = (default := start(tiny, tensor_parallel_size=2)).state()
        default.kill()
        both = [start(tiny, daemon, tensor_parallel_size=2) for _ in range(2)]
        assert expected[0] != expected[1] and all(each.state() == expected for each in both)
        assert sum(each.has_loaded() for each in both) == 1
        with pytest.raises(RuntimeError, match="another server uses the store .* which differ in tp_size"):
            start(tiny, daemon, settings=AT_ONCE).state()


def test_latent_attention_is_mapped_as_it_was_loaded_and_never_written(daemon, start, tmp_path):
    model = random_model(tmp_path, "deepseek_v3", num_hidden_layers=2, first_k_dense_replace=2, q_lora_rank=32)
    default, mapped = start(model), start(model, daemon)
    assert mapped.state() == default.state()
    assert mapped.call(private_parameters) == [[]]


def test_a_rollout_replaces_the_weights_while_the_old_ones_serve(tiny, socket, start, tmp_path):
    fine_tune(tuned := Path(shutil.copytree(tiny, tmp_path / "tuned")))
    with Daemon(socket, "--keep-last-commit") as daemon:
        old = start(tiny, daemon)
        (before,) = old.state()
        (after,) = start(tuned, daemon).state()
        assert [name for name in before if before[name] != after[name]] == ["model.norm.weight"]
        assert old.state() == [before]


def test_sleep_keeps_the_addresses_and_wakes_with_no_other_weights(tiny, daemon, start):
    sleeper = start(tiny, daemon)
    state, places = sleeper.state(), sleeper.call(addresses)
    for _ in range(2):
        sleeper.call(tell_loader, "on_sleep", 1)

    # These have the same sizes, so only the key tells them apart.
    other = start(tiny, daemon, hf_overrides={"rms_norm_eps": 1e-3})
    assert other.has_loaded() and "which differ in model_config" in other.log.read_text()
    other.kill()
    sleeper.call(tell_loader, "on_wake_up", ["kv_cache"])
    with pytest.raises(RuntimeError, match="does not have this server's weights any more"):
        sleeper.call(tell_loader, "on_wake_up", None)

    # A daemon that starts late is waited for, and its copy is as good as the first.
    daemon.kill()
    successor = start(tiny, daemon)
    successor.wait_for_log("Loading model from scratch")
    daemon.start()
    assert successor.has_loaded()
    sleeper.call(tell_loader, "on_wake_up", ["weights"])
    assert (sleeper.state(), sleeper.call(addresses)) == (state, places)

    # Once the daemon has died, a sleep would lose the last copy.
    daemon.kill()
    sleeper.call(tell_loader, "on_sleep", 2)
    sleeper.call(tell_loader, "on_wake_up", None)
    for write in ("reload_weights", "reset_weights"):
        with pytest.raises(RuntimeError, match=f"does not support {write}"):
            sleeper.call(write)
    assert sleeper.state() == state


def test_a_buffer_is_bound_wherever_it_is_held_and_refused_in_another_size(tiny, daemon, start):
    assert start(tiny, daemon, before=add_a_buffer).call(has_handed_on_its_buffer) == [True]
    with pytest.raises(RuntimeError, match=r"scratch has the shape \[2\], and was stored with"):
        start(tiny, daemon, before=add_a_buffer, max_num_seqs=2).state()


def test_a_refused_model_leaves_the_store_as_it_was(tiny, daemon, start, tmp_path):
    assert (first := start(tiny, daemon)).has_loaded()
    first.kill()
    allocations = daemon.listing()["allocations"]
    with pytest.raises(RuntimeError, match="does not support a model .*(meta device|ALiBi)"):
        start(random_model(tmp_path, "bloom", n_layer=1), daemon).state()
    assert daemon.listing()["allocations"] == allocations


def test_a_server_without_a_daemon_names_the_socket(tiny, socket, start):
    with pytest.raises(RuntimeError, match="the weights"):
        start(tiny, Daemon(socket), settings=AT_ONCE).state()
