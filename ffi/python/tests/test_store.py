"""The store."""

import signal

import pytest
import torch
from helpers import DEVICES, fails, interrupted, publish, random_bytes, signal_next_line

import spinlane


def model(seed, device="cpu"):
    raw = random_bytes(64, 256, seed=seed, device=device)
    return {
        "weight": raw.view(torch.bfloat16),
        "fp8": raw[:8].view(torch.float8_e4m3fn),
        "scalar": torch.tensor(float(seed)),
        "empty": torch.zeros(0, 3),
    }


def assert_same(mapped, expected):
    assert [(name, tensor.dtype, tensor.shape) for name, tensor in mapped.items()] == [
        (name, tensor.dtype, tensor.shape) for name, tensor in expected.items()
    ]
    for name in ["weight", "fp8", "scalar"]:
        assert torch.equal(*(side[name].reshape(-1).view(torch.uint8).cpu() for side in (mapped, expected)))


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_sleep_and_wake_at_their_addresses(serve_store, device):
    path = serve_store(device)
    publish(path, model(1, device))
    store = spinlane.Store(path)
    state, own = store.state_dict(), store.tensors()["weight"]
    assert_same(state, model(1))
    assert (store.lock, store.device, store.metadata()) == ("read", device, {"format": "pt"})
    assert str(state["weight"].device) == device and own.readonly

    store.sleep()
    with fails("Closed", "asleep"):
        torch.from_dlpack(own)
    publish(path, model(2))
    store.wake()
    assert_same(state, model(2))

    store.sleep()
    publish(path, {"another": torch.ones(1)})
    with fails("Stale"):
        store.wake()


def test_a_writer_becomes_a_reader_and_its_tensors_outlive_it(serve_store):
    path = serve_store()
    with spinlane.Store(path, "Write_If_Empty") as store:
        assert store.lock == "write"
        store.load(model(3))
        state = store.state_dict()
        state["scalar"] += 1
        store.commit()
        store.wake()
    assert state["scalar"] == 4 and spinlane.Store(path, "write-if-empty").lock == "read"


def test_a_wait_for_the_lock_ends_by_time_out_or_ctrl_c(serve_store, tmp_path):
    path = serve_store()
    publish(path, model(1))
    with spinlane.Store(path):
        with fails("TimedOut"):
            spinlane.Store(path, "write", timeout=0.01)
        with interrupted():
            spinlane.Store(path, "write")
    assert_same(spinlane.Store(path).state_dict(), model(1))
    with fails("Unreachable", "no store listens"):
        spinlane.Store(tmp_path / "absent")
    with interrupted():
        spinlane.Store(tmp_path / "absent", timeout=60)


def test_a_signal_handler_cannot_deadlock_on_its_store(serve_store):
    path = serve_store()
    publish(path, model(1))
    store = spinlane.Store(path)
    store.sleep()
    previous = signal.signal(signal.SIGUSR1, lambda *_: store.close())
    with spinlane.Store(path, "write"), fails("NotReady", "interrupted"):
        signal_next_line(signal.SIGUSR1)
        store.wake()
    signal.signal(signal.SIGUSR1, previous)
