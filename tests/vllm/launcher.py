"""Runs `vllm serve` in a fork of a process that has already imported vLLM, which is most of a server's start."""

import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing import forkserver
from unittest import mock


def start_importing():
    """Returns at once, so tests that need no server can run meanwhile."""
    multiprocessing.set_forkserver_preload(["preloaded"])
    # The fork server of Python 3.11 does not take over this process's path.
    with mock.patch.dict(
        os.environ, PYTHONPATH=os.pathsep.join([os.path.dirname(__file__), os.getenv("PYTHONPATH", "")])
    ):
        forkserver.ensure_running()


def launch(arguments, environment, log, host=None):
    """Returns the process, which leads a process group."""
    start_importing()
    process = multiprocessing.get_context("forkserver").Process(target=serve, args=(arguments, environment, log, host))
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
