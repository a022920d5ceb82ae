"""vLLM's interface to the loader.

Every vLLM worker imports this file, whatever its version, so the rest is imported only where the format is chosen.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from vllm.model_executor.model_loader import BaseModelLoader

from .. import _check_version

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import LoadConfig, ModelConfig, VllmConfig

    from ._rank import RankWeights

FORMAT = "spinlane"

# vLLM asks one loader for the weights' size, and then makes another to load them.
_sized: list[RankWeights] = []


class SpinlaneLoader(BaseModelLoader):
    _weights: RankWeights

    def __init__(self, load_config: LoadConfig) -> None:
        _check_version(f"--load-format {FORMAT}")
        from ._settings import Settings

        super().__init__(load_config)
        self._settings = Settings.parse(load_config.model_loader_extra_config)

    def get_external_weight_memory(self, vllm_config: VllmConfig) -> int:
        """Fills the store if need be. A GPU worker calls this before it measures its free memory.

        So the budget is the same for the first server and for those that wait for it. It is also the last moment
        before sleep mode's allocator, which would not give back the memory of the weights that have been stored.
        """
        from ._rank import RankWeights

        _sized[:] = [RankWeights(vllm_config, self._settings)]
        return _sized[0].charge()

    def load_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> nn.Module:
        from vllm.model_executor.model_loader import bind_model_loader

        from ._rank import RankWeights

        draft = vllm_config.speculative_config and vllm_config.speculative_config.draft_model_config
        if prefix or model_config is not vllm_config.model_config or model_config is draft:
            from ._checkpoint import default_loader

            # A store holds one model, so a draft is the server's own.
            return default_loader(self.load_config).load_model(vllm_config, model_config, prefix)
        self._weights = _sized.pop() if _sized else RankWeights(vllm_config, self._settings)
        model = self._weights.build_model()
        bind_model_loader(model, self)
        return model

    def download_model(self, model_config: ModelConfig) -> None:
        from ._checkpoint import default_loader

        default_loader(self.load_config).download_model(model_config)

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> NoReturn:
        from ._read_only import refuse

        refuse("loading weights into an existing model")

    def on_sleep(self, level: int) -> None:
        self._weights.sleep()

    def on_wake_up(self, tags: list[str] | None) -> None:
        if tags is None or "weights" in tags:
            self._weights.wake()
