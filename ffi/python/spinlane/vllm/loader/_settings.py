"""What an operator sets in `--model-loader-extra-config`, and the options of vLLM that the loader refuses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from vllm.config import VllmConfig

NAME = "--load-format spinlane"


@dataclass(frozen=True)
class Settings:
    socket: str = ""
    timeout_seconds: float = 30.0

    @classmethod
    def parse(cls, extra_config: Mapping[str, Any]) -> Settings:
        names = [field.name for field in fields(cls)]
        if unknown := sorted(set(extra_config) - set(names)):
            raise ValueError(f"{NAME} has no setting {unknown[0]!r}; it has {', '.join(names)}")
        return cls(**extra_config)

    def __post_init__(self) -> None:
        if not (isinstance(self.socket, str) and self.socket):
            raise ValueError(f"""{NAME} needs the store's socket: --model-loader-extra-config '{{"socket": "PATH"}}'""")
        seconds = self.timeout_seconds
        if type(seconds) not in (int, float) or not 0 <= seconds <= 86400:
            raise ValueError(f"{NAME}'s timeout_seconds is {seconds!r}; give a number from 0 to 86400")


def check_supported(config: VllmConfig) -> None:
    if refused := list(_unsupported(config)):
        raise ValueError(f"{NAME} does not support {'; '.join(refused)}")


def _unsupported(config: VllmConfig) -> Iterator[str]:
    if config.device_config.device_type not in ("cpu", "cuda"):
        yield f"the device {config.device_config.device_type}"
    if config.weight_transfer_config is not None:
        yield "weight updates (--weight-transfer-config), which write to the weights"
    if config.parallel_config.enable_eplb or config.parallel_config.enable_elastic_ep:
        yield "expert rebalancing (--enable-eplb), which writes to the weights"
    offload, engram = config.offload_config, config.engram_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size or (engram and engram.cpu_offload):
        yield "offloading weights to the host (--cpu-offload-gb, --offload-group-size, Engram's cpu_offload)"
