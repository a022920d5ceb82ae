"""Released and current processes talk to each other, in both roles. tools/test-release runs this."""

import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest

PEER = Path(__file__).with_name("peer.py")
PATIENCE = 120
VERSIONS = ["released", "current"]
ENVIRONMENT = {**os.environ, "UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "FATAL", "SPINLANE_TOKEN": "a secret"}

both_ways = pytest.mark.parametrize(("first", "second"), [VERSIONS, VERSIONS[::-1]])


@pytest.fixture
def start():
    """Starts a process, which is killed after the test."""
    processes = []

    def start(*arguments, env=ENVIRONMENT, **options):
        processes.append(subprocess.Popen(list(map(str, arguments)), env=env, text=True, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def command(version):
    return os.environ[f"{version.upper()}_COMMAND"]


def converse(start, *sides):
    """Runs peer.py twice. Each side is a version, a role and its arguments."""
    peers = []
    for end, (version, *role) in zip(socket.socketpair(), sides, strict=True):
        with end:
            env = {
                **ENVIRONMENT,
                "PYTHONPATH": os.environ[f"{version.upper()}_PACKAGE"],
                "SPINLANE_TEST_VERSION": version,
            }
            peers.append(start(sys.executable, "-B", PEER, end.fileno(), *role, env=env, pass_fds=[end.fileno()]))
    assert [peer.wait(PATIENCE) for peer in peers] == [0, 0]


def serve_store(start, version, folder):
    path = folder / "store"
    daemon = start(command(version), "store", "serve", "--socket", path, stdout=subprocess.PIPE)
    assert "serving" in daemon.stdout.readline()
    return path


@pytest.fixture
def model(tmp_path):
    """A safetensors file, with tensors of less and more than one message."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, dtype, shape, nbytes in [
        ("embedding", "BF16", [1500, 1000], 3_000_000),
        ("bias", "F32", [3], 12),
        ("empty", "F16", [0, 2], 0),
        ("scales", "F8_E4M3", [5], 5),
    ]:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + nbytes]}
    text = json.dumps(header).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + random.Random(1).randbytes(end))
    return path


def contents(path):
    """A file's metadata and tensors, wherever it has put them."""
    whole = path.read_bytes()
    data_start = 8 + int.from_bytes(whole[:8], "little")
    header, data = json.loads(whole[8:data_start]), whole[data_start:]
    metadata = header.pop("__metadata__")
    return metadata, {name: (t["dtype"], t["shape"], data[slice(*t["data_offsets"])]) for name, t in header.items()}


@both_ways
@pytest.mark.parametrize("transport", ["shm", "nixl", "auto"])
def test_every_form_of_the_relay_crosses(start, first, second, transport):
    converse(start, (first, "relay", transport, "listener"), (second, "relay", transport, "caller"))


@both_ways
@pytest.mark.parametrize("url", ["o1tcp://127.0.0.1:0", f"o1shm://releases-{os.getpid()}"], ids=["tcp", "shm"])
def test_calls_are_answered(start, first, second, url):
    converse(start, (first, "rpc_server", url), (second, "rpc_client"))


@both_ways
@pytest.mark.parametrize("daemon", VERSIONS)
def test_a_model_in_the_store_is_read_whole(start, tmp_path_factory, first, second, daemon, model):
    path = serve_store(start, daemon, tmp_path_factory.mktemp("s"))
    converse(start, (first, "store_writer", path), (second, "store_reader", path))

    copy = model.with_name("copy")
    assert start(command(first), "store", "load", model, "--socket", path).wait(PATIENCE) == 0
    assert start(command(second), "store", "dump", "--out", copy, "--socket", path).wait(PATIENCE) == 0
    assert contents(copy) == contents(model)


@pytest.mark.parametrize(
    ("kind", "reader"),
    [("shards", "store_reader"), ("ties", "refusing_store_reader"), ("strides", "refusing_store_reader")],
)
def test_a_released_reader_reads_a_newer_model_rightly_or_refuses_it(start, tmp_path_factory, kind, reader):
    path = serve_store(start, "released", tmp_path_factory.mktemp("s"))
    converse(start, ("current", "newer_store_writer", path, kind), ("released", reader, path))


@both_ways
def test_a_plain_model_has_the_same_layout_in_both(start, tmp_path_factory, first, second):
    path = serve_store(start, "current", tmp_path_factory.mktemp("s"))
    converse(start, (first, "replacing_store_reader", path), (second, "replacing_store_writer", path))


@both_ways
@pytest.mark.parametrize("address", [f"shm://releases-{os.getpid()}", "nixl://127.0.0.1:0"], ids=["shm", "nixl"])
def test_the_command_sends_a_file(start, first, second, address, model):
    copy = model.with_name("copy")
    receiver = start(command(first), "recv", address, "--out", copy, stderr=subprocess.PIPE)
    if address.endswith(":0"):
        address = next(line for line in receiver.stderr if "waiting for a sender" in line).split()[-1]
    assert start(command(second), "send", address, model).wait(PATIENCE) == 0
    assert receiver.wait(PATIENCE) == 0, receiver.stderr.read()
    assert copy.read_bytes() == model.read_bytes()
