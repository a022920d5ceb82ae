"""Times vLLM on one GPU with SpinlaneCacheConnector, with its own OffloadingConnector, and with no connector.

    python bench/peers/vllm_cache.py [RIVAL...] [--spinlane COMMAND] [--host-gib N] [--rounds N] [--OPTION=VALUE...]

| Rival | Is |
|---|---|
| offloading | OffloadingConnector with its defaults. Two servers have half of the host's memory each |
| offloading-sync | The same, storing answers too, and loading within the step where a token is left to compute |
| pegaflow | PegaFlow, if it is named. Two servers share the host's memory, as spinlane's do |

The model has the shape of Llama-3.1-8B and seeded weights. Each contender has one server at first, and each connector
two in the conversations. They take turns, and each takes about 20 GiB, so an H200 has room for two rivals.

| Case | Is |
|---|---|
| miss | A new prompt, on an idle server. Its blocks are stored while its tokens are generated |
| hit | That prompt, after others have evicted it from the GPU |
| longer hit | The same with one more token, so that every server computes just that one, and all must answer alike |
| busy | Many clients with new prompts, on one server |
| restarted | The hit, after the server was killed and started again. Its first is the server's first request |
| new server | The same, on a server that has answered one request of one token |
| conversations | Turns that go to either of two servers at random. They grow to three times the GPU caches |

It fails unless the hits were loaded and the tokens are equal. Other options go to `vllm serve`.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from vllm_pairs import (
    CLIENTS,
    LLAMA_3_1_8B,
    LOADED_LENGTHS,
    NEW_TOKENS,
    SERVE_OPTIONS,
    Json,
    Sample,
    Server,
    cuda_graphs,
    in_turns,
    print_table,
    random_prompt,
)

TOKEN_BYTES = 128 << 10
PROMPT_TOKENS = 8192
BLOCK_TOKENS = 64
KV_GIB = 3
# Together they are over twice a GPU's cache, and fit into half of the host's memory.
PROMPTS = 8
BUSY_REQUESTS = 48

CONVERSATION_CLIENTS = 8
CONVERSATION_TOKENS = 4096
TURNS = 8
TURN_TOKENS = 256
# With fewer sizes, a turn that hits would be padded to the cost of one that misses.
GRAPH_TOKENS = range(64, 1025, 64)

OFFLOADING: dict[str, Json] = {
    "offloading": {},
    "offloading-sync": {"sync_load_budget_bytes": 2 << 30, "offload_prompt_only": False},
}

Contenders = dict[str, list[Server]]


def ask(server: Server, prompt: list[int]) -> Sample:
    sample = server.generate(prompt, {})
    return Sample({"ttft_ms": sample.figures.pop("hand_over_ms")} | sample.figures, sample.tokens)


def prompt_tokens(servers: list[Server], source: str) -> float:
    return sum(server.metric(f'prompt_tokens_by_source_total.*source="{source}"') for server in servers)


def ask_for_hit(server: Server, prompt: list[int]) -> Sample:
    before = prompt_tokens([server], "external_kv_transfer")
    sample = ask(server, prompt)
    sample.figures["loaded_tokens"] = prompt_tokens([server], "external_kv_transfer") - before
    return sample


def show(case: str, samples: dict[str, list[Sample]]) -> None:
    """The first request warms up, and is shown apart."""
    runs = {
        name: [*(sample.figures for sample in rest), {"first_ttft_ms": first.figures["ttft_ms"]}]
        for name, (first, *rest) in samples.items()
    }
    print_table(case, runs)


def were_loaded(samples: dict[str, list[Sample]]) -> bool:
    """A connector may leave out the last token, which vLLM computes in any case."""
    loaded = [sample.figures.get("loaded_tokens", PROMPT_TOKENS) for each in samples.values() for sample in each]
    return min(loaded) >= PROMPT_TOKENS - 1


def are_alike(case: str, samples: dict[str, list[Sample]]) -> bool:
    """Equal tokens alone would prove nothing, since a server can compute what it fails to load."""
    ours, *others = ([sample.tokens for sample in each] for each in samples.values())
    is_alike = all(other == ours for other in others)
    print(f"{case}: the tokens of {' and '.join(samples)} {'are equal' if is_alike else 'DIFFER'}", flush=True)
    return is_alike and were_loaded(samples)


def measure_alone(contenders: Contenders, prompts: list[list[int]]) -> tuple[bool, list[Sample]]:
    """Returns whether the tokens were equal, and the answers to the longer prompts from the GPU's own cache."""
    misses, hits, longer = (defaultdict[str, list[Sample]](list) for _ in range(3))
    for turn, prompt in enumerate(prompts):
        for name, (server,) in in_turns(contenders, turn):
            misses[name].append(ask(server, prompt))
            if name == "none":
                longer[name].append(ask(server, [*prompt, 1]))
    caching = {name: servers for name, servers in contenders.items() if name != "none"}
    for samples, suffix in ((hits, []), (longer, [1]), (hits, [])):
        for turn, prompt in enumerate(prompts):
            for name, (server,) in in_turns(caching, turn):
                samples[name].append(ask_for_hit(server, prompt + suffix))
    for case, samples in (("miss", misses), ("hit", hits), ("longer hit", longer)):
        show(case, samples)
    ours = contenders["spinlane"][0]
    size, seconds = (ours.metric(f'spinlane_cache_transfer_{name}.*"load"') for name in ("bytes_total", "seconds_sum"))
    print(f"\nspinlane's loads, as it reports them: {size / seconds / 1e9:.4g} GB/s", flush=True)
    return are_alike("miss", misses) & are_alike("longer hit", longer) & were_loaded(hits), longer["none"]


def percentiles(samples: list[Sample], seconds: float) -> dict[str, float]:
    figures = {"requests_per_s": len(samples) / seconds}
    for name in samples[0].figures:
        cuts = statistics.quantiles([sample.figures[name] for sample in samples], n=100)
        figures |= {f"{name}_p50": cuts[49], f"{name}_p95": cuts[94]}
    return figures


def measure_busy(contenders: Contenders, rounds: int) -> None:
    """The first round warms up."""
    lengths = random.Random(0).choices(LOADED_LENGTHS, k=BUSY_REQUESTS)
    runs = defaultdict(list)
    for turn in range(rounds + 1):
        prompts = [random_prompt(length, f"busy {turn} {index}") for index, length in enumerate(lengths)]
        for name, (server,) in in_turns(contenders, turn):
            start = time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as clients:
                samples = list(clients.map(ask, [server] * len(prompts), prompts))
            runs[name].append(percentiles(samples, time.perf_counter() - start))
    print_table("busy", {name: rest for name, (_, *rest) in runs.items()})


@dataclass
class Conversation:
    name: str
    tokens: list[int]
    turn: int = 0


def converse(servers: list[Server], seed: int) -> dict[str, float]:
    """Each client takes any conversation that awaits its next turn."""
    count = 3 * len(servers) * (KV_GIB << 30) // TOKEN_BYTES // CONVERSATION_TOKENS
    names = [f"conversation {seed} {index}" for index in range(count)]
    waiting = [Conversation(name, random_prompt(CONVERSATION_TOKENS - TURNS * TURN_TOKENS, name)) for name in names]
    choices, lock, samples = random.Random(seed), threading.Lock(), []

    def client(_: int) -> None:
        while True:
            with lock:
                if not waiting:
                    return
                conversation = waiting.pop(choices.randrange(len(waiting)))
            turn = f"{conversation.name} {conversation.turn}"
            conversation.tokens += random_prompt(TURN_TOKENS - NEW_TOKENS, turn)
            sample = ask(random.Random(turn).choice(servers), conversation.tokens)
            conversation.tokens += sample.tokens
            conversation.turn += 1
            with lock:
                samples.append(sample)
                if conversation.turn < TURNS:
                    waiting.append(conversation)

    sources = ("local_compute", "local_cache_hit", "external_kv_transfer")
    before, start = [prompt_tokens(servers, source) for source in sources], time.perf_counter()
    with ThreadPoolExecutor(CONVERSATION_CLIENTS) as clients:
        list(clients.map(client, range(CONVERSATION_CLIENTS)))
    figures = percentiles(samples, time.perf_counter() - start)
    tokens = [prompt_tokens(servers, source) - old for source, old in zip(sources, before, strict=True)]
    return figures | {
        f"{source}_percent": 100 * part / sum(tokens) for source, part in zip(sources, tokens, strict=True)
    }


def measure_conversations(contenders: Contenders, rounds: int) -> None:
    runs = defaultdict(list)
    for turn in range(rounds):
        for name, servers in in_turns(contenders, turn):
            runs[name].append(converse(servers, turn))
    print_table("conversations", runs)


def measure_restarted(contenders: Contenders, prompts: list[list[int]], expected: list[Sample]) -> bool:
    """The rivals' servers have kept running, since vLLM's own connector would miss after a restart."""
    restarted, new = contenders["spinlane"]
    ask(new, [1])
    asked = {name: servers for name, servers in contenders.items() if name != "spinlane"}
    asked |= {"spinlane, restarted": [restarted], "spinlane, new server": [new]}
    hits = defaultdict(list)
    for turn, prompt in enumerate(prompts):
        for name, (server, *_) in in_turns(asked, turn):
            hits[name].append(ask_for_hit(server, prompt))
    show("hit beside a restart", hits)
    print()
    longer = [ask_for_hit(restarted, [*prompt, 1]) for prompt in prompts]
    return are_alike("restarted", {"none": expected, "spinlane": longer}) & were_loaded(hits)


@contextlib.contextmanager
def daemon(command: list[str], is_ready: Callable[[], bool], log: Path) -> Iterator[None]:
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True) as process,
    ):
        try:
            while not is_ready():
                if process.poll() is not None:
                    raise RuntimeError(f"the daemon has ended: {log.read_text()}")
                time.sleep(0.1)
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def connector(name: str, settings: Json) -> Json:
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": settings}


@contextlib.contextmanager
def spinlane_cache(command: str, capacity_bytes: int, log: Path) -> Iterator[Json]:
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "cache")
        arguments = ["cache", "serve", f"--socket={socket}", f"--capacity={capacity_bytes}"]
        with daemon([command, *arguments], socket.exists, log):
            yield connector("SpinlaneCacheConnector", {"socket": str(socket)})


@contextlib.contextmanager
def pegaflow(port: int, capacity_bytes: int, log: Path) -> Iterator[Json]:
    """It needs the package pegaflow-llm-cu13. Unless told otherwise, its HTTP server listens on every interface."""
    os.environ["PYTHONHASHSEED"] = "0"  # Its keys are vLLM's block hashes, which two servers must agree on.
    arguments = [f"--addr=127.0.0.1:{port}", f"--http-addr=127.0.0.1:{port + 1}", "--devices=0"]
    command = [sys.executable, "-m", "pegaflow._server", *arguments, f"--pool-size={capacity_bytes >> 20}mb"]
    with daemon(command, lambda: True, log):
        yield connector("PegaKVConnector", {"pegaflow.port": port}) | {"kv_connector_module_path": "vllm_pegaflow"}


def wait_until_ready(contenders: Contenders) -> None:
    for servers in contenders.values():
        for server in servers:
            server.wait_until_ready()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("rivals", nargs="*", default=[*OFFLOADING], help=f"of {', '.join(OFFLOADING)}, pegaflow")
    parser.add_argument("--spinlane", default="spinlane", help="the command, which runs the daemon")
    parser.add_argument("--host-gib", type=float, default=18, help="each connector's host memory, for both servers")
    parser.add_argument("--rounds", type=int, default=2, help="how many runs with many clients to time")
    parser.add_argument("--first-port", type=int, default=8100)
    parser.add_argument("--logs", type=Path, default=Path("vllm-logs"), help="the folder for the servers' logs")
    args, passed_on = parser.parse_known_args()
    if unknown := set(args.rivals) - {*OFFLOADING, "pegaflow"}:
        parser.error(f"there is no rival {unknown.pop()}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))

    model = args.logs / "model"
    model.mkdir(parents=True, exist_ok=True)
    (model / "config.json").write_text(json.dumps(LLAMA_3_1_8B))
    arguments = [str(model), *SERVE_OPTIONS, cuda_graphs(*GRAPH_TOKENS)]
    arguments += ["--gpu-memory-utilization=0.13", f"--kv-cache-memory-bytes={KV_GIB << 30}", *passed_on]
    ports, host_bytes = itertools.count(args.first_port, 2), int(args.host_gib * 2**30)

    with contextlib.ExitStack() as running:
        transfers = {
            "none": None,
            "spinlane": running.enter_context(spinlane_cache(args.spinlane, host_bytes, args.logs / "daemon.log")),
        }
        for name in args.rivals:
            if name == "pegaflow":
                transfers[name] = running.enter_context(pegaflow(next(ports), host_bytes, args.logs / "pegaflow.log"))
            else:
                settings = OFFLOADING[name] | {"cpu_bytes_to_use": host_bytes // 2}
                transfers[name] = connector("OffloadingConnector", settings)

        def start(name: str) -> Server:
            port = next(ports)
            server = Server(transfers[name], port, arguments, args.logs / f"{name}-{port}.log")
            running.callback(server.stop)
            return server

        contenders = {name: [start(name)] for name in transfers}
        wait_until_ready(contenders)
        prompts = [random_prompt(PROMPT_TOKENS, str(turn)) for turn in range(PROMPTS)]
        are_equal, expected = measure_alone(contenders, prompts)
        if args.rounds:
            measure_busy(contenders, args.rounds)
        contenders.pop("none")[0].stop()
        # The busy run may have evicted these.
        for prompt, (server,) in itertools.product(prompts, contenders.values()):
            ask(server, prompt)
        os.killpg(contenders["spinlane"][0].process.pid, signal.SIGKILL)
        contenders["spinlane"][0] = start("spinlane")
        for name, servers in contenders.items():
            servers.append(start(name))
        wait_until_ready(contenders)
        are_equal &= measure_restarted(contenders, prompts, expected)
        measure_conversations(contenders, args.rounds)
    if not are_equal:
        sys.exit("the tokens differ, or were not loaded")


if __name__ == "__main__":
    main()
