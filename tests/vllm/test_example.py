"""The example, which starts its servers by the real command and gives the connector no settings."""

import os
import re
import subprocess
import sys
from pathlib import Path

from servers import LIMIT_SECONDS, cpu_environment, cpu_options

EXAMPLE = Path(__file__).parents[2] / "ffi/python/examples/vllm_pair.py"


def test_it_answers_from_a_pulled_cache(model):
    command = [sys.executable, EXAMPLE, model, *cpu_options()]
    with subprocess.Popen(command, env=os.environ | cpu_environment(), stdout=subprocess.PIPE, text=True) as example:
        try:
            output, _ = example.communicate(timeout=2 * LIMIT_SECONDS)
        finally:
            example.terminate()  # It then stops its servers.
    assert example.returncode == 0 and "Paris" in output, output
    pulled, total = map(int, re.search(r"the cache of (\d+) of the prompt's (\d+) tokens", output).groups())
    assert pulled >= total - 1 > 0
