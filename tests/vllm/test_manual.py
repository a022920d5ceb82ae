"""The manual's commands for vLLM.

vLLM's parser and the plugins check each command's flags. Starting every server would take some minutes, so the blocks
run in full only with SPINLANE_MANUAL_SERVERS=1, as `tools/test-install vllm` sets it.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from servers import LIMIT_SECONDS, cpu_environment
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from spinlane.vllm import _settings as connector
from spinlane.vllm.cache import _settings as cache
from spinlane.vllm.loader import _settings as loader

sys.path.append(str(Path(__file__).parents[1] / "manual"))
from pages import BLOCKS, ROOT, run_script  # noqa: E402

SETTINGS = {"SpinlaneConnector": connector.Settings, "SpinlaneCacheConnector": cache.Settings}
CPU_OPTIONS = shlex.join(["--dtype=float32", "--enforce-eager", '--compilation-config={"custom_ops": ["none"]}'])
# What each page promises of its block's output. The commands alone would succeed even if spinlane did nothing.
PROMISES = {
    "vllm.md": {r"vllm:spinlane_transfer_bytes_total\{.*\} [1-9]": 1, r'"text": ?" Paris': 1},
    "vllm-cache.md": {r"vllm:prompt_tokens_by_source_total\{.*external_kv_transfer.*\} [1-9]": 1},
    "vllm-weights.md": {r"Mapped \d+ tensors from the store": 2, "Loading the checkpoint": 1},
}
# With no PATH, the shell expands a block's variables and quotes, and starts nothing. A real `kill` could end a
# recording in the background before it is printed.
RECORDER = """
PATH=/nonexistent
command_not_found_handle() { :; }
kill() { :; }
vllm() { printf '%s\\n' "$(printf '%q ' "${@//$'\\n'/ }")" >&3; }
python() { [[ $2 != dynamo.vllm ]] || vllm serve "${@:7}"; }
exec 3>&1 >/dev/null
"""


@pytest.fixture(scope="module")
def parser():
    return make_arg_parser(FlexibleArgumentParser())


def check_flags(parser, flags):
    arguments = parser.parse_args(flags)
    if arguments.load_format == "spinlane":
        loader.Settings.parse(arguments.model_loader_extra_config)
    else:
        config = arguments.kv_transfer_config
        SETTINGS[config.kv_connector].parse(config.kv_connector_extra_config)


@pytest.mark.parametrize(
    "block", [block for block in BLOCKS if re.search(r"vllm serve|dynamo\.vllm", block.code)], ids=str
)
def test_the_flags_of_a_block(block, parser, tmp_path):
    script = f"{RECORDER}{block.code}wait"
    recorded = subprocess.run(["bash", "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, text=True, timeout=60)
    commands = [shlex.split(line) for line in recorded.stdout.splitlines()]
    assert commands
    for subcommand, *flags in commands:
        assert subcommand == "serve"
        check_flags(parser, flags)


def test_the_flags_in_the_readme(parser):
    flags = re.findall(r"`(--(?:kv-transfer-config|load-format) [^`]*)`", (ROOT / "README.md").read_text())
    assert len(flags) == 3
    for each in flags:
        check_flags(parser, shlex.split(each))


@pytest.mark.skipif(not os.getenv("SPINLANE_MANUAL_SERVERS"), reason="it starts servers: set SPINLANE_MANUAL_SERVERS=1")
@pytest.mark.parametrize("block", [block for block in BLOCKS if block.needs == "vllm"], ids=str)
def test_a_block_runs(block, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (folder / "spinlane").symlink_to(os.environ["SPINLANE_BIN"])
    (folder / "vllm").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.prefix)}/bin/vllm "$@" {CPU_OPTIONS}\n')
    (folder / "vllm").chmod(0o755)
    code = re.sub(r"--device (cuda:0|all)", "--device cpu", block.code)
    output = run_script(code, folder, 3 * LIMIT_SECONDS, PATH=f"{folder}:{os.environ['PATH']}", **cpu_environment())
    promises = PROMISES[block.page.name]
    assert {pattern: len(re.findall(pattern, output)) for pattern in promises} == promises, output[-8000:]
