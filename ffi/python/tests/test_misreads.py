"""What would read or write the wrong thing warns, or is refused."""

import asyncio
import ctypes

import numpy as np
import pytest
import torch
from helpers import PATIENCE, bytes_of, fails

import spinlane

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
GPU = pytest.mark.gpu

MISMATCHES = [
    (torch.ones(2, dtype=torch.bfloat16), torch.float16, "is bfloat16, but `out` is float16"),
    (torch.ones(2, dtype=torch.int32), torch.int64, "is int32, but `out` is int64"),
    (torch.ones(2, dtype=torch.int32), torch.float32, "is int32, but `out` is float32"),
    (np.ones(2, ">f4"), "f4", "is big-endian float32, but `out` is float32"),
    (np.ones(2, "f4"), ">f4", "is float32, but `out` is big-endian float32"),
    (np.ones(2, ">i4"), "i4", "is big-endian int32, but `out` is int32"),
]


def zeros(dtype):
    return np.zeros(2, dtype) if isinstance(dtype, str) else torch.zeros(2, dtype=dtype)


@pytest.mark.parametrize("source, dtype, text", MISMATCHES)
def test_a_receive_into_another_dtype_copies_and_warns_its_caller(pair, source, dtype, text):
    async def receive(out):
        await pair.far.recv(out)

    for way in [lambda out: pair.endpoints[1].recv(out).wait(), lambda out: asyncio.run(receive(out))]:
        out = zeros(dtype)
        pair.near.send(source)
        with pytest.warns(RuntimeWarning, match=text) as caught:
            way(out)
        assert [warning.filename for warning in caught] == [__file__] and bytes_of(out).startswith(bytes_of(source))


@pytest.mark.parametrize("source, dtype, text", MISMATCHES)
def test_a_strict_receive_into_another_dtype_leaves_the_message(pair, source, dtype, text):
    out, sent = zeros(dtype), pair.near.send(source)
    with fails("Mismatch", text, ValueError):
        pair.far.recv(out, strict=True).wait()
    assert not any(bytes_of(out)) and not sent.done()
    out = zeros(source.dtype.str if isinstance(source, np.ndarray) else source.dtype)
    pair.far.recv(out, strict=True).wait()
    assert bytes_of(out) == bytes_of(source)


def test_a_warning_that_is_an_error_leaves_the_message_too(pair):
    pair.near.send(np.ones(2, "f4"))
    with pytest.raises(RuntimeWarning):
        pair.far.recv(np.zeros(4, "f2")).wait()
    assert np.from_dlpack(pair.far.recv(timeout=PATIENCE).wait().data).tolist() == [1, 1]


@pytest.mark.parametrize("strict", [False, True])
def test_plain_bytes_and_integers_of_the_same_width_hold_anything(pair, strict):
    halves = torch.ones(2, dtype=torch.bfloat16)
    fitting = [bytearray(4), np.zeros(4, "u1"), np.zeros(2, "i2"), torch.zeros(2, dtype=torch.uint16)]
    for out in fitting:
        pair.near.send(halves)
        assert pair.far.recv(out, strict=strict).wait().nbytes == 4


class LikeJax:
    """For where JAX is not installed: it is from JAX's module, and its capsule does not say that it is read-only."""

    __module__ = "jaxlib._jax"

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("device, is_real", [("cpu", False), ("cpu", True), pytest.param("cuda:0", True, marks=GPU)])
def test_a_write_to_a_jax_array_warns(make_pair, monkeypatch, device, is_real):
    # With any dtype that the buffer protocol has, JAX itself says that a host array is read-only.
    pair, source = make_pair(device), torch.ones(2, 8, dtype=torch.bfloat16, device=device)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not is_real:
        out = LikeJax(torch.zeros_like(source))
    elif (jax := pytest.importorskip("jax")).default_backend() == "cpu" and device != "cpu":
        pytest.skip("needs JAX with CUDA")
    else:
        out = jax.numpy.zeros((2, 8), "bfloat16", device=jax.devices(source.device.type)[0])
    lane, put = pair.lanes[1], pair.endpoints[0].put(source)
    caches = lane.register([source]), lane.register([out])
    pair.near.send(source)
    for write in [
        lambda **options: pair.far.recv(out, **options),
        lambda **options: pair.endpoints[1].get(put.ticket, out, **options),
        lambda **options: lane.copy_blocks(*caches, [0], [1], **options),
    ]:
        with fails("InvalidArgument", "JAX array is immutable"):
            write(strict=True)
        with pytest.warns(RuntimeWarning, match="JAX array is immutable"):
            write().wait()
    lane.copy_blocks(*reversed(caches), [0], [1]).wait()


class Wrapper(torch.Tensor):
    """As a DTensor or a quantised tensor is: its values are in another tensor."""

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, **layout)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        return NotImplemented


def with_storage_of(nbytes):
    row = torch.ones(3, 4)[2]
    row.untyped_storage().resize_(nbytes)
    return row


@pytest.mark.parametrize(
    "make",
    [
        lambda: Wrapper(torch.ones(3, 4)),
        lambda: Wrapper(torch.ones(3, 4)[1]),
        lambda: with_storage_of(0),
        lambda: with_storage_of(47),
    ],
)
def test_a_tensor_that_lies_outside_its_storage_is_refused(pair, serve_store, make):
    register = pair.lanes[0].register
    for call in [pair.near.send, pair.near.recv, pair.endpoints[0].put, lambda tensor: register([tensor])]:
        with fails("InvalidArgument", "no memory"):
            call(make())
    with spinlane.Store(serve_store(), "write") as store:
        with fails("InvalidArgument", '"layer.odd": .*no memory'):
            store.load({"layer.odd": make()})
        with pytest.raises(TypeError, match='"layer.odd": a dict is no tensor'):
            store.load({"layer.odd": {}})


def test_a_tensor_whose_sign_is_deferred_is_refused(pair):
    with fails("InvalidArgument", "resolve_neg"):
        pair.near.send(torch.ones(1, dtype=torch.complex64).conj().imag)


def test_a_subclass_with_memory_of_its_own_crosses(pair):
    class Marked(torch.Tensor):
        pass

    source = torch.arange(12.0).reshape(3, 4)[2].as_subclass(Marked)
    assert np.from_dlpack(pair.relay(source).data).tolist() == [8, 9, 10, 11]


def test_a_capsule_that_cannot_say_read_only_warns_unless_torch_asks(pair):
    pair.near.send(bytes(1000))
    borrowed = pair.far.borrow().wait().data
    with pytest.warns(RuntimeWarning, match="read-only"):
        borrowed.__dlpack__()
    assert not np.from_dlpack(borrowed).flags.writeable and not torch.from_dlpack(borrowed).any()
    # This is how torch asked before it knew DLPack 1.0.
    exec("tensor.__dlpack__()", {"__name__": "torch.utils.dlpack", "tensor": borrowed})
    spinlane.zeros(8).__dlpack__()


class Managed:
    """Says that an array lies in CUDA's managed memory."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 13, 0

    def __dlpack__(self, stream=None, **later):
        return self.array.__dlpack__(**later)


def test_managed_memory_needs_a_lane_with_a_gpu(pair):
    with fails("InvalidArgument", "the lane's device is cpu"):
        pair.near.send(Managed(np.zeros(4)))


@pytest.mark.gpu
def test_the_drivers_managed_memory_crosses(make_pair):
    pair, driver, address = make_pair("cuda:0"), ctypes.CDLL("libcuda.so.1"), ctypes.POINTER(ctypes.c_int32)()
    on_gpu, attach_global = torch.full((100_000,), 7, dtype=torch.int32, device="cuda:0"), 1
    assert driver.cuMemAllocManaged(ctypes.byref(address), ctypes.c_size_t(on_gpu.nbytes), attach_global) == 0
    array = np.ctypeslib.as_array(address, (100_000,))
    pair.relay(on_gpu, Managed(array))
    assert (array == 7).all()
    array += 1
    assert pair.relay(Managed(array), on_gpu).dtype == "int32" and bool((on_gpu == 8).all())
    assert driver.cuMemFree_v2(address) == 0


@pytest.mark.gpu
def test_a_gpu_tensor_of_another_dtype_is_refused_or_warned_of(make_pair):
    pair, source = make_pair("cuda:0"), torch.ones(100_000, dtype=torch.bfloat16, device="cuda:0")
    out = torch.zeros_like(source, dtype=torch.float16)
    pair.near.send(source)
    with fails("Mismatch", "is bfloat16, but `out` is float16"):
        pair.far.recv(out, strict=True).wait()
    assert not out.any()
    with pytest.warns(RuntimeWarning, match="is bfloat16, but `out` is float16"):
        pair.far.recv(out).wait()
    assert torch.equal(out.view(torch.bfloat16), source)


@pytest.mark.gpu
def test_cupys_managed_memory_crosses(make_pair):
    cupy = pytest.importorskip("cupy")
    pair = make_pair("cuda:0")
    source, out = (cupy.ndarray(100_000, "int32", cupy.cuda.malloc_managed(400_000)) for _ in range(2))
    source.fill(7)
    assert source.__dlpack_device__()[0] == 13 and pair.relay(source, out).dtype == "int32"
    assert int(out.sum()) == 700_000


@pytest.mark.gpu
def test_a_bare_cuda_is_the_current_device(monkeypatch):
    for ordinal in range(torch.cuda.device_count()):
        with torch.cuda.device(ordinal):
            torch.zeros(1, device="cuda")
            devices = [spinlane.Lane("cuda"), spinlane.Lane(torch.device("cuda")), spinlane.zeros(1, device="cuda")]
            assert {made.device for made in devices} == {f"cuda:{ordinal}"}
    # With one GPU, only a device that does not exist can be told from the first.
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 61)
    with pytest.raises(spinlane.Error, match="61"):
        spinlane.Lane("cuda")


def test_a_bare_cuda_asks_torch_and_a_numbered_one_does_not(monkeypatch):
    def current_device():
        raise LookupError("torch was asked")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", current_device)
    for make in [
        spinlane.Lane,
        lambda device: spinlane.zeros(1, device=device),
        lambda device: spinlane.zeros(1, pinned_for=device),
        lambda device: spinlane.Store("/nonexistent/store", timeout=0, device=device),
        lambda device: spinlane.serve_store("/nonexistent/store", device),
    ]:
        with pytest.raises(LookupError, match="torch was asked"):
            make("cuda")
        with pytest.raises(spinlane.Error):
            make("cuda:61")
