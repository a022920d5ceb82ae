"""Times moving one request's KV cache between two processes of this host, with spinlane, NIXL and Mooncake.

    python bench/peers/kv_peers.py [CONTENDER...] [--device cuda:0] [--blocks 8 64] [--threads 1 4] [--json]

A request is 32 layers x K/V x N blocks of 32 KiB, at random block ids on both sides. The decode process times every
contender alike. It sends the ids down a pipe; prefill pushes, offers or does nothing, and answers; decode pulls if it
has to; and the clock stops when decode knows that the bytes are in place. So each figure holds one round trip of the
pipe, which the row `pipe` shows alone. Connecting and registering are not timed; building a request's descriptors is.
Every block is moved once beforehand, so that no timed request is the first to touch a page. Every byte is checked after
every request, and the whole cache at the end.

Contenders run one after another, in new processes that are not pinned, since some of them spin while they are idle.
`cpu_ms` is the mean CPU time of both processes for one request.

It needs torch and numpy. A contender is skipped without its package: spinlane, nixl, or mooncake-transfer-engine
(mooncake-transfer-engine-non-cuda will do for host memory). Mooncake listens on every interface, so it runs only if
this program can move to a network namespace of its own: as root, or under `unshare --map-root-user`.
"""

import argparse
import ctypes
import fcntl
import importlib.util
import json
import multiprocessing
import os
import random
import socket
import statistics
import struct
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, ClassVar

import numpy as np
import torch

LAYERS, PIECE_BYTES = 32, 32 << 10
REGIONS, PIECE_WORDS = 2 * LAYERS, PIECE_BYTES // 8
MIN_CACHE_BLOCKS = 256
# It is odd, so each word of the cache has a value of its own.
MIX = 0x1E3779B97F4A7C15
PATIENCE = 60
# Without this, NIXL reads the memory of another process on the same GPU at 0.3 GB/s.
IPC_READS = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
Row = dict[str, Any]


class Skipped(Exception):
    """This contender cannot run here."""


@dataclass(frozen=True)
class Run:
    """What one pair of processes measures."""

    contender: str
    threads: int
    device: str
    sizes: list[int]
    warm_up: int
    repeats: int
    mooncake_protocol: str
    has_own_network: bool


@dataclass(frozen=True)
class Request:
    key: str
    sources: list[int]
    destinations: list[int]


class Contender:
    """One side of a transfer. This base moves nothing. `contact` goes to the other side's `connect`."""

    package: ClassVar[str] = "torch"
    environment: ClassVar[dict[str, str]] = {}
    takes_threads: ClassVar[bool] = False
    contact: Any = None
    path = ""

    def __init__(self, cache: torch.Tensor, is_prefill: bool, run: Run) -> None:
        self.cache, self.is_prefill = cache, is_prefill

    @staticmethod
    def allocate(shape: tuple[int, ...], device: str) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int64, device=device)

    def connect(self, contact: Any) -> None:
        """Decode's set-up, and prefill's."""

    def serve(self, request: Request) -> None:
        """Prefill's timed part."""

    def fetch(self, request: Request) -> None:
        """Decode's timed part, after prefill's answer."""

    def finish(self) -> None:
        """Each side's end of a request, which is not timed."""

    def pieces(self, ids: Sequence[int]) -> np.ndarray:
        """The index of each piece of these blocks, region by region."""
        return (np.arange(REGIONS)[:, None] * self.cache.shape[1] + np.asarray(ids)).ravel()


class Mooncake(Contender):
    package = "mooncake"
    # With its defaults, Mooncake 0.3.13 refuses a TCP batch of more than about 2,048 pieces.
    environment = {
        "MC_TCP_BIND_ADDRESS": "127.0.0.1",
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
        "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
        "MC_TRANSFER_TIMEOUT": str(PATIENCE),
        "MC_LOG_LEVEL": "ERROR",
    }

    def __init__(self, cache: torch.Tensor, is_prefill: bool, run: Run) -> None:
        super().__init__(cache, is_prefill, run)
        if not run.has_own_network:
            raise Skipped("it needs a network namespace of its own; run as root, or under unshare --map-root-user")
        if run.mooncake_protocol == "tcp":
            os.environ["MC_FORCE_TCP"] = "1"
        from mooncake import engine

        if cache.is_cuda and not getattr(engine, "SUPPORT_CUDA", False):
            raise Skipped("this Mooncake has no CUDA; install mooncake-transfer-engine")
        self.engine, self.path = engine.TransferEngine(), run.mooncake_protocol
        self.check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", run.mooncake_protocol, ""))
        self.check(self.engine.batch_register_memory([cache.data_ptr()], [cache.nbytes]))
        self.contact = (f"127.0.0.1:{self.engine.get_rpc_port()}", cache.data_ptr())

    @staticmethod
    def check(status: int) -> None:
        if status != 0:
            raise RuntimeError(f"Mooncake returned {status}")

    def connect(self, contact: Any) -> None:
        self.session, self.remote_base = contact

    def transfer(self, call: Callable[..., int], local_ids: Sequence[int], remote_ids: Sequence[int]) -> None:
        local = (self.pieces(local_ids) * PIECE_BYTES + self.cache.data_ptr()).tolist()
        remote = (self.pieces(remote_ids) * PIECE_BYTES + self.remote_base).tolist()
        self.check(call(self.session, local, remote, [PIECE_BYTES] * len(local)))


class MooncakeWrite(Mooncake):
    """Prefill pushes one batch, as vLLM's and SGLang's connectors do."""

    def serve(self, request: Request) -> None:
        self.transfer(self.engine.batch_transfer_sync_write, request.sources, request.destinations)


class MooncakeRead(Mooncake):
    """Decode pulls one batch."""

    def fetch(self, request: Request) -> None:
        self.transfer(self.engine.batch_transfer_sync_read, request.destinations, request.sources)


class NixlAsVllm(Contender):
    """As vLLM 0.35 uses it: four threads, telemetry, prepared strided lists, and one READ with a notification."""

    package = "nixl"
    environment = IPC_READS

    def __init__(self, cache: torch.Tensor, is_prefill: bool, run: Run) -> None:
        super().__init__(cache, is_prefill, run)
        self.agent = self.make_agent("prefill" if is_prefill else "decode", run.threads)
        self.memory_type, self.gpu = "VRAM" if cache.is_cuda else "DRAM", cache.device.index or 0
        whole = [(cache.data_ptr(), cache.nbytes, self.gpu, "")]
        self.agent.register_memory(self.agent.get_reg_descs(whole, self.memory_type))
        self.contact = (self.agent.get_agent_metadata(), cache.data_ptr())
        self.path = os.environ.get("UCX_TLS", "any of UCX's")

    def make_agent(self, name: str, threads: int) -> Any:
        from nixl._api import nixl_agent, nixl_agent_config

        return nixl_agent(name, nixl_agent_config(num_threads=4, capture_telemetry=True))

    def prepare(self, agent_name: str, base: int) -> Any:
        count = self.cache.shape[1]
        starts = range(base, base + self.cache.nbytes, count * PIECE_BYTES)
        regions = np.array([(start, PIECE_BYTES, self.gpu, PIECE_BYTES, count) for start in starts], dtype=np.uint64)
        return self.agent.prep_xfer_dlist(agent_name, regions, mem_type=self.memory_type)

    def connect(self, contact: Any) -> None:
        if not self.is_prefill:
            self.remote = self.prepare(self.agent.add_remote_agent(contact[0]), contact[1])
            self.local = self.prepare("NIXL_INIT_AGENT", self.cache.data_ptr())

    def fetch(self, request: Request) -> None:
        local, remote = (self.pieces(ids).astype("int32") for ids in (request.destinations, request.sources))
        self.read = self.agent.make_prepped_xfer("READ", self.local, local, self.remote, remote, request.key.encode())
        state = self.agent.transfer(self.read)
        while state == "PROC":
            state = self.agent.check_xfer_state(self.read)
        if state != "DONE":
            raise RuntimeError(f"NIXL reports {state}")

    def finish(self) -> None:
        if self.is_prefill:
            while not self.agent.get_new_notifs():
                time.sleep(1e-4)
        else:
            self.agent.release_xfer_handle(self.read)


class NixlTuned(NixlAsVllm):
    """The same with spinlane's TCP segment size, no telemetry, and small reads split among the threads too."""

    environment = {**IPC_READS, "UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
    takes_threads = True

    def make_agent(self, name: str, threads: int) -> Any:
        from nixl._api import nixl_agent, nixl_agent_config

        # Decode polls its read, so only prefill needs NIXL's thread for that.
        agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=self.is_prefill, backends=[]))
        has_pool = threads > 1 and not self.is_prefill
        agent.create_backend("UCX", {"num_threads": str(threads), "split_batch_size": "128"} if has_pool else {})
        return agent


class SpinlanePooled(Contender):
    """A lease. Prefill's lane has a worker, and decode spins on its own, as NIXL's reader does."""

    package = "spinlane"
    takes_threads = True
    address: ClassVar[str | None] = None
    is_direct: ClassVar[bool] = False

    def __init__(self, cache: torch.Tensor, is_prefill: bool, run: Run) -> None:
        super().__init__(cache, is_prefill, run)
        import spinlane

        device = run.device if cache.is_cuda else None
        if is_prefill:
            self.lane = spinlane.Lane(device, worker=True, copy_threads=run.threads)
        else:
            self.lane = spinlane.Lane(device, spin=None, copy_threads=run.threads)
        try:
            self.endpoint = self.lane.open(self.address, nixl=self.nixl_settings(run.threads))
        except spinlane.Error as error:
            if error.kind != "Unavailable":
                raise
            raise Skipped(str(error)) from error
        if self.address:
            self.endpoint.register_memory(cache)
        layers = [(cache[2 * layer], cache[2 * layer + 1]) for layer in range(LAYERS)]
        self.blocks = self.lane.register(layers, direct=self.is_direct and is_prefill)
        self.contact = self.endpoint.address

    def nixl_settings(self, threads: int) -> Any:
        return None

    def connect(self, contact: Any) -> None:
        if not self.is_prefill:
            self.peer = self.endpoint.connect(contact, timeout=PATIENCE).wait()

    def serve(self, request: Request) -> None:
        self.last = self.endpoint.offer(request.key, self.blocks, request.sources, timeout=PATIENCE)

    def fetch(self, request: Request) -> None:
        positions, path = range(len(request.sources)), "direct" if self.is_direct else None
        pull = self.peer.pull(request.key, self.blocks, positions, request.destinations, path=path, timeout=PATIENCE)
        self.path = str(pull.wait().path)
        # This is timed because NIXL's notification is.
        self.last = self.peer.release_lease(request.key, timeout=PATIENCE)

    def finish(self) -> None:
        self.last.wait()


class SpinlaneDirect(SpinlanePooled):
    """On a GPU the cache is ordinary torch memory. On the host it must be shareable."""

    is_direct = True

    @staticmethod
    def allocate(shape: tuple[int, ...], device: str) -> torch.Tensor:
        import spinlane

        return (
            torch.from_dlpack(spinlane.zeros(shape, "int64")) if device == "cpu" else Contender.allocate(shape, device)
        )


class SpinlaneNixl(SpinlanePooled):
    address = "nixl://127.0.0.1:0"

    def nixl_settings(self, threads: int) -> Any:
        import spinlane

        # One thread is the lane's own, and only the reader needs more.
        return spinlane.Nixl(threads=threads if threads > 1 and not self.is_prefill else 0)


CONTENDERS: dict[str, type[Contender]] = {
    "pipe": Contender,
    "mooncake-write": MooncakeWrite,
    "mooncake-read": MooncakeRead,
    "nixl-vllm": NixlAsVllm,
    "nixl-tuned": NixlTuned,
    "spinlane-direct": SpinlaneDirect,
    "spinlane-pooled": SpinlanePooled,
    "spinlane-nixl": SpinlaneNixl,
}


def contents(cache: torch.Tensor, region: int, ids: Sequence[int]) -> torch.Tensor:
    """What prefill holds in these blocks of a region."""
    first = (region * cache.shape[1] + torch.as_tensor(ids, device=cache.device)) * PIECE_WORDS + 1
    return (first[:, None] + torch.arange(PIECE_WORDS, device=cache.device)).mul_(MIX)


def check(cache: torch.Tensor, sources: Sequence[int], destinations: Sequence[int]) -> None:
    places = torch.as_tensor(destinations, device=cache.device)
    # The last to arrive come first, to catch a completion that is early.
    for region in reversed(range(REGIONS)):
        if not torch.equal(cache[region].index_select(0, places), contents(cache, region, sources)):
            raise RuntimeError(f"wrong bytes in region {region}")


def prefill(side: Contender, pipe: Connection) -> None:
    while (request := pipe.recv()) is not None:
        cpu_start = time.process_time()
        side.serve(request)
        pipe.send(None)
        pipe.recv()  # Decode has stopped its clock.
        cpu_seconds = time.process_time() - cpu_start
        side.finish()
        pipe.send(cpu_seconds)


class Decode:
    def __init__(self, side: Contender, pipe: Connection, run: Run) -> None:
        self.side, self.pipe, self.run = side, pipe, run
        self.moves_bytes = type(side) is not Contender
        self.ids, self.rng = range(side.cache.shape[1]), random.Random(1)
        # For each of this side's blocks, prefill's block that it holds.
        self.held: dict[int, int] = {}

    def choose(self, key: str, blocks: int) -> Request:
        """No destination holds the right bytes already."""
        while True:
            sources, destinations = self.rng.sample(self.ids, blocks), self.rng.sample(self.ids, blocks)
            if all(self.held.get(to) != source for source, to in zip(sources, destinations, strict=True)):
                return Request(key, sources, destinations)

    def sample(self, request: Request) -> tuple[float, float]:
        """The seconds that it takes, and the CPU's."""
        cpu_start, start = time.process_time(), time.perf_counter()
        self.pipe.send(request)
        self.pipe.recv()
        self.side.fetch(request)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        self.pipe.send(None)
        if self.moves_bytes:
            check(self.side.cache, request.sources, request.destinations)
            self.held.update(zip(request.destinations, request.sources, strict=True))
        self.side.finish()
        return seconds, cpu_seconds + self.pipe.recv()

    def move_every_block(self) -> None:
        for first in range(0, len(self.ids), max(self.run.sizes)):
            ids = list(self.ids[first : first + max(self.run.sizes)])
            self.sample(Request(f"first-{first}", ids, ids))

    def row(self, blocks: int) -> Row:
        turns = range(self.run.warm_up + self.run.repeats)
        samples = [self.sample(self.choose(f"{blocks}-{turn}", blocks)) for turn in turns][self.run.warm_up :]
        times, cpu_times = zip(*samples, strict=True)
        median = statistics.median(times)
        # The system counts another thread's time only now and then, which a mean evens out.
        figures = {
            "median_ms": median,
            "min_ms": min(times),
            "max_ms": max(times),
            "cpu_ms": statistics.mean(cpu_times),
        }
        rate = blocks * REGIONS * PIECE_BYTES / median / 1e9 if self.moves_bytes else 0
        milliseconds = {name: round(seconds * 1e3, 4) for name, seconds in figures.items()}
        return {"blocks": blocks, **milliseconds, "gb_per_s": round(rate, 3), "path": self.side.path}

    def check_whole_cache(self) -> None:
        if self.moves_bytes:
            check(self.side.cache, list(self.held.values()), list(self.held))


def play(run: Run, is_prefill: bool, pipe: Connection, report: Connection) -> None:
    kind = CONTENDERS[run.contender]
    for variable, value in kind.environment.items():
        os.environ.setdefault(variable, value)
    torch.set_num_threads(1)
    if run.device != "cpu":
        torch.cuda.set_device(run.device)
    block_count = max(MIN_CACHE_BLOCKS, 2 * max(run.sizes))
    cache = kind.allocate((REGIONS, block_count, PIECE_WORDS), run.device)
    for region in range(REGIONS if is_prefill else 0):
        cache[region] = contents(cache, region, range(block_count))
    if cache.is_cuda:
        torch.cuda.synchronize()
    side = kind(cache, is_prefill, run)
    pipe.send(side.contact)
    side.connect(pipe.recv())
    if is_prefill:
        prefill(side, pipe)
        return
    decode = Decode(side, pipe, run)
    decode.move_every_block()
    for number, blocks in enumerate(run.sizes, 1):
        row = decode.row(blocks)
        if number == len(run.sizes):
            decode.check_whole_cache()
        report.send(row)
    pipe.send(None)


def child(run: Run, is_prefill: bool, pipe: Connection, report: Connection) -> None:
    os.dup2(2, 1)  # The libraries' logs stay out of the table.
    try:
        play(run, is_prefill, pipe, report)
    except (EOFError, BrokenPipeError, ConnectionResetError):
        pass  # The other side says why.
    except (Skipped, ImportError) as reason:
        report.send({"skipped": str(reason)})
    except Exception as error:
        report.send({"failed": repr(error)})
    # Some of the libraries crash or hang while they shut down.
    os._exit(0)


def measure(run: Run) -> Iterator[Row]:
    """Yields a row for each size, or ends with one that says why not."""
    if not importlib.util.find_spec(package := CONTENDERS[run.contender].package):
        yield {"skipped": f"there is no package {package}"}
        return
    context = multiprocessing.get_context("forkserver")
    ends, (rows, report) = context.Pipe(), context.Pipe(duplex=False)
    pair = [context.Process(target=child, args=(run, end is ends[0], end, report)) for end in ends]
    for process in pair:
        process.start()
    for end in (*ends, report):
        end.close()
    try:
        for _ in run.sizes:
            try:
                row = rows.recv() if rows.poll(3 * PATIENCE) else {"failed": "it timed out"}
            except EOFError:
                row = {"failed": "a process died"}
            yield row
            if "blocks" not in row:
                return
    finally:
        for process in pair:
            process.kill()
            process.join()


def enter_own_network() -> bool:
    """Moves to a new network namespace, which has only loopback, and says whether it could."""
    clone_newnet, set_interface_flags, up_and_running = 0x40000000, 0x8914, 0x41
    if ctypes.CDLL(None).unshare(clone_newnet) != 0:
        return False
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_interface_flags, struct.pack("16sH22x", b"lo", up_and_running))
    return True


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("write 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", metavar="CONTENDER", help=f"all unless given: {', '.join(CONTENDERS)}")
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--blocks", type=count, nargs="+", help="8 64 256 unless set, and on a GPU 8 64 512")
    parser.add_argument("--threads", type=count, nargs="+", help="1 4 unless set, and on a GPU 1")
    parser.add_argument("--repeats", type=count, default=9)
    parser.add_argument("--warm-up", type=count, default=2)
    parser.add_argument("--tcp", action="store_true", help="keep UCX to TCP, as Mooncake is, without CMA or CUDA IPC")
    parser.add_argument("--mooncake-protocol", default="tcp")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    options = parser.parse_args()
    if unknown := set(options.contenders) - set(CONTENDERS):
        parser.error(f"there is no contender {min(unknown)}; choose from {', '.join(CONTENDERS)}")
    return options


def format_row(name: str, row: Row) -> str:
    if "blocks" not in row:
        return "{:18} {}: {}".format(name, *next(iter(row.items())))
    line = "{:18} {blocks:6} {median_ms:10.3f} {min_ms:9.3f} {max_ms:9.3f} {cpu_ms:9.3f} {gb_per_s:8.2f}  {path}"
    return line.format(name, **row)


def main() -> int:
    options = parse_arguments()
    is_on_host = options.device == "cpu"
    sizes = options.blocks or [8, 64, 256 if is_on_host else 512]
    thread_counts = options.threads or ([1, 4] if is_on_host else [1])
    os.environ.update(UCX_NET_DEVICES="lo", UCX_WARN_UNUSED_ENV_VARS="n", DO_NOT_TRACK="1")
    os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")
    if options.tcp:
        os.environ["UCX_TLS"] = "tcp" if is_on_host else "tcp,cuda_copy"
    # Every other process is started after this, by this thread, and so is in the same namespace.
    has_own_network = enter_own_network()
    multiprocessing.set_forkserver_preload(["torch"])

    if not options.json:
        print(f"{'':18} {'blocks':>6} {'median ms':>10} {'min':>9} {'max':>9} {'cpu ms':>9} {'GB/s':>8}  path")
    has_failed = False
    for name in options.contenders or CONTENDERS:
        takes_threads = CONTENDERS[name].takes_threads
        for threads in thread_counts if takes_threads else [1]:
            run = Run(
                name,
                threads,
                options.device,
                sizes,
                options.warm_up,
                options.repeats,
                options.mooncake_protocol,
                has_own_network,
            )
            labels = {"contender": name, "device": options.device, **({"threads": threads} if takes_threads else {})}
            for row in measure(run):
                has_failed |= "failed" in row
                text = format_row(f"{name} x{threads}" if takes_threads else name, row)
                print(json.dumps({**labels, **row}) if options.json else text, flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
