"""Times spinlane's Python package between two processes: its own calls, and its drop-ins beside sglang-omni's relays.

    python bench/peers/python_relays.py [--device cuda:0] [--spinlane PROGRAM] [CASE...]

Contenders take turns in short rounds. Both relays are called in the order of sglang-omni's pipeline: put, the metadata
as msgpack over a pipe, get, an acknowledgement over the pipe, and the put's completion. It prints one JSON object a
line.

The case nixl-direct runs only if it is named. It has no acknowledgement, which that pipeline always sends, and so
measures a sleep of a millisecond in sglang-omni's relay.
"""

import argparse
import asyncio
import contextlib
import importlib
import json
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from typing import Any

import msgpack
import torch
from sglang_omni.relay.base import RELAY_REGISTRY

import spinlane
import spinlane.omni

KIB, MIB = 1 << 10, 1 << 20
SIZES = {
    "native": [4 * KIB],
    "shm": [4 * KIB, 16 * MIB],
    "nixl": [4 * KIB],
    "nixl-direct": [4 * KIB],
    "cuda_ipc": [4 * KIB, MIB, 256 * MIB],
}
ROUNDS = 6
ROUND_SECONDS = 0.1
TIMEOUT_SECONDS = 30
Step = Callable[[], Awaitable[None]]


class Line:
    """The control channel. It spins, so that no wake-up is part of the time."""

    def __init__(self, pipes: tuple[Connection, Connection]) -> None:
        self._pipes, (self._incoming, self._outgoing) = pipes, (pipe.fileno() for pipe in pipes)
        os.set_blocking(self._incoming, False)
        self._unpacker = msgpack.Unpacker()

    def send(self, message: object) -> None:
        os.write(self._outgoing, msgpack.packb(message))

    def recv(self) -> Any:
        while True:
            for message in self._unpacker:
                return message
            try:
                received = os.read(self._incoming, 1 << 16)
            except BlockingIOError:
                continue
            if not received:
                raise ConnectionError("the other process has ended")
            self._unpacker.feed(received)


def native_steps(line: Line, is_sender: bool, tensor: torch.Tensor) -> dict[str, Step]:
    endpoint = spinlane.Lane().open()
    line.send(endpoint.address)
    address = line.recv()
    peer = (endpoint.accept() if is_sender else endpoint.connect(address)).wait()
    call = peer.send if is_sender else peer.recv

    def step_with(message: object) -> Step:
        async def step() -> None:
            call(message, timeout=TIMEOUT_SECONDS).wait()

        return step

    return {"torch": step_with(tensor), "numpy": step_with(tensor.numpy())}


def relay_steps(case: str, line: Line, is_sender: bool, tensor: torch.Tensor) -> dict[str, Step]:
    kind, _, is_direct = case.partition("-")
    built_in = {"shm": "ShmRelay", "nixl": "NixlRelay", "cuda_ipc": "CudaIpcRelay"}[kind]
    classes = {"sglang_omni": getattr(importlib.import_module(f"sglang_omni.relay.{kind}"), built_in)}
    # The other process is on this host, where the drop-in for NIXL would use shared memory.
    spinlane.omni.install(cuda_ipc=True, force_nixl=True)
    classes["spinlane"] = RELAY_REGISTRY[kind]

    def step_with(relay: Any) -> Step:
        async def send() -> None:
            put = await relay.put_async(tensor, request_id="r", receiver_id="receiver")
            line.send(put.metadata)
            if not is_direct:
                line.recv()
                with contextlib.suppress(NotImplementedError):
                    put.mark_receiver_done()
            await put.wait_for_completion()

        async def receive() -> None:
            await (await relay.get_async(line.recv(), tensor, request_id="r")).wait_for_completion()
            if not is_direct:
                line.send(None)

        return send if is_sender else receive

    settings = {"engine_id": f"{case}-{is_sender}", "slot_size_mb": 512, "credits": 2, "device": str(tensor.device)}
    return {name: step_with(relay(**settings)) for name, relay in classes.items()}


async def measure(case: str, size: int, device: str, line: Line, is_sender: bool) -> dict[str, list[int]]:
    tensor = torch.zeros(size, dtype=torch.uint8, device=device if case == "cuda_ipc" else "cpu")
    steps = native_steps(line, is_sender, tensor) if case == "native" else relay_steps(case, line, is_sender, tensor)
    times_ns: dict[str, list[int]] = {name: [] for name in steps}
    counts, stamp = dict.fromkeys(steps, 3), 0
    for turn in range(ROUNDS + 2):
        for name, step in steps.items():
            stamp += 1
            if is_sender:
                tensor.fill_(stamp)
                line.send(counts[name])
            count = counts[name] if is_sender else line.recv()
            taken = []
            for _ in range(count):
                start_ns = time.perf_counter_ns()
                await step()
                taken.append(time.perf_counter_ns() - start_ns)
            if not bool((tensor == stamp).all()):
                raise RuntimeError(f"wrong bytes arrived by {name}")
            counts[name] = max(3, int(ROUND_SECONDS * 1e9 / statistics.median(taken)))
            # The first two turns only warm up.
            times_ns[name] += taken[1:] if turn >= 2 else []
            line.send(None)
            line.recv()
    return times_ns


def play(arguments: argparse.Namespace, pipes: tuple[Connection, Connection], is_sender: bool) -> None:
    # Each process has half of the cores, for its helper threads too.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[len(cores) // 2 :] if is_sender else cores[: len(cores) // 2] or cores)
    torch.set_num_threads(1)
    line = Line(pipes)
    for case in arguments.cases:
        for size in SIZES[case]:
            times_ns = asyncio.run(measure(case, size, arguments.device, line, is_sender))
            if is_sender:
                medians = {f"{name}_p50_ns": int(statistics.median(times)) for name, times in times_ns.items()}
                print(json.dumps({"case": case, "bytes": size, **medians}), flush=True)


def main() -> None:
    os.environ.setdefault("UCX_NET_DEVICES", "lo")  # UCX would listen on every device.
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of {', '.join(SIZES)}")
    parser.add_argument("--device", default="cpu", help="the GPU for cuda_ipc")
    parser.add_argument("--spinlane", metavar="PROGRAM", help="also print Rust's figure, from this spinlane command")
    arguments = parser.parse_args()
    possible = [case for case in SIZES if case != "cuda_ipc" or arguments.device != "cpu"]
    arguments.cases = arguments.cases or [case for case in possible if case != "nixl-direct"]
    if not set(arguments.cases) <= set(possible):
        parser.error(f"on {arguments.device} the cases are {', '.join(possible)}")
    if arguments.spinlane:
        subprocess.run([arguments.spinlane, "bench", "relay", "--json", "--cases=copy", "--sizes=4KiB"], check=True)
    context = multiprocessing.get_context("spawn")
    (our_in, their_out), (their_in, our_out) = context.Pipe(duplex=False), context.Pipe(duplex=False)
    receiver = context.Process(target=play, args=(arguments, (their_in, their_out), False), daemon=True)
    receiver.start()
    their_in.close()
    their_out.close()
    play(arguments, (our_in, our_out), True)
    receiver.join()


if __name__ == "__main__":
    main()
