"""Settings that vLLM reads when it is imported, and what the tests with servers share."""

import gc
import os
from pathlib import Path

import pytest

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
    # Without these vLLM probes a public address to find its own, listens on it, and reports its usage.
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
)
# Importing vLLM makes millions of objects, and each collection would walk them.
gc.set_threshold(100_000)
pytest.register_assert_rewrite("cache_hits", "hand_overs", "servers")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makemodule(module_path):
    """The launcher imports vLLM on one core, while this process does so on another."""
    if "from servers import" in module_path.read_text():
        from launcher import start_importing

        start_importing()


@pytest.fixture(scope="session")
def model():
    """The folder of a small model with real weights."""
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    return Path(path).parent


@pytest.fixture(scope="session")
def short_model(model, tmp_path_factory):
    """The same model with only its first layers, for tests of a feature that does not need all thirty."""
    from models import first_layers

    return first_layers(model, tmp_path_factory.mktemp("short"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Adds the ends of the servers' logs to the report of a failure."""
    report = yield
    if report.failed and (logs := item.funcargs.get("logs")):
        for log in sorted(logs.glob("*.log")):
            lines = [line for line in log.read_text(errors="replace").splitlines() if '"GET /' not in line]
            report.sections.append((log.name, "\n".join(lines[-60:])))
    return report


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """The folder for the logs of a module's servers."""
    return tmp_path_factory.mktemp("logs")
