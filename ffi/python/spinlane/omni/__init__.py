"""Replaces sglang-omni's relays. Call `install` in every worker process, before its stages make their relays."""

import importlib.util
import sys

from .._imports import ImportWatcher
from .._settings import Nixl

__all__ = ["install"]

_PACKAGE = "sglang_omni.relay"
# For each relay that is to be replaced, the class attributes that its replacement overrides.
_wanted: dict[str, dict[str, object]] = {}


def install(*, cuda_ipc: bool = False, nixl: Nixl | None = None, force_nixl: bool = False) -> None:
    """Replaces `shm` and `nixl`, and on request `cuda_ipc`, now or as soon as the process imports sglang-omni's relays.

    `nixl` configures that relay. It uses shared memory between processes on one host, unless `force_nixl` is set.
    """
    if "sglang_omni" not in sys.modules and importlib.util.find_spec("sglang_omni") is None:
        raise ModuleNotFoundError("spinlane.omni needs sglang-omni, which is not installed", name="sglang_omni")
    wanted: dict[str, dict[str, object]] = {
        "shm": {},
        "nixl": {"nixl": nixl or Nixl(), "path": "nixl" if force_nixl else None},
    }
    if cuda_ipc:
        wanted["cuda_ipc"] = {}
    _wanted.update(wanted)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    if _PACKAGE in sys.modules:
        for name in wanted:
            _replace(name)


def _replace(name: str) -> None:
    from sglang_omni.relay.base import RELAY_REGISTRY

    from ._relays import RELAYS

    relay = RELAYS[name]
    RELAY_REGISTRY[name] = type(relay.__name__, (relay,), {"__module__": relay.__module__, **_wanted[name]})


def _after_import(module: str) -> None:
    # A built-in relay registers itself when its own module is imported, which may be long after the package.
    for name in _wanted:
        if module in (_PACKAGE, f"{_PACKAGE}.{name}"):
            _replace(name)


_watcher = ImportWatcher(_PACKAGE, _after_import)
