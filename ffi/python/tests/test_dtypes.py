"""Each dtype is right or refused by name, on a channel and in the store."""

import pytest
import safetensors.torch
import torch
from helpers import fails, random_bytes

import spinlane

FP4 = torch.float4_e2m1fn_x2


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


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


def test_the_store_holds_every_dtype_that_safetensors_does(serve_store):
    dtypes, model = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}, {}
    for dtype in dtypes - {torch.bool}:
        tensor = random_bytes(2, 16).view(dtype)
        try:
            safetensors.torch.save({"": tensor})
        except (KeyError, safetensors.SafetensorError):
            continue
        model[str(dtype)] = tensor
    assert str(FP4) in model
    model |= {str(dtype): random_bytes(2, 16).view(dtype) for dtype in [torch.complex32, torch.complex128]}
    with spinlane.Store(serve_store(), "write") as store:
        store.load(model)
        state = store.state_dict()
        for name, tensor in model.items():
            assert_same(state[name], tensor)


@pytest.mark.parametrize("dtype", [torch.bits8, torch.uint4])
def test_the_store_refuses_other_dtypes_by_name(serve_store, dtype):
    with spinlane.Store(serve_store(), "write") as store, fails("InvalidArgument", f'"w".*{dtype}'):
        store.load({"w": random_bytes(8).view(dtype)})
