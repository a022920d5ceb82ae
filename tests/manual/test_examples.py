"""Every block of code in the manual runs, or is reported as skipped with the reason."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pages import BLOCKS, FENCED, PAGES, ROOT, blocks_of, name_of, run_script
from safetensors.numpy import save_file

BUILT = Path(os.environ["SPINLANE_BUILD_DIR"])
TIMEOUT_SECONDS = 240
# The words that may follow `sh` on an opening fence, and why such a block does not run with the rest of its page.
NEEDS = {
    "benchmark": "it is a benchmark",
    "checkout": "it builds or tests the checkout",
    "dynamo": "it needs Dynamo, so only its flags are checked, by tools/test-vllm",
    "gpu": "it needs a GPU",
    "install": "it installs spinlane, as tools/test-install does",
    "two-hosts": "it needs two hosts, so only its flags are checked",
    "vllm": "it needs vLLM, so tools/test-vllm checks its flags and tools/test-install runs it",
}
# Scripts get these as variables, since the paths in their text are moved, and a checkout may lie in /tmp.
PATHS = {"BUILT": str(BUILT), "INCLUDE": str(ROOT / "ffi/include"), "PYTHON": sys.executable}
# A real `cargo run` would build the engine again, with other features than those of the tests.
PRELUDE = """
cargo() {
    [[ ${*:1:4} == "run -p spinlane --example" && ${6---} == -- ]] || { echo "cannot run: cargo $*"; return 1; }
    "$BUILT/examples/$5" "${@:7}"
}
"""


def has_gpu():
    return shutil.which("nvidia-smi") and subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout[:3] == b"GPU"


def programs_of(page):
    return [block for block in blocks_of(page) if block.language in ("sh", "python", "c") and not block.needs]


def script_of(blocks):
    """Shell and C blocks run in turn. The Python blocks are one program, which runs in the place of the first."""
    python = [block for block in blocks if block.language == "python"]
    steps = [PRELUDE]
    for block in blocks:
        if block.language == "sh":
            steps.append(block.code)
        elif block.language == "c":
            flags = '-std=c99 -Wall -Wpedantic -Wconversion -Werror -I"$INCLUDE" -L"$BUILT" -lspinlane'
            steps.append(f"${{CC:-cc}} -o program -xc - {flags} <<'END_OF_BLOCK'\n{block.code}END_OF_BLOCK")
            steps.append("LD_LIBRARY_PATH=$BUILT ./program")
        elif block is python[0]:
            program = "".join(each.code for each in python)
            steps.append(f"\"$PYTHON\" - <<'END_OF_BLOCK'\n{program}END_OF_BLOCK")
    return "\n".join(steps)


@pytest.fixture
def folder(tmp_path_factory):
    """Its path is short enough for sockets, and it has the model that the examples take."""
    folder = tmp_path_factory.mktemp("page")
    save_file({"weight": np.arange(1 << 18, dtype="float32")}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_code_escapes_these_tests(page):
    labels = {(language, "") for language in ("sh", "python", "c", "rust", "json", "text")}
    labels |= {("sh", needs) for needs in NEEDS}
    assert [str(block) for block in blocks_of(page) if (block.language, block.needs) not in labels] == []
    prose = FENCED.sub("fenced", page.read_text())
    assert not re.findall(r".*(?:```|~~~|<pre).*|\n\n(?: {4}|\t).*", prose), "fence code at the start of a line"
    for block in blocks_of(page):
        if block.language == "json":
            json.loads(block.code)
        if block.language == "text":
            assert not re.match(r"\$ |(spinlane [a-z]|vllm |cargo |pip |python |import )", block.code), block
        if block.language == "rust":
            doctests = (ROOT / "engine/src/lib.rs").read_text()
            assert f'include_str!("../../{name_of(page)}")' in doctests, "add the page to the engine's doctests"


@pytest.mark.parametrize("page", [page for page in PAGES if programs_of(page)], ids=name_of)
def test_a_page_runs_from_top_to_bottom(page, folder):
    run_script(script_of(programs_of(page)), folder, TIMEOUT_SECONDS, **PATHS)


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.needs in NEEDS], ids=str)
def test_a_block_that_needs_more(block, folder):
    subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)
    # The command refuses an unknown subcommand or option before it comes to `--help`.
    for arguments in re.findall(r"^\s*(?:\w+=\S+ )*spinlane ([^#&|;>\n]*)", block.code.replace("\\\n", ""), re.M):
        subprocess.run(["spinlane", *shlex.split(arguments), "--help"], stdout=subprocess.DEVNULL, check=True)
    if not (block.needs == "gpu" and has_gpu()):
        pytest.skip(NEEDS[block.needs])
    run_script(script_of([block]), folder, TIMEOUT_SECONDS, **PATHS)


@pytest.mark.parametrize("example", sorted(ROOT.glob("engine/examples/*.rs")), ids=lambda path: path.name)
def test_some_page_runs_each_rust_example(example):
    assert any(re.search(rf"--example {example.stem}\b", block.code) for block in BLOCKS if not block.needs)
