"""A message whose send succeeded is returned by exactly one read, whenever a waiter leaves."""

import asyncio
import logging
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DEVICES, PATIENCE, eventually, fails, keep_stream_busy, signal_next_line

import spinlane

SCRIPT = Path(__file__).with_name("cancelling.py")


@pytest.mark.parametrize("seed, version", [(0, "3.10"), (1, "3.12"), (2, "newest")])
def test_every_point_of_every_call_on_other_pythons(seed, version):
    python = Path(os.environ.get("SPINLANE_TEST_PYTHONS", ""), version, "bin", "python")
    if not python.exists():
        pytest.skip(f"needs the {version} Python, which tools/install-other-pythons gets with micromamba")
    subprocess.run([python, SCRIPT, str(seed)], check=True)


def test_every_point_of_every_call_over_nixl():
    subprocess.run([sys.executable, SCRIPT, "3", "--nixl"], check=True)


async def cancel_too_late(operation, make_it_end):
    task = asyncio.ensure_future(operation)
    await asyncio.sleep(0.01)
    make_it_end()
    eventually(operation._ends_soon)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    return operation


def take_and_cancel(pair, operation, source, **options):
    return asyncio.run(cancel_too_late(operation, lambda: pair.near.send(source, 7, **options)))


def test_a_message_that_came_back_is_as_any_other(pair):
    source = np.arange(1000, dtype="f4").reshape(2, 500)
    take_and_cancel(pair, pair.far.recv(np.zeros(5000, "u1")), source)
    with fails("TooSmall", "4000 bytes needed") as caught:
        pair.far.recv(bytearray(3999)).wait()
    assert caught.value.completion.shape == (2, 500)
    with fails("PathUnavailable"):
        pair.far.recv(path="inline").wait()
    with fails("Mismatch", "float32"):
        pair.far.recv(np.zeros(2000, "f2"), strict=True).wait()
    pair.lanes[0].close()
    received = pair.endpoints[1].recv().wait()
    assert (received.tag, received.peer, received.path) == (7, pair.far, "host-slot")
    assert np.array_equal(np.from_dlpack(received.data), source)


def test_a_cancelled_operation_keeps_its_result_until_another_read_takes_it(pair):
    kept = take_and_cancel(pair, pair.far.recv(), b"first")
    assert bytes(kept.wait().data) == bytes(kept.wait().data) == b"first"
    passed_on = take_and_cancel(pair, pair.far.recv(), b"second")
    assert bytes(pair.far.recv().wait().data) == b"second"
    with fails("Cancelled", "passed on"):
        passed_on.wait()


def test_a_read_that_is_cancelled_too_late_lets_go_of_its_out(pair):
    out = bytearray(5)
    cancelled = take_and_cancel(pair, pair.far.recv(out), b"first")
    cancelled.released().wait()
    out.clear()
    assert bytes(pair.far.recv().wait().data) == b"first"


def test_a_skip_that_is_cancelled_too_late_does_not_stand_in_after_a_receive(pair):
    async def main():
        skip, receive = pair.far.skip(), pair.far.recv(out := bytearray(3))
        await cancel_too_late(skip, lambda: pair.near.send(b"one"))
        await asyncio.gather(receive, pair.near.send(b"two"))
        for word in [b"six", b"ten"]:
            pair.near.send(word)
        await pair.far.skip()
        return bytes(out), bytes((await pair.far.recv()).data)

    assert asyncio.run(asyncio.wait_for(main(), PATIENCE)) == (b"two", b"ten")


def test_a_peer_that_stops_halfway_holds_up_no_message_that_comes_back(pair):
    inbox, long = pair.endpoints[1], b"x" * (8 << 20)
    unpolled_lane = spinlane.Lane()
    stopping = unpolled_lane.open(pool_bytes=1 << 20).connect(inbox.address, timeout=PATIENCE).wait()

    async def main():
        cancelled, halfway = pair.far.recv(bytearray(3)), inbox.recv(out := bytearray(len(long)))
        # The message is longer than the pool, and its lane advances only while somebody waits on it.
        sent = stopping.send(long)
        eventually(lambda: out[0])
        waiting = inbox.recv(small := bytearray(3))
        await cancel_too_late(cancelled, lambda: pair.near.send(b"one"))
        await waiting
        assert small == b"one"
        await asyncio.gather(sent, halfway)
        assert out == long

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
    unpolled_lane.close()


def test_a_skip_behind_a_cancelled_read_discards_one_message(pair):
    async def main():
        cancelled, skip = pair.far.recv(bytearray(3)), pair.far.skip()
        await cancel_too_late(cancelled, lambda: [pair.near.send(word) for word in (b"one", b"two", b"six")])
        await skip
        return [bytes((await pair.far.recv(timeout=PATIENCE)).data) for _ in range(2)]

    assert asyncio.run(main()) in ([b"one", b"six"], [b"two", b"six"])


def test_a_message_that_comes_back_does_not_fail_the_next_one_halfway(pair):
    async def main():
        long, outs = b"x" * (200 << 20), [bytearray(200 << 20) for _ in range(2)]
        cancelled, waiting, sends = pair.far.recv(bytearray(3)), pair.far.recv(outs[0]), []
        await cancel_too_late(cancelled, lambda: sends.extend(pair.near.send(message) for message in (b"one", long)))
        first, second, *_ = await asyncio.gather(waiting, pair.far.recv(outs[1]), *sends)
        assert (first.nbytes, outs[0][:3], second.nbytes) == (3, b"one", len(long)) and outs[1] == long

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_a_read_that_waits_already_gets_the_message_that_comes_back(pair):
    async def main():
        first, second = bytearray(3), bytearray(3)
        cancelled, waiting = pair.far.recv(first), asyncio.ensure_future(pair.far.recv(second))
        await cancel_too_late(cancelled, lambda: pair.near.send(b"one"))
        await asyncio.wait_for(waiting, PATIENCE)
        assert second == b"one"

    asyncio.run(main())


def test_a_read_that_a_cancelled_task_kept_for_later_gives_its_message_back(pair):
    async def ask():
        answer = pair.far.recv()
        await asyncio.sleep(PATIENCE)
        return await answer

    async def main():
        task = asyncio.create_task(ask())
        await asyncio.sleep(0.01)
        sent = pair.near.send(b"answer")
        eventually(lambda: pair.endpoints[1].info() and sent.done())
        task.cancel()
        await asyncio.wait([task])
        del task
        assert bytes((await pair.far.recv(timeout=PATIENCE)).data) == b"answer"

    asyncio.run(main())


def test_reads_that_nobody_awaits_go_on_in_order(pair):
    async def main():
        outs = [bytearray(1) for _ in range(3)]
        pair.far.recv(outs[0])
        kept = pair.far.recv(outs[1])
        await asyncio.sleep(0.01)
        del kept
        later = [pair.far.recv(), pair.far.recv(outs[2]), pair.far.recv(timeout=0.01)]
        with fails("TimedOut"):
            await later.pop()
        for letter in [b"a", b"b", b"c", b"d"]:
            pair.near.send(letter)
        await later[1]
        assert (outs, bytes((await later[0]).data)) == ([b"a", b"b", b"d"], b"c")

    asyncio.run(main())


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("is_from_any", [False, True])
def test_a_thousand_tasks_of_which_half_are_cancelled_get_each_message_once(pair, is_from_any, has_out):
    async def number_from(receive, out):
        completion = await receive
        return int.from_bytes(out or bytes(completion.data), "little")

    def start():
        out = bytearray(2) if has_out else None
        return asyncio.create_task(number_from((pair.endpoints[1] if is_from_any else pair.far).recv(out), out))

    async def main():
        tasks, choose = [start() for _ in range(1000)], random.Random(0)
        doomed = choose.sample(tasks, 500)
        for number in range(500):
            pair.near.send(number.to_bytes(2, "little"))
            doomed.pop().cancel()
            if choose.random() < 0.02:
                await asyncio.sleep(0)
        for number in range(500, 1000):
            pair.near.send(number.to_bytes(2, "little"))
        ended = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), PATIENCE)
        numbers = [number for number in ended if not isinstance(number, asyncio.CancelledError)]
        while len(numbers) < 1000:
            numbers.append(await asyncio.wait_for(start(), PATIENCE))
        assert sorted(numbers) == list(range(1000))

    asyncio.run(main())


def test_a_loop_that_hides_its_callbacks_loses_no_message(pair):
    uvloop = pytest.importorskip("uvloop")

    async def main():
        out = bytearray(3)
        for word in [b"one", b"two"]:
            task = asyncio.create_task(asyncio.wait_for(pair.far.recv(out), PATIENCE))
            pair.near.send(word).wait()
            task.cancel()
            await asyncio.wait([task])
            out[:] = b"---"
            await pair.far.recv(out, timeout=PATIENCE)
            assert out == word

    uvloop.run(main())


@pytest.mark.parametrize("has_out", [False, True])
def test_ctrl_c_loses_no_message_that_comes_with_it(pair, has_out):
    def send_and_interrupt(*_):
        pair.near.send(b"with it")
        eventually(receive._ends_soon)
        raise KeyboardInterrupt

    out = bytearray(7) if has_out else None
    receive, before = pair.far.recv(out), signal.signal(signal.SIGUSR1, send_and_interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal_next_line(signal.SIGUSR1)
            receive.wait()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert bytes(pair.far.recv(timeout=PATIENCE).wait().data) == b"with it"


def test_ctrl_c_in_an_event_loop_loses_no_message(pair):
    def send_and_interrupt():
        pair.near.send(b"with it").wait()
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.01)

    async def main():
        asyncio.get_running_loop().call_later(0.01, send_and_interrupt)
        await pair.far.recv(bytearray(7))

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert bytes(pair.far.recv(timeout=PATIENCE).wait().data) == b"with it"


def test_tickets_that_nobody_asks_for_again_are_kept_within_a_limit(pair, caplog):
    async def main():
        puts = [pair.endpoints[0].put(number.to_bytes(2, "little")) for number in range(1025)]
        for put in puts:
            task = asyncio.ensure_future(pair.endpoints[1].get(put.ticket, bytearray(2)))
            put.wait()
            task.cancel()
            await asyncio.wait([task])
        return [put.ticket for put in puts]

    with caplog.at_level(logging.WARNING, "spinlane"):
        tickets = asyncio.run(main())
        eventually(lambda: "dropped a ticket's message" in caplog.text)
    with fails("Stale"):
        pair.endpoints[1].get(tickets[0]).wait()
    assert bytes(pair.endpoints[1].get(tickets[1]).wait().data) == b"\1\0"


@pytest.mark.parametrize("device", DEVICES)
def test_a_message_comes_back_from_a_tensor_and_from_a_loan(make_pair, device):
    pair, source = make_pair(device), spinlane.zeros(100_000, "int32", device=device)
    values, out = torch.from_dlpack(source).fill_(7), torch.ones(100_000, dtype=torch.int32, device=device)
    take_and_cancel(pair, pair.far.recv(torch.empty_like(out)), values)
    if device != "cpu":
        keep_stream_busy()
    seen = out.clone()
    pair.far.recv(out).wait()
    assert bool((seen == 1).all()) and torch.equal(out, values)

    take_and_cancel(pair, pair.far.borrow(), source, path="in-place")
    borrowed = pair.far.borrow().wait().data
    assert borrowed.device == device and torch.equal(torch.from_dlpack(borrowed), values)
    pair.lanes[1].release(borrowed).wait()
    with fails("Closed", "released"):
        torch.from_dlpack(borrowed)
