import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import spinlane

PATIENCE = 30
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


@contextlib.contextmanager
def fails(kind, mentions="", cls=spinlane.Error):
    with pytest.raises(cls, match=mentions or None) as caught:
        yield caught
    assert caught.value.kind == kind


def signal_next_line(number, caller=None):
    """Has a thread send a signal while the caller's next line waits, however late it gets there. Returns the thread."""
    caller = caller or sys._getframe(1)
    line = caller.f_lineno

    def send():
        eventually(lambda: caller.f_lineno != line)
        time.sleep(0.1)
        os.kill(os.getpid(), number)

    sender = threading.Thread(target=send)
    sender.start()
    return sender


@contextlib.contextmanager
def interrupted():
    # The frame in between is that of `contextlib`.
    sender = signal_next_line(signal.SIGINT, sys._getframe(2))
    with pytest.raises(KeyboardInterrupt):
        yield
    sender.join()


def eventually(is_done):
    deadline = time.monotonic() + PATIENCE
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def random_bytes(*shape, seed=0, device="cpu"):
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)).to(device)


def bytes_of(tensor):
    """Of an array or a tensor, in row-major order. torch cannot copy every dtype, but all as integers."""
    if not isinstance(tensor, torch.Tensor):
        return tensor.tobytes()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return tensor.view(integers).cpu().numpy().tobytes()


def publish(path, tensors):
    with spinlane.Store(path, "write") as store:
        store.load(tensors, {"format": "pt"})
        store.commit()


def spinlane_store(*arguments):
    return subprocess.check_output([os.environ["SPINLANE_BIN"], "store", *arguments], text=True)


def stored_bytes(path):
    """Before the allocations are rounded up."""
    listing = json.loads(spinlane_store("ls", "--json", "--socket", path))
    return sum(allocation["size"] for allocation in listing["allocations"])


def keep_stream_busy():
    """Queues some tens of milliseconds of work on the current stream."""
    torch.cuda._sleep(100_000_000)
