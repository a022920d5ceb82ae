import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

import spinlane

os.environ.setdefault("UCX_NET_DEVICES", "lo")
os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")
PATIENCE = 30

# A shell starts background jobs with SIGINT ignored, and then neither this process nor its children would get Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGALRM])


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs cuda:0")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def watchdog():
    def expire(*_):
        raise AssertionError("the test hung")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(240)
    yield
    signal.alarm(0)


class Pair:
    """Two connected lanes with workers, so that one thread can wait on either."""

    def __init__(self, device="cpu", **settings):
        self.lanes = [spinlane.Lane(device, worker=True) for _ in range(2)]
        self.endpoints = [lane.open(**{"pool_bytes": 1 << 20, **settings}) for lane in self.lanes]
        self.near = self.endpoints[0].connect(self.endpoints[1].address, timeout=PATIENCE).wait()
        self.far = self.endpoints[1].accept(timeout=PATIENCE).wait()

    def relay(self, source, out=None, **options):
        sent = self.near.send(source, timeout=PATIENCE, **options)
        received = self.far.recv(out, timeout=PATIENCE).wait()
        sent.wait()
        return received

    def close(self):
        for lane in self.lanes:
            lane.close()


@pytest.fixture
def make_pair():
    pairs = []
    yield lambda *arguments, **settings: pairs.append(Pair(*arguments, **settings)) or pairs[-1]
    for pair in pairs:
        pair.close()


@pytest.fixture
def pair(make_pair):
    return make_pair()


@pytest.fixture
def start():
    """Starts a function in a process, which is killed after the test."""
    processes = []

    def start(method, work, *arguments):
        processes.append(multiprocessing.get_context(method).Process(target=work, args=arguments))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture
def serve_store(tmp_path_factory):
    daemons = []

    def serve(device="cpu", **options):
        path = tmp_path_factory.mktemp("s") / "a store"
        code = f"import spinlane, sys; spinlane.serve_store(*sys.argv[1:], **{options})"
        daemons.append((subprocess.Popen([sys.executable, "-c", code, path, device], stderr=subprocess.PIPE), path))
        # The socket's file is there a moment before the daemon listens.
        with socket.socket(socket.AF_UNIX) as probe:
            while probe.connect_ex(str(path)):
                assert daemons[-1][0].poll() is None
                time.sleep(0.01)
        return path

    yield serve
    for daemon, path in daemons:
        daemon.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in daemon.communicate()[1] and not path.exists()


class CacheDaemon:
    """`spinlane cache serve`, from the command that SPINLANE_BIN names."""

    def __init__(self, path):
        self.path, self.process = path, None

    def start(self):
        command = [os.environ["SPINLANE_BIN"], "cache", "serve", "--socket", self.path, "--capacity", "16M"]
        self.process = subprocess.Popen(command)
        with spinlane.CacheClient(self.path) as client:
            while not client.wait_ready(PATIENCE):
                assert self.process.poll() is None
                time.sleep(0.01)
        return self.path

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@pytest.fixture
def cache_daemon(tmp_path_factory):
    daemon = CacheDaemon(tmp_path_factory.mktemp("c") / "a cache")
    yield daemon
    daemon.kill()
