"""One side of a conversation between two releases: peer.py DESCRIPTOR ROLE ARGUMENT...

It runs with either package on its path, so it may use only the released API, but where `IS_CURRENT` is set.
DESCRIPTOR is a socket to the other side, which carries addresses, tickets and "done". Each side checks what it reads
against the same seeded bytes.
"""

import math
import os
import random
import sys
from multiprocessing.connection import Connection

import spinlane

IS_CURRENT = os.environ["SPINLANE_TEST_VERSION"] == "current"
PATIENCE = 30
POOL_BYTES = 1 << 20
# The first release does not trim it.
TOKEN = "a token for both releases\n"
# More than a link's ring holds, so that its cursors wrap.
BURST = 600
LAYERS, BLOCKS = 3, 8
# Heads, tokens and a head's size. All blocks together are larger than a peer's quota of the pool.
BLOCK_SHAPE = (4, 16, 128)
BLOCK_BYTES = 2 * math.prod(BLOCK_SHAPE)
LEASES_AT_ONCE = 12
SHORT_LEASE_SECONDS = 1
NEW_CACHES = {"direct": {"direct": True}, "described": {"dims": "BHNC"}, "both": {"direct": True, "dims": "BHNC"}}
MODEL = {
    "embedding": ((300, 1000), "bfloat16"),
    "layers.0.weight é": ((64, 33), "float32"),
    "scales": ((7,), "float8_e4m3fn"),
    "mask": ((3, 1, 2), "uint8"),
    "step": ((), "int64"),
    "empty": ((0, 3), "float16"),
}


def seeded(name, nbytes):
    return random.Random(f"{name} {nbytes}").randbytes(nbytes)


def tensor(name, shape, dtype="uint8"):
    made = spinlane.zeros(shape, dtype)
    if made.nbytes:
        made.view(made.nbytes).memoryview()[:] = seeded(name, made.nbytes)
    return made


def if_current(**settings):
    """Settings that the released package lacks."""
    return settings if IS_CURRENT else {}


def rotated(steps):
    return [(block + steps) % BLOCKS for block in range(BLOCKS)]


def check_blocks(layers, pairs):
    """Each pair is a block of the owner's and the reader's block that holds it. The others must be untouched."""
    for number, layer in enumerate(layers):
        source, expected, size = seeded(number, layer.nbytes), bytearray(layer.nbytes), layer.nbytes // BLOCKS
        for theirs, ours in pairs:
            expected[ours * size : (ours + 1) * size] = source[theirs * size : (theirs + 1) * size]
        assert bytes(layer) == expected


def finish(operation, path=None):
    completion = operation.wait()
    assert path is None or completion.path == path, f"the path was {completion.path}, not {path}"
    return completion


def fails(kind, operation):
    try:
        operation.wait()
    except spinlane.Error as error:
        assert error.kind == kind, f"{error.kind}, not {kind}: {error}"
    else:
        raise AssertionError(f"success, not {kind}")


class Relay:
    """Each form has a method for the owner of the bytes, and one for their reader."""

    def __init__(self, transport, listens):
        self.is_nixl = transport == "nixl"
        self.pooled = "nixl-staged" if self.is_nixl else "host-slot"
        self.settings = {"pool_bytes": POOL_BYTES}
        if transport != "shm":
            self.settings["nixl"] = spinlane.Nixl(token=TOKEN)
        self.lane = spinlane.Lane(worker=True)
        self.endpoint = self.lane.open(None if transport == "shm" else f"{transport}://127.0.0.1:0", **self.settings)
        if listens:
            other.send(self.endpoint.address)
            self.peer = self.endpoint.accept(timeout=PATIENCE).wait()
        else:
            self.peer = self.endpoint.connect(other.recv(), timeout=PATIENCE).wait()

    def messages(self):
        """The shape, dtype and path of each: inline up to its limit, pooled, and longer than the pool."""
        yield from [((0,), "uint8", "inline"), ((4, 12), "float32", "inline"), ((193,), "uint8", self.pooled)]
        yield from [((16, 4096), "bfloat16", self.pooled), ((3 * POOL_BYTES + 5,), "int8", self.pooled)]
        yield from (((number % 400,), "uint8", None) for number in range(BURST))

    def own_channel(self):
        sends = [
            (self.peer.send(tensor(tag, shape, dtype), 2**63 + tag, timeout=PATIENCE), path)
            for tag, (shape, dtype, path) in enumerate(self.messages())
        ]
        for send, path in sends:
            finish(send, path)
        fails("Declined", self.peer.send(bytes(5000), timeout=PATIENCE))

    def read_channel(self):
        for tag, (shape, dtype, path) in enumerate(self.messages()):
            got = finish(self.peer.recv(timeout=PATIENCE), path)
            assert (got.tag, got.shape, got.dtype) == (2**63 + tag, shape, dtype)
            assert bytes(got.data) == seeded(tag, got.nbytes)
        finish(self.peer.skip(timeout=PATIENCE))

    def own_tickets(self):
        puts = [self.endpoint.put(seeded("put", nbytes), timeout=PATIENCE) for nbytes in (1, 200_000, 5000, 300)]
        other.send([put.ticket for put in puts])
        assert [finish(put).nbytes for put in puts[:3]] == [1, 200_000, 5000]
        fails("Declined", puts[3])

    def read_tickets(self):
        short, long, for_a_stranger, unwanted = other.recv()
        for ticket, nbytes in (long, 200_000), (short, 1):
            assert bytes(finish(self.endpoint.get(ticket, timeout=PATIENCE), self.pooled).data) == seeded("put", nbytes)
        fails("Stale", self.endpoint.get(long, timeout=PATIENCE))
        finish(self.endpoint.decline(unwanted, timeout=PATIENCE))
        # This endpoint has no connection yet, and makes one from the ticket alone.
        with spinlane.Lane(worker=True) as lane:
            got = finish(lane.open(**self.settings).get(for_a_stranger, timeout=PATIENCE))
            assert bytes(got.data) == seeded("put", 5000)

    def own_in_place(self):
        source, path = tensor("in place", 128 << 10), "nixl" if self.is_nixl else "in-place"
        # Across hosts, what is registered is read where it lies.
        if self.is_nixl:
            self.endpoint.register_memory(source)
        finish(self.peer.send(source, path=None if self.is_nixl else path, timeout=PATIENCE), path)
        put = self.endpoint.put(source, path="in-place", timeout=PATIENCE)
        other.send(put.ticket)
        finish(put, path)

    def read_in_place(self):
        for by_ticket in False, True:
            source, ticket = (self.endpoint, [other.recv()]) if by_ticket else (self.peer, [])
            if self.is_nixl:
                out = spinlane.zeros(128 << 10)
                self.endpoint.register_memory(out)
                finish((source.get if by_ticket else source.recv)(*ticket, out, timeout=PATIENCE), "nixl")
                assert bytes(out) == seeded("in place", 128 << 10)
            else:
                loan = finish(source.borrow(*ticket, timeout=PATIENCE), "in-place").data
                assert bytes(loan) == seeded("in place", 128 << 10)
                finish(self.lane.release(loan, timeout=PATIENCE))

    def caches(self, make_layer):
        """Small pages, which NIXL packs, and registered large ones, which it reads where they lie."""
        for page_bytes in 512, 32 << 10:
            layers = [make_layer(layer, (BLOCKS, page_bytes)) for layer in range(LAYERS)]
            for layer in layers if self.is_nixl and page_bytes > 512 else []:
                self.endpoint.register_memory(layer)
            yield f"pages of {page_bytes}", page_bytes, layers, self.lane.register(layers, fingerprint=7)

    def own_leases(self):
        for key, page_bytes, _, cache in self.caches(tensor):
            offer = self.endpoint.offer(key, cache, [6, 1, 4], layers_ready=0, timeout=PATIENCE)
            assert other.recv() == "pulling"
            for layer in range(LAYERS):
                finish(self.endpoint.offer_layers(offer, layer + 1))
            assert finish(offer).nbytes == 2 * LAYERS * page_bytes

    def read_leases(self):
        for key, page_bytes, layers, cache in self.caches(lambda _, shape: spinlane.zeros(shape)):
            pull = self.peer.pull(key, cache, [2, 0], [3, 5], timeout=PATIENCE)
            other.send("pulling")
            finish(pull, "nixl" if self.is_nixl and page_bytes > 512 else self.pooled)
            check_blocks(layers, [(4, 3), (6, 5)])
            finish(self.peer.renew(key, PATIENCE, timeout=PATIENCE))
            finish(self.peer.release_lease(key, timeout=PATIENCE))

    def attention_cache(self, is_owner, **settings):
        shape = (BLOCKS, *BLOCK_SHAPE)
        make = tensor if is_owner else lambda _, shape, dtype: spinlane.zeros(shape, dtype)
        layers = [make(layer, shape, "bfloat16") for layer in range(LAYERS)]
        return layers, self.lane.register(layers, **if_current(**settings))

    def own_many_leases(self):
        """The pulls wait for their offers, which come in another order."""
        _, cache = self.attention_cache(is_owner=True)
        assert other.recv() == "pulling"
        offers = [
            self.endpoint.offer(f"lease {number}", cache, rotated(number), timeout=PATIENCE, **if_current(once=True))
            for number in random.Random(1).sample(range(LEASES_AT_ONCE), LEASES_AT_ONCE)
        ]
        for offer in offers:
            assert finish(offer).nbytes == LAYERS * BLOCKS * BLOCK_BYTES

    def read_many_leases(self):
        """Each has two pulls and its release in flight, all at once."""
        caches = [self.attention_cache(is_owner=False) for _ in range(LEASES_AT_ONCE)]
        pulls, releases = [], []
        for number, (_, cache) in enumerate(caches):
            for part in range(3), range(3, BLOCKS):
                pulls.append(self.peer.pull(f"lease {number}", cache, part, part, timeout=PATIENCE))
            releases.append(self.peer.release_lease(f"lease {number}", timeout=PATIENCE))
        other.send("pulling")
        for pull in pulls:
            finish(pull, self.pooled)
        for release in releases:
            finish(release)
        for number, (layers, _) in enumerate(caches):
            check_blocks(layers, list(zip(rotated(number), range(BLOCKS), strict=True)))

    def own_new_caches(self):
        """A released reader takes a direct cache through the pool, and a described one as plain bytes."""
        for key, settings in NEW_CACHES.items():
            _, cache = self.attention_cache(is_owner=True, **settings)
            finish(self.endpoint.offer(key, cache, [7, 2, 5], timeout=PATIENCE))

    def read_new_caches(self):
        for key, settings in NEW_CACHES.items():
            layers, cache = self.attention_cache(is_owner=False, **settings)
            if IS_CURRENT:
                fails("PathUnavailable", self.peer.pull(key, cache, [0], [0], path="direct", timeout=PATIENCE))
            finish(self.peer.pull(key, cache, [2, 0], [1, 6], timeout=PATIENCE), self.pooled)
            check_blocks(layers, [(5, 1), (7, 6)])
            finish(self.peer.release_lease(key, timeout=PATIENCE))

    def own_renewal(self):
        _, cache = self.attention_cache(is_owner=True)
        assert other.recv() == "renewing"
        renewed, lapsed = (
            self.endpoint.offer(key, cache, [3], timeout=SHORT_LEASE_SECONDS) for key in ("renewed", "lapsed")
        )
        fails("TimedOut", lapsed)
        other.send("lapsed")
        finish(renewed)

    def read_renewal(self):
        """The renewal waits for its offer, which then outlasts a later one of the same length."""
        layers, cache = self.attention_cache(is_owner=False)
        renewal = self.peer.renew("renewed", PATIENCE, timeout=PATIENCE)
        other.send("renewing")
        finish(renewal)
        assert other.recv() == "lapsed"
        fails("Stale", self.peer.pull("lapsed", cache, [0], [0], timeout=PATIENCE))
        finish(self.peer.pull("renewed", cache, [0], [4], timeout=PATIENCE), self.pooled)
        check_blocks(layers, [(3, 4)])
        finish(self.peer.release_lease("renewed", timeout=PATIENCE))


def meet():
    other.send("done")
    assert other.recv() == "done"


def relay(transport, side):
    talk = Relay(transport, listens=side == "listener")
    for form in "channel", "tickets", "in_place", "leases", "many_leases", "new_caches", "renewal":
        for half in ("own", "read") if side == "listener" else ("read", "own"):
            getattr(talk, f"{half}_{form}")()
            meet()
    other.send(os.getpid())
    assert f'spinlane_submitted_total{{pid="{other.recv()}"' in spinlane.metrics()
    meet()
    talk.lane.close()


def rpc_server(url):
    with spinlane.RpcServer(url, "releases", max_request_bytes=1 << 20, max_reply_bytes=1 << 20) as server:
        other.send(server.url)
        while (request := server.next(timeout=PATIENCE)).op == 1:
            request.answer(request.payload[::-1], status=request.generation)
        request.answer(status=-7)
        meet()


def rpc_client():
    with spinlane.Lane(worker=True) as lane:
        client = lane.rpc_client(other.recv(), "releases", max_request_bytes=1 << 20, max_reply_bytes=1 << 20)
        finish(client.connect(timeout=PATIENCE))
        for generation, nbytes in enumerate([0, 5, 4096, 1 << 20] * 10):
            request = seeded(generation, nbytes)
            got = finish(client.call(1, [request[:3], request[3:]], generation=generation, timeout=PATIENCE))
            assert (got.tag, got.reply_status, bytes(got.data)) == (generation, generation, request[::-1])
        fails("Remote", client.call(2, b"", timeout=PATIENCE))
        meet()


def store_writer(path):
    with spinlane.Store(path, "write", timeout=PATIENCE) as store:
        store.load({name: tensor(name, *kind) for name, kind in MODEL.items()}, {"format": "pt"})
        store.commit()
    other.send("committed")


def store_reader(path):
    assert other.recv() == "committed"
    with spinlane.Store(path, timeout=PATIENCE) as store:
        tensors = store.tensors()
        assert [(name, (mapped.shape, mapped.dtype)) for name, mapped in tensors.items()] == list(MODEL.items())
        assert store.metadata() == {"format": "pt"}
        store.sleep()
        store.wake(timeout=PATIENCE)
        for name, mapped in tensors.items():
            assert bytes(mapped) == seeded(name, mapped.nbytes), name


def newer_store_writer(path, kind):
    """Shards give the first release's format. Ties and strides do not."""
    import numpy

    with spinlane.Store(path, "write", timeout=PATIENCE) as store:
        for name, described in MODEL.items():
            store.load({name: tensor(name, *described)}, {"format": "pt"})
        square = numpy.ones((2, 2))
        store.load({"shards": {}, "ties": {"one": square, "other": square}, "strides": {"turned": square.T}}[kind])
        store.commit()
    other.send("committed")


def refusing_store_reader(path):
    assert other.recv() == "committed"
    with spinlane.Store(path, timeout=PATIENCE) as store:
        try:
            store.tensors()
        except spinlane.Error as error:
            assert error.kind == "Incompatible" and "version 2" in str(error), error
        else:
            raise AssertionError("the model was not refused")


def replacing_store_reader(path):
    """It wakes on the other release's copy of the model, which takes the same layout, byte for byte."""
    with spinlane.Store(path, "write", timeout=PATIENCE) as store:
        store.load({name: spinlane.zeros(*described) for name, described in MODEL.items()}, {"format": "pt"})
        tensors = store.tensors()
        store.commit()
        other.send("asleep")
        assert other.recv() == "committed"
        store.wake(timeout=PATIENCE)
        assert bytes(tensors["embedding"]) == seeded("embedding", tensors["embedding"].nbytes)


def replacing_store_writer(path):
    assert other.recv() == "asleep"
    store_writer(path)


if __name__ == "__main__":
    assert spinlane.__file__.startswith(os.environ["PYTHONPATH"] + os.sep), spinlane.__file__
    other = Connection(int(sys.argv[1]))
    globals()[sys.argv[2]](*sys.argv[3:])
