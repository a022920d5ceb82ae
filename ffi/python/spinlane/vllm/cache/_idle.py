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


_ENGINE_MODULE = "vllm.v1.engine.core"
_conditions: set[Callable[[], bool]] = set()


def skip_sleeps_while(condition: Callable[[], bool]) -> None:
    """The sleep has no hook, so the engine's module gets a `time` of its own."""
    _conditions.add(condition)
    if engine := sys.modules.get(_ENGINE_MODULE):
        vars(engine)["time"] = SimpleNamespace(**vars(time) | {"sleep": _sleep})


def forget(condition: Callable[[], bool]) -> None:
    _conditions.discard(condition)
    if not _conditions and (engine := sys.modules.get(_ENGINE_MODULE)):
        vars(engine)["time"] = time


def _sleep(seconds: float) -> None:
    # No worker's wait takes the place of the module's other sleeps.
    follows_step = sys._getframe(1).f_code.co_name == "_process_engine_step"
    # Even a sleep of no length lets the engine's other threads run.
    time.sleep(0 if follows_step and any(condition() for condition in _conditions) else seconds)
