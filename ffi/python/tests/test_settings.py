"""What the package takes from its arguments and surroundings, and what it tells them."""

import logging
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PATIENCE, eventually, fails

import spinlane


def test_sizes_and_times_may_be_text():
    with spinlane.Lane(spin="50us") as lane:
        for text, nbytes in [("1.5m", 3 << 19), ("2Mi", 2 << 20), ("64 KB", 64 << 10)]:
            endpoint = lane.open(pool_bytes=text)
            assert endpoint.info()["pool_bytes"] == nbytes
        for wait in [endpoint.recv, endpoint.accept]:
            with fails("TimedOut"):
                wait(timeout="5ms").wait()
        assert not endpoint.recv(timeout="never").done()
        with spinlane.RpcServer("o1tcp://127.0.0.1:0", "test", max_request_bytes="1k") as server:
            assert server.next(timeout="1ms") is None
            client = lane.rpc_client(server.url, "test", max_request_bytes="1k")
            client.connect(timeout="0.5m").wait()
            with fails("TooLarge", "1024"):
                client.call(0, bytes(1025)).wait()
        with fails("InvalidArgument", "is not a size"):
            lane.open(pool_bytes="80%")
        with fails("InvalidArgument", "is not a time"):
            endpoint.recv(timeout="soon")


def test_the_token_comes_from_the_environment_and_is_trimmed(monkeypatch):
    def connect(**settings):
        with spinlane.Lane() as other:
            other.open(nixl=spinlane.Nixl(**settings)).connect(address, timeout=PATIENCE).wait()

    with spinlane.Lane(worker=True) as lane:
        monkeypatch.setenv("SPINLANE_TOKEN", " made-up-token\n")
        address = lane.open("nixl://127.0.0.1:0", nixl=spinlane.Nixl()).address
        connect()
        monkeypatch.delenv("SPINLANE_TOKEN")
        connect(token="made-up-token\r\n")
        with fails("PermissionDenied"):
            connect()


def test_an_operation_that_fails_later_names_its_cause(make_pair):
    pair = make_pair(max_peers=1, pool_bytes=1 << 16)
    with spinlane.Lane() as lane, pytest.raises(spinlane.Error, match="cannot connect to .*: .*peers"):
        lane.open().connect(pair.endpoints[0].address, timeout=PATIENCE).wait()
    pair.near.send(bytes(20_000))
    with pytest.raises(spinlane.Error, match="quota"):
        pair.far.borrow(timeout=PATIENCE).wait()


def test_the_engines_warnings_reach_logging(caplog):
    with caplog.at_level(logging.WARNING, "spinlane"), spinlane.RpcServer("o1tcp://127.0.0.1:0", "test") as server:
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as stranger:
            stranger.sendall(b"%s is no greeting\n" * 100)
            eventually(lambda: any("rpc" in record.getMessage() for record in caplog.records))
    assert {(record.name, record.levelname) for record in caplog.records} == {("spinlane", "WARNING")}


@pytest.mark.parametrize("cuda", [12, 13])
@pytest.mark.parametrize("has_helper", [False, True])
def test_nixl_comes_from_the_wheel_that_import_nixl_would_choose(tmp_path, cuda, has_helper):
    if "SPINLANE_NIXL_LIB" not in os.environ:
        pytest.skip("needs SPINLANE_NIXL_LIB, as tools/install-nixl gives it")
    # Both wheels hold the same NIXL, laid out as pip would.
    libraries = Path(os.environ["SPINLANE_NIXL_LIB"]).parent
    (tmp_path / "nixl_cu13.libs").symlink_to(libraries.with_name("nixl_cu13.libs"))
    for package in ["nixl", "nixl_cu12", "nixl_cu13"]:
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise AssertionError('it was imported')")
    for wheel in [".nixl_cu12.mesonpy.libs", ".nixl_cu13.mesonpy.libs"]:
        shutil.copytree(libraries, tmp_path / wheel)
    if has_helper:
        (tmp_path / "nixl_meta_utils.py").write_text(f"def detect_cuda_major(): return {cuda}")
    code = f"""
import sys, types, spinlane
sys.path.insert(0, sys.argv[1])
if not {has_helper}:
    version = types.SimpleNamespace(cuda="{cuda}.0")
    sys.modules.update(nixl_meta_utils=None, torch=types.SimpleNamespace(version=version))
spinlane.Lane().open(nixl=spinlane.Nixl())
print(*{{line.split()[-1] for line in open("/proc/self/maps") if line.endswith("/libnixl.so\\n")}})
"""
    environment = {name: value for name, value in os.environ.items() if name != "SPINLANE_NIXL_LIB"}
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path], env=environment, text=True)
    assert loaded.strip() == f"{tmp_path}/.nixl_cu{cuda}.mesonpy.libs/libnixl.so"


def test_the_tests_get_ctrl_c_even_if_they_were_started_with_it_ignored():
    code = "import conftest, signal; signal.raise_signal(signal.SIGINT)"
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", sys.executable, "-c", code]
    ended = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert ended.stderr.endswith("KeyboardInterrupt\n")
