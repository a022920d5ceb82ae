"""Real vLLM servers and vllm-router, and the requests that the tests make of them."""

import contextlib
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import time
from dataclasses import dataclass

import httpx
import psutil
import pytest
from hosts import DEVICE
from launcher import launch
from prometheus_client.parser import text_string_to_metric_families

# How long a test waits for anything. A lease lasts far longer, so blocks that come back have not merely expired.
LIMIT_SECONDS = 240
LEASE_SECONDS = 3000
BLOCK_TOKENS = 32
MOST_RUNNING = 4
NEW_TOKENS = 4
# A server that is sent only token ids starts seconds sooner with these.
NO_TOKENIZER = ("--skip-tokenizer-init", "--return-tokens-as-token-ids")

# The system gives outgoing connections ports from 32768 up, so none takes a port of these while its server restarts.
PORTS = itertools.count(random.randrange(20000, 30000))
SEEDS = itertools.count()


def free_port():
    for port in PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def eventually(what, condition):
    deadline = time.monotonic() + LIMIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.05)


def new_prompt(length, seed):
    """Random tokens that end by repeating their start, so that the model goes on by reading the first block."""
    tokens = random.Random(f"{length}/{seed}").sample(range(1000, 20000), length)
    return tokens[:-3] + tokens[:3] if length > 8 else tokens


@dataclass
class Answer:
    tokens: list[int]
    logprobs: list[float]

    def __eq__(self, other):
        """One wrong block may leave the tokens as they were, but it moves their probabilities far more than this."""
        return self.tokens == other.tokens and self.logprobs == pytest.approx(other.logprobs, abs=2e-3)


class Frontend:
    """What takes completion requests: a server, or the router."""

    def __init__(self, port=None, socket_path=None):
        self.url = f"http://127.0.0.1:{port or 80}"
        # A connection that is kept alive may be closed by the server just as a request is sent on it.
        transport = httpx.HTTPTransport(uds=socket_path, limits=httpx.Limits(max_keepalive_connections=0))
        self.client = httpx.Client(base_url=self.url, transport=transport, timeout=LIMIT_SECONDS, trust_env=False)

    def is_healthy(self):
        try:
            return self.client.get("/health").is_success
        except httpx.TransportError:
            return False

    @staticmethod
    def body(prompt, **options):
        usual = {"model": "model", "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        return usual | {"prompt": prompt, "logprobs": 0, "return_token_ids": True} | options

    def post(self, prompt, **options):
        return self.client.post("/v1/completions", json=self.body(prompt, **options))

    def stream(self, prompt, **options):
        """A context whose end hangs up."""
        return self.client.stream("POST", "/v1/completions", json=self.body(prompt, stream=True, **options))

    def answers(self, prompt, **options):
        response = self.post(prompt, **options)
        assert response.is_success, response.text
        return [Answer(each["token_ids"], each["logprobs"]["token_logprobs"]) for each in response.json()["choices"]]

    def answer(self, prompt, **options):
        (answer,) = self.answers(prompt, **options)
        return answer


class Server(Frontend):
    """One `vllm serve`. On another host it is reached by a Unix socket."""

    def __init__(self, model, role, logs, *options, policy="fail", settings=None, apart=False, host=None):
        self.log, self.host = logs / f"{role}.log", host
        if host:
            super().__init__(socket_path=str(logs / role))
            listen = [f"--uds={logs / role}"]
        else:
            super().__init__(port := free_port())
            listen = ["--host=127.0.0.1", f"--port={port}"]
        connector = {
            "kv_connector": "SpinlaneConnector",
            "kv_role": role,
            "kv_load_failure_policy": policy,
            "kv_connector_extra_config": {"lease_seconds": LEASE_SECONDS} | (settings or {}),
        }
        self.arguments = [str(model), *listen, *cpu_options(), f"--kv-transfer-config={json.dumps(connector)}"]
        self.arguments += ["--served-model-name=model", *options]
        self.environment = cpu_environment(apart) | {"VLLM_SERVER_DEV_MODE": "1"}
        if host:
            # UCX would otherwise see that the two hosts share memory, and leave the cable idle.
            self.environment |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": DEVICE, "SPINLANE_TOKEN": "both hosts know it"}

    def start(self):
        self.process = launch(self.arguments, self.environment, self.log, self.host)

    def wait_until_ready(self):
        def is_ready():
            assert self.process.is_alive(), f"{self.log.name} ends:\n{self.log.read_text()[-6000:]}"
            return self.is_healthy()

        eventually(f"the {self.log.stem} serves", is_ready)

    def kill(self):
        """Kills all its processes, and returns when they have gone."""
        if self.process.is_alive():
            family = [psutil.Process(self.process.pid)]
            family += family[0].children(recursive=True)
        else:
            family = []
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        eventually("its processes have gone", lambda: not any(map(is_running, family)))

    def metric(self, name, **labels):
        """The sum of the samples that have those labels."""
        lines = [line for line in self.client.get("/metrics").text.splitlines() if line.startswith(f"vllm:{name}")]
        families = text_string_to_metric_families("\n".join(lines))
        samples = [sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def prompt_tokens(self, source):
        return self.metric("prompt_tokens_by_source_total", source=source)

    def holds_blocks(self):
        return self.metric("kv_cache_usage_perc") > 0

    def forget_prefixes(self):
        eventually("the prefix cache is reset", lambda: self.client.post("/reset_prefix_cache").json()["success"])


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def cpu_options():
    return [
        "--dtype=float32",  # In float32 the tokens do not depend on how requests are batched.
        "--enforce-eager",
        '--compilation-config={"custom_ops": ["none"]}',
        "--generation-config=vllm",
        "--max-model-len=1024",
        "--max-num-batched-tokens=128",  # Most prompts are then prefilled in chunks.
        f"--max-num-seqs={MOST_RUNNING}",
        f"--block-size={BLOCK_TOKENS}",
        "--kv-cache-memory-bytes=256M",
    ]


def cpu_environment(apart=False):
    """With `apart`, the scheduler and each worker have a process of their own."""
    return {
        "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(apart)),
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "HF_HUB_OFFLINE": "1",
    }


@dataclass
class Pair:
    prefiller: Server
    decoder: Server

    def expected(self, prompt):
        """The answer of one server alone. The salt keeps it from sharing blocks with any other request."""
        return self.prefiller.answer(prompt, cache_salt=f"alone-{next(SEEDS)}")

    def prefill(self, prompt):
        """Does the first half of a router's work, and returns the parameters for the decoder."""
        response = self.prefiller.post(prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
        assert response.is_success, response.text
        return response.json()["kv_transfer_params"]

    def check_hand_over(self, prompt):
        expected = self.expected(prompt)
        with self.crossing([prompt]):
            assert self.decoder.answer(prompt, kv_transfer_params=self.prefill(prompt)) == expected

    @contextlib.contextmanager
    def crossing(self, prompts):
        """Checks that the decoder pulls these prompts and computes only their last tokens, and that all blocks return.

        Equal answers alone would prove nothing, since a decoder can compute what it fails to pull.
        """
        pulled, computed = (self.decoder.prompt_tokens(each) for each in ("external_kv_transfer", "local_compute"))
        yield
        self.wait_until_blocks_return()
        assert self.decoder.prompt_tokens("external_kv_transfer") - pulled >= sum(len(each) - 1 for each in prompts)
        assert self.decoder.prompt_tokens("local_compute") - computed <= len(prompts)

    def wait_until_blocks_return(self):
        eventually("the prefiller's blocks are free", lambda: not self.prefiller.holds_blocks())
        eventually("the decoder's blocks are free", lambda: not self.decoder.holds_blocks())


@contextlib.contextmanager
def running(prefiller, decoder):
    with contextlib.ExitStack() as servers:
        for server in (prefiller, decoder):
            server.start()
            servers.callback(server.kill)
        prefiller.wait_until_ready()
        decoder.wait_until_ready()
        yield Pair(prefiller, decoder)


@contextlib.contextmanager
def router_of(pair, logs):
    router = Frontend(port := free_port())
    command = ["vllm-router", "--host=127.0.0.1", f"--port={port}", "--vllm-pd-disaggregation", "--disable-retries"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}", "--worker-startup-check-interval=1"]
    command += ["--prefill", pair.prefiller.url, "--decode", pair.decoder.url]
    with (logs / "router.log").open("a") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            eventually("the router serves", lambda: process.poll() is not None or router.is_healthy())
            assert process.poll() is None, "the router has ended"
            yield router
        finally:
            process.kill()
