"""The drop-in relays, made and used through the real sglang-omni."""

import asyncio
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import msgpack
import pytest
import torch
from helpers import PATIENCE, eventually, fails, keep_stream_busy, random_bytes
from sglang_omni.relay.base import RELAY_REGISTRY, Relay, create_relay

import spinlane.omni
from spinlane.omni import _pools, _relays

KINDS = [
    ("shm", "cpu"),
    ("nixl", "cpu"),
    pytest.param("nixl", "cuda:0", marks=pytest.mark.gpu),
    pytest.param("cuda_ipc", "cuda:0", marks=pytest.mark.gpu),
]
every_kind = pytest.mark.parametrize(("kind", "device"), KINDS)
SIZES = [0, 128, 4096, 3 << 20]
MIB = 1 << 20


def make(kind, device="cpu", slot_size_mb=4):
    spinlane.omni.install(cuda_ipc=True, force_nixl=True)
    return create_relay(kind, engine_id="not unique", slot_size_mb=slot_size_mb, credits=2, device=device)


def over_the_wire(put):
    assert type(put.metadata) is dict and type(put.metadata["transfer_info"]["size"]) is int
    return msgpack.unpackb(msgpack.packb(put.metadata))


def credit(relay):
    return relay._outbox().info()["credit_bytes"]


def pool_bytes(relay):
    return relay._outbox().info()["pool_bytes"]


async def read(relay, metadata):
    out = torch.zeros(metadata["transfer_info"]["size"], dtype=torch.uint8, device=relay.device)
    await (await relay.get_async(metadata, out, request_id="r")).wait_for_completion()
    return out


async def deliver(receiver, put):
    """Does what the pipeline does with a message that it has published."""
    out = await read(receiver, over_the_wire(put))
    put.mark_receiver_done()
    await put.wait_for_completion()
    return out


async def connect(receiver, sender):
    """A reader may start just before its owner has finished the handshake. Until then the owner gets no memory back."""
    put = await sender.put_async(torch.ones(1, dtype=torch.uint8, device=sender.device))
    await read(receiver, over_the_wire(put))
    await put.wait_for_completion()


async def waits(task):
    return not (await asyncio.wait([task], timeout=0.15))[0]


def run(main):
    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_cuda_ipc_is_replaced_only_on_request():
    RELAY_REGISTRY.pop("cuda_ipc", None)
    spinlane.omni.install()
    import sglang_omni.relay.shm  # noqa: F401

    assert "cuda_ipc" not in RELAY_REGISTRY
    relay = create_relay("shm", engine_id="a", device="cpu", slot_size_mb=512, credits=2, unknown=1)
    assert isinstance(relay, Relay) and type(relay).__module__.startswith("spinlane") and relay.device == "cpu"


def receive(kind, device, pipe):
    async def main():
        relay = make(kind, device)
        for seed, metadata in reversed(list(enumerate(pipe.recv()))):
            out = torch.zeros(metadata["transfer_info"]["size"], dtype=torch.uint8, device=device)
            await (await relay.get_async(metadata=metadata, dest_tensor=out, request_id="r")).wait_for_completion()
            relay.cleanup("r")
            assert torch.equal(out.cpu(), random_bytes(len(out), seed=seed))
        pipe.send("read")
        pipe.recv()

    asyncio.run(main())


@every_kind
def test_many_puts_are_made_before_any_is_published(start, kind, device):
    ours, theirs = multiprocessing.Pipe()
    start("spawn", receive, kind, device, theirs)
    theirs.close()

    async def main():
        relay, puts = make(kind, device), []
        for seed, size in enumerate(SIZES + SIZES[:3] * 5):
            source = random_bytes(size, seed=seed, device=device)
            puts.append(await relay.put_async(source, request_id="r", receiver_id="next"))
            source.zero_()
            relay.cleanup("r")
        ours.send([over_the_wire(put) for put in puts])
        # The event loop is blocked meanwhile, as a busy stage's is.
        assert ours.recv() == "read"
        # Older pipelines never acknowledge.
        for put in puts[::2]:
            put.mark_receiver_done()
        for put in puts:
            await put.wait_for_completion()
        eventually(lambda: credit(relay) == 0)
        relay.close()

    asyncio.run(main())


@every_kind
def test_every_ending_gives_the_credit_back(kind, device):
    async def main():
        relay, source = make(kind, device), random_bytes(5 << 20, device=device)
        put = await relay.put_async(source)
        with pytest.raises(TimeoutError):
            await put.wait_for_completion(timeout=0.01)
        with fails("Stale"):
            await (await make(kind, device).get_async(put.metadata, source.clone())).wait_for_completion()

        put = await relay.put_async(source)
        put.mark_receiver_failed(KeyError("gone"))
        with pytest.raises(KeyError):
            await put.wait_for_completion()

        put = await relay.put_async(source)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(relay.put_async(source), 0.01)
        waiting = asyncio.ensure_future(relay.put_async(source))
        put.mark_receiver_done()
        await put.wait_for_completion()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for((await waiting).wait_for_completion(), 0.01)
        eventually(lambda: credit(relay) == 0)
        with fails("TooLarge", "pool_bytes"):
            await relay.put_async(torch.cat([source, source]))

    asyncio.run(main())


@every_kind
def test_any_layout_crosses_and_a_short_destination_is_refused(kind, device):
    async def main():
        sender, receiver = make(kind, device), make(kind, device)
        source = torch.arange(12.0, device=device).reshape(3, 4).T
        put, out = await sender.put_async(source), torch.zeros(3, 4, device=device).T
        with fails("TooSmall"):
            await receiver.get_async(put.metadata, torch.zeros(47, dtype=torch.uint8, device=device))
        with fails("Incompatible", "install"):
            await receiver.get_async({"transfer_info": {"size": 48}}, out)
        await (await receiver.get_async(put.metadata, out)).wait_for_completion()
        assert torch.equal(out, source)

    asyncio.run(main())


@pytest.mark.gpu
def test_a_put_follows_its_stream_and_a_large_one_stays_on_the_gpu():
    async def main():
        sender, receiver = make("cuda_ipc", "cuda:0", 512), make("cuda_ipc", "cuda:0")
        for size in [4096, 300 << 20]:
            source, out = torch.zeros(2, size, dtype=torch.uint8, device="cuda")
            keep_stream_busy()
            put = await sender.put_async(source.fill_(7))
            source.zero_()
            await (await receiver.get_async(put.metadata, out)).wait_for_completion()
            assert bool((out == 7).all())
        assert 'path="device-slot"' in receiver._lane.metrics()

    asyncio.run(main())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_kv_pages_cross_between_pools(device):
    from sglang_omni.comm.kv_transfer import KVBufferRegion, KVPool

    def pool(name, seed, layout="layout"):
        tensors = [random_bytes(50, size, seed=seed + size, device=device).view(torch.float16) for size in (8, 2048)]
        regions = [KVBufferRegion(f"b{index}", tensor, tensor[0].nbytes) for index, tensor in enumerate(tensors)]
        return KVPool(name, layout, 1, tuple(regions))

    async def transfer(source, destination):
        sender.register_kv_pool(source)
        receiver.register_kv_pool(destination)
        reference = msgpack.unpackb(msgpack.packb(receiver.prepare_kv_destination("to")))
        put = await sender.put_kv_pages(
            source_pool_id="from", source_page_indices=(49, 3, 4), destination_ref=reference
        )
        assert put.metadata["transfer_info"]["size"] == 3 * 2056
        pages = {"source_page_indices": (49, 3, 4), "destination_page_indices": (0, 20, 7)}
        get = await receiver.get_kv_pages(over_the_wire(put), destination_pool_id="to", request_id="r", **pages)
        await get.wait_for_completion(timeout=PATIENCE)
        await put.wait_for_completion(timeout=PATIENCE)

    sender, receiver = make("cuda_ipc", device), make("cuda_ipc", device)

    async def main():
        source = pool("from", 1)
        for destination in [pool("to", 2), pool("to", 3)]:
            expected = [buffer.tensor.view(torch.uint8).clone() for buffer in destination.buffers]
            await transfer(source, destination)
            for there, here, wanted in zip(source.buffers, destination.buffers, expected, strict=True):
                wanted[[0, 20, 7]] = there.tensor.view(torch.uint8)[[49, 3, 4]]
                assert torch.equal(here.tensor.view(torch.uint8), wanted)
        with fails("Mismatch"):
            await transfer(source, pool("to", 2, "another layout"))

    asyncio.run(main())


@every_kind
def test_a_backlog_stays_in_the_sender_and_keeps_its_order(kind, device):
    async def main():
        sender, receiver = make(kind, device), make(kind, device)
        sources = [random_bytes(100, seed=seed, device=device) for seed in range(8)]
        puts = [asyncio.create_task(sender.put_async(x, f"r{i}", receiver_id="slow")) for i, x in enumerate(sources)]
        await asyncio.gather(*puts[:2])
        assert await waits(puts[2])
        for index, source in enumerate(sources):
            put = await puts[index]
            assert not any(later.done() for later in puts[index + 2 :])
            assert torch.equal(await deliver(receiver, put), source)

    run(main)


@pytest.mark.parametrize("receiver_id", ["next", None])
@every_kind
def test_a_chunks_tensors_never_wait_for_each_other(kind, device, receiver_id):
    async def main():
        sender, receiver = make(kind, device), make(kind, device)
        sources = [random_bytes(size, seed=size, device=device) for size in [5 * MIB, 5 * MIB + 1, 0, 8, 9]]
        chunk = "request:stream:a:b:0:0"
        names = [chunk] + [f"{chunk}:meta:{index}" for index in range(4)]
        puts = [
            await sender.put_async(x, name, receiver_id=receiver_id) for x, name in zip(sources, names, strict=True)
        ]
        for put, source in reversed(list(zip(puts, sources, strict=True))):
            assert torch.equal(await deliver(receiver, put), source)

    run(main)


def test_a_chunk_keeps_one_credit_until_its_last_tensor_is_read():
    async def main():
        sender, receiver = make("shm"), make("shm")

        def put(name):
            return asyncio.create_task(sender.put_async(random_bytes(8), name, receiver_id="next"))

        first, further, _ = await put("a"), await put("a:meta:0"), await put("b")
        waiting = [put("c"), put("d"), put("c:meta:0")]
        await deliver(receiver, first)
        assert await waits(waiting[0])
        await deliver(receiver, further)
        await asyncio.gather(waiting[0], waiting[2])
        assert not waiting[1].done()

    run(main)


def test_puts_that_name_no_receiver_wait_only_when_the_relay_is_full(monkeypatch):
    for module in (_pools, _relays):
        monkeypatch.setattr(module, "MAX_OPERATIONS", 64)

    async def main():
        sender, receiver = make("shm"), make("shm")
        puts = [await sender.put_async(random_bytes(index % 2 * 100, seed=index), f"r{index}") for index in range(64)]
        last = asyncio.create_task(sender.put_async(random_bytes(0)))
        assert await waits(last)
        for index, put in enumerate(puts):
            assert torch.equal(await deliver(receiver, put), random_bytes(index % 2 * 100, seed=index))
        await deliver(receiver, await last)

    run(main)


@every_kind
def test_every_ending_lets_the_next_message_out(kind, device):
    async def read_but_never_awaited(put):
        await read(receiver, put.metadata)

    async def acknowledged_unread(put):
        put.mark_receiver_done()

    async def refused(put):
        put.mark_receiver_failed(KeyError("gone"))

    async def timed_out(put):
        with fails("TimedOut", "'r[0-9]+' to 'next'"):
            await put.wait_for_completion(timeout=0)

    async def cancelled(put):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(put.wait_for_completion(), 0.001)

    sender, receiver = make(kind, device), make(kind, device)

    async def main():
        await connect(receiver, sender)
        source = random_bytes(3 * MIB, device=device)
        stuck, put = [await sender.put_async(source, name, receiver_id="next") for name in ["stuck", "r0"]]
        for index, end in enumerate([read_but_never_awaited, acknowledged_unread, refused, timed_out, cancelled] * 6):
            waiting = asyncio.create_task(sender.put_async(source, f"r{index + 1}", receiver_id="next"))
            await asyncio.sleep(0)
            assert not waiting.done()
            await end(put)
            put = await waiting
        for last in [stuck, put]:
            assert torch.equal(await deliver(receiver, last), source)
        eventually(lambda: credit(sender) == 0)
        assert pool_bytes(sender) <= 20 * MIB

    run(main)


def test_a_chunk_that_cannot_be_completed_keeps_no_credit_and_says_why():
    async def main():
        sender, huge = make("shm"), torch.zeros(1, dtype=torch.uint8).expand(1 << 40)
        # It takes no memory, since the relay finds no room before anything reads it.
        huge.contiguous = lambda: huge
        for name in "abc":
            assert (await sender.put_async(random_bytes(8), name, receiver_id="next")).metadata
            with pytest.raises(spinlane.Error, match=f"{1 << 40} bytes: .*pool_bytes"):
                await sender.put_async(huge, f"{name}:meta:0", receiver_id="next")

    run(main)


def test_closing_fails_the_puts_that_wait():
    async def main():
        relay = make("shm")
        puts = [asyncio.create_task(relay.put_async(random_bytes(8), f"r{i}", receiver_id="next")) for i in range(6)]
        puts.append(asyncio.create_task(relay.put_async(random_bytes(5 * MIB), "growing", receiver_id="other")))
        await asyncio.sleep(0)
        relay.close()
        for put in puts[2:]:
            with fails("Closed"):
                await put

    run(main)


def consume(kind, pipe):
    async def main():
        relay = make(kind)
        while True:
            await read(relay, pipe.recv())
            pipe.send("read")

    asyncio.run(main())


@pytest.mark.parametrize("kind", ["shm", "nixl"])
def test_a_stopped_or_dead_receiver_holds_up_no_other(start, kind):
    ours, theirs = multiprocessing.Pipe()
    consumer = start("spawn", consume, kind, theirs)
    theirs.close()
    sender, healthy, source = make(kind), make(kind), random_bytes(4 * MIB)

    async def others_flow():
        for index in range(5):
            put = await sender.put_async(source, f"r{index}", receiver_id="healthy")
            assert torch.equal(await deliver(healthy, put), source)

    async def main():
        ours.send(over_the_wire(await sender.put_async(source, "first", receiver_id="failing")))
        assert ours.recv() == "read"
        os.kill(consumer.pid, signal.SIGSTOP)
        # Between them they hold all of `slot_size_mb` times `credits`.
        held = [await sender.put_async(source, name, receiver_id="failing") for name in "ab"]
        ours.send(over_the_wire(held[0]))
        waiting = asyncio.create_task(sender.put_async(source, "c", receiver_id="failing"))
        await others_flow()
        consumer.kill()
        await others_flow()
        assert not waiting.done()
        for put in [*held, None]:
            with fails("TimedOut", "'failing'"):
                await (put or await waiting).wait_for_completion(timeout=0)
        eventually(lambda: credit(sender) == 0)

    asyncio.run(asyncio.wait_for(main(), 4 * PATIENCE))


def test_a_few_unread_puts_do_not_each_keep_a_pool():
    async def main():
        receiver, sender = make("shm", "cpu"), make("shm", "cpu", slot_size_mb=32)
        await connect(receiver, sender)
        source, unread = random_bytes(MIB, seed=1, device="cpu"), []
        for _ in range(6):
            unread.append(await sender.put_async(source))
            for _ in range(70):
                await deliver(receiver, await sender.put_async(source))
        assert pool_bytes(sender) <= 68 * MIB
        for put in unread:
            assert torch.equal(await deliver(receiver, put), source)

    run(main)


@every_kind
def test_memory_follows_use_and_any_size_passes(monkeypatch, kind, device):
    monkeypatch.setattr(_pools, "IDLE_TIME", 0.05)

    async def main():
        receiver, sender = make(kind, device), make(kind, device, slot_size_mb=512)
        await connect(receiver, sender)
        for _ in range(100):
            await deliver(receiver, await sender.put_async(torch.ones(100_000, dtype=torch.uint8, device=device)))
        assert pool_bytes(sender) == 4 * MIB

        sender = make(kind, device)
        for size, names in [(4 * MIB + 1, {}), (8 * MIB + 1, {"request_id": "r"}), (17 * MIB, {"receiver_id": "next"})]:
            source = random_bytes(size, seed=size, device=device)
            put = await sender.put_async(source, **names)
            # A pool that holds a message stays, however long that takes.
            await asyncio.sleep(0.15)
            assert torch.equal(await deliver(receiver, put), source)
        while pool_bytes(sender) > 12 * MIB:
            await asyncio.sleep(0.01)
        assert torch.equal(await deliver(receiver, await sender.put_async(source, "again")), source)

    run(main)


def test_the_event_loop_and_other_messages_go_on_while_memory_grows(monkeypatch):
    open_pool, may_open, opened = _relays._open_pool, threading.Event(), []

    def open_slowly(*arguments):
        if threading.current_thread() is not threading.main_thread():
            assert may_open.wait(PATIENCE)
            opened.append(arguments)
        return open_pool(*arguments)

    monkeypatch.setattr(_relays, "_open_pool", open_slowly)

    async def main():
        sender, receiver, source = make("shm"), make("shm"), random_bytes(5 * MIB)
        impatient, large = [asyncio.create_task(sender.put_async(source, name, receiver_id="a")) for name in "xy"]
        assert await waits(large)
        await deliver(receiver, await sender.put_async(random_bytes(8), "small", receiver_id="b"))
        impatient.cancel()
        assert await waits(large)
        may_open.set()
        assert torch.equal(await deliver(receiver, await large), source) and len(opened) == 1

    run(main)


async def cancel_after(turns, work):
    """Gives the work's result, or None if cancelling it after so many turns of the event loop came first."""
    task = asyncio.ensure_future(work)
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()


@pytest.mark.parametrize(("kind", "device"), [KINDS[0], KINDS[-1]])
def test_cancelled_tasks_lose_no_message_and_keep_no_credit(kind, device):
    async def main():
        sender, receiver, choose = make(kind, device), make(kind, device), random.Random(1).choice
        sources, arrivals = [random_bytes(size, device=device) for size in [8, 100_000, MIB, 5 * MIB]], 0
        for index in range(150):
            source, turns = choose(sources), choose([0, 1, 2, 3, 5, 20])
            await cancel_after(turns, sender.put_async(source, f"dropped{index}", receiver_id="next"))
            put = await sender.put_async(source, f"r{index}", receiver_id="next")
            try:
                out = await cancel_after(turns, read(receiver, put.metadata))
                out = await read(receiver, put.metadata) if out is None else out
            except spinlane.Error:
                # A read that is cancelled midway fails both sides.
                with pytest.raises(spinlane.Error):
                    await put.wait_for_completion(timeout=0.01)
            else:
                await put.wait_for_completion()
                assert torch.equal(out, source)
                arrivals += 1
        assert arrivals >= 10
        eventually(lambda: credit(sender) == 0)

    run(main)


@pytest.mark.parametrize("is_same_handle", [False, True])
def test_a_message_that_arrives_as_its_reader_is_cancelled_is_read_once(is_same_handle):
    async def main():
        sender, receiver, source = make("shm"), make("shm"), random_bytes(4, MIB)
        # Until the receiver is connected, its get cannot end within one turn of the event loop.
        while True:
            put, out = await sender.put_async(source), torch.zeros(MIB, 4, dtype=torch.uint8).T
            get = await receiver.get_async(put.metadata, out)
            task = asyncio.create_task(get.wait_for_completion())
            await asyncio.sleep(0)
            eventually(get._operation._ends_soon)
            if task.cancel():
                break
            receiver = make("shm")
        with pytest.raises(asyncio.CancelledError):
            await task
        await put.wait_for_completion()
        if not is_same_handle:
            get = await receiver.get_async(put.metadata, out.zero_())
        await get.wait_for_completion()
        assert torch.equal(out, source)
        with fails("Stale", "'r' from 'not unique'"):
            await read(receiver, put.metadata)

    run(main)


def test_a_failed_pull_leaves_the_pages_for_another():
    from sglang_omni.comm.kv_transfer import KVBufferRegion, KVPool

    async def main():
        sender, receiver = make("cuda_ipc"), make("cuda_ipc")
        source, out = random_bytes(4, 64), torch.zeros(4, 64, dtype=torch.uint8)
        sender.register_kv_pool(KVPool("from", "layout", 1, (KVBufferRegion("b", source, 64),)))
        for name, layout in [("wrong", "another layout"), ("right", "layout")]:
            receiver.register_kv_pool(KVPool(name, layout, 1, (KVBufferRegion("b", out, 64),)))
        reference = receiver.prepare_kv_destination("right")
        put = await sender.put_kv_pages(source_pool_id="from", source_page_indices=[2], destination_ref=reference)

        async def pull(name):
            pages = {"source_page_indices": [2], "destination_page_indices": [0]}
            get = await receiver.get_kv_pages(put.metadata, destination_pool_id=name, request_id="r", **pages)
            await get.wait_for_completion()

        sent = asyncio.create_task(put.wait_for_completion())
        with fails("Mismatch"):
            await pull("wrong")
        assert await waits(sent)
        await pull("right")
        await sent
        assert torch.equal(out[0], source[2])

    run(main)


def test_the_start_up_hook_waits_for_sglang_omnis_own_import(tmp_path):
    manual = (Path(__file__).parent.parent / "docs/sglang-omni.md").read_text()
    (tmp_path / "hook.pth").write_text(re.search("^echo '(import .*SPINLANE_OMNI.*)'", manual, re.MULTILINE)[1])
    code = """
import site, sys
site.addsitedir(sys.argv[1])
assert "spinlane.omni" in sys.modules and "sglang_omni" not in sys.modules
import sglang_omni
assert not {"torch", "numpy"} & set(sys.modules)

from sglang_omni.relay.base import RELAY_REGISTRY
def replaced():
    return {name for name, relay in RELAY_REGISTRY.items() if relay.__module__.startswith("spinlane")}
assert replaced() == {"shm", "nixl"}
import sglang_omni.relay.shm as built_in
assert replaced() == {"shm", "nixl"} and type(built_in.__loader__) is type(sglang_omni.__loader__)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, env={**os.environ, "SPINLANE_OMNI": "1"})
