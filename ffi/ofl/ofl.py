"""ofl for Python: requests and replies over TCP and RDMA.

This one file needs only libofl.so, which it loads from OFL_LIB if that is set, else from beside itself.
"""

# SPDX-License-Identifier: Apache-2.0
from __future__ import annotations

import atexit
import ctypes
import functools
import os
import traceback
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

BACKEND_TCP = 1
BACKEND_RDMA = 2
OP_ECHO = 0
MAX_SEGS = 16

_NAMES = "OK EINVAL ESYS ETIMEDOUT EBROKEN EPROTO ETOOBIG ENOMEM ERDMA EREMOTE EBUSY EREJECT"
ERRORS: dict[int, str] = {-index: name for index, name in enumerate(_NAMES.split())}

_EINVAL, _EBROKEN, _ETOOBIG = -1, -4, -6
_U32_MAX, _I64_MAX = 2**32 - 1, 2**63 - 1
_ERROR_TEXT_BYTES = 512


class OflError(RuntimeError):
    """A failed call. `code` is a key of ERRORS, and `result` has the handler's status after EREMOTE."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.result: Result | None = None

    def __str__(self) -> str:
        return f"{ERRORS.get(self.code, self.code)}: {self.args[1]}"


class Result(ctypes.Structure):
    """What a server has answered."""

    status: int
    resp_len: int
    req_id: int
    generation: int
    elapsed_ns: int
    server_ns: int
    _fields_ = (
        ("status", c_int32),
        ("resp_len", c_uint32),
        ("req_id", c_uint64),
        ("generation", c_uint64),
        ("elapsed_ns", c_int64),
        ("server_ns", c_int64),
    )


class _Seg(ctypes.Structure):
    _fields_ = (("region", c_uint32), ("reserved", c_uint32), ("offset", c_uint64), ("len", c_uint64))


_SHARED_FIELDS = (
    ("rdma_device", c_char_p),
    ("rdma_port", c_int),
    ("gid_index", c_int),
    ("service", c_char_p),
    ("max_req_bytes", c_uint32),
    ("max_resp_bytes", c_uint32),
    ("max_inflight", c_uint32),
)


class _ClientConfig(ctypes.Structure):
    _fields_ = (
        ("backend", c_int),
        ("server_ip", c_char_p),
        ("server_port", c_uint16),
        ("local_ip", c_char_p),
        *_SHARED_FIELDS,
        ("connect_timeout_ms", c_int64),
    )


class _ServerConfig(ctypes.Structure):
    _fields_ = (
        ("bind_ip", c_char_p),
        ("port", c_uint16),
        ("backends", c_int),
        *_SHARED_FIELDS,
        ("max_conns", c_uint32),
        ("spin_us", c_int64),
    )


# The type of ofl_server_create's handler.
HANDLER = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p)


@functools.cache
def lib() -> ctypes.CDLL:
    """The library, with the types of every function declared."""
    path = os.environ.get("OFL_LIB") or os.path.join(os.path.dirname(os.path.abspath(__file__)), "libofl.so")
    library = ctypes.CDLL(path)
    handle, err, length = c_void_p, (c_char_p, c_size_t), POINTER(c_uint32)
    request = (handle, c_uint16, c_uint64, c_void_p, c_uint32, POINTER(_Seg), c_uint32)
    signatures: dict[str, tuple[Any, ...]] = {
        "client_connect": (handle, c_void_p, *err),
        "client_reg": (c_int, handle, c_void_p, c_size_t, length),
        "client_payload_buf": (c_void_p, handle, length),
        "client_call": (c_int, *request, POINTER(Result), c_int64),
        "client_submit": (c_int64, *request),
        "client_wait": (c_int, handle, c_int64, POINTER(Result), c_int64),
        "client_broken": (c_int, handle),
        "client_reconnect": (c_int, handle, *err),
        "client_error": (c_char_p, handle),
        "client_describe": (c_char_p, handle),
        "client_close": (None, handle),
        "server_create": (handle, c_void_p, c_void_p, c_void_p, *err),
        "server_start": (c_int, handle),
        "server_stop": (None, handle),
        "server_destroy": (None, handle),
        "server_describe": (c_char_p, handle),
        "server_stats": (None, handle, c_void_p),
        "req_op": (c_uint16, handle),
        "req_id": (c_uint64, handle),
        "req_generation": (c_uint64, handle),
        "req_conn_id": (c_uint64, handle),
        "req_backend": (c_int, handle),
        "req_payload": (c_void_p, handle, length),
        "req_resp_buf": (c_void_p, handle, length),
        "req_ready": (c_int, handle, c_uint32, c_uint32),
        "req_set_len": (None, handle, c_uint32),
    }
    for name, (restype, *argtypes) in signatures.items():
        function = getattr(library, f"ofl_{name}")
        function.restype, function.argtypes = restype, argtypes
    return library


def _unsigned(name: str, value: int, bits: int) -> int:
    """Refuses a number that ctypes would cut silently."""
    if not 0 <= value < 1 << bits:
        raise OflError(_EINVAL, f"{name} is {value}, but must be from 0 to {(1 << bits) - 1}")
    return value


def _encode(name: str, text: str | None) -> bytes | None:
    if text is not None and "\0" in text:
        raise OflError(_EINVAL, f"{name} has a NUL")
    return None if text is None else text.encode()


def _decode(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")


def _shared_values(
    service: str, max_req: int, max_resp: int, inflight: int, rdma_device: str | None, gid_index: int
) -> tuple[Any, ...]:
    """The values of _SHARED_FIELDS."""
    limits = {"max_req": max_req, "max_resp": max_resp, "inflight": inflight}
    checked = (_unsigned(name, value, 32) for name, value in limits.items())
    return (_encode("rdma_device", rdma_device), 1, gid_index, _encode("service", service), *checked)


def _memory(source: Any, *, writable: bool) -> tuple[Any, int]:
    """An object that ctypes takes as a pointer and that keeps the bytes where they are, and their length."""
    if isinstance(source, tuple):
        return _unsigned("the address", source[0], 64), _unsigned("the length", source[1], 64)
    if isinstance(source, bytes) and not writable:
        return source, len(source)
    view = memoryview(bytes(source) if isinstance(source, (list, range)) else source)
    if view.c_contiguous and not view.readonly:
        return (ctypes.c_char * view.nbytes).from_buffer(view), view.nbytes
    if writable:
        raise OflError(_EINVAL, "a region must be writable and contiguous")
    return view.tobytes(), view.nbytes


class Client:
    """A connection to a server. One thread at a time uses it."""

    h: int | None = None

    def __init__(
        self,
        backend: int,
        server_ip: str,
        port: int,
        local_ip: str,
        *,
        service: str,
        max_req: int,
        max_resp: int,
        inflight: int = 1,
        rdma_device: str | None = None,
        gid_index: int = -1,
        connect_timeout_ms: int = 5000,
    ) -> None:
        self._lib = lib()
        self._regions: dict[int, Any] = {}
        place = (_encode("server_ip", server_ip), _unsigned("port", port, 16), _encode("local_ip", local_ip))
        shared = _shared_values(service, max_req, max_resp, inflight, rdma_device, gid_index)
        config = _ClientConfig(backend, *place, *shared, int(min(connect_timeout_ms, _I64_MAX)))
        reason = ctypes.create_string_buffer(_ERROR_TEXT_BYTES)
        self.h = self._lib.ofl_client_connect(byref(config), reason, len(reason))
        if not self.h:
            raise OflError(_EBROKEN, _decode(reason.value))

    def _error(self, code: int) -> OflError:
        return OflError(code, _decode(self._lib.ofl_client_error(self.h)) if self.h else "the client is closed")

    def reg(self, buffer: Any) -> int:
        """Lets replies land in a writable buffer, or at (address, length), and returns the region's id.

        The client keeps the buffer, which cannot be resized, until it is closed.
        """
        memory, length = _memory(buffer, writable=True)
        region = c_uint32()
        code = self._lib.ofl_client_reg(self.h, memory, length, byref(region))
        if code:
            raise self._error(code)
        if not isinstance(memory, int):
            self._regions.setdefault(region.value, memory)
        return region.value

    def call(
        self,
        op: int,
        payload: Any,
        segs: Sequence[tuple[int, int, int]] = (),
        timeout_s: float = 2.0,
        generation: int = 0,
    ) -> Result:
        """Sends the payload, and waits for the reply to fill each (region, offset, len).

        The payload is a buffer, a list of bytes or (address, length). A time-out breaks the connection.
        """
        memory, length = _memory(payload, writable=False)
        if length > _U32_MAX:
            raise OflError(_ETOOBIG, f"the payload has {length} bytes")
        ranges = (_Seg * len(segs))()
        for index, (region, offset, size) in enumerate(segs):
            seg = ranges[index]
            seg.region = _unsigned("region", region, 32)
            seg.offset, seg.len = _unsigned("offset", offset, 64), _unsigned("len", size, 64)
        names = (_unsigned("op", op, 16), _unsigned("generation", generation, 64))
        result, timeout_ns = Result(), int(max(0, min(timeout_s * 1e9, _I64_MAX)))
        code = self._lib.ofl_client_call(self.h, *names, memory, length, ranges, len(segs), byref(result), timeout_ns)
        if code:
            error = self._error(code)
            error.result = result if result.status < 0 else None
            raise error
        return result

    def payload_buf(self) -> tuple[int | None, int]:
        """The address and capacity of the next request's payload area. The address is None while broken."""
        capacity = c_uint32()
        return self._lib.ofl_client_payload_buf(self.h, byref(capacity)), capacity.value

    def broken(self) -> bool:
        """Whether calls fail until `reconnect`."""
        return bool(self._lib.ofl_client_broken(self.h))

    def reconnect(self) -> None:
        """Makes a new connection, and keeps the regions."""
        code = self._lib.ofl_client_reconnect(self.h, None, 0)
        if code:
            raise self._error(code)

    def describe(self) -> str:
        """Its URL and limits."""
        return _decode(self._lib.ofl_client_describe(self.h))

    def close(self) -> None:
        """Ends the connection, and lets go of the regions. Doing so again is harmless."""
        handle, self.h = self.h, None
        if handle:
            self._lib.ofl_client_close(handle)
            self._regions.clear()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Request:
    """What a handler is given. It can respond only until the handler returns."""

    def __init__(self, handle: int) -> None:
        library, length = lib(), c_uint32()
        self.h: int | None = handle
        self.op: int = library.ofl_req_op(handle)
        self.id: int = library.ofl_req_id(handle)
        self.generation: int = library.ofl_req_generation(handle)
        self.payload: bytes = ctypes.string_at(library.ofl_req_payload(handle, byref(length)), length.value)
        self._reply: int = library.ofl_req_resp_buf(handle, byref(length))
        self.capacity: int = length.value
        self._overflow: ValueError | None = None

    def respond(self, data: Any) -> None:
        """Makes these bytes the reply. Over the capacity it raises ValueError, which uncaught gives the status -6."""
        if not self.h:
            raise OflError(_EINVAL, "the request's handler has returned")
        memory, length = _memory(data, writable=False)
        if length > self.capacity:
            self._overflow = ValueError(f"the reply has {length} bytes, but the capacity is {self.capacity}")
            raise self._overflow
        ctypes.memmove(self._reply, memory, length)
        lib().ofl_req_set_len(self.h, length)


class Server:
    """Calls `handler` on a thread for each connection. It returns a status: None is 0, an exception -1."""

    def __init__(
        self,
        bind_ip: str,
        port: int,
        *,
        service: str,
        handler: Callable[[Request], int | None],
        backends: Iterable[int] = (BACKEND_TCP, BACKEND_RDMA),
        max_req: int = 1 << 20,
        max_resp: int = 16 << 20,
        inflight: int = 2,
        spin_us: int = 200_000,
        rdma_device: str | None = None,
        gid_index: int = -1,
    ) -> None:
        self._handler = handler
        self._callback = HANDLER(self._handle)
        self._counts = (c_uint64 * 4)()
        bits = sum({1 << _unsigned("a backend", backend, 2) for backend in backends})
        shared = _shared_values(service, max_req, max_resp, inflight, rdma_device, gid_index)
        config = _ServerConfig(_encode("bind_ip", bind_ip), _unsigned("port", port, 16), bits, *shared, 0, spin_us)
        reason = ctypes.create_string_buffer(_ERROR_TEXT_BYTES)
        self.h: int | None = lib().ofl_server_create(byref(config), self._callback, None, reason, len(reason))
        if not self.h:
            raise OflError(_EINVAL, _decode(reason.value))
        # It keeps the callback alive, and no handler may run once the interpreter has begun to end.
        atexit.register(self.stop)

    def _handle(self, _user: int | None, handle: int) -> int:
        request = None
        try:
            request = Request(handle)
            status = self._handler(request) or 0
            if c_int32(status).value != status:
                raise OverflowError(f"the handler's status {status} does not fit 32 bits")
            return status
        except BaseException as error:  # ctypes would swallow it, and answer with any status.
            traceback.print_exc()
            return _ETOOBIG if request is not None and error is request._overflow else _EINVAL
        finally:
            if request is not None:
                request.h = request._overflow = None

    def start(self) -> None:
        """Serves in the background. Doing so again is harmless."""
        if not self.h:
            raise OflError(_EINVAL, "the server has been stopped, which frees it")
        code = lib().ofl_server_start(self.h)
        if code not in (0, _EINVAL):  # The latter means that it is running.
            raise OflError(code, "the server could not listen, or make a thread")

    def stop(self) -> None:
        """Closes every connection, waits for running handlers, and frees the server. Its stats stay."""
        handle, self.h = self.h, None
        if handle:
            lib().ofl_server_stop(handle)
            lib().ofl_server_stats(handle, self._counts)
            lib().ofl_server_destroy(handle)
            atexit.unregister(self.stop)

    def describe(self) -> str:
        """Its URLs and limits."""
        return _decode(lib().ofl_server_describe(self.h))

    def stats(self) -> dict[str, int]:
        """Connections accepted, requests answered, bytes of replies, and errors."""
        if self.h:
            lib().ofl_server_stats(self.h, self._counts)
        return {name: self._counts[index] for index, name in enumerate(("conns", "requests", "bytes", "errors"))}

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
