"""A KV connector with which vLLM keeps KV in the host's cache, and shares it with every other server there."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

_NAME = "SpinlaneCacheConnector"


def _watch_workers() -> None:
    """vLLM makes a connector only after the model has loaded, which is too late to start pinning."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_device = WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def init_device_and_start(wrapper: WorkerWrapperBase) -> None:
        init_device(wrapper)
        if transfer := wrapper.vllm_config.kv_transfer_config:
            for extra_config in _extra_configs(vars(transfer)):
                from ._hooks import start_worker

                start_worker(wrapper.worker, extra_config)

    WorkerWrapperBase.init_device = init_device_and_start


def _extra_configs(transfer: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Those of this connector, which may lie in a `MultiConnector`."""
    extra_config = transfer.get("kv_connector_extra_config") or {}
    if transfer.get("kv_connector") == _NAME:
        yield extra_config
    for child in extra_config.get("connectors", ()):
        yield from _extra_configs(child)
