"""A KV connector with which vLLM splits prefill and decode over spinlane.

Every vLLM process calls `register`, through an entry point. The connector is imported only where it is chosen.
"""

from __future__ import annotations

import sys

_NAME = "SpinlaneConnector"
_VLLM_SERIES = "0.35"


def register() -> None:
    """Makes `SpinlaneConnector` a name that `--kv-transfer-config` accepts. It may be called again."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    try:
        KVConnectorFactory.register_connector(_NAME, __name__, _NAME)
    except ValueError:
        pass  # The name is registered already.


def __getattr__(name: str) -> type:
    """Checks vLLM's version first, since another one may lack what the connector imports."""
    if name != _NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm import __version__ as version

    if not version.startswith(f"{_VLLM_SERIES}."):
        raise RuntimeError(
            f"{_NAME} is tested with vLLM {_VLLM_SERIES} only, and this is vLLM {version}. "
            f"Install 'vllm=={_VLLM_SERIES}.*', or a spinlane that knows this version."
        )
    from .connector import SpinlaneConnector

    _register_with_dynamo()
    return SpinlaneConnector


def _register_with_dynamo() -> None:
    """A worker of Dynamo has a table of connectors, which it imports before it asks vLLM for this one.

    Its entry for NixlConnector asks a prefiller for parameters and passes them on unread, which suits this one too.
    """
    protocols = getattr(sys.modules.get("dynamo.vllm.kv_connector_protocols"), "KV_CONNECTOR_PROTOCOLS", {})
    if "NixlConnector" in protocols:
        protocols.setdefault(_NAME, protocols["NixlConnector"])
