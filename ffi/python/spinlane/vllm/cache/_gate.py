"""Which stream a load follows. Behind the model's, it would wait for a whole step that does not concern it."""

from __future__ import annotations

import torch
from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheConfig


def steps_touch_free_blocks(config: VllmConfig, cache_config: KVCacheConfig) -> bool:
    """`config` is the server's own, and not a `MultiConnector`'s copy for its child.

    A server that knows that it loads frees a request's blocks only after the last step that uses them. That does not
    cover zeroing, windows or drafts.
    """
    return (
        not config.kv_transfer_config.is_kv_consumer
        or cache_config.needs_kv_cache_zeroing
        or any(group.manager_cls is not FullAttentionManager for group in cache_config.kv_cache_groups)
        or config.speculative_config is not None
    )


class LoadGate:
    def __init__(self, device: torch.device, *, follows_steps: bool) -> None:
        self.follows_steps = follows_steps
        self._stream = None if follows_steps or device.type != "cuda" else torch.cuda.Stream(device)
        self._is_behind = False

    def follow_once(self) -> None:
        """The next load waits for all that is queued by then, as vLLM's own writes to the cache after a sleep."""
        self._is_behind = False

    def stream(self) -> torch.cuda.Stream | None:
        """None stands for the model's."""
        if self._stream is not None and not self._is_behind:
            self._stream.wait_stream(torch.cuda.current_stream())
            self._is_behind = True
        return self._stream
