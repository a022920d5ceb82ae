"""Starts a vLLM prefiller, a decoder and vllm-router on this host, and sends a request through them.

    python vllm_pair.py [MODEL] [--prompt TEXT] [--OPTION=VALUE...]

It needs the packages spinlane, vllm and vllm-router. Other options go to both `vllm serve`, which share one GPU.
Everything listens on loopback, and is stopped at the end.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_ports(count: int) -> list[int]:
    """These lie below the ports that the system gives out, so the servers' own sockets cannot take them first."""
    ports = []
    for port in range(8100, 9000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            ports.append(port)
    return ports[:count]


def fetch(port: int, path: str, body: dict[str, Any] | None = None) -> str:
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(f"http://{HOST}:{port}{path}", data, {"Content-Type": "application/json"})
    with HTTP.open(request, timeout=300) as response:
        return response.read().decode()


@contextlib.contextmanager
def started(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    print(f"$ {shlex.join(command)}", flush=True)
    # Without VLLM_HOST_IP, vLLM probes a public address to find its own, and its processes listen on that.
    environment = {"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", **os.environ}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until_healthy(process: subprocess.Popen[bytes], port: int, log: Path) -> None:
    while process.poll() is None:
        with contextlib.suppress(OSError):
            fetch(port, "/health")
            return
        time.sleep(0.5)
    sys.exit(f"the {log.stem} has ended:\n{log.read_text()[-4000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--prompt", default="What is the capital of France?")
    arguments, options = parser.parse_known_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    prefiller_port, decoder_port, router_port, metrics_port = free_ports(4)

    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = []
        for name, role, port in ("prefiller", "kv_producer", prefiller_port), ("decoder", "kv_consumer", decoder_port):
            command = ["vllm", "serve", arguments.model, f"--host={HOST}", f"--port={port}"]
            command += ["--kv-transfer-config", json.dumps({"kv_connector": "SpinlaneConnector", "kv_role": role})]
            # A fixed size keeps each server from measuring the GPU's free memory while the other one starts.
            command += ["--kv-cache-memory-bytes=2G", "--gpu-memory-utilization=0.1", "--max-model-len=2048", *options]
            log = logs / f"{name}.log"
            servers.append((stack.enter_context(started(command, log)), port, log))
        for server in servers:
            wait_until_healthy(*server)

        command = ["vllm-router", f"--host={HOST}", f"--port={router_port}", "--vllm-pd-disaggregation"]
        command += ["--prefill", f"http://{HOST}:{prefiller_port}", "--decode", f"http://{HOST}:{decoder_port}"]
        command += [f"--prometheus-host={HOST}", f"--prometheus-port={metrics_port}"]
        log = logs / "router.log"
        wait_until_healthy(stack.enter_context(started(command, log)), router_port, log)

        messages = [{"role": "user", "content": arguments.prompt}]
        body = {"model": arguments.model, "messages": messages, "temperature": 0, "max_tokens": 32}
        reply = json.loads(fetch(router_port, "/v1/chat/completions", body))
        print(f"\n{arguments.prompt}\n{reply['choices'][0]['message']['content']}\n")

        pattern = r'^vllm:prompt_tokens_by_source_total\{.*source="external_kv_transfer".*\} (\S+)$'
        pulled = sum(map(float, re.findall(pattern, fetch(decoder_port, "/metrics"), re.MULTILINE)))
        print(f"The decoder pulled the cache of {pulled:.0f} of the prompt's {reply['usage']['prompt_tokens']} tokens.")


if __name__ == "__main__":
    main()
