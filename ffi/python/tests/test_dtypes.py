"""Each dtype is right or refused by name, on a channel and in the store."""

import socket

import msgpack
import pytest
import safetensors.torch
import torch
from helpers import fails, random_bytes

import spinlane

FP4 = torch.float4_e2m1fn_x2


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class BareClient:
    """Sees the store's keys as a client in another language does."""

    def __init__(self, path, lock):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path))
            self.stream = connection.makefile("rwb")
        self.ask("handshake", lock_type=lock)

    def ask(self, name, **fields):
        body = msgpack.packb({"type": f"{name}_request", **fields})
        self.stream.write(len(body).to_bytes(4, "big") + body)
        self.stream.flush()
        return msgpack.unpackb(self.stream.read(int.from_bytes(self.stream.read(4), "big")))


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))


def test_packed_fp4_crosses_a_channel_with_its_shape(pair):
    source = random_bytes(4, 7).view(FP4)
    for sent in [source, OnlyDlpack(source), pair.relay(source).data]:
        received = pair.relay(sent)
        assert (received.dtype, received.shape, received.nbytes) == ("float4_e2m1fn_x2", (4, 7), 28)
        assert_same(torch.from_dlpack(received.data), source)


def test_fp4_is_made_by_torchs_name_alone():
    made = spinlane.zeros((2, 3), "torch.float4_e2m1fn_x2")
    assert (made.shape, made.nbytes, made.view(5, made.dtype, offset=1).shape) == ((2, 3), 6, (5,))
    # numpy's float32, and ml_dtypes' type with a byte for each number.
    for name in ["f4", "float4_e2m1fn"]:
        with fails("InvalidArgument", "is not a dtype"):
            spinlane.zeros(2, name)


def test_the_store_holds_every_dtype_that_safetensors_does_under_its_name(serve_store):
    path, model, saved = serve_store(), {}, {}
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        tensor = (random_bytes(2, 16) % 2).view(dtype)
        try:
            saved |= safetensors.deserialize(safetensors.torch.save({str(dtype): tensor}))
        except (KeyError, safetensors.SafetensorError):
            continue
        model[str(dtype)] = tensor
    assert str(FP4) in model
    model |= {str(dtype): random_bytes(2, 16).view(dtype) for dtype in [torch.complex32, torch.complex128]}
    with spinlane.Store(path, "write") as store:
        store.load(model)
        store.commit()
    state, reader = spinlane.Store(path).state_dict(), BareClient(path, "ro")
    for name, tensor in model.items():
        assert_same(state[name], tensor)
    for name, expected in saved.items():
        stored = msgpack.unpackb(reader.ask("metadata_get", key=name)["value"])
        assert (stored["dtype"], stored["shape"]) == (expected["dtype"], expected["shape"])
    reader.stream.close()


@pytest.mark.parametrize(("dtype", "shape"), [("F6_E2M3", [4]), ("F4", [2, 3]), ("Q3_FROM_2040", [8])])
def test_a_stored_tensor_that_no_framework_can_view_is_named_in_a_warning(serve_store, dtype, shape):
    path = serve_store()
    writer = BareClient(path, "rw")
    tensor = {"name": "w", "dtype": dtype, "shape": shape, "len": 3, "allocation": 0, "offset": 0}
    manifest = msgpack.packb({"version": 1, "metadata": {}, "tensors": [tensor]})
    allocation = writer.ask("allocate", size=3)["allocation_id"]
    writer.ask("metadata_put", key="__spinlane_manifest__", allocation_id=allocation, offset_bytes=0, value=manifest)
    writer.ask("commit")
    writer.stream.close()
    with pytest.warns(RuntimeWarning, match=f'"w" is "{dtype}"'):
        given = spinlane.Store(path).tensors()["w"]
    assert (given.dtype, given.shape) == ("uint8", (3,))


@pytest.mark.parametrize("dtype", [torch.bits8, torch.uint4])
def test_the_store_refuses_other_dtypes_by_name(serve_store, dtype):
    with spinlane.Store(serve_store(), "write") as store, fails("InvalidArgument", f'"w".*{dtype}'):
        store.load({"w": random_bytes(8).view(dtype)})
