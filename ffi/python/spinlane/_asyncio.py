"""Awaiting operations. An event loop watches one descriptor for each lane that it waits on."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from collections.abc import Generator
from typing import Any, TypeVar

from ._errors import Error
from ._native import LoopWaiter, Operation
from ._unawaited import abandon_blocking

T = TypeVar("T")

# How often a loop polls a lane while the process has no descriptors left to watch it with.
_POLL_SECONDS = 0.002

# The loop's reader keeps a watcher alive, and the watcher keeps both parts of its key from being reused.
_watchers: weakref.WeakValueDictionary[tuple[int, int], _Watcher] = weakref.WeakValueDictionary()


class _Wait(asyncio.Future[None]):
    """Cancelling a task cancels this at once, even if it is done. The task hears of it only in a later turn, and a read
    that starts meanwhile must already find the operation abandoned."""

    operation: Operation[Any]

    def cancel(self, msg: Any = None) -> bool:
        self.operation._abandon()
        return super().cancel(msg)

    def finish(self) -> None:
        if not self.done():
            self.set_result(None)


class _Watcher:
    def __init__(self, loop: asyncio.AbstractEventLoop, operation: Operation[Any]) -> None:
        self._loop, self._waiter = loop, LoopWaiter(operation)
        self._futures: dict[int, _Wait] = {}
        self._keys = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self._is_reading = False

    def watch(self, future: _Wait) -> None:
        key = next(self._keys)
        if self._waiter.listen(future.operation, key):
            self._futures[key] = future
            if not self._is_reading:
                self._loop.add_reader(self._waiter.fileno(), self._poll)
                self._is_reading = True
            self._poll()
        else:
            future.finish()

    def _poll(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if not self._futures:
            # Only now, since a loop that goes from one operation to the next would pay for it each time.
            self._loop.remove_reader(self._waiter.fileno())
            self._is_reading = False
            return
        try:
            finished, limit = self._waiter.poll(len(self._futures))
        except Error:
            # Each waiter meets the error again when it asks for its result.
            finished, limit = list(self._futures), None
        for key in finished:
            if (future := self._futures.pop(key, None)) is not None:
                future.finish()
        self._timer = None if limit is None else self._loop.call_later(limit, self._poll)


def _until_finished(operation: Operation[Any]) -> Generator[Any, None, None]:
    loop = asyncio.get_running_loop()
    key = (id(loop), operation._lane_key())
    while True:
        future = _Wait(loop=loop)
        future.operation = operation
        try:
            watcher = _watchers.get(key) or _watchers.setdefault(key, _Watcher(loop, operation))
        except Error:
            loop.call_later(_POLL_SECONDS, future.finish)
            yield from future
            if operation._ends_soon():
                return
        else:
            watcher.watch(future)
            return (yield from future)


def wait_for(operation: Operation[T]) -> Generator[Any, None, T]:
    try:
        if not operation._ends_soon():
            yield from _until_finished(operation)
    except asyncio.CancelledError:
        operation._abandon()
        # The caller is about to have `out` back, so a message that still lands there must be saved first.
        if operation._destination == "out":
            try:
                yield from _until_finished(operation)
            except asyncio.CancelledError:
                abandon_blocking(operation)
                raise
        raise
    except BaseException:
        # Ctrl-C has come within this step, or the task is being destroyed.
        if operation._destination is not None:
            abandon_blocking(operation)
        raise
    return operation.wait()
