"""What the launcher's process imports once, for all the servers that are forked from it."""

import gc
import importlib

MODULES = [
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.layers.mamba.mamba_mixer2",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.layers.rotary_embedding",
    "transformers.models.llama.modeling_llama",
]

gc.disable()
for module in MODULES:
    importlib.import_module(module)
# vLLM collects garbage a dozen times while it starts. Each time would walk these objects, and so copy their pages.
gc.freeze()
gc.set_threshold(100_000)
gc.enable()
