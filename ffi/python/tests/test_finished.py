"""Taking all finished operations in one call."""

import gc
import threading
import time
import weakref

import numpy
import torch
from helpers import PATIENCE, fails, interrupted, random_bytes

import spinlane


class Token:
    pass


def take(lane, count):
    finished = []
    while len(finished) < count:
        finished += (more := lane.finished(timeout=PATIENCE))
        assert more
    return dict(finished)


def test_tracked_operations_come_once_with_their_results(pair):
    source, lane = random_bytes(4, 8), pair.lanes[1]
    destination = torch.zeros_like(source)
    caches = pair.lanes[0].register([source]), lane.register([destination])
    pulls = [pair.far.pull(f"r{index}", caches[1], [0], [index]).track(index) for index in range(4)]
    assert lane.finished() == []
    pulls[0].cancel()
    for index in [1, 2]:
        pair.endpoints[0].offer(f"r{index}", caches[0], [index])
        pair.far.release_lease(f"r{index}")
    del pulls
    finished = take(lane, 3)
    assert sorted(finished) == [0, 1, 2] and all(operation.done() for operation in finished.values())
    assert finished[1].wait().nbytes == 8 and torch.equal(destination[1:3], source[1:3])
    with fails("Cancelled"):
        finished[0].wait()
    assert lane.finished() == [] and lane.finished(timeout="10ms") == []

    lane.close()
    with fails("Closed"):
        take(lane, 1)[3].wait()
    assert lane.finished() == []
    with fails("Closed"):
        lane.finished(timeout=None)


def test_any_operation_can_be_tracked_even_after_its_end(pair):
    lane, endpoint = pair.lanes[1], pair.endpoints[1]
    put = endpoint.put(b"by ticket").track("put")
    pair.endpoints[0].get(put.ticket).wait()
    pair.near.send(b"by channel")
    pair.far.recv().track("recv")
    connect = endpoint.connect(pair.endpoints[0].address)
    peer = connect.wait()
    assert connect.track("connect") is connect
    finished = take(lane, 3)
    assert finished["put"].ticket == put.ticket and finished["connect"].wait() == peer
    assert bytes(finished["recv"].wait().data) == b"by channel"


def test_a_waiting_thread_is_woken_by_what_another_tracks(pair):
    lane, taken = pair.lanes[0], []
    thread = threading.Thread(target=lambda: taken.extend(lane.finished(timeout=None)))
    thread.start()
    time.sleep(0.05)
    pair.near.send(b"x").track("sent")
    pair.far.recv().wait()
    thread.join()
    assert [token for token, _ in taken] == ["sent"]
    with interrupted():
        lane.finished(timeout=None)


def test_the_lane_keeps_only_what_is_tracked_and_not_yet_taken():
    lane, tensor, token = spinlane.Lane(), numpy.zeros((2, 8)), Token()
    cache, kept = lane.register([tensor]), [weakref.ref(tensor), weakref.ref(token)]
    lane.copy_blocks(cache, cache, [0], [1]).wait()
    assert lane.finished() == []
    lane.copy_blocks(cache, cache, [0], [1]).track(token).wait()
    del tensor, token, cache
    assert [reference() is None for reference in kept] == [True, False]
    del lane
    gc.collect()
    assert kept[1]() is None
