"""Descriptors, memory and CPU time: what the package keeps, and what it does when they run out."""

import asyncio
import contextlib
import gc
import os
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import PATIENCE, eventually, fails

import spinlane

both_drivers = pytest.mark.parametrize("worker", [False, True])


def status_number(name, path="/proc/self/status"):
    return next(int(line.split()[1]) for line in Path(path).read_text().splitlines() if line.startswith(name))


def wake_ups(threads):
    return sum(status_number("voluntary_ctxt", f"/proc/self/task/{thread.native_id}/status") for thread in threads)


def connect(lane, other):
    inbox = lane.open(pool_bytes=1 << 20)
    connecting = other.open(pool_bytes=1 << 20).connect(inbox.address, timeout=PATIENCE)
    return inbox.accept(timeout=PATIENCE).wait(), connecting.wait()


@contextlib.contextmanager
def limited(which, value):
    before = resource.getrlimit(which)
    resource.setrlimit(which, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(which, before)


@contextlib.contextmanager
def no_descriptors():
    with (
        limited(resource.RLIMIT_NOFILE, max(map(int, os.listdir("/proc/self/fd"))) + 1),
        contextlib.ExitStack() as held,
    ):
        with contextlib.suppress(OSError):
            while True:
                held.callback(os.close, os.dup(2))
        yield


@both_drivers
def test_waiting_threads_and_loops_are_not_woken_and_each_gets_a_message(worker):
    async def wait_in_loop(receive):
        return await receive

    with spinlane.Lane(worker=worker) as lane, spinlane.Lane(worker=True) as other:
        (receiver, sender), tags = connect(lane, other), []
        ways = [spinlane.Operation.wait] * 200 + [lambda receive: asyncio.run(wait_in_loop(receive))] * 20
        threads = [
            threading.Thread(target=lambda way, receive: tags.append(way(receive).tag), args=(way, receive))
            for way, receive in [(way, receiver.recv(bytearray(1))) for way in ways]
        ]
        for thread in threads:
            thread.start()

        def is_idle():
            before, spent = wake_ups(threads), time.process_time()
            time.sleep(0.3)
            return wake_ups(threads) - before <= 2 and time.process_time() - spent < 0.1

        eventually(is_idle)
        for tag in range(len(threads)):
            sender.send(b"x", tag).wait()
        for thread in threads:
            thread.join()
        assert sorted(tags) == list(range(len(threads)))


@both_drivers
def test_waits_need_no_descriptor(worker):
    async def receive():
        return await receiver.recv(timeout=PATIENCE)

    with spinlane.Lane(worker=worker) as lane, spinlane.Lane(worker=True) as other, ThreadPoolExecutor(1) as pool:
        (receiver, sender), loop = connect(lane, other), asyncio.new_event_loop()
        ways = [
            lambda: receiver.recv(timeout=PATIENCE).wait(),
            lambda: pool.submit(receiver.recv(timeout=PATIENCE).wait).result(),
            lambda: loop.run_until_complete(receive()),
        ]
        with no_descriptors():
            with fails("System", "open files"):
                spinlane.Lane()
            for tag, way in enumerate(ways):
                threading.Timer(0.1, sender.send, [b"late", tag]).start()
                assert way().tag == tag
        loop.close()
        connect(lane, other)


def test_a_receive_that_finds_no_memory_leaves_its_message(pair):
    size = 256 << 20
    sent = pair.near.send(bytes(size))
    with limited(resource.RLIMIT_AS, (status_number("VmSize") << 10) + size // 2), fails("OutOfMemory"):
        pair.far.recv().wait()
    assert pair.far.recv().wait().nbytes == sent.wait().nbytes == size


def test_a_peer_cannot_make_a_receive_allocate_more_than_half_of_the_memory():
    code = """
import mmap, spinlane
size = int(open("/proc/meminfo").read().split()[1]) * 1024 * 3 // 4
lanes = [spinlane.Lane(worker=True) for _ in range(2)]
inbox = lanes[0].open()
sender = lanes[1].open().connect(inbox.address).wait()
sender.send(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ))
sender.send(b"next")
receiver = inbox.accept().wait()
try:
    receiver.recv().wait()
except spinlane.ArgumentError as error:
    assert error.kind == "TooLarge" and error.completion.nbytes == size and "half of the available memory" in str(error)
    receiver.skip().wait()
assert bytes(receiver.recv().wait().data) == b"next"
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE)


def test_a_dropped_client_closes_once_its_calls_have_ended():
    with spinlane.RpcServer("o1tcp://127.0.0.1:0", "test") as server, spinlane.Lane(worker=True) as lane:

        def call_and_drop():
            client = lane.rpc_client(server.url, "test")
            client.connect(timeout=PATIENCE).wait()
            call = client.call(1, b"asked")
            del client
            server.next().answer(b"answered")
            assert bytes(call.wait().data) == b"answered"

        gc.collect()
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(20):
            call_and_drop()
        eventually(lambda: len(os.listdir("/proc/self/fd")) < before + 10)


def test_a_reply_keeps_only_its_own_bytes():
    with spinlane.RpcServer("o1tcp://127.0.0.1:0", "test") as server, spinlane.Lane() as lane:
        client = lane.rpc_client(server.url, "test", max_reply_bytes=16 << 20)
        client.connect(timeout=PATIENCE).wait()
        client.call(0, b"first").wait()
        before = status_number("VmSize")
        replies = [client.call(0, bytes([number]) * 4).wait().data for number in range(40)]
        assert status_number("VmSize") - before < 160 << 10
        assert [bytes(reply) for reply in replies] == [bytes([number]) * 4 for number in range(40)]


def test_a_tensor_that_is_registered_again_is_kept_once(make_pair):
    endpoint, tensor = make_pair(address="nixl://127.0.0.1:0", nixl=spinlane.Nixl()).endpoints[0], bytearray(1 << 16)
    unregistered = sys.getrefcount(tensor)
    for _ in range(2000):
        endpoint.register_memory(tensor)
    assert sys.getrefcount(tensor) == unregistered + 1
    endpoint.close()
    assert sys.getrefcount(tensor) == unregistered


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("sizes", [(64, 64), (64, 3000), (3000, 64)])
def test_a_receive_from_any_peer_takes_turns(sizes, has_out):
    with spinlane.Lane() as lane, spinlane.Lane() as other:
        inbox = lane.open(pool_bytes=1 << 20)
        for tag, size in enumerate(sizes):
            connecting = other.open(pool_bytes=1 << 20).connect(inbox.address, timeout=PATIENCE)
            sender = connecting.wait()
            inbox.accept(timeout=PATIENCE).wait()
            for _ in range(20):
                sender.send(bytes(size), tag).done()
        tags = [inbox.recv(bytearray(3000) if has_out else None, timeout=PATIENCE).wait().tag for _ in range(20)]
        assert 8 <= sum(tags) <= 12, tags
