"""Back-pressure: which messages may go out to one receiver, and which wait in the sender.

The pipeline gives a published message 30 s, and ends the stage if it is not read by then. So a backlog has to stay
here, where no timer runs.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict, deque

from .._native import Completion, Operation

# How often a waiting message looks for puts that have ended while nobody waited for them, in seconds.
RECHECK_INTERVAL = 0.05


class Message:
    """The tensors that are published together. They share one credit, since none is read until all have been put."""

    __slots__ = ("key", "nbytes", "callers", "puts", "turn")

    def __init__(self, key: object, nbytes: int) -> None:
        self.key, self.nbytes = key, nbytes
        # The calls that have joined it, and have yet to add their put or give up.
        self.callers = 1
        self.puts: deque[Operation[Completion]] = deque()
        # Only while it waits for a credit.
        self.turn: asyncio.Event | None = None

    def has_ended(self) -> bool:
        puts = self.puts
        while puts and puts[0].done():
            puts.popleft()
        return not (puts or self.callers)


class Credits:
    """Lets messages out in the order of their arrival. A message that would be the only one out may have any size.

    Nobody has to give a credit back. A message holds one for as long as the engine has one of its puts, so every way
    in which a put ends returns it.
    """

    def __init__(self, max_messages: float, max_bytes: float) -> None:
        self._max_messages, self._max_bytes = max_messages, max_bytes
        self._out: OrderedDict[object, Message] = OrderedDict()
        self._out_bytes = 0
        self._latest = Message(object(), 0)
        self.waiting: OrderedDict[object, Message] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    def join(self, key: object, nbytes: int) -> Message:
        """Counts a tensor into its message. The caller waits for its `turn`, and then calls `add` or `give_up`."""
        out = self._out
        if len(out) == 1 and not self.waiting and (message := self._latest).key in out and message.has_ended():
            # A receiver that keeps up: the last message's record serves again, which saves a microsecond.
            del out[message.key]
            out[key] = message
            message.key, message.callers = key, 1
            message.nbytes = self._out_bytes = nbytes
            return message
        return self._join_others(key, nbytes)

    def _join_others(self, key: object, nbytes: int) -> Message:
        while self._out and (oldest := next(iter(self._out.values()))).has_ended():
            self._forget(oldest)
        if (message := self._out.get(key)) is not None:
            self._out_bytes += nbytes
        elif (message := self.waiting.get(key)) is None:
            message = Message(key, nbytes)
            if self.waiting or not self._has_room(nbytes):
                message.turn = asyncio.Event()
                self.waiting[key] = message
                self.admit_waiting()
            else:
                self._admit(message)
            return message
        message.nbytes += nbytes
        message.callers += 1
        return message

    def add(self, message: Message, put: Operation[Completion]) -> None:
        message.puts.append(put)
        message.callers -= 1

    def give_up(self, message: Message) -> None:
        # A message that lacks a tensor is never published, so nobody will read its other tensors.
        message.puts.clear()
        message.callers -= 1
        if message.turn is not None and not message.callers:
            del self.waiting[message.key]
        self.admit_waiting()

    def admit_waiting(self) -> None:
        """Call it when a put has ended, so that the next message need not wait for the timer."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        while self.waiting:
            message = next(iter(self.waiting.values()))
            if not self._has_room(message.nbytes):
                self._timer = asyncio.get_running_loop().call_later(RECHECK_INTERVAL, self.admit_waiting)
                return
            del self.waiting[message.key]
            self._admit(message)

    def _has_room(self, nbytes: int) -> bool:
        if not self._is_full(nbytes):
            return True
        for message in [message for message in self._out.values() if message.has_ended()]:
            self._forget(message)
        return not self._is_full(nbytes)

    def _is_full(self, nbytes: int) -> bool:
        return bool(self._out) and (len(self._out) >= self._max_messages or self._out_bytes + nbytes > self._max_bytes)

    def _admit(self, message: Message) -> None:
        self._out[message.key] = self._latest = message
        self._out_bytes += message.nbytes
        if message.turn is not None:
            message.turn.set()
            message.turn = None

    def _forget(self, message: Message) -> None:
        del self._out[message.key]
        self._out_bytes -= message.nbytes
