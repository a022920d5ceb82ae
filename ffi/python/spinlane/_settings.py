"""Settings that have too many parts for one keyword argument."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Nixl:
    """Lets an endpoint reach other hosts."""

    token: str | bytes | None = field(default=None, repr=False)
    """The secret that a listener and its callers prove to each other. It is `SPINLANE_TOKEN` unless set."""
    backend: str = "UCX"
    parameters: Mapping[str, str] = field(default_factory=dict)
    """The backend's parameters. For UCX, also variables such as `UCX_NET_DEVICES`."""
    advertise: str | None = None
    """The `HOST` or `HOST:PORT` at which peers reach the listener, where that is not what it binds."""
    peer_timeout: float | str = 5.0
    """For how many seconds a peer may be silent."""
    gpu_direct: bool | None = None
    """Whether NIXL touches GPU memory itself. It is detected unless set."""
    threads: int = 0
    """How many threads make large reads beside the lane, at most 16. They pay where the CPU moves the bytes."""


@dataclass(frozen=True, kw_only=True)
class Slice:
    """The same rows of every piece of a block, in bytes. A pitch is `row_bytes` unless set."""

    rows: int
    row_bytes: int
    source_offset: int = 0
    source_pitch: int | None = None
    destination_offset: int = 0
    destination_pitch: int | None = None
