"""Times messages through sglang-omni's NIXL relay, for `spinlane bench nixl`.

Arguments: BYTES SECONDS CORE CORE [CORE...]. It prints the times in nanoseconds, as JSON.
The calls come in the order of sglang-omni's pipeline: put, the ticket over a pipe, get, an acknowledgement over the
pipe, and then the put's completion. A put that was awaited at once would sleep for a millisecond instead.
"""

import asyncio
import contextlib
import json
import multiprocessing
import os
import select
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
from sglang_omni.relay.nixl import NIXL_AVAILABLE, NixlRelay

WARM_UP = 20


def relay_on(core: int, name: str) -> NixlRelay:
    relay = NixlRelay(name, slot_size_mb=16, credits=2, device="cpu")
    # Only this thread: the relay's own threads may use any core.
    os.sched_setaffinity(0, {core})
    return relay


def hear(pipe: Connection) -> Any:
    """It spins, as the reader of spinlane's tickets does."""
    while not select.select([pipe], [], [], 0)[0]:
        pass
    return pipe.recv()


async def receive(pipe: Connection, size: int, core: int) -> None:
    relay = relay_on(core, "receiver")
    tensor = torch.zeros(size, dtype=torch.uint8)
    view = tensor.numpy()
    pipe.send(None)
    while (message := hear(pipe)) is not None:
        stamp, ticket = message
        await (await relay.get_async(ticket, tensor)).wait_for_completion()
        pipe.send(None)
        if view[0] != stamp or view[-1] != stamp:
            raise RuntimeError("wrong bytes arrived")


def run_receiver(pipe: Connection, size: int, core: int) -> None:
    asyncio.run(receive(pipe, size, core))


async def send(pipe: Connection, size: int, seconds: float, core: int) -> list[int]:
    relay = relay_on(core, "sender")
    tensor = torch.zeros(size, dtype=torch.uint8)
    view = tensor.numpy()
    pipe.recv()
    times_ns: list[int] = []
    end = 0.0
    while len(times_ns) < 2 * WARM_UP or time.monotonic() < end:
        if len(times_ns) == WARM_UP:
            end = time.monotonic() + seconds
        view[0] = view[-1] = stamp = len(times_ns) % 255 + 1
        start_ns = time.perf_counter_ns()
        put = await relay.put_async(tensor)
        pipe.send((stamp, put.metadata))
        hear(pipe)
        with contextlib.suppress(NotImplementedError):
            put.mark_receiver_done()
        await put.wait_for_completion()
        times_ns.append(time.perf_counter_ns() - start_ns)
    pipe.send(None)
    return times_ns[WARM_UP:]


def main() -> None:
    if not NIXL_AVAILABLE:
        sys.exit("sglang-omni cannot import nixl")
    size, seconds, *cores = sys.argv[1:]
    sender_core, receiver_core = cores[:2]
    os.sched_setaffinity(0, map(int, cores))
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    receiver = context.Process(target=run_receiver, args=(theirs, int(size), int(receiver_core)), daemon=True)
    receiver.start()
    theirs.close()
    times_ns = asyncio.run(send(ours, int(size), float(seconds), int(sender_core)))
    receiver.join()
    if receiver.exitcode != 0:
        sys.exit("the receiver failed")
    print(json.dumps(times_ns))


if __name__ == "__main__":
    main()
