"""The worker of vllm_pairs.py, for `--load-format dummy`.

vLLM's dummy weights are all near zero, so attention adds almost nothing to the output. This worker draws weights of a
usual size, the same in every process, so that a wrong KV cache changes the tokens.
"""

import zlib
from typing import Any

import torch
from vllm.v1.worker import gpu_worker


class Worker(gpu_worker.Worker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        for name, weight in self.get_model().named_parameters():
            if "norm" in name:
                weight.data.fill_(1)
            else:
                generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
                weight.data.normal_(0, 0.02, generator=generator)
