"""Channels and tickets, and their errors."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from helpers import PATIENCE, eventually, fails

import spinlane


def test_importing_needs_no_framework_and_no_library():
    code = """
import sys
sys.modules.update(torch=None, numpy=None, cupy=None)
import spinlane, spinlane.omni
assert not any(name in open("/proc/self/maps").read() for name in ["libcuda", "libnixl", "libibverbs"])
with spinlane.Lane() as lane:
    put = lane.open().put(b"bytes")
    assert bytes(lane.open().get(put.ticket).wait().data) == b"bytes"
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_messages_keep_their_order_tags_and_sender(pair):
    sends = [pair.near.send(np.full(size, size % 251, "u1"), tag) for tag, size in enumerate([3, 3 << 20, 0, 5000])]
    for tag, size in enumerate([3, 3 << 20, 0, 5000]):
        received = pair.endpoints[1].recv().wait()
        assert (received.tag, received.peer, bytes(received.data)) == (tag, pair.far, bytes([size % 251]) * size)
    assert [send.wait().path for send in sends] == ["inline", "host-slot", "inline", "host-slot"]


def test_a_short_destination_leaves_the_message(pair):
    pair.near.send(np.ones((2, 500), "f4"))
    with fails("TooSmall", "4000 bytes needed", ValueError) as caught:
        pair.far.recv(bytearray(3999)).wait()
    assert caught.value.completion.shape == (2, 500)
    assert pair.far.recv(bytearray(4000)).wait().nbytes == 4000
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.kind, str(copy)) == (spinlane.ArgumentError, "TooSmall", str(caught.value))


def test_a_ticket_works_once_and_its_source_is_free_early(pair):
    (owner, reader), source = pair.endpoints, bytearray(b"x" * 100_000)
    put = owner.put(source)
    put.released().wait()
    source.clear()
    assert bytes(reader.get(put.ticket).wait().data) == b"x" * 100_000 and put.wait().nbytes == 100_000
    with fails("Stale"):
        reader.get(put.ticket).wait()
    put = owner.put(b"unwanted")
    reader.decline(put.ticket).wait()
    with fails("Declined"):
        put.wait()
    assert owner.info()["credit_bytes"] == 0


def test_failures_are_ordinary_exceptions(pair):
    lane, endpoint = pair.lanes[0], pair.endpoints[0]
    with fails("TimedOut", "", TimeoutError):
        pair.far.recv(timeout=0.01).wait()
    with fails("TimedOut", "no peer connected"):
        endpoint.accept(timeout=0.01).wait()
    with fails("TimedOut", "cannot connect to shm://"):
        endpoint.connect(endpoint.address + "-absent", timeout=0.01).wait()
    with fails("TooLarge", "pool_bytes"):
        endpoint.put(bytes(2 << 20))
    for call, cause in [
        (lambda: endpoint.get(b"junk"), "ticket"),
        (lambda: pair.near.recv(timeout=-1), "timeout is -1"),
        (lambda: pair.near.recv(timeout=float("nan")), "timeout is NaN"),
        (lambda: pair.near.recv(path="teleport"), "they are inline"),
        (lambda: lane.open("http://host"), "shm://"),
        (lambda: spinlane.Lane("tpu"), "not a device"),
        (lambda: spinlane.zeros(1, "float128"), "not a dtype"),
    ]:
        with fails("InvalidArgument", cause):
            call()
    with pytest.raises(TypeError, match="timeuot"):
        pair.near.recv(timeuot=1)

    waiting = [pair.far.recv(), pair.near.recv(), endpoint.accept()]
    lane.close()
    with fails("PeerGone", "", ConnectionError):
        waiting[0].wait()
    for call in [waiting[1].wait, waiting[2].wait, lane.open]:
        with fails("Closed"):
            call()


def test_operations_that_nobody_waits_for_give_their_slots_back():
    with spinlane.Lane(max_operations=4) as lane:
        outbox, inbox = lane.open(), lane.open()
        # A put ends only once its owner, too, has seen the connection.
        inbox.connect(outbox.address).wait()
        outbox.accept().wait()
        for _ in range(100):
            inbox.get(outbox.put(b"x").ticket).wait()
        assert lane.stats()["failed"] == 0


def test_tickets_and_channels_cross_nixl(make_pair):
    pair = make_pair(address="nixl://127.0.0.1:0", nixl=spinlane.Nixl(token="secret"))
    source, out = np.arange(100_000), np.zeros(100_000, "i8")
    assert pair.relay(source).path == "nixl-staged"
    pair.endpoints[1].register_memory(out)
    assert pair.endpoints[1].get(pair.endpoints[0].put(source).ticket, out).wait().path == "nixl"
    assert np.array_equal(source, out)
    with spinlane.Lane() as lane:
        stranger = lane.open(nixl=spinlane.Nixl(token=b"guess"))
        with fails("PermissionDenied"):
            stranger.connect(pair.endpoints[0].address, timeout=PATIENCE).wait()
        stranger.connect(pair.endpoints[0].metadata(), timeout=PATIENCE).wait()
        eventually(lambda: pair.endpoints[0].info()["peers"] == 2)


def test_metrics_are_what_prometheus_reads(pair):
    from prometheus_client.parser import text_string_to_metric_families

    pair.relay(bytes(20_000))
    families = {family.name: family for family in text_string_to_metric_families(pair.lanes[1].metrics())}
    assert {sample.labels["path"]: sample.value for sample in families["spinlane_bytes"].samples} == {
        "host-slot": 20_000
    }
    assert families["spinlane_latency_seconds"].type == "histogram"
    assert spinlane.metrics().count("spinlane_peers{") >= 2


def test_nothing_overtakes_a_receive_that_has_no_room_yet(pair):
    first = pair.far.recv()
    for call in [pair.far.recv, lambda: pair.far.recv(bytearray(100)), pair.far.borrow, pair.far.skip]:
        with fails("NotReady", "wait for it first"):
            call()
    pair.near.send(b"head")
    assert bytes(first.wait().data) == b"head"

    both = [pair.endpoints[1].recv(timeout=PATIENCE) for _ in range(2)]
    pair.near.send(b"one")
    pair.lanes[0].open().connect(pair.endpoints[1].address).wait().send(b"another")
    assert {bytes(receive.wait().data) for receive in both} == {b"one", b"another"}


def test_unregistered_memory_is_let_go_and_staged_again(make_pair):
    pair = make_pair(address="nixl://127.0.0.1:0", nixl=spinlane.Nixl(token="secret", threads=2))
    source, out, endpoint = np.arange(100_000), np.zeros(100_000, "i8"), pair.endpoints[1]
    references = sys.getrefcount(out)
    endpoint.register_memory(out)
    waiting = pair.far.recv(out)
    # Once a later call has had its effect, the worker has the receive too.
    pair.far.send(b"later")
    pair.near.recv().wait()
    with fails("NotReady"):
        endpoint.unregister_memory(out)
    pair.near.send(source)
    assert waiting.wait().path == "nixl" and sys.getrefcount(out) > references
    with fails("InvalidArgument"):
        endpoint.unregister_memory(out[1:])
    endpoint.unregister_memory(out)
    assert sys.getrefcount(out) == references and pair.relay(source, out).path == "nixl-staged"
    with fails("InvalidArgument", "threads"):
        spinlane.Lane().open(nixl=spinlane.Nixl(threads=17))
