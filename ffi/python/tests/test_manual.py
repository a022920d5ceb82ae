"""The manual's Python programs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.parametrize("page", ["start.md", "python.md"])
def test_a_page_runs_from_top_to_bottom(page, serve_store, cache_daemon):
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    program = "\n".join(blocks).replace("/tmp/weights", str(serve_store()))
    program = program.replace("/tmp/kv-cache", str(cache_daemon.start()))
    subprocess.run([sys.executable, "-c", program], check=True)
