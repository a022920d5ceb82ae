"""Times vLLM's restart on one GPU, with its default loader, with `vllm preload`, and with `--load-format spinlane`.

    python bench/peers/vllm_restart.py [default] [preload] [spinlane] [--rounds N] [--restarts N] [--together]

The model has the shape of Llama-3.1-8B, in a generated file of 15 GiB that lies in the page cache. First a worker alone
loads it and is killed, again and again. Its `load` is all the time in the loader, and `weights` leaves out the
model's constructor. `peak` and `kept` are the growth of the GPU's used memory meanwhile, as a multiple of the weights.
Then whole servers are killed, and timed until their successors give a token. It fails unless all tokens are equal.

It needs the packages vllm and spinlane, the command `spinlane`, and a GPU of 80 GiB that nothing else uses. While
`vllm preload` starts, torch's rendezvous for its ranks listens on every interface.
"""

import argparse
import contextlib
import functools
import json
import math
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy
from vllm.third_party import pynvml
from vllm_pairs import ENVIRONMENT, LLAMA_3_1_8B, print_table

LOADERS = ("default", "preload", "spinlane")
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
OPTIONS = ["--skip-tokenizer-init", "--max-model-len=2048", "--max-num-seqs=16", "--gpu-memory-utilization=0.25"]
SERVE_OPTIONS = [
    "--host=127.0.0.1",
    "--kv-cache-memory-bytes=1G",
    '--compilation-config={"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 64]}',
]
PROMPT = random.Random(0).choices(range(1000), k=64)

Figures = dict[str, float]


def tensor_shapes() -> dict[str, tuple[int, ...]]:
    width, inner, vocabulary = (LLAMA_3_1_8B[name] for name in ("hidden_size", "intermediate_size", "vocab_size"))
    keys = width * LLAMA_3_1_8B["num_key_value_heads"] // LLAMA_3_1_8B["num_attention_heads"]
    layer: dict[str, tuple[int, ...]] = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layer |= {f"self_attn.{name}_proj": (width if name in "qo" else keys, width) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    shapes = {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width), "model.norm": (width,)}
    for number in range(LLAMA_3_1_8B["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def weight_bytes() -> int:
    return sum(2 * math.prod(shape) for shape in tensor_shapes().values())


def generate_model(folder: Path) -> None:
    """Writes bfloat16 weights of a usual size, as runs from one seeded sample."""
    header, end = {}, 0
    for name, shape in tensor_shapes().items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (end, end := end + 2 * math.prod(shape))}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    normal = numpy.random.default_rng(0).standard_normal(1 << 23, numpy.float32) * numpy.float32(0.02)
    sample = (normal.view(numpy.uint32) >> 16).astype(numpy.uint16).tobytes()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        starts = random.Random(0)
        for shape in tensor_shapes().values():
            left = 2 * math.prod(shape)
            while left:
                run = b"\x80\x3f" * shape[0] if len(shape) == 1 else memoryview(sample)[2 * starts.randrange(1 << 22) :]
                left -= file.write(run[:left])
    (folder / "config.json").write_text(json.dumps(LLAMA_3_1_8B))


def used_gpu_bytes() -> int:
    return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used)


class Program:
    def __init__(self, command: list[str], log: Path) -> None:
        self.command, self.log = command, log
        self.start()

    def start(self) -> None:
        with self.log.open("w") as output:
            self.process = subprocess.Popen(self.command, stdout=output, stderr=output, start_new_session=True)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait_for(self, text: str) -> None:
        while text not in self.log.read_text():
            if self.process.poll() is not None:
                raise RuntimeError(f"{self.log} ends:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.02)


def run_worker(arguments: list[str], log: Path, pipe: Connection, with_budget: bool) -> None:
    """Starts a worker as the engine does, and reports when it enters the loader and what it has measured."""
    with log.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    import torch
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_cls, get_model_loader_cls
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(arguments)
    config = EngineArgs.from_cli_args(parsed).create_engine_config()
    seconds: Figures = defaultdict(float)

    def time_calls(owner: type, method: str, figure: str) -> None:
        function = getattr(owner, method)

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if figure == "load_s":
                pipe.send("enter")
                pipe.recv()
            start = time.perf_counter()
            result = function(*args, **kwargs)
            torch.accelerator.synchronize()
            seconds[figure] += time.perf_counter() - start
            if figure == "load_s":
                pipe.send("leave")
                pipe.recv()
            return result

        setattr(owner, method, timed)

    for method in ("get_external_weight_memory", "load_model"):
        time_calls(get_model_loader_cls(config.load_config), method, "load_s")
    time_calls(get_model_cls(config.model_config), "__init__", "constructor_s")
    executor = UniProcExecutor(config)
    figures = {"load_s": seconds["load_s"], "weights_s": seconds["load_s"] - seconds["constructor_s"]}
    if with_budget:
        figures["kv_budget_gib"] = executor.determine_available_memory()[0] / 2**30
    pipe.send(figures)
    signal.pause()


@contextlib.contextmanager
def loaded_worker(arguments: list[str], log: Path, with_budget: bool = False) -> Iterator[Figures]:
    """Gives the worker's figures, and kills it at the end."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    worker = context.Process(target=run_worker, args=([*arguments, "--enforce-eager"], log, theirs, with_budget))
    worker.start()
    theirs.close()
    try:
        kept = peak = 0
        while (message := ours.recv()) == "enter":
            before = used_gpu_bytes() - kept
            ours.send(None)
            while not ours.poll(0.002):
                peak = max(peak, used_gpu_bytes() - before)
            ours.recv()
            kept = used_gpu_bytes() - before
            ours.send(None)
        yield message | {"peak": max(peak, kept) / weight_bytes(), "kept": kept / weight_bytes()}
    except EOFError:
        raise RuntimeError(f"{log} ends:\n{log.read_text()[-3000:]}") from None
    finally:
        worker.kill()
        worker.join()


def measure_workers(arguments: dict[str, list[str]], rounds: int, logs: Path) -> None:
    def load(name: str, with_budget: bool = False) -> contextlib.AbstractContextManager[Figures]:
        return loaded_worker([f"--model={arguments[name][0]}", *arguments[name][1:]], logs / "workers.log", with_budget)

    firsts = {}
    for name in arguments:
        with load(name, with_budget=True) as first:
            firsts[name] = [first]
            if name == "spinlane":
                with load(name, with_budget=True) as second:
                    firsts[f"{name}, a second one beside it"] = [second]
    print_table("first worker", firsts)
    runs = defaultdict(list)
    for _ in range(rounds):
        for name in arguments:
            with load(name) as figures:
                runs[name].append(figures)
    print_table("worker after a kill", runs)


def complete(port: int, count: int) -> list[int]:
    body = {"prompt": PROMPT, "max_tokens": count, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=60) as response:
        return list(json.load(response)["choices"][0]["token_ids"])


def measure_server(server: Program, port: int, restarts: int) -> tuple[list[Figures], list[int]]:
    """Returns each restart's figures, and the last successor's tokens."""
    runs = []
    for _ in range(restarts):
        start = time.perf_counter()
        server.kill()
        server.start()
        server.wait_for("Application startup complete")
        complete(port, 1)
        (logged,) = re.findall(r"Model loading took .* and ([0-9.]+) seconds", server.log.read_text())
        runs.append({"kill_to_token_s": time.perf_counter() - start, "logged_load_s": float(logged)})
    return runs, complete(port, 16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("loaders", nargs="*", help=f"of {', '.join(LOADERS)}; all unless given")
    parser.add_argument("--rounds", type=int, default=5, help="how often each worker is killed")
    parser.add_argument("--restarts", type=int, default=3, help="how often each server is killed")
    parser.add_argument("--together", action="store_true", help="restart the servers at once, which saves time")
    parser.add_argument("--spinlane", default="spinlane", help="the path of the command")
    parser.add_argument("--first-port", type=int, default=8100)
    parser.add_argument("--model", type=Path, default=Path("vllm-model"), help="the generated model's folder; it stays")
    parser.add_argument("--logs", type=Path, default=Path("vllm-logs"), help="the folder for the logs")
    args = parser.parse_args()
    if unknown := set(args.loaders) - set(LOADERS):
        parser.error(f"there is no loader {unknown.pop()}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    os.environ.update(ENVIRONMENT)
    multiprocessing.set_forkserver_preload(["vllm.engine.arg_utils", "vllm.v1.worker.gpu_worker"])
    forkserver.ensure_running()
    pynvml.nvmlInit()
    args.logs.mkdir(parents=True, exist_ok=True)
    if not (args.model / "config.json").exists():
        generate_model(args.model)

    with contextlib.ExitStack() as running:
        sockets = running.enter_context(tempfile.TemporaryDirectory())

        def run(name: str, *command: str) -> Program:
            program = Program(list(command), args.logs / f"{name}.log")
            running.callback(program.kill)
            return program

        arguments = {name: [str(args.model), *OPTIONS] for name in args.loaders or LOADERS}
        if "spinlane" in arguments:
            run("store", args.spinlane, "store", "serve", f"--socket={sockets}/store", "--device=cuda:0")
            settings = json.dumps({"socket": f"{sockets}/store"})
            arguments["spinlane"] += ["--load-format=spinlane", f"--model-loader-extra-config={settings}"]
        if "preload" in arguments:
            options = [f"--model={args.model}", *OPTIONS, f"--weight-cache-socket-dir={sockets}"]
            run("preload-daemon", *VLLM, "preload", *options).wait_for("daemon READY")
            settings = json.dumps({"socket_dir": sockets, "fallback": False})
            arguments["preload"] += ["--load-format=ipc_cache", f"--model-loader-extra-config={settings}"]
        measure_workers(arguments, args.rounds, args.logs)
        if not args.restarts:
            return

        servers = {}
        for port, name in enumerate(arguments, args.first_port):
            servers[port] = run(name, *VLLM, "serve", *arguments[name], *SERVE_OPTIONS, f"--port={port}")
        for server in servers.values():
            server.wait_for("Application startup complete")
        with ThreadPoolExecutor(len(servers) if args.together else 1) as threads:
            results = threads.map(lambda port: measure_server(servers[port], port, args.restarts), servers)
            runs, tokens = zip(*results, strict=True)
        print_table("server after a kill", dict(zip(arguments, runs, strict=True)))
    if any(each != tokens[0] for each in tokens):
        sys.exit(f"the servers' tokens differ: {tokens}")
    print(f"\nall servers gave {tokens[0]}")


if __name__ == "__main__":
    main()
