"""The client of the host's KV cache."""

import asyncio
import hashlib
import os
import signal

import numpy as np
import pytest
import torch
from helpers import DEVICES, PATIENCE, eventually, fails, interrupted, keep_stream_busy, random_bytes

import spinlane

KEYS = [hashlib.sha256(bytes([number])).digest() for number in range(4)]


class User:
    def __init__(self, path, device="cpu"):
        self.lane, self.client = spinlane.Lane(device, worker=True), spinlane.CacheClient(path, device)
        self.layers = random_bytes(3, 10, 16, 64, device=device).view(torch.int16)
        self.cache = self.lane.register(self.layers)

    def store(self, keys, ids, **options):
        return self.lane.store_blocks(self.client, "model", keys, self.cache, ids, **options)

    def load(self, keys, ids, **options):
        return self.lane.load_blocks(self.client, "model", keys, self.cache, ids, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_a_chain_is_stored_found_and_loaded_by_layer(cache_daemon, device):
    user = User(cache_daemon.start(), device)
    assert user.client.wait_ready(PATIENCE) and user.client.is_ready and user.client.last_error is None
    assert user.store(KEYS[:2], [3, 1]).wait().nbytes == 2 * 3 * 1024
    assert user.store(KEYS[1:3], [9, 2], parent=KEYS[0]).wait().nbytes == 3 * 1024

    joined = b"".join(KEYS)
    with spinlane.CacheClient(cache_daemon.path) as scheduler:
        assert scheduler.wait_ready()
        forms = [KEYS, tuple(KEYS), iter(KEYS), map(bytearray, KEYS), joined, memoryview(joined)]
        forms += [np.frombuffer(joined, np.uint8).reshape(4, 32)]
        assert [scheduler.lookup("model", keys) for keys in forms] == [3] * len(forms)
        assert scheduler.lookup("other", KEYS) == scheduler.lookup("model", []) == scheduler.lookup("model", b"") == 0

    with fails("Stale"):
        user.load(KEYS, [4, 5, 6, 7]).wait()

    async def by_layer():
        loads = [user.load(joined[:96], range(5, 8), layers=range(layer, layer + 1)) for layer in range(3)]
        for layer, load in enumerate(loads):
            assert (await load).nbytes == 3 * 1024
            assert torch.equal(user.layers[layer, 5:8], user.layers[layer, [3, 1, 2]])

    asyncio.run(by_layer())


@pytest.mark.gpu
def test_a_store_waits_for_the_current_stream(cache_daemon):
    user = User(cache_daemon.start(), "cuda:0")
    assert user.client.wait_ready(PATIENCE)
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_stream_busy()
        user.layers[:, 0] = 7
        user.store(KEYS[:1], [0]).wait()
    assert user.load(KEYS[:1], [1]).wait().path != "staged" and bool((user.layers[:, 1] == 7).all())
    with fails("InvalidArgument", "no stream can wait"):
        user.load(KEYS[:1], [1], ordered=True)


def test_a_client_misses_without_a_daemon_and_takes_up_the_next(cache_daemon):
    user = User(cache_daemon.path)
    assert not user.client.wait_ready() and "no cache listens" in user.client.last_error
    with fails("Unreachable", "a cache", ConnectionError):
        user.store(KEYS, range(4)).wait()

    cache_daemon.start()
    eventually(lambda: user.client.is_ready)
    user.store(KEYS, range(4)).wait()
    cache_daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(cache_daemon.process.pid, os.WUNTRACED)
    with interrupted():
        user.load(KEYS, range(4, 8)).wait()
    with spinlane.CacheClient(cache_daemon.path) as late:
        assert not late.wait_ready("60ms") and "not answered" in late.last_error
        with interrupted():
            late.wait_ready()

    cache_daemon.kill()
    eventually(lambda: user.client.lookup("model", KEYS) == 0)


def test_a_load_is_tracked_and_outlives_its_client(cache_daemon):
    user = User(cache_daemon.start())
    user.store(KEYS, range(4)).wait()
    user.load(KEYS, range(4, 8)).track("request")
    user.client.close()
    [(token, load)] = user.lane.finished(timeout=PATIENCE)
    assert token == "request" and load.wait().duration > 0 and torch.equal(user.layers[:, 4:8], user.layers[:, :4])
    assert not user.client.is_ready
    for call in [lambda: user.load(KEYS, range(4)), lambda: user.client.lookup("model", KEYS), user.client.wait_ready]:
        with fails("Closed"):
            call()


def test_bad_arguments_are_refused(cache_daemon):
    user = User(cache_daemon.path)
    for keys, mentions in [
        ([KEYS[0][:31]], "has 31"),
        (KEYS[0] + b"x", "33 bytes"),
        ([KEYS[0].hex()], "type str"),
        ([7], "type int"),
        (np.zeros((2, 64), np.uint8)[:, :32], "contiguous"),
    ]:
        with fails("InvalidArgument", mentions):
            user.client.lookup("model", keys)
    with fails("InvalidArgument", "has 0"):
        user.store(KEYS, range(4), parent=b"")
    with fails("Mismatch", "4 keys, but 3"):
        user.load(KEYS, range(3))
    with fails("InvalidArgument", "socket's path"):
        spinlane.CacheClient("x" * 200)
