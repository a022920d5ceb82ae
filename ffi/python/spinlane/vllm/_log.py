"""The connector's log."""

from vllm.logger import init_logger

# vLLM shows only the loggers below its own.
logger = init_logger("vllm.spinlane")
