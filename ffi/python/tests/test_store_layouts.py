"""The store takes any state_dict: ties, views, strides and shards."""

import os
import random
import subprocess
import weakref

import numpy as np
import pytest
import torch
from helpers import DEVICES, bytes_of, fails, keep_stream_busy, publish, random_bytes, spinlane_store, stored_bytes
from safetensors.torch import load_file

import spinlane

MIB = 1 << 20


def assert_same(state, expected):
    assert list(state) == list(expected)
    for name, tensor in expected.items():
        assert (state[name].dtype, state[name].shape) == (tensor.dtype, tensor.shape), name
        assert bytes_of(state[name]) == bytes_of(tensor), name


def awkward(device="cpu"):
    fused = random_bytes(1536, 4096, device=device).view(torch.bfloat16)
    odd = random_bytes(64, seed=1, device=device)
    convolution = random_bytes(8, 4, 3, 12, seed=2, device=device).view(torch.float32)
    return {
        "key": fused[512:1024],
        "fused": fused,
        "tied": fused,
        "transposed": fused.T,
        "columns": fused[:, 3:7],
        "odd": odd[1:30],
        "wide in odd": odd[8:40].view(torch.int64),
        "channels last": convolution.to(memory_format=torch.channels_last),
        "1x1": convolution[:, :, :1, :1].to(memory_format=torch.channels_last),
        "fp4": random_bytes(4, 8, seed=3, device=device).view(torch.float4_e2m1fn_x2).T,
        "expanded": torch.arange(5, device=device).expand(3, 5),
        "on the host": torch.tensor(7),
        "empty": fused[:0].T,
    }


@pytest.mark.parametrize("device", DEVICES)
def test_ties_views_and_strides_are_stored_once_and_kept(serve_store, device, tmp_path):
    path, model = serve_store(device), awkward(device)
    publish(path, model)
    state = spinlane.Store(path).state_dict()
    assert_same(state, model)
    assert [name for name in model if state[name].stride() != model[name].stride()] == ["empty"]
    for name in ["key", "tied", "transposed", "columns"]:
        assert state[name].untyped_storage().data_ptr() == state["fused"].data_ptr()
        assert state[name].storage_offset() == model[name].storage_offset()
    assert state["wide in odd"].data_ptr() - state["odd"].data_ptr() == 7
    assert 6 * MIB < stored_bytes(path) < 6 * MIB + 4096
    assert "13 tensors, 6 MiB" in spinlane_store("ls", "--socket", path)

    spinlane_store("dump", "--socket", path, "--out", tmp_path / "copy")
    dumped = load_file(tmp_path / "copy")
    assert_same({name: dumped[name] for name in model}, model)


def test_random_views_of_one_storage_are_read_rightly(serve_store):
    path, choose, storage, model = serve_store(), random.Random(1), random_bytes(1 << 18), {}
    for index in range(300):
        elements = storage.view(choose.choice([torch.uint8, torch.int16, torch.int64]))
        shape = [choose.randint(1, 4) for _ in range(choose.randint(0, 4))]
        strides = [choose.randint(0, 60) for _ in shape]
        model[str(index)] = elements.as_strided(shape, strides, choose.randrange(len(elements) - 1000))
    publish(path, model)
    assert_same(spinlane.Store(path).state_dict(), model)


def test_a_strided_tensor_is_given_only_with_its_strides(serve_store, pair):
    path, array = serve_store(), np.asfortranarray(np.arange(24, dtype=np.int32).reshape(2, 3, 4))
    with spinlane.Store(path, "write") as store:
        with fails("InvalidArgument", '"reversed": .*steps backwards'):
            store.load({"reversed": array[::-1]})
        store.load({"fortran": array})
        store.load({"again": store.tensors()["fortran"]})
        for tensor in store.tensors().values():
            assert np.from_dlpack(tensor).strides == array.strides and (np.from_dlpack(tensor) == array).all()
            for misread in [bytes, lambda tensor: tensor.view(4), pair.near.send]:
                with fails("InvalidArgument", "not contiguous"):
                    misread(tensor)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_is_loaded_shard_by_shard(serve_store, device):
    path, embedding, staging = serve_store(device), random_bytes(5 * MIB, device=device), random_bytes(8, device=device)
    expected = {"none": torch.zeros(0), "embedding": embedding}
    with spinlane.Store(path, "write") as store:
        store.load({"none": torch.zeros(0)}, {"model": "old", "format": "pt"})
        store.load({"embedding": embedding})
        for index in range(3):
            expected |= {f"{index}": torch.full([MIB], index), f"staged {index}": torch.full([8], index).byte()}
            if device != "cpu":
                keep_stream_busy()
            shard = {f"{index}": torch.full([MIB], index, device=device), f"staged {index}": staging.fill_(index)}
            store.load(shard)
            storage = weakref.ref(shard.pop(f"{index}").untyped_storage())
            assert storage() is None
        with fails("InvalidArgument", '"embedding": another has the same name'):
            store.load({"lost": torch.ones(1), "embedding": embedding}, {"lost": ""})
        assert_same(store.state_dict(), expected)
        store.load({"head": embedding, "nothing": torch.zeros(0)})
        store.load({}, {"model": "new"})
        store.commit()
        with fails("Closed"):
            store.load({})
    store = spinlane.Store(path)
    state = store.state_dict()
    assert_same(state, expected | {"head": embedding, "nothing": torch.zeros(0)})
    assert state["head"].data_ptr() == state["embedding"].data_ptr() and stored_bytes(path) < 29 * MIB + 4096
    assert store.metadata() == {"model": "new", "format": "pt"}
    with fails("PermissionDenied"):
        store.load({})


def test_a_shard_that_does_not_fit_changes_nothing(serve_store):
    path = serve_store(capacity_bytes=4 * MIB, retry_timeout=0)
    with spinlane.Store(path, "write") as store:
        store.load({"first": random_bytes(3 * MIB)})
        with fails("OutOfMemory"):
            store.load({"second": random_bytes(2 * MIB)})
        store.load({"second": random_bytes(MIB)})
        store.commit()
    assert_same(spinlane.Store(path).state_dict(), {"first": random_bytes(3 * MIB), "second": random_bytes(MIB)})


def test_a_model_that_is_loaded_again_from_other_addresses_wakes_its_readers(serve_store):
    path, models = serve_store(), [awkward(), awkward()]
    publish(path, models[0])
    store = spinlane.Store(path)
    state = store.state_dict()
    store.sleep()
    models[1]["fused"].view(torch.int16).add_(1)
    publish(path, models[1])
    store.wake()
    assert_same(state, models[1])


def test_on_the_host_a_readers_write_is_its_own_and_a_forked_child_can_read(serve_store):
    path = serve_store()
    publish(path, {"weight": torch.ones(8)})
    store = spinlane.Store(path)
    weight = store.state_dict()["weight"]
    for _ in range(2):
        assert weight.add_(1).sum() == 16 and spinlane.Store(path).state_dict()["weight"].sum() == 8
        array = weight.numpy()
        if (child := os.fork()) == 0:
            array += 1
            os._exit(int(array.sum()))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 24 and weight.sum() == 16
        store.sleep()
        store.wake()


@pytest.mark.parametrize("device", DEVICES)
def test_one_command_serves_several_devices_to_clients_that_came_first(tmp_path_factory, device):
    path = tmp_path_factory.mktemp("s") / "a store"
    with fails("Unreachable", "no store listens"):
        spinlane.find_store(path, device)
    devices = "cpu,cpu" if device == "cpu" else "cpu,all"
    script = 'sleep 0.1; exec "$SPINLANE_BIN" store serve --socket "$0" --device "$1"'
    with subprocess.Popen(["sh", "-c", script, path, devices]) as daemon:
        try:
            found = spinlane.find_store(path, device, timeout=30)
            assert found == (str(path) if device == "cpu" else f"{path}.1")
            assert spinlane.Store(found, "write").device == device
        finally:
            daemon.terminate()
    assert daemon.returncode == 0 and not list(path.parent.iterdir())


@pytest.mark.gpu
def test_a_gpu_that_no_socket_serves_is_refused(serve_store):
    with fails("InvalidArgument", "no memory on cuda:0.*--device all"):
        spinlane.find_store(serve_store(), "cuda:0")
