"""The digest of a model's weights, on real files and vLLM's own settings."""

import json
import os
import time

import pytest
from vllm.config import LoadConfig
from vllm.engine.arg_utils import EngineArgs

from spinlane.vllm._weights import weights_digest

COMMIT = "0" * 40
WEIGHTS = bytes(range(256)) * 4096


@pytest.fixture(scope="module")
def config(model):
    return EngineArgs(str(model), max_model_len=1024, enforce_eager=True).create_engine_config()


@pytest.fixture
def start(config):
    """Gives the digest that a server would get if it started now."""

    def start(model, **load):
        time.sleep(0.02)  # The kernel's clock for files moves in ticks.
        config.instance_id = str(time.time_ns())
        config.model_config.model, config.load_config = str(model), LoadConfig(**load)
        time.sleep(0.02)
        return weights_digest(config)

    return start


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "a model").mkdir()
    (folder / "model.safetensors").write_bytes(WEIGHTS)
    return folder


def fine_tune(path):
    """Changes one byte, and neither the file's inode, its size nor the time of its last modification."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(300_001)
        file.write(b"\0")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def download(cache):
    repository = cache / "models--some--model"
    for name in ("blobs", "refs", f"snapshots/{COMMIT}"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    (repository / "blobs/hash").write_bytes(WEIGHTS)
    (link := repository / f"snapshots/{COMMIT}/model.safetensors").symlink_to("../../blobs/hash")
    return link


def test_a_restart_matches_by_any_path_and_whatever_else_the_folder_gains(start, folder, tmp_path):
    first = start(folder)
    (folder / "server.log").write_text("started")
    (tmp_path / "link").symlink_to(folder)
    assert start(folder) == start(tmp_path / "link") == start(folder, load_format="spinlane") == first


def test_a_fine_tune_that_is_written_over_the_same_file_differs(start, folder):
    base = start(folder)
    fine_tune(folder / "model.safetensors")
    assert base != start(folder) == start(folder)


def test_a_shard_that_an_index_names_counts_wherever_it_lies(start, folder, tmp_path):
    (tmp_path / "shard").write_bytes(WEIGHTS)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"weight": "../shard"}}))
    base = start(folder)
    fine_tune(tmp_path / "shard")
    assert base != start(folder) == start(folder)


def test_a_server_whose_files_changed_after_its_start_matches_no_other(start, config, folder):
    base = start(folder)
    fine_tune(folder / "model.safetensors")
    assert base != weights_digest(config) != start(folder)


@pytest.mark.parametrize("replace", [os.rename, os.symlink])
def test_a_server_whose_folder_was_swapped_after_its_start_matches_no_other(start, config, folder, tmp_path, replace):
    (newer := tmp_path / "newer").mkdir()
    (newer / "model.safetensors").write_bytes(WEIGHTS[::-1])
    start(folder)
    folder.rename(tmp_path / "older")
    replace(newer, folder)
    assert weights_digest(config) != start(folder) == start(folder)


def test_a_download_matches_the_next_start_until_it_is_written_to(start, config, tmp_path):
    start("some/model", download_dir=str(tmp_path))
    link = download(tmp_path)
    first = weights_digest(config)
    assert start("some/model", download_dir=str(tmp_path)) == start(link.parent) == first
    fine_tune(link)
    assert start("some/model", download_dir=str(tmp_path)) != first


def test_dummy_weights_match_only_each_other(start, folder):
    assert start(folder) != start(folder, load_format="dummy") == start(folder, load_format="dummy")


def test_formats_that_may_choose_other_files_differ(start, folder):
    assert start(folder) != start(folder, load_format="pt") == start(folder, load_format="pt")


@pytest.mark.parametrize("load_format", ["ipc_cache", "tensorizer", "of_a_plugin"])
def test_weights_from_elsewhere_match_only_within_their_server(start, config, folder, load_format):
    first = start(folder, load_format=load_format)
    assert weights_digest(config) == first != start(folder, load_format=load_format)


def test_a_folder_without_weights_matches_nothing(start, tmp_path):
    assert start(tmp_path) != start(tmp_path)
