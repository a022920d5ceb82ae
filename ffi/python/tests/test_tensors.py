"""What can be passed as a tensor, and what comes back."""

import array
import gc
import weakref

import numpy as np
import pytest
import torch
from helpers import DEVICES, bytes_of, fails, random_bytes

import spinlane

TORCH_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 bfloat16 complex64"
TORCH_DTYPES += " complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"


@pytest.mark.parametrize("device", DEVICES)
def test_every_torch_dtype_and_shape_crosses(make_pair, device):
    pair = make_pair(device)
    for name in TORCH_DTYPES.split():
        dtype = getattr(torch, name)
        for shape in [(), (0, 3), (7,), (2, 3, 1, 5), (300, 1024)]:
            count = int(np.prod(shape))
            source = (
                (random_bytes(max(count, 1) * dtype.itemsize, device=device) % (2 if name == "bool" else 255))
                .view(dtype)[:count]
                .reshape(shape)
            )
            out = torch.empty_like(source)
            for received in [pair.relay(source, out), pair.relay(source)]:
                assert (received.dtype, received.shape, received.nbytes) == (name, shape, source.nbytes)
            made = torch.from_dlpack(received.data)
            assert (made.dtype, made.shape) == (dtype, shape)
            if count:
                assert bytes_of(out) == bytes_of(made) == bytes_of(source)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2", "f4", "f8", "c8", "c16"])
def test_numpy_arrays_keep_their_dtype_and_shape(pair, dtype):
    source = np.arange(24).reshape(2, 3, 4).astype(dtype)
    received = np.from_dlpack(pair.relay(source).data)
    assert received.dtype == source.dtype and np.array_equal(received, source)


def test_other_memory_crosses_as_bytes(pair):
    records, dates = np.array([(1, 2.5)], dtype=[("Odd", "i4"), ("b", "f8")]), np.array([5], "datetime64[s]")
    for source in [b"text", bytearray(b"text"), memoryview(b"text")[1:], records, dates, np.arange(3, dtype=">i4")]:
        received = pair.relay(source)
        expected = source.tobytes() if isinstance(source, np.ndarray) else bytes(source)
        assert (bytes(received.data), received.data.dtype) == (expected, "uint8")
    assert pair.relay(array.array("h", [1, 2])).dtype == "int16"


class OnlyDlpack:
    def __init__(self, tensor, is_old):
        self.tensor, self.is_old = tensor, is_old

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, stream=None, **later):
        if later and self.is_old:
            raise TypeError("unknown keyword")
        return self.tensor.__dlpack__(stream=stream, **later)


@pytest.mark.parametrize("is_old", [False, True])
def test_dlpack_alone_is_enough(pair, is_old):
    source, out = torch.arange(12.0).reshape(3, 4)[1:], torch.zeros(2, 4)
    assert pair.relay(OnlyDlpack(source, is_old), OnlyDlpack(out, is_old)).shape == (2, 4)
    assert torch.equal(source, out)
    with fails("InvalidArgument", "contiguous"):
        pair.near.send(OnlyDlpack(source.T, is_old))


def test_what_would_give_wrong_bytes_is_refused(pair):
    square, frozen = torch.ones(3, 3, dtype=torch.complex64), np.zeros(3)
    frozen.flags.writeable = False
    for tensor, cause in [
        (square.T, "contiguous"),
        (square[:, :2], "contiguous"),
        (torch.ones(1).expand(5), "contiguous"),
        (np.asfortranarray(np.ones((2, 3))), "contiguous"),
        (np.arange(4)[::-1], "contiguous"),
        (square.conj(), "resolve_conj"),
        (square.to_sparse(), "not dense"),
        (square.to("meta"), "on meta"),
        (np.array([object()]), "Python objects"),
    ]:
        for call in [pair.near.send, pair.near.recv, pair.endpoints[0].put]:
            with fails("InvalidArgument", cause, ValueError):
                call(tensor)
    for tensor in [b"fixed", frozen]:
        with fails("InvalidArgument", "read-only"):
            pair.far.recv(tensor)
    with pytest.raises(TypeError, match="a list is no tensor"):
        pair.near.send([1, 2])
    assert pair.lanes[0].stats()["submitted"] == 1


def test_a_tensor_lives_while_in_flight_and_no_longer(pair):
    source = torch.nn.Parameter(torch.arange(500_000.0))
    alive, sent = weakref.ref(source.untyped_storage()), pair.near.send(source)
    source.data = torch.empty(0)
    gc.collect()
    assert alive() is not None
    assert torch.equal(torch.from_dlpack(pair.far.recv().wait().data), torch.arange(500_000.0))
    sent.wait()
    assert alive() is None

    growing = bytearray(8)
    waiting = pair.far.recv(growing)
    with pytest.raises(BufferError):
        growing.extend(bytes(4096))
    waiting.cancel()
    waiting.released().wait()
    growing.extend(bytes(4096))


def test_frameworks_share_a_tensor_and_keep_it_alive():
    tensor = spinlane.zeros((4, 2), "Float32")
    in_torch, in_numpy, view = torch.from_dlpack(tensor), np.from_dlpack(tensor), tensor.memoryview()
    assert in_torch.data_ptr() == in_numpy.ctypes.data == tensor.data_ptr()
    part = np.from_dlpack(tensor.view(2, "float32", offset=8))
    for shape, offset, cause in [(9, 0, "not within"), (1, 2, "not aligned")]:
        with fails("InvalidArgument", cause):
            tensor.view(shape, "float32", offset=offset)
    del tensor
    in_torch[1] = 1.5
    assert in_numpy[1, 1] == part[0] == view.cast("f")[2] == 1.5


@pytest.mark.parametrize("device", DEVICES)
def test_a_borrow_reads_the_senders_memory_until_it_is_released(make_pair, device):
    pair, source = make_pair(device), spinlane.zeros(1 << 21, "int32", device=device)
    torch.from_dlpack(source).fill_(7)
    sent = pair.near.send(source, path="in-place")
    borrowed = pair.far.borrow().wait().data
    view = torch.from_dlpack(borrowed)
    assert borrowed.readonly and borrowed.device == device and bool((view == 7).all()) and not sent.done()
    with fails("NotReady", "still views"):
        pair.lanes[1].release(borrowed)
    del view
    pair.lanes[1].release(borrowed).wait()
    assert sent.wait().path == "in-place"
    with fails("Closed", "released"):
        torch.from_dlpack(borrowed)


def test_dropping_a_borrowed_tensor_ends_the_loan(pair):
    put = pair.endpoints[0].put(bytes(range(200)))
    assert pair.endpoints[1].borrow(put.ticket).wait().data.memoryview()[199] == 199
    assert put.wait().nbytes == 200
