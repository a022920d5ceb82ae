"""Operations that a task has been given, and has not awaited yet.

A task that is cancelled before its first step runs none of its code. In `ensure_future(peer.recv(out)).cancel()` the
receive has begun, but nothing would ever tell it that its waiter has left, and it would swallow the next message. So
each event loop follows such operations into the arguments of new tasks, until those tasks have started.
"""

from __future__ import annotations

import asyncio
import inspect
import itertools
import threading
import time
import weakref
from collections.abc import Iterator
from types import CoroutineType, FrameType, GeneratorType
from typing import Any

from ._errors import Error
from ._native import Operation, take_latest_read

_MAX_BLOCKING_SECONDS = 0.1
# A read looks only at the latest tasks, or making thousands of them would take quadratic time. The loop looks at all.
_MAX_TASKS_FOR_A_READ = 8

_this_thread = threading.local()


def of_loop(loop: asyncio.AbstractEventLoop) -> Unawaited:
    unawaited = getattr(_this_thread, "unawaited", None)
    if unawaited is None or unawaited.loop is not loop:
        unawaited = _this_thread.unawaited = Unawaited(loop)
    return unawaited


def abandon_blocking(operation: Operation[Any]) -> None:
    """For where nothing can be awaited. A message in `out` must be saved before the caller writes there again."""
    operation._abandon()
    deadline = time.monotonic() + _MAX_BLOCKING_SECONDS
    try:
        while operation._destination == "out" and not operation._ends_soon() and time.monotonic() < deadline:
            time.sleep(50e-6)
    except Error:
        pass  # The lane is broken, and its next call says so.


def _is_before_start(coroutine: object) -> bool:
    # Python 3.10 wraps an awaitable in a generator, and later versions in a coroutine.
    if isinstance(coroutine, CoroutineType):
        return inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED
    return isinstance(coroutine, GeneratorType) and inspect.getgeneratorstate(coroutine) == inspect.GEN_CREATED


def _arguments_of(frame: FrameType) -> list[Any]:
    """Those in `*args` and `**kwargs` count, since decorators pass them on. Other containers may be shared."""
    arguments = dict(frame.f_locals)
    if frame.f_code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        names = inspect.getargs(frame.f_code)
        return [
            *arguments.values(),
            *arguments.get(names.varargs or "", ()),
            *arguments.get(names.varkw or "", {}).values(),
        ]
    return list(arguments.values())


def _operations_given_to(coroutine: Any) -> Iterator[Operation[Any]]:
    if not _is_before_start(coroutine):
        return
    frame: Any = coroutine.cr_frame if isinstance(coroutine, CoroutineType) else coroutine.gi_frame
    for argument in _arguments_of(frame):
        if type(argument) is Operation:
            yield argument
        elif inspect.iscoroutine(argument) and argument is not coroutine:
            yield from _operations_given_to(argument)


class Unawaited:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._operations: dict[int, weakref.ref[Operation[Any]]] = {}
        # Tasks that had not started when last seen, each with the operations that it was given.
        self._holders: dict[asyncio.Task[Any], list[Operation[Any]]] = {}
        # The last of the loop's callbacks that has been searched for tasks, while a check is scheduled.
        self._last_searched: asyncio.Handle | None = None
        self._searched_tasks: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()

    def add(self, operation: Operation[Any]) -> None:
        self._operations[id(operation)] = weakref.ref(operation)
        self._schedule_check()

    def prepare_read(self) -> bool:
        """Lets the read take the place of a cancelled one, and says whether no operation is left to follow."""
        self._abandon_cancelled(_MAX_TASKS_FOR_A_READ)
        self._schedule_check()
        return not self._operations

    def _schedule_check(self) -> None:
        if self._last_searched is None:
            # It runs before the first step of any task that is made from now on.
            self._last_searched = self.loop.call_soon(self._check)

    def _abandon_cancelled(self, max_tasks: int | None = None) -> None:
        if (latest := take_latest_read()) is not None:
            self._operations[id(latest)] = weakref.ref(latest)
        while self._operations:
            key, reference = self._operations.popitem()
            if (operation := reference()) is not None and not operation._is_awaited:
                self._operations[key] = reference
                break
        else:
            return self._holders.clear()
        for task in self._new_tasks():
            given = _operations_given_to(task.get_coro())
            if followed := [operation for operation in given if id(operation) in self._operations]:
                self._holders[task] = followed
        for task in list(itertools.islice(reversed(self._holders), max_tasks)):
            has_started = not _is_before_start(task.get_coro())
            # `Task.cancelling` is the public form of this, from Python 3.11 on.
            if task.cancelled() or (not has_started and getattr(task, "_must_cancel", False)):
                for operation in self._holders.pop(task):
                    if not operation._is_awaited:
                        abandon_blocking(operation)
            elif has_started:
                del self._holders[task]

    def _new_tasks(self) -> Iterator[asyncio.Task[Any]]:
        # A new task's first step is among the last of the callbacks that are ready, and asking for all tasks takes
        # much longer. Only asyncio's own loops show those callbacks.
        ready = getattr(self.loop, "_ready", None)
        if ready is None:
            tasks = [task for task in asyncio.all_tasks(self.loop) if task not in self._searched_tasks]
            self._searched_tasks.update(tasks)
            yield from tasks
            return
        # By position, since other threads may append meanwhile.
        handles = []
        for position in reversed(range(len(ready))):
            if ready[position] is self._last_searched:
                break
            handles.append(ready[position])
        self._last_searched = handles[0] if handles else self._last_searched
        for handle in handles:
            if isinstance(task := getattr(handle._callback, "__self__", None), asyncio.Task):
                yield task

    def _check(self) -> None:
        try:
            self._abandon_cancelled()
        finally:
            # If it is needed again, it runs after the holders' first steps and before anyone who awaits those tasks.
            self._last_searched = self.loop.call_soon(self._check) if self._holders else None
        if self._operations:
            self._forget_all_but_held()

    def _forget_all_but_held(self) -> None:
        operations, held = self._operations, itertools.chain.from_iterable(self._holders.values())
        self._operations = {id(operation): weakref.ref(operation) for operation in held}
        for key, reference in operations.items():
            operation = reference()
            if operation is None or key in self._operations or operation._is_awaited:
                continue
            # Someone keeps it for later. If they drop it, as a cancelled task does, nobody can see its result.
            if operation._destination == "result":
                weakref.finalize(operation, operation.released()._abandon).atexit = False
