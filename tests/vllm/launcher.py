"""Runs `vllm serve` in a fork of a process that has already imported vLLM, which is most of a server's start."""

import multiprocessing
import os
import signal
import sys
import threading

IMPORTED_ONCE = [
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.layers.rotary_embedding",
    "transformers.models.llama.modeling_llama",
]


def launch(arguments, environment, log, host=None):
    """Returns the process, which leads a process group."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTED_ONCE)
    process = context.Process(target=serve, args=(arguments, environment, log, host))
    process.start()
    return process


def serve(arguments, environment, log, host):
    os.setpgid(0, 0)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if host:
        host.enter()
    threading.Thread(target=end_with_the_tests, daemon=True).start()
    os.environ.update(environment)
    sys.argv = ["vllm", "serve", *arguments]
    from vllm.entrypoints.cli.main import main

    main()


def end_with_the_tests():
    """A server that holds a lease spins, so none may outlive tests that were killed."""
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)
