"""Block copies and leases."""

import array
import time
import weakref

import numpy
import pytest
import torch
from helpers import DEVICES, PATIENCE, eventually, fails, random_bytes

import spinlane

LAYERS, BLOCKS, TOKENS, HEADS, HEAD = 3, 10, 4, 8, 16


def caches(device):
    """A full cache and an empty one, ordered differently in memory, both seen as [layer, K/V, block, ...]."""
    full = random_bytes(BLOCKS, LAYERS, 2, TOKENS, HEADS, HEAD, device=device).permute(1, 2, 0, 3, 4, 5)
    return full, torch.zeros(full.shape, dtype=torch.uint8, device=device)


def register(lane, cache, **settings):
    return lane.register([layer.unbind() for layer in cache], **settings)


@pytest.mark.parametrize("device", DEVICES)
def test_blocks_layers_and_heads_are_copied(device):
    (full, empty), lane = caches(device), spinlane.Lane(device)
    source, expected = register(lane, full), empty.clone()
    copied = lane.copy_blocks(source, register(lane, empty), torch.tensor([9, 2]), [0, 5], layers=range(1, 3)).wait()
    expected[1:, :, [0, 5]] = full[1:, :, [9, 2]]
    assert torch.equal(empty, expected) and copied.nbytes == 2 * 2 * 2 * TOKENS * HEADS * HEAD

    half = torch.zeros(LAYERS, 2, BLOCKS, TOKENS, HEADS // 2, HEAD, dtype=torch.uint8)
    last_heads = spinlane.Slice(rows=TOKENS, row_bytes=4 * HEAD, source_offset=4 * HEAD, source_pitch=HEADS * HEAD)
    lane.copy_blocks(source, register(lane, half), range(BLOCKS), range(BLOCKS), slice=last_heads).wait()
    assert torch.equal(half, full[:, :, :, :, 4:].cpu())


def test_bad_caches_and_ids_are_refused_before_any_byte_moves():
    (full, empty), lane = caches("cpu"), spinlane.Lane()
    source, destination = register(lane, full), register(lane, empty)
    for call, kind, cause in [
        (lambda: lane.copy_blocks(source, destination, [0, BLOCKS], [0, 1]), "InvalidArgument", ""),
        (lambda: lane.copy_blocks(source, destination, [-1], [0]), "InvalidArgument", "-1 is not a block id"),
        (lambda: lane.copy_blocks(source, destination, [0], [0], layers=range(0, 3, 2)), "InvalidArgument", "step"),
        (lambda: lane.copy_blocks(source, register(lane, empty, fingerprint=1), [0], [0]), "Mismatch", ""),
        (lambda: lane.register([empty[0].transpose(0, 1)]), "InvalidArgument", "must be contiguous"),
        (lambda: lane.register([]), "InvalidArgument", "needs a tensor"),
        (lambda: lane.register([empty[0, 0]], groups=[0, 1]), "InvalidArgument", "groups for 2"),
        (lambda: lane.register([empty[0, 0]], dims=["BNHC", None]), "InvalidArgument", "dims for 2"),
        (lambda: lane.register([empty[0, 0]], dims="BNHC", first_head=[]), "InvalidArgument", "first_head for 0"),
        (lambda: lane.register([empty[0, 0]], layer_numbers=range(3)), "InvalidArgument", "layer_numbers for 3"),
        (lambda: lane.register([empty[0, 0]], first_head=2), "InvalidArgument", "dims must say"),
        (lambda: lane.register([empty[0, 0]], dims="BTHD"), "InvalidArgument", "'T'"),
        (lambda: lane.register([empty[0, 0]], dims="BNC"), "InvalidArgument", "3 letters"),
        (lambda: lane.register([empty[0, 0, 0].expand(5, -1, -1, -1)]), "InvalidArgument", "stride 0"),
        (lambda: lane.register([empty[0, 0].numpy()[::-1]]), "InvalidArgument", "stride -512"),
        (lambda: lane.register([empty.as_strided([4, 8], [4, 1])]), "InvalidArgument", "overlap"),
        (lambda: lane.register([empty[0, 0, :0]]), "InvalidArgument", "some bytes"),
        (lambda: lane.register([empty[0, 0]], direct=True), "PathUnavailable", "shareable"),
        (lambda: spinlane.Lane(copy_threads=0), "InvalidArgument", "copy_threads"),
    ]:
        with fails(kind, cause):
            call()
    assert not empty.any()


@pytest.mark.parametrize("device", DEVICES)
def test_a_lease_is_pulled_layer_by_layer(make_pair, device):
    pair, (full, empty) = make_pair(device), caches(device)
    pull = pair.far.pull("request", register(pair.lanes[1], empty), [1, 0], [3, 4], timeout=PATIENCE)
    offer = pair.endpoints[0].offer(b"request", register(pair.lanes[0], full), [7, 8], layers_ready=0, timeout=PATIENCE)
    for layer in range(LAYERS):
        assert not pull.done()
        pair.endpoints[0].offer_layers(offer, layer + 1).wait()
    pull.wait()
    assert torch.equal(empty[:, :, [3, 4]], full[:, :, [8, 7]])
    pair.far.renew("request", 1).wait()
    pair.far.release_lease("request").wait()
    assert offer.wait().nbytes == pull.wait().nbytes


def test_groups_have_their_own_ids(pair):
    full = [random_bytes(4, 32, seed=1).numpy(), random_bytes(9, 8, seed=2).numpy()]
    empty = [layer * 0 for layer in full]
    pair.endpoints[0].offer("key", pair.lanes[0].register(full, groups=[0, 1]), [3], [8, 6])
    pair.far.pull("key", pair.lanes[1].register(empty, groups=[0, 1]), [1], [0], group=1, timeout=PATIENCE).wait()
    assert (empty[1][0] == full[1][6]).all() and not empty[0].any()


def test_ids_come_from_any_sequence_of_integers():
    lane, source = spinlane.Lane(), random_bytes(6, 8)
    for ids in [
        (5, 3, 1),
        range(5, 0, -2),
        iter([5, 3, 1]),
        [numpy.int64(5), 3, torch.tensor(1)],
        array.array("I", [5, 3, 1]),
        numpy.arange(6)[::-2],
        *(numpy.array([5, 3, 1], dtype) for dtype in ["i2", "i4", "u4", "i8", "u8", ">i4"]),
        *(torch.tensor([0, 5, 3, 1], dtype=dtype)[1:] for dtype in [torch.int32, torch.int64]),
    ]:
        destination = torch.zeros(3, 8, dtype=torch.uint8)
        lane.copy_blocks(lane.register([source]), lane.register([destination]), ids, range(3)).wait()
        assert torch.equal(destination, source[[5, 3, 1]]), ids
    cache = lane.register([source])
    for ids in [
        range(-1, 1),
        range(1 << 70, 2 << 70),
        numpy.array([1 << 32]),
        torch.tensor([-1]),
        numpy.ones(1),
        [[1]],
    ]:
        with fails("InvalidArgument", "is not a block id"):
            lane.copy_blocks(cache, cache, ids, [0])
    with fails("InvalidArgument", "is not a block id"):
        lane.copy_blocks(cache, cache, numpy.ones((1, 1), "i4"), [0])


def test_elements_that_dlpack_lacks_or_packs_are_copied_by_head():
    lane, source = spinlane.Lane(), random_bytes(3, 4, 2, 6)
    for see in [lambda blocks: blocks.numpy().view("V3"), lambda blocks: blocks.view(torch.float4_e2m1fn_x2)]:
        destination = torch.zeros(3, 1, 4, 6, dtype=torch.uint8)
        caches = lane.register([see(source)], dims="BNHC"), lane.register([see(destination)], dims="BHNC", first_head=1)
        lane.copy_blocks(*caches, [2], [0]).wait()
        assert torch.equal(destination[0, 0], source[2, :, 1]) and not destination[1:].any()


def test_a_field_of_packed_records_is_plain_bytes():
    lane, records = spinlane.Lane(), numpy.zeros(4, [("flag", "u1"), ("values", "f4", (2, 3))])
    source = numpy.arange(24, dtype="f4").reshape(4, 2, 3)
    lane.copy_blocks(lane.register([source]), lane.register([records["values"]]), [3], [1]).wait()
    assert (records["values"][1] == source[3]).all() and not records["flag"].any()


def test_each_layer_may_have_its_own_dims_and_first_head():
    lane, source = spinlane.Lane(), [random_bytes(3, 4, 2, 8, seed=seed) for seed in range(3)]
    destination = [torch.zeros(3, 4, heads, 8, dtype=torch.uint8) for heads in [1, 1, 2]]
    dims = ["BNHC", "BNHC", None]
    caches = lane.register(source, dims=dims, first_head=6), lane.register(destination, dims=dims, first_head=[7, 6, 0])
    lane.copy_blocks(*caches, [2], [0]).wait()
    for layer, heads in enumerate([[1], [0], [0, 1]]):
        assert torch.equal(destination[layer][0], source[layer][2][:, heads])


def test_helper_threads_share_a_large_copy():
    lane, source = spinlane.Lane(copy_threads=3), random_bytes(64, 1 << 18)
    destination = torch.zeros_like(source)
    lane.copy_blocks(lane.register([source]), lane.register([destination]), range(64), range(63, -1, -1)).wait()
    assert torch.equal(destination, source.flip(0))


def test_a_closed_cache_keeps_nothing(pair):
    tensor = numpy.zeros((4, 8))
    cache, is_kept = pair.lanes[0].register([tensor]), weakref.ref(tensor)
    del tensor
    # Any lane of the same device may use it.
    offer = pair.endpoints[1].offer("key", cache, [0])
    with fails("NotReady", "in use"):
        cache.close()
    assert is_kept() is not None

    def closes():
        try:
            cache.close()
        except spinlane.Error:
            return False
        return True

    # Nobody waits for the offer, so only closing the cache finds that it has ended.
    pair.near.release_lease("key").wait()
    eventually(closes)
    assert is_kept() is None and offer.done() and cache.memory_kind == "host"
    cache.close()
    with fails("Closed", "cache has been closed"):
        pair.endpoints[0].offer("key", cache, [0])


def test_a_pull_is_direct_if_the_owner_allows_it_and_the_reader_does_not_insist_on_a_pool(pair):
    source, destination = torch.from_dlpack(spinlane.zeros((4, 64))), torch.zeros(4, 64, dtype=torch.uint8)
    source.copy_(random_bytes(4, 64))
    cache = pair.lanes[1].register([destination])
    for key, is_direct in [("direct", True), ("pooled", False)]:
        pair.endpoints[0].offer(
            key, pair.lanes[0].register([source], direct=is_direct), [3], background=True, max_sms=1
        )
    for block, (key, options, path) in enumerate(
        [
            ("direct", {}, "direct"),
            ("direct", {"path": "direct", "background": True, "max_sms": 1}, "direct"),
            ("direct", {"path": "host-slot"}, "host-slot"),
            ("pooled", {}, "host-slot"),
        ]
    ):
        assert pair.far.pull(key, cache, [0], [block], timeout=PATIENCE, **options).wait().path == path
        assert torch.equal(destination[block], source[3])
    with fails("PathUnavailable"):
        pair.far.pull("pooled", cache, [0], [0], path="direct", timeout=PATIENCE).wait()


def test_releases_say_how_many_they_are_and_a_key_for_one_use_is_retired(pair):
    source, destination = (lane.register([random_bytes(4, 8)]) for lane in pair.lanes)
    offer = pair.endpoints[0].offer("key", source, [3], once=True)
    for _ in range(3):
        pair.far.pull("key", destination, [0], [0], timeout=PATIENCE).wait()
        pair.far.release_lease("key", readers=3, timeout=PATIENCE).wait()
    assert offer.wait().nbytes == 3 * 8
    with fails("Stale"):
        pair.far.pull("key", destination, [0], [0], timeout=PATIENCE).wait()
    with fails("KeyInUse"):
        pair.endpoints[0].offer("key", source, [3], timeout=PATIENCE).wait()
    with fails("InvalidArgument", "readers is 0"):
        pair.far.release_lease("key", readers=0)


def test_the_wait_for_an_offer_has_its_own_limit(pair):
    source, destination = (lane.register([random_bytes(4, 8)]) for lane in pair.lanes)
    for limit in [0, "10ms"]:
        with fails("TimedOut", cls=spinlane.Timeout):
            pair.far.pull("key", destination, [0], [0], offer_timeout=limit, timeout=3600).wait()
    offer = pair.endpoints[0].offer("key", source, [3], layers_ready=0)
    pair.far.renew("key", 3600).wait()
    pull = pair.far.pull("key", destination, [0], [0], offer_timeout=0, timeout=PATIENCE)
    pair.far.renew("key", 3600).wait()
    pair.endpoints[0].offer_layers(offer, 1)
    assert pull.wait().nbytes == 8


def test_a_pull_by_address_connects_and_connects_again(tmp_path):
    address, source, destination = f"shm://{tmp_path}/owner", random_bytes(2, 8), torch.zeros(2, 8, dtype=torch.uint8)
    lane = spinlane.Lane()
    endpoint, cache = lane.open(), lane.register([destination])
    with fails("Unreachable", cls=spinlane.PeerError):
        endpoint.connect(address, wait_for_listener=False).wait()
    with fails("Unreachable"):
        endpoint.peer_at(address).pull("key", cache, [0], [0]).wait()
    assert endpoint.peer_at(address) == endpoint.peer_at(f" {address} ")
    for block in range(2):
        with spinlane.Lane(worker=True) as owner:
            owner.open(address).offer("key", owner.register([source]), [block])
            before = time.monotonic()
            pulled = endpoint.peer_at(address).pull("key", cache, [0], [block], timeout=PATIENCE).wait()
            assert 0 < pulled.duration <= time.monotonic() - before and endpoint.info()["peers"] == 1
        eventually(lambda: endpoint.info()["peers"] == 0)
    assert torch.equal(destination, source)
    with fails("InvalidArgument"):
        endpoint.peer_at(address).send(b"no channel", timeout=PATIENCE).wait()
    with fails("InvalidArgument"):
        endpoint.peer_at(address).recv(timeout=PATIENCE).wait()


def test_open_offers_have_their_own_room():
    lane = spinlane.Lane(max_operations=1, max_offers=3)
    endpoint, cache = lane.open(), lane.register([random_bytes(2, 8)])
    for key in "abc":
        endpoint.offer(key, cache, [0])
    with fails("Full", "max_offers"):
        endpoint.offer("d", cache, [0])
    assert lane.copy_blocks(cache, cache, [0], [1]).wait().nbytes == 8
