"""The manual's pages, the blocks of code in them, and a way to run those."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCED = re.compile(r"^```(?P<label>[^\n]*)\n(?P<code>.*?)^```$", re.DOTALL | re.MULTILINE)
# The ports that examples listen on. Each run replaces them with free ones.
PORTS = re.compile(r"\b(7700|8000|8100|8200|18620)\b")


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    needs: str  # What follows the language on the opening fence.
    code: str

    def __str__(self):
        return f"{name_of(self.page)}:{self.line}"


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks_of(page):
    text = page.read_text()
    for match in FENCED.finditer(text):
        language, _, needs = match["label"].partition(" ")
        yield Block(page, text.count("\n", 0, match.start()) + 1, language, needs, match["code"])


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def localised(code, folder):
    """Moves the code's paths into `folder` and its ports to free ones, so that it meets nothing else on the machine."""
    with contextlib.ExitStack() as probes:
        ports = {port: probes.enter_context(socket.create_server(("127.0.0.1", 0))) for port in PORTS.findall(code)}
        return PORTS.sub(lambda port: str(ports[port[0]].getsockname()[1]), code).replace("/tmp/", f"{folder}/")


def run_script(script, folder, timeout, **environment):
    """Runs a bash script that must succeed, ends what it has left in the background, and returns its output."""
    log = folder / "output.log"
    # Daemons get the time to clean up.
    script = "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n" + localised(script, folder)
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=folder,
            env=os.environ | {"TMPDIR": str(folder)} | environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(timeout)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert shell.wait() == 0, f"it failed, or took over {timeout} s:\n{log.read_text()[-8000:]}"
    return log.read_text()
