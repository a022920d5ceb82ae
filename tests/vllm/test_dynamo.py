"""Dynamo's own frontend and workers, with the connector. They are tested only where `ai-dynamo` is installed."""

import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from hosts import can_make_hosts, two_hosts
from servers import LEASE_SECONDS, cpu_environment, cpu_options, eventually

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("dynamo"), reason="needs the package ai-dynamo")
FRONTEND, PREFILLER, DECODER = 8000, 8100, 8200
FETCH = """
import sys, urllib.request as web
request = web.Request(sys.argv[1], sys.stdin.buffer.read() or None, {"Content-Type": "application/json"})
sys.stdout.buffer.write(web.build_opener(web.ProxyHandler({})).open(request).read())
"""


def kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def fetch(short_model, logs):
    """Dynamo listens on every interface, so it runs on a host of its own, and this asks it from there."""
    if not can_make_hosts():
        pytest.skip("this user cannot make network namespaces")
    with two_hosts() as (host, _), contextlib.ExitStack() as processes:
        python, started = [*host.entry, sys.executable], []

        def start(name, *arguments, **environment):
            environment |= {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(logs / "discovery")}
            environment = os.environ | cpu_environment() | environment
            log = processes.enter_context((logs / f"{name}.log").open("w"))
            command = [*python, "-m", *arguments]
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
            started.append(processes.enter_context(process))
            processes.callback(kill, process)

        def fetch(port, path, body=None):
            assert all(process.poll() is None for process in started), "one of Dynamo's processes has ended"
            command = [*python, "-c", FETCH, f"http://127.0.0.1:{port}{path}"]
            return subprocess.run(
                command, input=json.dumps(body) if body else "", capture_output=True, text=True
            ).stdout

        start("frontend", "dynamo.frontend", f"--http-port={FRONTEND}", DYN_LOG="warn")
        for mode, role, port in ("prefill", "kv_producer", PREFILLER), ("decode", "kv_consumer", DECODER):
            connector = {"kv_connector": "SpinlaneConnector", "kv_role": role}
            connector["kv_connector_extra_config"] = {"lease_seconds": LEASE_SECONDS}
            options = [f"--model={short_model}", "--served-model-name=model", f"--disaggregation-mode={mode}"]
            options += [*cpu_options(), f"--kv-transfer-config={json.dumps(connector)}"]
            start(mode, "dynamo.vllm", *options, DYN_SYSTEM_PORT=str(port))
        eventually("Dynamo serves", lambda: '"model"' in fetch(FRONTEND, "/v1/models"))
        yield fetch


def test_the_same_flag_works_in_dynamo(logs, fetch):
    def metric(port, pattern):
        return sum(map(float, re.findall(rf"^vllm:{pattern}.* (\S+)$", fetch(port, "/metrics"), re.MULTILINE)))

    def ask(prompt):
        body = {"model": "model", "prompt": prompt, "max_tokens": 4, "temperature": 0}
        return json.loads(fetch(FRONTEND, "/v1/completions", body) or "{}")

    pulled = 'prompt_tokens_by_source_total.*source="external_kv_transfer"'
    eventually("the frontend uses the prefiller", lambda: ask("Hello there") and metric(DECODER, pulled))
    before, reply = metric(DECODER, pulled), ask("one two three four five " * 20)
    assert reply["usage"]["completion_tokens"] == 4
    eventually("it is counted", lambda: metric(DECODER, pulled) - before >= reply["usage"]["prompt_tokens"] - 1)
    eventually("the prefiller's blocks are free", lambda: metric(PREFILLER, "kv_cache_usage_perc") == 0)
    assert metric(DECODER, "spinlane_transfer_bytes_total") > 0 == metric(DECODER, "spinlane_failures_total")
