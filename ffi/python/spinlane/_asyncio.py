"""Awaiting operations. An event loop watches one descriptor for each lane that it waits on."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import weakref
from collections.abc import Generator
from typing import Any, TypeVar

from ._errors import Error
from ._native import LoopWaiter, Operation

T = TypeVar("T")

# The loop's reader keeps a watcher alive, and the watcher keeps both parts of its key from being reused.
_watchers: weakref.WeakValueDictionary[tuple[int, int], _Watcher] = weakref.WeakValueDictionary()


class _Watcher:
    def __init__(self, loop: asyncio.AbstractEventLoop, operation: Operation[Any]) -> None:
        self._loop, self._waiter = loop, LoopWaiter(operation)
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._keys = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self._is_reading = False

    def watch(self, operation: Operation[Any]) -> asyncio.Future[None]:
        key, future = next(self._keys), self._loop.create_future()
        if self._waiter.listen(operation, key):
            self._futures[key] = future
            if not self._is_reading:
                self._loop.add_reader(self._waiter.fileno(), self._poll)
                self._is_reading = True
            self._poll()
        else:
            future.set_result(None)
        return future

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
            future = self._futures.pop(key, None)
            if future is not None and not future.done():
                future.set_result(None)
        self._timer = None if limit is None else self._loop.call_later(limit, self._poll)


def wait_for(operation: Operation[T]) -> Generator[Any, None, T]:
    if not operation._ends_soon():
        loop = asyncio.get_running_loop()
        key = (id(loop), operation._lane_key())
        watcher = _watchers.get(key) or _watchers.setdefault(key, _Watcher(loop, operation))
        try:
            yield from watcher.watch(operation)
        except asyncio.CancelledError:
            with contextlib.suppress(Error):
                operation.cancel()
            raise
    return operation.wait()
