"""The handles that sglang-omni waits on."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from sglang_omni.relay.base import RelayOperation

from .._errors import Error, make
from .._native import Completion, Operation
from ._credits import Credits


async def abandon(operation: Operation[Completion]) -> None:
    """Cancels it, and returns once nothing touches its tensors: the pipeline reuses them when it hears of a failure."""
    with contextlib.suppress(Error):
        operation.cancel()
        while not operation.released().done():
            # The caller is about to raise anyway.
            with contextlib.suppress(asyncio.CancelledError):
                await operation.released()


async def _finish(operation: Operation[Completion], timeout: float | None, describe: Callable[[], str]) -> None:
    """Returns, or raises, only once nothing touches the operation's tensors."""
    expired = False

    def expire() -> None:
        nonlocal expired
        expired = True
        operation.cancel()

    timer = None if timeout is None else asyncio.get_running_loop().call_later(timeout, expire)
    try:
        await operation
    except asyncio.CancelledError:
        await abandon(operation)
        raise
    except Error as error:
        try:
            await operation.released()
        except asyncio.CancelledError:
            await abandon(operation)
            raise
        if expired and error.kind == "Cancelled":
            raise make("TimedOut", f"{describe()} did not finish in {timeout} s", error.completion) from None
        raise make(error.kind, f"{describe()} failed: {error}", error.completion) from None
    finally:
        if timer is not None:
            timer.cancel()


def _has_succeeded(operation: Operation[Completion]) -> bool:
    """Spins for some microseconds, which is less than a trip through the event loop takes."""
    try:
        return operation._ends_soon() and operation.wait() is not None
    except Error:
        return False


class Put(RelayOperation):
    # Whether anyone has asked for its metadata.
    _is_reachable = False
    _is_acknowledged = False
    _failure: BaseException | None = None

    def __init__(
        self,
        operation: Operation[Completion],
        metadata: dict[str, Any],
        request_id: str | None,
        receiver_id: str | None = None,
        credits: Credits | None = None,
    ) -> None:
        """An offer of pages has no `credits`."""
        self._operation, self._metadata, self._credits = operation, metadata, credits
        self._request_id, self._receiver_id = request_id, receiver_id

    def __del__(self) -> None:
        # A task that is cancelled just as `put_async` returns drops the handle, and nobody else has the ticket.
        if not self._is_reachable:
            with contextlib.suppress(Error):
                self._operation.cancel()

    @property
    def metadata(self) -> dict[str, Any]:
        self._is_reachable = True
        return self._metadata

    def mark_receiver_done(self) -> None:
        if not self._is_acknowledged:
            self._is_acknowledged = True
            # A receiver may acknowledge what it will never read.
            if not self._operation.done():
                self._operation.cancel()

    def mark_receiver_failed(self, exc: BaseException) -> None:
        if not self._is_acknowledged:
            self._failure = exc
            self.mark_receiver_done()

    async def wait_for_completion(self, timeout: float | None = 30.0) -> None:
        try:
            # A put let go of its source long ago, so after an acknowledgement nothing more is to be learnt from it.
            is_over = self._is_acknowledged and self._credits is not None and self._operation.done()
            if not (is_over or _has_succeeded(self._operation)):
                await _finish(self._operation, timeout, self._describe)
        except Error:
            if not self._is_acknowledged:
                raise
        finally:
            if self._credits is not None and self._credits.waiting:
                self._credits.admit_waiting()
        if self._failure is not None:
            raise self._failure

    def _describe(self) -> str:
        request = "" if self._request_id is None else f" of {self._request_id!r}"
        return f"the put{request}" + ("" if self._receiver_id is None else f" to {self._receiver_id!r}")


class Get(RelayOperation):
    # What follows the first wait that succeeds, and each wait that fails.
    on_success: Callable[[], object] | None = None
    on_failure: Callable[[Error], object] | None = None

    def __init__(self, operation: Operation[Completion], metadata: dict[str, Any], request_id: str | None) -> None:
        self._operation, self._put_metadata, self._request_id = operation, metadata, request_id

    @property
    def metadata(self) -> None:
        return None

    async def wait_for_completion(self, timeout: float | None = 30.0) -> None:
        try:
            if not _has_succeeded(self._operation):
                await _finish(self._operation, timeout, self._describe)
        except Error as error:
            if self.on_failure is not None:
                self.on_failure(error)
            raise
        if self.on_success is not None:
            on_success, self.on_success = self.on_success, None
            on_success()

    def _describe(self) -> str:
        request = "" if self._request_id is None else f" of {self._request_id!r}"
        return f"the get{request} from {self._put_metadata.get('engine_id')!r}"
