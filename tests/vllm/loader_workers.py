"""A store's daemon, and vLLM's real workers without the server round them, which start in a fraction of its time."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import threading
from pathlib import Path

from launcher import end_with_the_tests, start_importing
from servers import LIMIT_SECONDS, cpu_environment, eventually

import spinlane

LOADS = "Loading the checkpoint"


class Daemon:
    def __init__(self, socket, *options, ranks=1):
        self.socket, self.ranks = str(socket), ranks
        self.options = [f"--device={','.join(['cpu'] * ranks)}", *options]

    def command(self, verb, *options):
        return [os.environ["SPINLANE_BIN"], "store", verb, f"--socket={self.socket}", *options]

    def start(self):
        self.process = subprocess.Popen(self.command("serve", *self.options), stdout=subprocess.DEVNULL)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def listing(self):
        return json.loads(subprocess.check_output(self.command("ls", "--json")))


class Workers:
    """The workers of one server, which map their weights from `daemon` if there is one. Keywords are vLLM's own."""

    def __init__(self, model, log, daemon=None, *, settings=None, before=None, **arguments):
        arguments = {"dtype": "float32", "max_model_len": 256, "skip_tokenizer_init": True} | arguments
        arguments |= {"model": str(model), "enforce_eager": True, "gpu_memory_utilization": 0.01}
        if daemon:
            extra = {"socket": daemon.socket, "timeout_seconds": LIMIT_SECONDS} | (settings or {})
            arguments |= {"load_format": "spinlane", "model_loader_extra_config": extra}
        start_importing()
        context = multiprocessing.get_context("forkserver")
        self.log, (self.pipe, theirs) = log, context.Pipe()
        log.touch()
        self.process = context.Process(target=_serve, args=(arguments, before, log, theirs))
        self.process.start()
        theirs.close()

    def call(self, function, *arguments):
        """Calls a function with each worker, or else its method of that name, and raises what its start raised."""
        with contextlib.suppress(BrokenPipeError):
            self.pipe.send((function, arguments))
        assert self.pipe.poll(LIMIT_SECONDS), f"{self.log.name} does not answer"
        if isinstance(result := self.pipe.recv(), Exception):
            raise result
        return result

    def state(self):
        return self.call(_state)

    def has_loaded(self):
        self.call(_nothing)
        return LOADS in self.log.read_text()

    def wait_for_log(self, text):
        eventually(f"{self.log.name} says {text!r}", lambda: self.pipe.poll() or text in self.log.read_text())
        assert text in self.log.read_text(), self.pipe.recv()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def _serve(arguments, before, log, pipe):
    os.setpgid(0, 0)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    threading.Thread(target=end_with_the_tests, daemon=True).start()
    os.environ.update(cpu_environment(apart=arguments.get("tensor_parallel_size", 1) > 1))
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.executor.abstract import Executor

    executor = None
    while True:
        try:
            if executor is None:
                config = EngineArgs(**arguments).create_engine_config()
                if before:
                    before()
                executor = Executor.get_class(config)(config)
            function, given = pipe.recv()
            pipe.send(executor.collective_rpc(function, args=given))
        except Exception as error:
            pipe.send(RuntimeError(f"{error!r}"))
            if executor is None:
                pipe.recv()
                raise


def _nothing(worker):
    pass


def _state(worker):
    """The bytes, strides and ties of the parameters and buffers."""
    import hashlib

    import torch

    model, state, first_names = worker.get_model(), {}, {}
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        tie = first_names.setdefault(tensor.untyped_storage().data_ptr(), name) if tensor.numel() else name
        state[name] = hashlib.sha256(data).hexdigest(), str(tensor.dtype), tuple(tensor.shape), tensor.stride(), tie
    return state


def private_parameters(worker):
    """Those that lie in no mapping of the store, or in one that has been written to, which a GPU would not survive."""
    shared = []
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if "-" in (first := line.split()[0]):
            span, is_store = range(*(int(end, 16) for end in first.split("-"))), "memfd:" in line
        elif first == "Anonymous:" and is_store and line.split()[1] == "0":
            shared.append(span)
    parameters = worker.get_model().named_parameters()
    return [name for name, each in parameters if not any(each.data_ptr() in span for span in shared)]


def addresses(worker):
    return [parameter.data_ptr() for parameter in worker.get_model().parameters()]


def tell_loader(worker, hook, argument):
    """Does what only a GPU's worker does by itself."""
    from vllm.model_executor.model_loader.base_loader import get_bound_model_loader

    getattr(get_bound_model_loader(worker.get_model()), hook)(argument)


def stop_after_two_shards():
    load, shards = spinlane.Store.load, []

    def load_or_stop(store, tensors, metadata=None):
        if len(shards) == 2:
            print("stopped half-way", flush=True)
            signal.pause()
        shards.append(load(store, tensors, metadata))

    spinlane.Store.load = load_or_stop


def add_a_buffer():
    """Makes the model one of those that size a buffer by the server's limits, and that hand a tensor on."""
    import torch
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    build = LogitsProcessor.__init__

    def build_with_buffer(layer, *arguments, **keywords):
        build(layer, *arguments, **keywords)
        layer.register_buffer("scratch", torch.zeros(get_current_vllm_config().scheduler_config.max_num_seqs))
        layer.handed_on = [layer.scratch]

    LogitsProcessor.__init__ = build_with_buffer


def has_handed_on_its_buffer(worker):
    layer = worker.get_model().logits_processor
    return layer.handed_on[0].data_ptr() == layer.scratch.data_ptr() != 0
