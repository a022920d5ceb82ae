"""How an engine with nothing to compute waits for a load.

vLLM sleeps for a millisecond after each step without a forward pass, and two such steps lie between the end of a load
and the request's first token. So the workers spend that millisecond waiting for the load, and the engine stays awake.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from types import SimpleNamespace

# A new request is noticed as soon as with vLLM's own sleep.
WAIT_SECONDS = 0.001


def skip_sleeps_while(condition: Callable[[], bool]) -> None:
    """The sleep has no hook, so the engine's module gets a `time` of its own. A process has one engine."""

    def sleep(seconds: float) -> None:
        # Even a sleep of no length lets the engine's other threads run.
        time.sleep(0 if condition() else seconds)

    if engine := sys.modules.get("vllm.v1.engine.core"):
        vars(engine)["time"] = SimpleNamespace(**vars(time) | {"sleep": sleep})
