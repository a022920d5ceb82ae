"""Times vLLM's hand-over from a prefiller to a decoder on one GPU, with SpinlaneConnector and with NixlConnector.

    python bench/peers/vllm_pairs.py [nixl] [spinlane] [--kv-gib N] [--rounds N] [--OPTION=VALUE...]

The model has the shape of Llama-3.1-8B and seeded weights, and each server takes about 20 GiB. All servers run at once,
and the pairs take turns. NixlConnector has UCX's reads over CUDA IPC on. This program does the router's work, so the
time to the first token (`ttft`) covers both requests, and `hand over` is the decoder's part. The caches are `fresh` at
first, and `fragmented` by the runs with many clients. It fails unless the KV was pulled and the tokens are equal.

It needs the packages vllm, nixl and spinlane. Other options go to `vllm serve`.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import time
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

Json = dict[str, Any]
Contender = TypeVar("Contender")

LLAMA_3_1_8B: Json = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
LENGTHS = (1024, 8192)
NEW_TOKENS = 16

CLIENTS = 12
LOADED_LENGTHS = (128, 512, 1024, 3072)
# By the tokens in an answer, the requests in one run. With short answers prefills take most of the time.
LOADED_REQUESTS = {NEW_TOKENS: 96, 128: 36}

# A figure's name has its unit, which a table puts after the number.
UNITS = {"ms": " ms", "s": " s", "mib": " MiB", "gib": " GiB", "percent": "%"}

SERVE_OPTIONS = [
    "--host=127.0.0.1",
    "--load-format=dummy",
    "--worker-cls=vllm_seeded.Worker",
    "--skip-tokenizer-init",
    "--max-model-len=8448",
    "--max-num-seqs=16",
]
ENVIRONMENT = {
    "VLLM_USE_BREAKABLE_CUDAGRAPH": "1",  # CUDA graphs without torch.compile, which starts far sooner.
    "VLLM_SERVER_DEV_MODE": "1",
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # These keep everything on loopback.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}


@dataclass(frozen=True)
class Connector:
    name: str
    bytes_metric: str
    seconds_metric: str


CONNECTORS = {
    "nixl": Connector("NixlConnector", "nixl_bytes_transferred_sum", "nixl_xfer_time_seconds_sum"),
    "spinlane": Connector("SpinlaneConnector", "spinlane_transfer_bytes_total", "spinlane_transfer_seconds_sum"),
}


@dataclass
class Sample:
    figures: dict[str, float]
    tokens: list[int]


class Server:
    def __init__(self, transfer: Json | None, port: int, arguments: list[str], log: Path) -> None:
        self.port, self.log = port, log
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments, f"--port={port}"]
        command += ["--kv-transfer-config", json.dumps(transfer)] if transfer else []
        environment = os.environ | ENVIRONMENT | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 1000)}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )

    def stop(self) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def request(self, method: str, path: str, body: Json | None = None) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=40)
        connection.request(method, path, json.dumps(body) if body else None, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"{path}: {response.status} {response.read()[:500]!r}")
        return response

    def wait_until_ready(self) -> None:
        while "Application startup complete" not in self.log.read_text():
            if self.process.poll() is not None:
                raise RuntimeError(f"{self.log} ends:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.2)

    def metric(self, pattern: str) -> float:
        """The sum of the samples whose name and labels start so."""
        text = self.request("GET", "/metrics").read().decode()
        return sum(map(float, re.findall(rf"^vllm:{pattern}.* (\S+)$", text, re.MULTILINE)))

    def generate(self, prompt: list[int], parameters: Json, new_tokens: int = NEW_TOKENS) -> Sample:
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True, "kv_transfer_params": parameters}
        start = time.perf_counter()
        arrivals, tokens = [], []
        for line in self.request("POST", "/v1/completions", body):
            if line.startswith(b'data: {"error"'):
                raise RuntimeError(f"{self.log} says more about {line!r}")
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                tokens += json.loads(line[6:])["choices"][0]["token_ids"]
        per_token = (arrivals[-1] - arrivals[0]) / (len(tokens) - 1)
        return Sample({"hand_over_ms": (arrivals[0] - start) * 1e3, "per_token_ms": per_token * 1e3}, tokens)


@dataclass
class Pair:
    connector: Connector
    prefiller: Server
    decoder: Server

    def hand_over(self, prompt: list[int], new_tokens: int = NEW_TOKENS) -> Sample:
        start = time.perf_counter()
        body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        parameters = json.load(self.prefiller.request("POST", "/v1/completions", body))["kv_transfer_params"]
        prefill_ms = (time.perf_counter() - start) * 1e3
        sample = self.decoder.generate(prompt, parameters, new_tokens)
        sample.figures["ttft_ms"] = prefill_ms + sample.figures["hand_over_ms"]
        return sample

    def alone(self, prompt: list[int]) -> Sample:
        """One request on idle servers, with the transfer as the connector reports it."""
        metrics = (self.connector.bytes_metric, self.connector.seconds_metric)
        before = [self.decoder.metric(name) for name in metrics]
        sample = self.hand_over(prompt)
        size, seconds = (self.decoder.metric(name) - old for name, old in zip(metrics, before, strict=True))
        if not size:
            raise RuntimeError(f"{self.connector.name} reported no transfer")
        sample.figures |= {"transfer_ms": seconds * 1e3, "transfer_mib": size / 2**20}
        return sample

    def loaded(self, prompts: list[list[int]], new_tokens: int) -> dict[str, float]:
        """Clients that each ask again as soon as they are answered."""
        computed = 'prompt_tokens_by_source_total.*source="local_compute"'
        before, start = self.decoder.metric(computed), time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            samples = list(clients.map(partial(self.hand_over, new_tokens=new_tokens), prompts))
        figures = {"requests_per_s": len(prompts) / (time.perf_counter() - start)}
        if self.decoder.metric(computed) - before > len(prompts):
            raise RuntimeError(f"the decoder of {self.connector.name} computed prompts itself")
        for name in samples[0].figures:
            cuts = statistics.quantiles([sample.figures[name] for sample in samples], n=100)
            figures |= {f"{name}_p50": cuts[49], f"{name}_p95": cuts[94]}
        return figures


def cuda_graphs(*prefill_tokens: int) -> str:
    """Launching a short prefill's kernels from Python takes longer than running them. It is padded to the next size."""
    return f"--compilation-config={json.dumps({'cudagraph_capture_sizes': [1, 2, 4, 8, 16, *prefill_tokens]})}"


def random_prompt(length: int, seed: str) -> list[int]:
    return random.Random(f"{length}/{seed}").choices(range(LLAMA_3_1_8B["vocab_size"]), k=length)


def in_turns(contenders: dict[str, Contender], turn: int) -> list[tuple[str, Contender]]:
    ordered = list(contenders.items())
    return ordered[turn % len(ordered) :] + ordered[: turn % len(ordered)]


def print_table(case: str, runs: dict[str, list[dict[str, Any]]]) -> None:
    """Each contender has a column. A cell has a figure's median and range, over the runs that have that figure."""

    def cell(values: list[Any], unit: str) -> str:
        if not values or isinstance(values[0], str):
            return "".join(values)
        spread = f" ({min(values):.4g} to {max(values):.4g})" if min(values) < max(values) else ""
        return f"{statistics.median(values):.4g}{unit}{spread}"

    rows = [[case, *runs]]
    for figure in dict.fromkeys(figure for each in runs.values() for run in each for figure in run):
        words = figure.replace("_per_s", "/s").split("_")
        label = " ".join(word for word in words if word not in UNITS)
        unit = "".join(UNITS.get(word, "") for word in words)
        rows.append([label, *(cell([run[figure] for run in each if figure in run], unit) for each in runs.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if runs:
        print("", *("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows), sep="\n", flush=True)


def measure_alone(pairs: dict[str, Pair], cache: str, repeats: int) -> bool:
    """Returns whether all pairs gave the same tokens. The first request of each length warms up, and is shown apart."""
    are_equal = True
    for length in LENGTHS:
        samples = defaultdict(list)
        for turn in range(repeats + 1):
            for name, pair in in_turns(pairs, turn):
                samples[name].append(pair.alone(random_prompt(length, f"{cache} {turn}")))
        checksums, runs = set(), {}
        for name, (first, *rest) in samples.items():
            checksums.add(checksum := zlib.crc32(repr([sample.tokens for sample in (first, *rest)]).encode()))
            apart: Json = {"first_ttft_ms": first.figures["ttft_ms"], "tokens' checksum": f"{checksum:08x}"}
            runs[name] = [*(sample.figures for sample in rest), apart]
        print_table(f"{length} tokens, {cache}", runs)
        are_equal &= len(checksums) == 1
    return are_equal


def measure_loaded(pairs: dict[str, Pair], rounds: int) -> None:
    def prompts(count: int, seed: str) -> list[list[int]]:
        lengths = random.Random(0).choices(LOADED_LENGTHS, k=count)
        return [random_prompt(length, f"{seed} {index}") for index, length in enumerate(lengths)]

    for pair in pairs.values():
        pair.loaded(prompts(2 * CLIENTS, "warm-up"), NEW_TOKENS)
    for new_tokens, count in LOADED_REQUESTS.items():
        runs = defaultdict(list)
        for turn in range(rounds):
            batch = prompts(count, f"loaded {new_tokens} {turn}")
            for name, pair in in_turns(pairs, turn):
                runs[name].append(pair.loaded(batch, new_tokens))
        print_table(f"{CLIENTS} clients, answers of {new_tokens} tokens", runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("connectors", nargs="*", help=f"of {', '.join(CONNECTORS)}; all unless given")
    parser.add_argument("--kv-gib", type=int, default=3, help="each cache's size; 0 leaves it to vLLM")
    parser.add_argument("--repeats", type=int, default=11, help="how many single requests of each kind to time")
    parser.add_argument("--rounds", type=int, default=4, help="how many runs with many clients to time")
    parser.add_argument("--first-port", type=int, default=8100)
    parser.add_argument("--logs", type=Path, default=Path("vllm-logs"), help="the folder for the servers' logs")
    args, passed_on = parser.parse_known_args()
    if unknown := set(args.connectors) - set(CONNECTORS):
        parser.error(f"there is no connector {unknown.pop()}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))

    model = args.logs / "model"
    model.mkdir(parents=True, exist_ok=True)
    (model / "config.json").write_text(json.dumps(LLAMA_3_1_8B))
    arguments = [str(model), *SERVE_OPTIONS, cuda_graphs(64, 1024), "--gpu-memory-utilization=0.2"]
    arguments += [f"--kv-cache-memory-bytes={args.kv_gib << 30}"] if args.kv_gib else []

    with contextlib.ExitStack() as running:
        servers: list[Server] = []
        pairs = {}
        for name in args.connectors or CONNECTORS:
            for role in ("kv_producer", "kv_consumer"):
                port, log = args.first_port + len(servers), args.logs / f"{name}-{role}.log"
                transfer = {"kv_connector": CONNECTORS[name].name, "kv_role": role}
                servers.append(Server(transfer, port, arguments + passed_on, log))
                running.callback(servers[-1].stop)
                if not args.kv_gib:
                    # It measures the GPU's free memory, which another server's start would change.
                    servers[-1].wait_until_ready()
            pairs[name] = Pair(CONNECTORS[name], *servers[-2:])
        for server in servers:
            server.wait_until_ready()
        are_equal = measure_alone(pairs, "fresh", args.repeats)
        if args.rounds:
            measure_loaded(pairs, args.rounds)
            are_equal &= measure_alone(pairs, "fragmented", args.repeats)
    if not are_equal:
        sys.exit("the pairs' tokens differ")


if __name__ == "__main__":
    main()
