"""The memory that holds what a relay sends. An endpoint's pool has a fixed size, so a relay opens more of them."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Literal

from .._errors import Error, make
from .._native import Completion, Endpoint, Lane, Operation

MIB = 1 << 20
MAX_OPERATIONS = 16384
# Filling this much takes a few milliseconds, which the event loop can spare.
FIRST_POOL_BYTES = 4 * MIB
# Later pools are multiples of this.
POOL_STEP_BYTES = 64 * MIB
# The engine rounds each credit up to this.
GRANULE_BYTES = 256
# Asking the engine whether a pool is empty takes microseconds, so it is not done for the first bytes.
UNASKED_BYTES = MIB // 2
# With more than this many puts in a pool, its gaps are not worked out.
MAX_UNREAD_PUTS = 64
# How long a pool beyond the relay's budget stays after its last use, in seconds. It may stay for twice as long.
IDLE_TIME = 10.0

# What a pool holds: puts in host memory, puts in GPU memory, or the pages that readers pull.
Use = Literal["host", "gpu", "pages"]


class Pool:
    """An endpoint that takes a put only if the put will not wait for room.

    A put that waited could be waiting for a stopped receiver, or for a tensor of its own message. The engine does not
    say whether it has a large enough gap, so this keeps a size that the largest gap has at least.
    """

    def __init__(self, lane: Lane, endpoint: Endpoint, nbytes: int, use: Use, owner: bytes | None = None) -> None:
        self.lane, self.endpoint, self.nbytes, self.use = lane, endpoint, nbytes, use
        # With NIXL, the metadata by which a receiver connects.
        self.owner = owner
        self._puts: deque[tuple[Operation[Completion], int]] = deque()
        self.is_recently_used = True
        self._gap_bytes = nbytes

    def take(self, nbytes: int) -> bool:
        """Says whether it had room. The caller then starts its put at once, and passes it to `add`."""
        nbytes, puts = _credit_bytes(nbytes), self._puts
        while puts and puts[0][0].done():
            puts.popleft()
        if self._gap_bytes - nbytes < self.nbytes - UNASKED_BYTES:
            if self.is_empty():
                self._gap_bytes = self.nbytes
            elif self._gap_bytes < nbytes:
                self._gap_bytes = max(self._gap_bytes, self._gap_between_unread_puts())
        # The first pool shares its lane with the relay's gets.
        if self._gap_bytes < nbytes or len(self._puts) >= MAX_OPERATIONS // 2:
            return False
        self._gap_bytes, self.is_recently_used = self._gap_bytes - nbytes, True
        return True

    def add(self, put: Operation[Completion], nbytes: int) -> None:
        self._puts.append((put, _credit_bytes(nbytes)))

    def _gap_between_unread_puts(self) -> int:
        """A few puts that nobody reads must not keep the rest of the pool from being used again."""
        unread = list(islice((entry for entry in self._puts if not entry[0].done()), MAX_UNREAD_PUTS + 1))
        if len(unread) > MAX_UNREAD_PUTS:
            return 0
        self._puts = deque(unread)
        if self.endpoint.info()["quarantined_bytes"]:
            return 0
        # The engine sorts gaps into classes of a sixteenth, and may pass over one that only just fits.
        return (self.nbytes - sum(nbytes for _, nbytes in unread)) // (len(unread) + 1) * 15 // 16

    def is_empty(self) -> bool:
        # A put that was cancelled keeps its credit while a reader is in the middle of it.
        return all(put.done() for put, _ in self._puts) and not self.endpoint.info()["credit_bytes"]


def _credit_bytes(nbytes: int) -> int:
    return nbytes + -nbytes % GRANULE_BYTES or GRANULE_BYTES


class Pools:
    """Opens pools as they are needed, and closes idle ones while it has more than `budget_bytes`.

    A pool is filled when it is opened, and its lane is locked meanwhile. So each later pool gets a lane of its own,
    and is opened on another thread.
    """

    def __init__(self, first: Pool, open_pool: Callable[[int, Use], Pool], budget_bytes: int) -> None:
        self.first, self._open_pool, self._budget_bytes = first, open_pool, budget_bytes
        self._pools = [first]
        self._thread = ThreadPoolExecutor(1, "spinlane-pools")
        self._opening: Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    def _find(self, nbytes: int, use: Use) -> Pool | None:
        for pool in self._pools:
            # Offers take no room. Their pages stream through the pool.
            if pool.use == use and (use == "pages" or pool.take(nbytes)):
                return pool
        return None

    async def take(self, nbytes: int, use: Use) -> Pool:
        """Finds a pool whose `take` agrees, or else waits for a new one."""
        while (pool := self._find(nbytes, use)) is None:
            if self._is_closed:
                raise make("Closed", "the relay has been closed", None)
            if is_mine := self._opening is None or self._opening.done():
                step = min(POOL_STEP_BYTES, max(self._budget_bytes, FIRST_POOL_BYTES))
                self._opening = self._thread.submit(self._add, max(1, -(-nbytes // step)) * step, use)
            assert self._opening is not None
            try:
                # If this task is cancelled, the pool serves the next put.
                await asyncio.shield(asyncio.wrap_future(self._opening))
            except Error as error:
                if is_mine:
                    raise make(error.kind, f"cannot make room for a message of {nbytes} bytes: {error}", None) from None
            finally:
                self._trim_later()
        return pool

    def _add(self, nbytes: int, use: Use) -> None:
        pool = self._open_pool(nbytes, use)
        self._pools.append(pool)
        # In this order, either `close` sees the pool or this sees that it has run.
        if self._is_closed:
            pool.lane.close()

    def _trim_later(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        is_opening = self._opening is not None and not self._opening.done()
        if not self._is_closed and (is_opening or self._total_bytes() > self._budget_bytes):
            self._timer = asyncio.get_running_loop().call_later(IDLE_TIME, self._trim)

    def _trim(self) -> None:
        for pool in sorted(self._pools[1:], key=lambda pool: pool.nbytes, reverse=True):
            if pool.use == "pages":
                continue
            is_empty = pool.is_empty()
            if is_empty and not pool.is_recently_used and self._total_bytes() > self._budget_bytes:
                self._pools.remove(pool)
                self._thread.submit(pool.lane.close)
            pool.is_recently_used = not is_empty
        self._trim_later()

    def _total_bytes(self) -> int:
        """Leaves out the first pool, which always stays."""
        return sum(pool.nbytes for pool in self._pools[1:] if pool.use != "pages")

    def info(self) -> dict[str, int]:
        """Sums of what the endpoints report."""
        infos = [pool.endpoint.info() for pool in self._pools]
        return {
            "pool_bytes": sum(info["pool_bytes"] + info["device_pool_bytes"] for info in infos),
            "credit_bytes": sum(info["credit_bytes"] for info in infos),
        }

    def close(self) -> None:
        self._is_closed = True
        if self._timer is not None:
            self._timer.cancel()
        for pool in self._pools:
            pool.lane.close()
        self._thread.shutdown(wait=False)
