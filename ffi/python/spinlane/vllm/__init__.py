"""Plugins with which vLLM splits prefill and decode, keeps KV in the host's cache, and maps weights from the store.

Every vLLM process calls `register`, through an entry point. A plugin is imported only where it is chosen.
"""

from __future__ import annotations

import importlib
import sys

from .._imports import when_imported
from . import cache, loader

_NAME = "SpinlaneConnector"
_CONNECTORS = {_NAME: ".connector", cache._NAME: ".cache.connector"}
_VLLM_SERIES = "0.35"


def register() -> None:
    """Adds our names to those that `--kv-transfer-config` and `--load-format` accept. It may be called again."""
    from vllm import __version__ as version
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    try:
        for name in _CONNECTORS:
            KVConnectorFactory.register_connector(name, __name__, name)
    except ValueError:
        return  # The names are registered already.
    # Only a worker needs these parts of vLLM, which are slow to import.
    when_imported("vllm.model_executor.model_loader", loader._register)
    if version.startswith(f"{_VLLM_SERIES}."):
        when_imported("vllm.v1.worker.worker_base", cache._watch_workers)


def _check_version(name: str) -> None:
    from vllm import __version__ as version

    if not version.startswith(f"{_VLLM_SERIES}."):
        raise RuntimeError(
            f"{name} is tested with vLLM {_VLLM_SERIES} only, and this is vLLM {version}. "
            f"Install 'vllm=={_VLLM_SERIES}.*', or a spinlane that knows this version."
        )


def __getattr__(name: str) -> type:
    """Checks vLLM's version first, since another one may lack what the connector imports."""
    if name not in _CONNECTORS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _check_version(name)
    connector: type = getattr(importlib.import_module(_CONNECTORS[name], __name__), name)
    _register_with_dynamo()
    return connector


def _register_with_dynamo() -> None:
    """A worker of Dynamo has a table of connectors, which it imports before it asks vLLM for this one.

    Its entry for NixlConnector asks a prefiller for parameters and passes them on unread, which suits this one too.
    """
    protocols = getattr(sys.modules.get("dynamo.vllm.kv_connector_protocols"), "KV_CONNECTOR_PROTOCOLS", {})
    if "NixlConnector" in protocols:
        protocols.setdefault(_NAME, protocols["NixlConnector"])
