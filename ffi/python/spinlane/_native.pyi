from collections.abc import Generator, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Generic, Literal, TypeAlias, TypedDict, TypeVar, final

from typing_extensions import Buffer, Self, Unpack, disjoint_base

from ._settings import Nixl, Slice

__all__ = [
    "VERSION",
    "CacheClient",
    "Completion",
    "Endpoint",
    "KvCache",
    "Lane",
    "LoopWaiter",
    "Operation",
    "Peer",
    "RpcClient",
    "RpcRequest",
    "RpcServer",
    "Store",
    "Tensor",
    "find_store",
    "metrics",
    "serve_store",
    "take_latest_read",
    "zeros",
]

VERSION: str

_T_co = TypeVar("_T_co", covariant=True)
# Anything with DLPack or the buffer protocol, contiguous in row-major order.
_AnyTensor: TypeAlias = Any
# `"cpu"`, `"cuda:N"`, `"cuda"` for the current GPU of torch or CuPy, or a torch device.
_Device: TypeAlias = object
# A number of bytes, or text such as `"1.5g"` or `"2Gi"`. Every unit is a power of 1,024.
_Size: TypeAlias = int | str
# A number of seconds, or text such as `"500ms"` or `"2m"`.
_Seconds: TypeAlias = float | str
_Ids: TypeAlias = Iterable[int] | _AnyTensor
# Keys of 32 bytes each. One object that has them end to end is the quickest.
_Keys: TypeAlias = Iterable[Buffer] | Buffer

class _Options(TypedDict, total=False):
    timeout: _Seconds | None
    """Seconds until the operation fails with `Timeout`. There is no limit unless set."""
    path: str | None
    """The path to insist on, such as `"device-slot"`."""
    stream: object
    """A torch or CuPy stream, or its handle, to follow in place of the current one."""
    ordered: bool
    """Makes that stream wait for the copy too, or refuses the call with `NotReady`."""
    strict: bool
    """Makes a receive into another dtype, or any write to a JAX array, an error rather than a warning."""
    background: bool
    """Lets other block copies and pulls overtake this one."""
    max_sms: int | None
    """The most SMs that a block copy, an offer or a pull may use."""
    offer_timeout: _Seconds | None
    """How long a pull, a renewal or a release waits for its offer. `timeout` then counts from when that is found."""

class _EndpointInfo(TypedDict):
    address: str
    pool_bytes: int
    device_pool_bytes: int
    locked: bool
    huge_pages: bool
    credit_bytes: int
    quarantined_bytes: int
    peers: int
    gpu_direct: bool

@final
class Operation(Generic[_T_co]):
    """Work in flight. It keeps its tensors alive, and goes on if it is dropped."""

    def __class_getitem__(cls, key: object) -> Any: ...
    def wait(self) -> _T_co:
        """Blocks for the result, or raises its error. Ctrl-C cancels the operation, and loses no message."""
    def __await__(self) -> Generator[Any, None, _T_co]:
        """The same in asyncio. Cancelling the task cancels the operation, and loses no message."""
    def done(self) -> bool:
        """Whether `wait` would return at once."""
    def cancel(self) -> None:
        """Ends it with `Cancelled`, unless it ends otherwise first."""
    def track(self, token: object) -> Self:
        """Has `Lane.finished` return it with this token, once for each call. The lane keeps the token until then."""
    def released(self) -> Operation[None]:
        """Ends when nothing touches its tensors any more: early for a put, and maybe late after a failure."""
    @property
    def ticket(self) -> bytes:
        """A put's ticket, which may be handed over at once."""
    @property
    def _asyncio_future_blocking(self) -> None: ...
    @property
    def _is_awaited(self) -> bool: ...
    @property
    def _destination(self) -> Literal["out", "result", "nowhere"] | None: ...
    def _abandon(self) -> None: ...
    def _ends_soon(self) -> bool: ...
    def _lane_key(self) -> int: ...

@final
class Completion:
    """The result of an operation."""

    @property
    def nbytes(self) -> int: ...
    @property
    def path(self) -> str | None: ...
    @property
    def duration(self) -> float | None:
        """Seconds from the call until the lane completed it. Leases' operations, block copies and fences have one."""
    @property
    def peer(self) -> Peer | None: ...
    @property
    def tag(self) -> int:
        """A message's tag, or a call's generation."""
    @property
    def dtype(self) -> str | None:
        """What the sender's tensor had, on a channel."""
    @property
    def shape(self) -> tuple[int, ...] | None: ...
    @property
    def data(self) -> Tensor:
        """What a borrow brought, or a read that had no `out`."""
    @property
    def reply_status(self) -> int | None:
        """What an rpc handler answered with."""

@final
class Tensor:
    """Memory of spinlane's. `torch.from_dlpack`, `numpy.from_dlpack` and `cupy.from_dlpack` take it with no copy."""

    @property
    def nbytes(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def device(self) -> str: ...
    @property
    def readonly(self) -> bool:
        """torch does not honour it: writing such a tensor there ends the process."""
    def data_ptr(self) -> int: ...
    def view(self, shape: int | Sequence[int], dtype: str = "uint8", *, offset: int = 0) -> Tensor:
        """Some of the same memory, from `offset` bytes on."""
    def memoryview(self) -> memoryview: ...
    def __bytes__(self) -> bytes: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

def zeros(
    shape: int | Sequence[int], dtype: str = "uint8", *, device: str = "cpu", pinned_for: str | None = None
) -> Tensor:
    """Allocates memory that peers can read in place. `pinned_for` names a GPU that is to reach host memory."""

def metrics() -> str:
    """Every lane on this host that the caller may inspect, in Prometheus's text format."""

@final
class Lane:
    """One share of the engine, with at most one GPU. Any thread may use it."""

    def __new__(
        cls,
        device: _Device = None,
        *,
        worker: bool = False,
        core: int | None = None,
        spin: _Seconds | None = ...,
        max_operations: int = 2048,
        max_offers: int | None = None,
        copy_threads: int = 1,
    ) -> Self:
        """With `worker`, a thread drives it, which `core` pins. Otherwise it advances only inside calls and waits.

        A wait spins for `spin` seconds before it sleeps: 200 microseconds unless set, and for ever with None.
        `max_offers` may be open besides the `max_operations`: 4,096 unless set.
        `copy_threads` share each large copy of blocks within host memory.
        """
    @property
    def device(self) -> str: ...
    def open(
        self,
        address: str | None = None,
        *,
        pool_bytes: _Size | None = None,
        device_pool_bytes: _Size | None = None,
        peer_quota_percent: int | None = None,
        max_peers: int | None = None,
        must_lock: bool = False,
        allow_users: Sequence[int] = ...,
        nixl: Nixl | None = None,
    ) -> Endpoint:
        """Listens at `shm://NAME`, `shm:///PATH`, `nixl://HOST:PORT`, `auto://HOST:PORT` or a made-up name."""
    def register(
        self,
        layers: Iterable[_AnyTensor],
        *,
        groups: Sequence[int] | None = None,
        fingerprint: int = 0,
        dims: str | Sequence[str | None] | None = None,
        first_head: int | Sequence[int] | None = None,
        layer_numbers: Sequence[int] | None = None,
        direct: bool = False,
    ) -> KvCache:
        """Each layer is a tensor, or a list or tuple such as its K and V. The first dimension is the block id.

        `dims` names the dimensions instead, for all layers or for each: B block, H head, N token, C content, K any
        other. `first_head` and `layer_numbers` say which of the model's heads and layers these are. With `direct`,
        readers on this host copy straight out of the cache, and can reach all of the allocations that it lies in.
        """
    def finished(self, *, timeout: _Seconds | None = ...) -> list[tuple[Any, Operation[Any]]]:
        """Takes each tracked operation that has ended and been released, with its token. Their `wait` returns at once.

        If there is none, it waits for `timeout` seconds: 0 unless set, and for ever with None.
        """
    def copy_blocks(
        self,
        source: KvCache,
        destination: KvCache,
        source_ids: _Ids,
        destination_ids: _Ids,
        *,
        group: int = 0,
        layers: range | None = None,
        slice: Slice | None = None,
        **options: Unpack[_Options],
    ) -> Operation[Completion]: ...
    def store_blocks(
        self,
        client: CacheClient,
        namespace: str,
        keys: _Keys,
        cache: KvCache,
        ids: _Ids,
        *,
        group: int = 0,
        parent: Buffer | None = None,
        **options: Unpack[_Options],
    ) -> Operation[Completion]:
        """Stores each block under its key, in the background. `parent` is the key before the first in their chain.

        `nbytes` leaves out the entries that were there. It fails with `Full` if some found no room.
        """
    def load_blocks(
        self,
        client: CacheClient,
        namespace: str,
        keys: _Keys,
        cache: KvCache,
        ids: _Ids,
        *,
        group: int = 0,
        layers: range | None = None,
        **options: Unpack[_Options],
    ) -> Operation[Completion]:
        """Loads each key's entry into its block. It fails with `Stale` unless all of them are there.

        After any failure, the blocks may hold anything.
        """
    def fence(self, **options: Unpack[_Options]) -> Operation[Completion]:
        """Ends when the work that is on the stream now has run."""
    def release(self, tensor: Tensor, **options: Unpack[_Options]) -> Operation[Completion]:
        """Ends a borrow, after the stream's work. Success proves that the bytes were the sender's throughout."""
    def rpc_client(
        self,
        url: str,
        service: str,
        *,
        max_request_bytes: _Size | None = None,
        max_reply_bytes: _Size | None = None,
        max_inflight: int | None = None,
        allow_users: Sequence[int] = ...,
    ) -> RpcClient: ...
    def stats(self) -> dict[str, int]: ...
    def metrics(self) -> str:
        """This lane, in Prometheus's text format."""
    def close(self) -> None:
        """Fails what is in flight with `Closed`, and closes its endpoints and clients."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class CacheClient:
    """A client of the host's KV cache. Any number of threads and lanes may use it."""

    def __new__(cls, socket: str | PathLike[str], device: _Device = None, *, allow_users: Sequence[int] = ...) -> Self:
        """It connects on a thread of its own, and again whenever the daemon has been replaced.

        With no `device` it only looks up. With one it maps the daemon's memory, and for a GPU it pins that too.
        """
    @property
    def is_ready(self) -> bool:
        """Whether a daemon answers, and its memory is mapped and pinned."""
    @property
    def last_error(self) -> str | None:
        """Why it is not ready."""
    def wait_ready(self, timeout: _Seconds | None = None) -> bool:
        """Waits until it is ready, and says whether it is. While no daemon listens, it returns at once."""
    def lookup(self, namespace: str, keys: _Keys) -> int:
        """How many keys, from the first on, are there: none without a daemon. A load of them may yet miss."""
    def close(self) -> None:
        """Refuses further calls. Operations in flight carry on."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Endpoint:
    """An address, and the pool that holds what it sends. It lasts until it or its lane is closed."""

    @property
    def address(self) -> str: ...
    def info(self) -> _EndpointInfo: ...
    def metadata(self) -> bytes:
        """What a peer needs to connect to an endpoint with NIXL. Treat it as a secret."""
    def connect(
        self, target: str | bytes, *, wait_for_listener: bool = True, **options: Unpack[_Options]
    ) -> Operation[Peer]:
        """Connects to an address, once something listens there, or to an endpoint's metadata.

        With `wait_for_listener=False` it tries once, and fails with `Unreachable` if nothing listens.
        """
    def peer_at(self, address: str) -> Peer:
        """Whoever listens at the address, for `pull`, `renew` and `release_lease`, which connect when they need to.

        An endpoint keeps 4,096 addresses and forgets unused ones to make room, so call it for each request.
        """
    def accept(self, *, timeout: _Seconds | None = None) -> Operation[Peer]: ...
    def register_memory(self, tensor: _AnyTensor) -> None:
        """Lets NIXL move the tensor's bytes with no staging copy, and keeps it until it is unregistered."""
    def unregister_memory(self, tensor: _AnyTensor) -> None:
        """Undoes every registration within the tensor, once no peer reads it. Closing the endpoint does so too.

        It is refused with `NotReady` while an operation uses the memory. Other calls on the lane wait for it.
        """
    def recv(self, out: _AnyTensor | None = None, **options: Unpack[_Options]) -> Operation[Completion]:
        """`Peer.recv`, from whichever peer has a message."""
    def borrow(self, ticket: bytes | None = None, **options: Unpack[_Options]) -> Operation[Completion]:
        """`Peer.borrow`, of a ticket or from whichever peer has a message."""
    def put(self, tensor: _AnyTensor, **options: Unpack[_Options]) -> Operation[Completion]:
        """Offers the tensor's bytes to one reader of the operation's `ticket`, and ends when they have been read."""
    def get(
        self, ticket: bytes, out: _AnyTensor | None = None, **options: Unpack[_Options]
    ) -> Operation[Completion]: ...
    def decline(self, ticket: bytes, **options: Unpack[_Options]) -> Operation[Completion]: ...
    def offer(
        self,
        key: str | bytes,
        cache: KvCache,
        *ids: _Ids,
        readers: int = 1,
        layers_ready: int | None = None,
        once: bool = False,
        **options: Unpack[_Options],
    ) -> Operation[Completion]:
        """Leases blocks, given as one list for each group, until its readers release them.

        With `once`, the key is retired when the offer ends, so that a late pull fails at once with `Stale`.
        """
    def offer_layers(
        self, offer: Operation[Completion], layers_ready: int, **options: Unpack[_Options]
    ) -> Operation[Completion]:
        """Makes the layers below this one readable, after the stream's work."""
    def close(self) -> None: ...

@final
class Peer:
    """One connection of an endpoint. It stays connected if it is dropped."""

    def send(self, tensor: _AnyTensor, tag: int = 0, **options: Unpack[_Options]) -> Operation[Completion]:
        """Sends the tensor with its dtype and shape, and ends when the receiver has it."""
    def recv(self, out: _AnyTensor | None = None, **options: Unpack[_Options]) -> Operation[Completion]:
        """Writes the next message's bytes at the start of `out`, or else into a new tensor in host memory."""
    def borrow(self, **options: Unpack[_Options]) -> Operation[Completion]:
        """Takes the next message where it lies, read-only, until `Lane.release` or its last reference."""
    def skip(self, **options: Unpack[_Options]) -> Operation[Completion]: ...
    def pull(
        self,
        key: str | bytes,
        cache: KvCache,
        positions: _Ids,
        ids: _Ids,
        *,
        group: int = 0,
        layers: range | None = None,
        slice: Slice | None = None,
        **options: Unpack[_Options],
    ) -> Operation[Completion]:
        """Copies the blocks at these positions of the peer's offer into these blocks of `cache`."""
    def renew(self, key: str | bytes, seconds: _Seconds, **options: Unpack[_Options]) -> Operation[Completion]: ...
    def release_lease(
        self, key: str | bytes, *, readers: int | None = None, **options: Unpack[_Options]
    ) -> Operation[Completion]:
        """`readers` says how many releases the offer gets in all, from all its readers."""
    def disconnect(self) -> None: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class KvCache:
    """Registered tensors, which it keeps alive."""

    @property
    def memory_kind(self) -> Literal["gpu", "pinned", "host"]: ...
    def close(self) -> None:
        """Unregisters the tensors and lets go of them. It is refused with `NotReady` while an operation uses them."""

@final
class RpcClient:
    """A connection to a server. If it is dropped, it closes once its calls have ended."""

    def connect(self, **options: Unpack[_Options]) -> Operation[Completion]:
        """Connects, or connects again."""
    def call(
        self,
        op: int,
        request: _AnyTensor,
        out: _AnyTensor | None = None,
        *,
        generation: int = 0,
        abandon_when_late: bool = False,
        **options: Unpack[_Options],
    ) -> Operation[Completion]:
        """`request` and `out` are each a tensor, or a list of up to 16. A timeout breaks the connection by default."""
    def close(self) -> None: ...

@disjoint_base
class RpcServer:
    def __new__(
        cls,
        url: str,
        service: str,
        *,
        max_request_bytes: _Size | None = None,
        max_reply_bytes: _Size | None = None,
        max_inflight: int | None = None,
        max_connections: int | None = None,
        allow_users: Sequence[int] = ...,
        cores: Sequence[int] | None = None,
    ) -> Self:
        """It has a thread for each connection, or else a pinned worker on each of `cores`."""
    @property
    def url(self) -> str:
        """Where it listens, with the port that it got."""
    def fileno(self) -> int:
        """A descriptor that is readable while `next` would not wait."""
    def next(self, *, timeout: _Seconds | None = None) -> RpcRequest | None:
        """The next request, or None at the timeout."""
    def close(self) -> None: ...

@final
class RpcRequest:
    """Any thread may answer it. Dropping it answers with the status -1."""

    @property
    def op(self) -> int: ...
    @property
    def generation(self) -> int: ...
    @property
    def connection(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def payload(self) -> bytes: ...
    def read_into(self, out: _AnyTensor, offset: int = 0) -> None:
        """Fills a host tensor from `offset` on in the payload."""
    def answer(self, reply: _AnyTensor | None = None, *, status: int = 0) -> None:
        """`reply` is a host tensor or a list of them. A negative status fails the call."""

@disjoint_base
class Store:
    def __new__(
        cls,
        path: str | PathLike[str],
        lock: Literal["read", "write", "write-if-empty"] = "read",
        *,
        timeout: _Seconds | None = None,
        device: _Device = None,
    ) -> Self:
        """Waits for the lock, and with a timeout for a daemon that starts late.

        Unless the daemon keeps its last commit, a writer's entry clears the store.
        """
    @property
    def lock(self) -> Literal["read", "write"] | None: ...
    @property
    def device(self) -> str: ...
    def load(self, tensors: Mapping[str, _AnyTensor], metadata: dict[str, str] | None = None) -> None:
        """Writer: copies a model in, or one more shard of it. Ties, views and strides are kept."""
    def commit(self) -> None:
        """Writer: publishes the model and falls asleep. `wake` then makes it a reader."""
    def tensors(self) -> dict[str, Tensor]:
        """Maps the model, with no copy. A tensor that is not contiguous can be taken only through DLPack."""
    def _storage_views(self) -> list[tuple[str, Tensor, Tensor, list[int] | None]]:
        """Private: each name, its tensor, the bytes of all that overlap it, and any strides, in bytes."""
    def _commit_id(self) -> str:
        """Private: it tells two commits apart, even if their layouts have the same hash."""
    def metadata(self) -> dict[str, str]: ...
    def sleep(self) -> None:
        """Waits for torch's current stream, and takes the memory out. Touching a tensor then ends the process."""
    def wake(self, *, timeout: _Seconds | None = None) -> None:
        """Puts the latest commit at the same addresses, or fails with `Stale` if its layout differs."""
    def close(self) -> None: ...

def find_store(path: str | PathLike[str], device: _Device, *, timeout: _Seconds | None = None) -> str:
    """The socket whose memory lies on `device`, among those of `store serve --socket PATH`. It takes no lock."""

def serve_store(
    path: str | PathLike[str],
    device: _Device = None,
    *,
    capacity_bytes: _Size | None = None,
    retry_timeout: _Seconds | None = ...,
    keep_last_commit: bool = False,
    allow_users: Sequence[int] = ...,
) -> None:
    """Runs the store's daemon until a signal's handler raises, as Ctrl-C's does."""

@final
class LoopWaiter:
    """Private: an event loop's place among those who wait on a lane."""

    def __new__(cls, operation: Operation[Any]) -> Self: ...
    def fileno(self) -> int: ...
    def listen(self, operation: Operation[Any], key: int) -> bool: ...
    def poll(self, waiting: int) -> tuple[list[int], float | None]: ...

def take_latest_read() -> Operation[Any] | None:
    """Private: this thread's latest read in an event loop, unless somebody has waited for it."""
