"""Cancels tasks at every point of every awaitable call, and accounts for every message.

    python cancelling.py [SEED] [--nixl]

It needs only the standard library, so that any Python can run it. A *point* is a turn of the event loop, from before
a task's first step until after its last. Each call is tried in each way of waiting, with the cancellation and the
message at each pair of points. The seed chooses the rest: the lane's driver, the sizes, and the reads that follow.
"""

import asyncio
import collections
import contextlib
import itertools
import random
import sys
import threading
import time
import warnings

import spinlane

PATIENCE = 30
POINTS = 4
SIZES = [8, 150, 3000, 70_000]
ROOM = max(SIZES)

CHANNEL_READS = {
    "recv(out)": lambda link, out: link.receiver.recv(out),
    "recv(out, strict)": lambda link, out: link.receiver.recv(out, strict=True),
    "recv()": lambda link, out: link.receiver.recv(),
    "borrow()": lambda link, out: link.receiver.borrow(),
    "any recv(out)": lambda link, out: link.inbox.recv(out),
    "any recv()": lambda link, out: link.inbox.recv(),
    "any borrow()": lambda link, out: link.inbox.borrow(),
}
TICKET_READS = {
    "get(out)": lambda link, ticket, out: link.inbox.get(ticket, out),
    "get()": lambda link, ticket, out: link.inbox.get(ticket),
    "borrow(ticket)": lambda link, ticket, out: link.inbox.borrow(ticket),
}


async def start_and_await(start):
    return await start()


async def await_argument(operation):
    return await operation


async def decorated(*arguments):
    return await await_argument(*arguments)


# Each turns a function that starts an operation into a future.
WAYS = {
    "await": lambda start: asyncio.create_task(start_and_await(start)),
    "argument": lambda start: asyncio.create_task(await_argument(start())),
    "decorated": lambda start: asyncio.create_task(decorated(start())),
    "ensure_future": lambda start: asyncio.ensure_future(start()),
    "gather": lambda start: asyncio.gather(start()),
    "wait_for": lambda start: asyncio.create_task(asyncio.wait_for(start(), PATIENCE)),
    "wait_for nested": lambda start: asyncio.create_task(asyncio.wait_for(await_argument(start()), PATIENCE)),
    "wait_for 0": lambda start: asyncio.create_task(asyncio.wait_for(start(), 0)),
}


def content(number, size):
    return (number.to_bytes(4, "little") * size)[:size]


def number_in(data):
    number = int.from_bytes(data[:4], "little")
    assert len(data) in SIZES and data == content(number, len(data)), f"wrong bytes: {data[:16]} of {len(data)}"
    return number


def succeeded(operation):
    try:
        operation.wait()
    except spinlane.Error:
        return False
    return True


class Link:
    """A sender with a worker, and a reader with or without."""

    def __init__(self, worker, is_nixl):
        self.sending_lane, self.lane = spinlane.Lane(worker=True, spin=0), spinlane.Lane(worker=worker, spin=0)
        self.settings = {"pool_bytes": 2 << 20, "nixl": spinlane.Nixl() if is_nixl else None}
        self.address = "nixl://127.0.0.1:0" if is_nixl else None
        self.outbox = self.sending_lane.open(self.address, **self.settings)
        self.inbox = self.lane.open(self.address, **self.settings)
        connecting = self.outbox.connect(self.inbox.address, timeout=PATIENCE)
        self.receiver, self.sender = self.inbox.accept(timeout=PATIENCE).wait(), connecting.wait()

    def number_of(self, name, completion, out):
        if "out" in name:
            return number_in(bytes(out[: completion.nbytes]))
        number = number_in(bytes(completion.data))
        if "borrow" in name:
            assert completion.data.readonly
            self.lane.release(completion.data).wait()
        return number

    async def while_polling(self, awaitable):
        """Over NIXL a message's owner answers each read, and a lane with no worker does so only when it is polled."""
        future = asyncio.ensure_future(awaitable)
        while not future.done():
            self.inbox.info()
            await asyncio.wait([future], timeout=0.001)
        return future.result()

    async def until_idle(self):
        deadline = time.monotonic() + PATIENCE
        while self.inbox.info()["credit_bytes"] or self.outbox.info()["credit_bytes"]:
            assert time.monotonic() < deadline, "credit has leaked"
            await asyncio.sleep(0.001)


class Trial:
    """One call, which is cancelled at one point and whose other side acts at another."""

    def __init__(self, chance, way, cancel_point, action_point):
        self.chance, self.way, self.cancel_point, self.action_point = chance, way, cancel_point, action_point
        self.operation = None
        # The operation had ended when its task was cancelled, which is the case that loses messages.
        self.was_late = False

    async def run(self, start, act):
        """Returns at the cancellation. The other side has acted by then, unless `finish` is to do that."""

        def start_and_keep():
            self.operation = start()
            return self.operation

        self.act, self.future = act, WAYS[self.way](start_and_keep)
        for point in range(self.cancel_point + 1):
            if point:
                await asyncio.sleep(0)
            if point == self.action_point:
                act()
                if self.operation is not None and self.chance.random() < 0.7:
                    deadline = time.monotonic() + 0.05
                    while not self.operation._ends_soon() and time.monotonic() < deadline:
                        time.sleep(20e-6)
                    self.was_late = self.operation._ends_soon()
        self.is_cancelled = self.future.cancel()
        self.was_late &= self.is_cancelled

    async def finish(self):
        """The result, if the task got one after all."""
        if self.action_point > self.cancel_point:
            self.action_point = 0
            self.act()
        with contextlib.suppress(asyncio.CancelledError, asyncio.TimeoutError):
            result = await self.future
            return result[0] if self.way == "gather" else result
        return None


class Tester:
    def __init__(self, seed, is_nixl):
        self.chance, self.numbers, self.is_nixl = random.Random(seed), itertools.count(1), is_nixl
        self.links = [Link(worker, is_nixl) for worker in [False, True]]
        self.late = collections.Counter()

    def pick(self, reads):
        # Another host's memory cannot be borrowed.
        return [name for name in reads if not (self.is_nixl and "borrow" in name)]

    def message(self):
        number = next(self.numbers)
        return number, content(number, self.chance.choice(SIZES))

    async def at_every_point(self, name, check, share=1.0):
        for way, cancel_point in itertools.product(WAYS, range(POINTS)):
            for action_point in range(cancel_point + 2):
                if self.chance.random() < share:
                    trial = Trial(self.chance, way, cancel_point, action_point)
                    await self.run_trial(name, check, self.chance.choice(self.links), trial)

    async def run_trial(self, name, check, link, trial):
        try:
            await asyncio.wait_for(check(name, link, trial), PATIENCE)
        except BaseException:
            print(f"{name}, by {trial.way}, cancelled at {trial.cancel_point}, other side at {trial.action_point}")
            raise
        self.late[name] += trial.was_late

    async def channel(self, name, link, trial):
        out, sends, got = bytearray(ROOM), {}, []

        def send(count):
            for number, data in [self.message() for _ in range(count)]:
                sends[number] = link.sender.send(data)

        async def read(out):
            other = self.chance.choice(self.pick(CHANNEL_READS))
            got.append(link.number_of(other, await CHANNEL_READS[other](link, out), out))

        await trial.run(lambda: CHANNEL_READS[name](link, out), lambda: send(self.chance.randint(1, 3)))
        is_ordered = True
        if trial.is_cancelled and self.chance.random() < 0.3:
            # The next read starts before the cancelled task has run again. Until 3.12, `wait_for` passes a
            # cancellation on only in its next step, so its read is live until then.
            is_ordered = "wait_for" not in trial.way or sys.version_info >= (3, 12)
            send(2)
            await read(out if is_ordered else bytearray(ROOM))
        if (completion := await trial.finish()) is not None:
            got.append(link.number_of(name, completion, out))
        out[:] = bytes(ROOM)
        send(1)
        while max(sends) not in got:
            await read(out)
        assert len(set(got)) == len(got) and (got == sorted(got) or not is_ordered), f"got {got}"
        assert {number for number, sent in sends.items() if succeeded(sent)} <= set(got), f"{got} of {list(sends)}"

    async def skip(self, name, link, trial):
        first, second = self.message()[1][:8], self.message()[1]
        await trial.run(link.receiver.skip, lambda: [link.sender.send(data) for data in [first, second]])
        if await trial.finish() is None:
            await link.receiver.skip()
        assert bytes((await link.receiver.recv()).data) == second

    async def ticket(self, name, link, trial):
        (number, data), out = self.message(), bytearray(ROOM)
        put = link.outbox.put(data, timeout=PATIENCE)
        await trial.run(lambda: TICKET_READS[name](link, put.ticket, out), lambda: None)
        completion = await trial.finish()
        got = [] if completion is None else [link.number_of(name, completion, out)]
        out[:] = bytes(ROOM)
        for other in self.chance.choices(self.pick(TICKET_READS), k=2):
            with contextlib.suppress(spinlane.Error):
                got.append(link.number_of(other, await TICKET_READS[other](link, put.ticket, out), out))
        assert got == [number] or (not got and not succeeded(put)), f"got {got} for {number}"

    async def accept(self, name, link, trial):
        connects = []
        await trial.run(link.inbox.accept, lambda: connects.append(link.outbox.connect(link.inbox.address)))
        accepted = await trial.finish() or await link.inbox.accept()
        sent = (await connects[0]).send(b"hello")
        assert bytes((await accepted.recv()).data) == b"hello"
        await sent
        accepted.disconnect()

    async def send(self, name, link, trial):
        # The roles are swapped, so that the cancelled side's lane may have no worker.
        (number, data), receives, got = self.message(), [], []
        await trial.run(lambda: link.receiver.send(data), lambda: receives.append(link.sender.recv(bytearray(ROOM))))
        await trial.finish()
        last = link.receiver.send(b"last")
        while 4 not in got:
            # A receive fails with its send if that is cancelled halfway.
            with contextlib.suppress(spinlane.Error):
                receive = receives.pop() if receives else link.sender.recv(bytearray(ROOM))
                got.append((await link.while_polling(receive)).nbytes)
        await last
        was_sent = trial.operation is not None and succeeded(trial.operation)
        assert got == [len(data), 4] or (got == [4] and not was_sent), f"got {got} for {number}"

    async def put(self, name, link, trial):
        (number, data), gets = self.message(), []
        put = link.inbox.put(data)
        start = put.released if name == "released" else lambda: put
        await trial.run(start, lambda: gets.append(link.outbox.get(put.ticket)))
        await trial.finish()
        was_put, got = await link.while_polling(asyncio.gather(put, gets[0], return_exceptions=True))
        assert isinstance(was_put, spinlane.Error) or number_in(bytes(got.data)) == number

    async def other_calls(self):
        """They take no message. Each must end, and leave its objects working."""
        link = self.links[1]
        blocks = memoryview(bytearray(range(256))).cast("B", (4, 64))
        theirs, mine = link.sending_lane.register([blocks]), link.lane.register([memoryview(bytearray(256))])
        pulled = bytearray(256)
        cache = link.lane.register([memoryview(pulled).cast("B", (4, 64))])
        offer = link.outbox.offer("kept", theirs, range(4))
        listener = link.sending_lane.open(pool_bytes=4096)
        server = spinlane.RpcServer("o1tcp://127.0.0.1:0", "test")
        client = link.lane.rpc_client(server.url, "test", max_reply_bytes=64, max_inflight=64)
        await client.connect()

        def loan():
            link.sender.send(b"lent")
            return link.receiver.borrow().wait().data

        calls = {
            "offer": lambda: link.inbox.offer(f"key {next(self.numbers)}", mine, [0], timeout=0.01),
            "pull": lambda: link.receiver.pull("kept", cache, [1], [2]),
            "renew": lambda: link.receiver.renew("kept", PATIENCE),
            "release_lease": lambda: link.receiver.release_lease("absent", timeout=0.01),
            "copy_blocks": lambda: link.lane.copy_blocks(cache, cache, [2], [3]),
            "decline": lambda: link.inbox.decline(link.outbox.put(b"unwanted", timeout=0.01).ticket),
            "connect": lambda: link.inbox.connect("shm://spinlane-nobody-listens-here", timeout=0.01),
            "connect to a listener": lambda: link.inbox.connect(listener.address),
            "offer_layers": lambda: link.outbox.offer_layers(offer, 1),
            "call": lambda: client.call(0, b"echo"),
            "rpc connect": lambda: link.lane.rpc_client(server.url, "test").connect(),
        }
        if not self.is_nixl:
            calls["release"] = lambda: link.lane.release(loan())

        async def check(name, _, trial):
            await trial.run(calls[name], lambda: None)
            with contextlib.suppress(spinlane.Error):
                await trial.finish()
            if trial.operation is not None:
                await trial.operation.released()

        for name in calls:
            for way, point in itertools.product(WAYS, range(POINTS)):
                await self.run_trial(name, check, link, Trial(self.chance, way, point, POINTS))
        await link.receiver.pull("kept", cache, range(4), range(4))
        assert pulled == bytes(range(256)) and bytes((await client.call(0, b"still")).data) == b"still"
        await link.receiver.release_lease("kept")
        await offer

        # A request stays in the server's queue until a task that is running takes it.
        async def answer_one():
            async for request in server:
                return request.answer(request.payload) or True

        for cancel_point, action_point in itertools.product(range(POINTS), range(POINTS + 1)):
            task, call = asyncio.create_task(answer_one()), None
            for point in range(POINTS + 1):
                if point == action_point:
                    call = client.call(1, b"asked")
                    time.sleep(0.001)
                if point == cancel_point:
                    task.cancel()
                await asyncio.sleep(0)
            if (await asyncio.gather(task, return_exceptions=True))[0] is not True:
                await asyncio.wait_for(answer_one(), PATIENCE)
            assert bytes((await call).data) == b"asked"
        server.close()

    async def storm(self, link, readers, count):
        """Readers with time-outs about as long as the gaps between messages."""
        plan = [(*self.message(), self.chance.random() * 0.001) for _ in range(count)]
        sent, got = [], []

        def send():
            for number, data, gap in plan:
                time.sleep(gap)
                if succeeded(link.sender.send(data, timeout=PATIENCE)):
                    sent.append(number)

        async def read_with_time_out(name, out):
            seconds = self.chance.random() * 0.001
            if hasattr(asyncio, "timeout") and self.chance.random() < 0.5:
                async with asyncio.timeout(seconds):
                    return await CHANNEL_READS[name](link, out)
            return await asyncio.wait_for(CHANNEL_READS[name](link, out), seconds)

        async def read():
            out, deadline = bytearray(ROOM), time.monotonic() + PATIENCE
            while (sender.is_alive() or set(sent) - set(got)) and time.monotonic() < deadline:
                name = self.chance.choice(self.pick(CHANNEL_READS))
                with contextlib.suppress(asyncio.TimeoutError):
                    got.append(link.number_of(name, await read_with_time_out(name, out), out))
                out[:8] = bytes(8)

        sender = threading.Thread(target=send)
        sender.start()
        await asyncio.gather(*[read() for _ in range(readers)])
        assert sent and set(sent) <= set(got), f"lost {sorted(set(sent) - set(got))}"
        assert len(set(got)) == len(got) and (got == sorted(got) or readers > 1), f"got {got}"

    async def run(self):
        share = 0.3 if self.is_nixl else 1.0
        for name in self.pick(CHANNEL_READS):
            await self.at_every_point(name, self.channel, share)
        for name in self.pick(TICKET_READS):
            await self.at_every_point(name, self.ticket, share)
        await self.at_every_point("skip", self.skip, share)
        if not self.is_nixl:
            await self.at_every_point("accept", self.accept)
        await self.at_every_point("send", self.send, share)
        for name in ["put", "released"]:
            await self.at_every_point(name, self.put, share)
        await self.other_calls()
        for link, readers in itertools.product(self.links, [1, 3]):
            await self.storm(link, readers, 100)
        for link in self.links:
            await link.until_idle()
        assert all(self.late[name] for name in self.pick({**CHANNEL_READS, **TICKET_READS})), self.late


async def main(seed, is_nixl):
    complaints = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: complaints.append(context))
    tester = Tester(seed, is_nixl)
    await tester.run()
    assert not [context for context in complaints if "never retrieved" not in context["message"]], complaints
    print(f"Python {sys.version.split()[0]}, seed {seed}: {sum(tester.late.values())} cancellations came too late")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    seeds = [int(argument) for argument in sys.argv[1:] if argument.isdigit()]
    asyncio.run(main(seeds[0] if seeds else 0, "--nixl" in sys.argv))
