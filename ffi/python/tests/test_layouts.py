"""Pulls between caches that differ in layout, parallel sizes and block size, against plain indexing.

A failure names its seed, and `SPINLANE_SEEDS=17..18` runs that one alone.
"""

import itertools
import math
import multiprocessing
import os
import random
from dataclasses import dataclass

import pytest
import torch
from helpers import DEVICES, PATIENCE, fails, random_bytes

import spinlane

SEEDS = range(*map(int, os.environ.get("SPINLANE_SEEDS", "0..60").split("..")))

# Orders in memory: layer, block, K/V, head, token and content. vLLM keeps K and V together in the content.
TOGETHER = ["LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC"]
APART = ["LKBNHC", "LBKNHC", "LKBHNC", "BLKHNC", "KLBNHC", "LBHKNC"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.uint8]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def shareable(nbytes):
    return torch.from_dlpack(spinlane.zeros(nbytes))


def on(device):
    return lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device=device)


class Cache:
    """Random bytes that lie in some order, and are seen as [layer, K/V, block, head, token, content]."""

    def __init__(self, order, extents, dtype, seed, allocate, padding=0):
        strides, count = {"K": 1}, 1
        for letter in reversed(order):
            strides[letter] = count + padding * (letter == "B")
            count = strides[letter] * extents[letter]
        self.shape, self.strides = ([numbers[letter] for letter in "LKBHNC"] for numbers in (extents, strides))
        self.dtype, self.memory = dtype, allocate(count * dtype.itemsize)
        self.memory.copy_(random_bytes(len(self.memory), seed=seed))

    def integers(self, memory):
        """Unlike floats, they equal themselves and can be indexed whatever their bits are."""
        return memory.view(INTEGERS[self.dtype.itemsize]).as_strided(self.shape, self.strides)

    def layers(self):
        return self.memory.view(self.dtype).as_strided(self.shape, self.strides).unbind()


@dataclass
class Rank:
    key: str
    layers: range
    heads: range
    # Ranks have the same heads when there are more of them than heads.
    replica: int
    replicas: int


def common(one, other):
    return range(max(one.start, other.start), min(one.stop, other.stop))


class Deployment:
    """One side of a case: its ranks, and how each keeps its cache."""

    def __init__(self, case, rng):
        self.case, self.seed = case, rng.randrange(1 << 30)
        self.order = rng.choice(APART if case.parts == 2 else TOGETHER)
        self.tokens, self.padding = rng.choice([1, 4, 6, 16, 64]), rng.choice([0, 0, 3, 32])
        self.gives_parts_separately = rng.random() < 0.5
        size, cuts = rng.choice([1, 2, 4, 8]), rng.sample(range(1, case.layers), rng.randrange(min(3, case.layers)))
        heads, replicas = max(case.heads // size, 1), max(size // case.heads, 1)
        self.ranks = [
            Rank(
                f"{case.seed}:{start}:{rank}",
                range(start, stop),
                range(first, first + heads),
                rank % replicas,
                replicas,
            )
            for start, stop in itertools.pairwise([0, *sorted(cuts), case.layers])
            for rank, first in enumerate(rank // replicas * heads for rank in range(size))
        ]

    def choose_blocks(self, count, rng):
        self.block_count = count + rng.randrange(4)
        self.ids = rng.sample(range(self.block_count), count)
        if rng.random() < 0.3:
            self.ids.sort()

    def make_cache(self, rank, allocate):
        case = self.case
        extents = [len(rank.layers), case.parts, self.block_count, len(rank.heads), self.tokens, case.content]
        seed = self.seed + self.ranks.index(rank)
        return Cache(self.order, dict(zip("LKBHNC", extents, strict=True)), case.dtype, seed, allocate, self.padding)

    def register(self, lane, rank, cache, **settings):
        layers, dims = cache.layers(), "KBHNC"
        if self.gives_parts_separately and self.case.heads == 1:
            layers, dims = [layer[:, :, 0].unbind() for layer in layers], "bnc"
        elif self.gives_parts_separately:
            layers, dims = [layer.unbind() for layer in layers], "BHNC"
        return lane.register(layers, dims=dims, first_head=rank.heads.start, layer_numbers=rank.layers, **settings)

    def write(self, rank, blocks, positions):
        """Puts the request's tokens at these positions into the blocks that this side has chosen for them."""
        request = self.case.request[rank.layers.start : rank.layers.stop, :, rank.heads.start : rank.heads.stop]
        for position, block in zip(positions, self.ids, strict=True):
            tokens = request[:, :, :, position * self.tokens : (position + 1) * self.tokens]
            blocks[:, :, block, :, : tokens.shape[3]] = tokens.to(blocks.device)


class Case:
    """One request on its way from every rank of one deployment to every rank of another."""

    def __init__(self, seed):
        self.seed, rng = seed, random.Random(seed)
        self.layers, self.parts, self.heads = rng.randint(1, 4), rng.randint(1, 2), rng.choice([1, 2, 8, 16])
        self.content, self.dtype = rng.choice([1, 5, 16, 128]), rng.choice(DTYPES)
        self.owners, self.readers = Deployment(self, rng), Deployment(self, rng)
        self.owners.choose_blocks(rng.randint(1, 6), rng)
        tokens = len(self.owners.ids) * self.owners.tokens
        covered = math.ceil(tokens / self.readers.tokens)
        # A prefix hit leaves out the first positions, and nothing forbids any other choice.
        self.positions = rng.choice(
            [
                range(covered),
                range(rng.randrange(covered), covered),
                rng.sample(range(covered), rng.randint(1, covered)),
            ]
        )
        self.readers.choose_blocks(len(self.positions), rng)
        shape = self.layers, self.parts, self.heads, tokens, self.content * self.dtype.itemsize
        self.request = random_bytes(*shape, seed=seed).view(INTEGERS[self.dtype.itemsize])
        self.routes = [
            (owner, reader)
            for owner, reader in itertools.product(self.owners.ranks, self.readers.ranks)
            if common(owner.layers, reader.layers) and common(owner.heads, reader.heads)
            if owner.replica == self.readers.ranks.index(reader) % owner.replicas
        ]

    def readers_of(self, owner):
        return sum(source is owner for source, _ in self.routes)

    def offer(self, lane, endpoint, allocate, **settings):
        offers = []
        for owner in filter(self.readers_of, self.owners.ranks):
            cache = self.owners.make_cache(owner, allocate)
            self.owners.write(owner, cache.integers(cache.memory), range(len(self.owners.ids)))
            registered = self.owners.register(lane, owner, cache, **settings)
            offers.append(endpoint.offer(owner.key, registered, self.owners.ids, once=True, timeout=PATIENCE))
        return offers

    def pull(self, lane, peer, allocate, paths):
        """Returns how many bytes were pulled."""
        caches, pulls, releases = [], [], []
        for reader in self.readers.ranks:
            cache = self.readers.make_cache(reader, allocate)
            expected = cache.memory.to("cpu", copy=True)
            self.readers.write(reader, cache.integers(expected), self.positions)
            caches.append((reader, cache, expected))
            registered = self.readers.register(lane, reader, cache)
            for owner in (source for source, destination in self.routes if destination is reader):
                blocks, layers = (registered, self.positions, self.readers.ids), common(owner.layers, reader.layers)
                pulls.append(peer.pull(owner.key, *blocks, layers=layers, timeout=PATIENCE))
                releases.append(peer.release_lease(owner.key, readers=self.readers_of(owner), timeout=PATIENCE))
        completions = [pull.wait() for pull in pulls]
        assert {completion.path for completion in completions} <= paths
        for reader, cache, expected in caches:
            assert torch.equal(cache.memory.cpu(), expected), f"{reader} differs"
        for release in releases:
            release.wait()
        return sum(completion.nbytes for completion in completions)


def for_each_case(run):
    for seed in SEEDS:
        try:
            run(Case(seed))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}") from error


def hand_over(pair, allocate_source, allocate_destination, paths, **settings):
    def run(case):
        offers = case.offer(pair.lanes[0], pair.endpoints[0], allocate_source, **settings)
        nbytes = case.pull(pair.lanes[1], pair.far, allocate_destination, paths)
        assert sum(offer.wait().nbytes for offer in offers) == nbytes

    for_each_case(run)


@pytest.mark.parametrize("device", DEVICES)
def test_pooled_pulls_equal_plain_indexing(make_pair, device):
    hand_over(make_pair(device), on(device), on(device), {"host-slot", "device-slot"})


def test_direct_pulls_from_host_memory_equal_plain_indexing(pair):
    hand_over(pair, shareable, on("cpu"), {"direct"}, direct=True)


def test_pulls_over_nixl_equal_plain_indexing(make_pair):
    pair = make_pair(address="nixl://127.0.0.1:0", nixl=spinlane.Nixl(token="secret"))
    hand_over(pair, on("cpu"), on("cpu"), {"nixl", "nixl-staged"})


def own_caches(pipe, device):
    with spinlane.Lane(device, worker=True) as lane:
        endpoint = lane.open()
        pipe.send(endpoint.address)
        for seed in SEEDS:
            try:
                offers = Case(seed).offer(lane, endpoint, shareable if device == "cpu" else on(device), direct=True)
            except spinlane.Error as error:
                return pipe.send(error)
            pipe.send(None)
            pipe.send(sum(offer.wait().nbytes for offer in offers))
        # The reader may not have seen its last release succeed yet.
        pipe.poll(PATIENCE)


@pytest.mark.parametrize(
    ("device", "is_expandable"),
    [("cpu", False), *(pytest.param("cuda:0", choice, marks=pytest.mark.gpu) for choice in [False, True])],
)
def test_direct_pulls_from_another_process_equal_plain_indexing(start, monkeypatch, device, is_expandable):
    # This process takes its allocator's settings before they are changed for the owner.
    torch.zeros(1, device=device)
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{is_expandable}")
    pipe, owners_end = multiprocessing.Pipe()
    start("spawn", own_caches, owners_end, device)
    owners_end.close()

    def run(case):
        if (refusal := pipe.recv()) is not None:
            assert is_expandable and case.seed == SEEDS.start and refusal.kind == "PathUnavailable", refusal
            pytest.skip(f"this torch's expandable segments cannot be exported: {refusal}")
        assert case.pull(lane, peer, on(device), {"direct"}) == pipe.recv()

    with spinlane.Lane(device) as lane:
        peer = lane.open().connect(pipe.recv(), timeout=PATIENCE).wait()
        for_each_case(run)


def vllm_cache(order, seed, dtype=torch.bfloat16, device="cpu", padding=0):
    cache = Cache(order, {"L": 2, "K": 1, "B": 5, "H": 4, "N": 8, "C": 16}, dtype, seed, on(device), padding)
    return cache, [layer[0] for layer in cache.layers()]


def check_copy(lane, source, destination, **settings):
    (source, source_layers), (destination, destination_layers) = source, destination
    expected = destination.memory.clone()
    destination.integers(expected)[:, :, [1, 2]] = source.integers(source.memory)[:, :, [4, 0]]
    caches = lane.register(source_layers, **settings), lane.register(destination_layers, **settings)
    lane.copy_blocks(*caches, [4, 0], [1, 2]).wait()
    assert torch.equal(destination.memory, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_blocks_are_copied_between_any_two_of_vllms_layouts(device):
    lane = spinlane.Lane(device)
    for one, other in itertools.product(TOGETHER, repeat=2):
        check_copy(lane, vllm_cache(one, 1, device=device), vllm_cache(other, 2, device=device, padding=8), dims="BHNC")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("order", TOGETHER)
def test_each_of_vllms_layouts_is_taken_without_dims(order, dtype):
    check_copy(spinlane.Lane(), vllm_cache(order, 1, dtype), vllm_cache(order, 2, dtype, padding=8))


def transfers(make_pair, way):
    """A function that moves block 3 of one list of layers to block 1 of another."""
    pair = make_pair(
        **{"address": "nixl://127.0.0.1:0", "nixl": spinlane.Nixl(token="secret")} if way == "nixl" else {}
    )

    def transfer(source, destination, source_settings=(), destination_settings=(), **options):
        source = pair.lanes[0].register(source, direct=way == "direct", **dict(source_settings))
        destination = pair.lanes[1].register(destination, **dict(destination_settings))
        if way == "copy":
            return pair.lanes[1].copy_blocks(source, destination, [3], [1], **options).wait()
        key = os.urandom(8)
        pair.endpoints[0].offer(key, source, [3], timeout=PATIENCE)
        return pair.far.pull(key, destination, [0], [1], timeout=PATIENCE, **options).wait()

    return transfer


WAYS = ["copy", "pooled", "direct", "nixl"]


def blocks_of(*shape, dtype=torch.bfloat16, seed=None):
    memory = shareable(5 * math.prod(shape) * dtype.itemsize)
    if seed is not None:
        memory.copy_(random_bytes(len(memory), seed=seed))
    return memory.view(dtype).view(5, *shape)


@pytest.mark.parametrize("way", WAYS)
def test_a_mismatch_says_what_differed(make_pair, way):
    transfer, source, named = transfers(make_pair, way), blocks_of(16, 4, 8, seed=1), {"dims": "BNHC"}
    square = blocks_of(4, 4, 8, seed=1)
    for ours, theirs, settings, words in [
        (source, blocks_of(16, 4, 8, dtype=torch.float16), ({}, {}), "dtype.* bfloat16 .* float16 "),
        (source, blocks_of(16, 4, 8, dtype=torch.float16), (named, named), "dtype.* bfloat16 .* float16 "),
        (source, blocks_of(32, 4, 8, dtype=torch.float8_e4m3fn), ({}, {}), "dtype.* float8_e4m3fn "),
        (source, blocks_of(4, 16, 8), ({}, {}), r"order.*\[16, 4, 8\].*\[4, 16, 8\]"),
        (source, blocks_of(4, 16, 8).transpose(1, 2), ({}, {}), r"order.*\[16, 4, 8\].*\[4, 16, 8\]"),
        (source, blocks_of(4, 16, 8), (named, {}), r"order.*by token.*\[4, 16, 8\]"),
        (square, blocks_of(4, 4, 8).transpose(1, 2), ({}, {}), r"order.*dimensions \[1, 0, 2\]"),
        (source, blocks_of(16, 2, 8), ({}, {}), "1024 bytes in the source and 512"),
        (source, blocks_of(16, 4, 4), (named, named), "16 bytes for each head and token in the source, and 8"),
        (source, blocks_of(16, 4, 8), (named, {**named, "first_head": 4}), r"heads 0\.\.4.*heads 4\.\.8"),
        (source, blocks_of(2, 16, 4, 8), (named, {"dims": "BKNHC"}), "1 parts.* in 2 "),
        (source, blocks_of(16, 4, 8), ({}, {"layer_numbers": [7]}), "layers"),
        (source, blocks_of(16, 4, 8), ({"fingerprint": 10}, {"fingerprint": 11}), "fingerprint"),
    ]:
        with fails("Mismatch", words):
            transfer([ours], [theirs], *settings)
        assert not theirs.view(torch.uint8).any()


@pytest.mark.parametrize("way", WAYS)
def test_caches_that_are_seen_differently_but_lie_alike_still_match(make_pair, way):
    transfer, source = transfers(make_pair, way), blocks_of(2, 3, 16, 4, 8, seed=1)
    for see in [
        lambda blocks: blocks,
        lambda blocks: blocks.flatten(1),
        lambda blocks: blocks.flatten(1, 2),
        lambda blocks: blocks.flatten(1, 3),
        lambda blocks: blocks.flatten(3),
        lambda blocks: blocks.flatten(4).unsqueeze(1),
        lambda blocks: blocks.view(torch.uint8).view(5, 3, -1),
        lambda blocks: blocks.view(torch.int8),
        lambda blocks: blocks.view(torch.uint16).numpy(),
        lambda blocks: blocks.view(torch.uint16).numpy().view("V4"),
    ]:
        destination = blocks_of(2, 3, 16, 4, 8)
        transfer([source], [see(destination)])
        assert torch.equal(destination[1].view(torch.uint8), source[3].view(torch.uint8))

    source, half = blocks_of(16, 4, 8, seed=1), blocks_of(16, 2, 8)
    transfer([source], [half], slice=spinlane.Slice(rows=16, row_bytes=32, source_offset=32, source_pitch=64))
    assert torch.equal(half[1].view(torch.uint8), source[3, :, 2:].view(torch.uint8))
