"""ofl.py as its users load and call it: module.py FOLDER BACKEND IP, where FOLDER has it and libofl.so."""

import array
import contextlib
import ctypes
import importlib.util
import io
import os
import pathlib
import socket
import subprocess
import sys
import threading
import time
import unittest

FOLDER, BACKEND_NAME, IP = sys.argv[1:]
REVERSE, BLOCK, RAISE, FAIL, OVERFLOW, RECOVER = range(1, 7)

# By its path and under another name, as an inference server's adapter does.
spec = importlib.util.spec_from_file_location("drafter_ofl", os.path.join(FOLDER, "ofl.py"))
ofl = sys.modules["drafter_ofl"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(ofl)
BACKEND = ofl.BACKEND_RDMA if BACKEND_NAME == "rdma" else ofl.BACKEND_TCP


def threads(name):
    """The folders in /proc of this process's threads that have this name."""
    found = []
    for task in pathlib.Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            found += [task] * ((task / "comm").read_text().strip() == name)
    return found


def is_asleep(thread):
    return (thread / "stat").read_text().rpartition(")")[2].split()[0] == "S"


class Module(unittest.TestCase):
    def setUp(self):
        # ofl has no port 0. This socket keeps a port from others, and a listener may share it.
        holder = socket.socket()
        self.addCleanup(holder.close)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((IP, 0))
        self.port, self.may_return, self.seen = holder.getsockname()[1], threading.Event(), []
        self.server = ofl.Server(IP, self.port, service="drafter", handler=self.handle, spin_us=100)
        self.addCleanup(self.server.stop)
        self.addCleanup(self.may_return.set)
        self.server.start()
        self.client, self.reply = self.connect(), bytearray(b"." * 64)
        self.addCleanup(self.client.close)
        self.whole = [(self.client.reg(self.reply), 0, 64)]

    def connect(self, **changes):
        settings = dict(service="drafter", max_req=1 << 16, max_resp=64, connect_timeout_ms=60_000) | changes
        return ofl.Client(BACKEND, IP, self.port, IP, inflight=1, rdma_device=None, gid_index=-1, **settings)

    def handle(self, request):
        self.seen.append(request)
        if request.op == BLOCK:
            self.may_return.wait()
        if request.op == RAISE:
            raise ValueError("no rows")
        if request.op == RECOVER:
            self.assertRaises(ValueError, request.respond, bytes(65))
        request.respond(bytes(65) if request.op == OVERFLOW else request.payload[::-1])
        return -40 if request.op == FAIL else None

    def call(self, op, payload=b"", **options):
        return self.client.call(op, payload, self.whole, **{"timeout_s": 60} | options)

    @contextlib.contextmanager
    def fails(self, code, words):
        with self.assertRaisesRegex(ofl.OflError, words) as caught:
            yield caught
        self.assertEqual(caught.exception.code, code)

    def test_a_call_reaches_the_handler(self):
        result = self.call(REVERSE, b"abc", generation=2**64 - 1)
        self.assertEqual((result.status, result.resp_len, result.req_id, result.generation), (0, 3, 1, 2**64 - 1))
        self.assertEqual(self.reply[:4], b"cba.")
        [request] = self.seen
        self.assertEqual(
            (request.id, request.generation, request.payload, request.capacity), (1, 2**64 - 1, b"abc", 64)
        )
        with self.fails(-1, "has returned"):
            request.respond(b"late")
        self.assertIn(str(self.port), self.server.describe())
        self.assertIn(str(self.port), self.client.describe())
        self.server.stop()
        self.assertEqual(self.server.stats(), {"conns": 1, "requests": 1, "bytes": 3, "errors": 0})

    def test_registering_again_keeps_nothing_more(self):
        references = sys.getrefcount(self.reply)
        self.assertEqual({self.client.reg(self.reply) for _ in range(100)}, {self.whole[0][0]})
        self.assertEqual(sys.getrefcount(self.reply), references)
        self.assertEqual(self.client.reg(memoryview(self.reply)[:8]), 1)

    def test_any_buffer_is_a_payload(self):
        for payload in (b"ab\0d", bytearray(b"ab\0d"), memoryview(b"a b \0 d")[::2], array.array("H", b"ab\0d")):
            self.reply[:4] = b"...."
            self.assertEqual(self.call(ofl.OP_ECHO, payload).resp_len, 4)
            self.assertEqual(self.reply[:4], b"ab\0d")

    def test_the_calls_of_an_adapter(self):
        """It builds a request in place, and goes to the library itself with structs that it keeps."""
        library, result, seg = ofl.lib(), ofl.Result(), (ofl._Seg * 1)()
        seg[0].region, seg[0].offset, seg[0].len = self.whole[0]

        def call(op, address, length, timeout_ns):
            return library.ofl_client_call(
                self.client.h, op, 9, address, length, seg, 1, ctypes.byref(result), timeout_ns
            )

        area, capacity = self.client.payload_buf()
        ctypes.memmove(area, b"head", 4)
        ctypes.memmove(area + 4, b"rows", 4)
        self.assertEqual((capacity, call(REVERSE, area, 8, 60 * 10**9)), (1 << 16, 0))
        self.assertEqual((result.generation, self.reply[: result.resp_len]), (9, b"swordaeh"))
        self.assertEqual(ofl.ERRORS[call(BLOCK, area, 2, 10**7)], "ETIMEDOUT")
        self.assertIn(b"time-out", library.ofl_client_error(self.client.h))
        self.assertFalse(self.client.payload_buf()[0])

    def test_a_handlers_failures_keep_the_connection(self):
        for op, status in ((FAIL, -40), (OVERFLOW, -6), (RAISE, -1)):
            with contextlib.redirect_stderr(io.StringIO()) as printed, self.fails(-9, "EREMOTE") as caught:
                self.call(op)
            self.assertEqual((caught.exception.result.status, "no rows" in printed.getvalue()), (status, op == RAISE))
        self.assertFalse(self.client.broken())

    def test_a_time_out_breaks_the_connection(self):
        with self.fails(-3, "ETIMEDOUT"):
            self.call(BLOCK, b"late", timeout_s=0.01)
        self.may_return.set()
        with self.fails(-4, "broken"):
            self.call(REVERSE)
        self.assertTrue(self.client.broken())
        self.client.reconnect()
        self.assertEqual((self.call(REVERSE, b"a").req_id, self.reply[:4]), (2, b"a..."))

    def test_bad_arguments_name_their_cause(self):
        with self.fails(-4, "this is the service"):
            self.connect(service="rows")
        with self.fails(-1, "max_req"):
            self.connect(max_req=2**32)
        with self.fails(-1, "op is 65536"):
            self.call(65536)
        with self.fails(-6, "65536"):
            self.call(REVERSE, bytes(65537))
        with self.fails(-1, "writable"):
            self.client.reg(b"frozen")
        with self.fails(-1, "already"):
            ofl.Server(IP, self.port, service="drafter", handler=print)
        self.assertRaises(BufferError, self.reply.clear)
        self.client.close()
        with self.fails(-1, "closed"):
            self.call(REVERSE)

    def test_the_habits_of_programs_written_for_ofl(self):
        self.server.start()
        self.assertEqual((self.call(RECOVER, [1, 2]).resp_len, self.reply[:3]), (2, b"\2\1."))
        with self.fails(-4, "limits"):
            self.connect(max_req=2 << 20)
        counts = (ctypes.c_uint64 * 4)()
        ofl.lib().ofl_server_stop(self.server.h)
        ofl.lib().ofl_server_stats(self.server.h, ctypes.byref(counts))
        self.assertEqual(list(counts), [1, 1, 2, 0])
        self.assertEqual(ofl.HANDLER(lambda user, request: 7)(None, None), 7)
        self.server.start()
        self.client.reconnect()
        self.server.stop()
        with self.fails(-1, "stopped"):
            self.server.start()

    @unittest.skipIf(os.cpu_count() == 1, "nothing spins on one core")
    def test_an_idle_connection_spins_over_tcp_only_if_asked(self):
        """A thread that spins is never asleep, however busy the machine is."""
        over_rdma = BACKEND_NAME == "rdma"
        settings = [({"spin_us": 0}, over_rdma), ({"spin_us": 60 * 10**6}, True)] + [({}, False)] * (not over_rdma)
        for setting, spins in settings:
            self.server.stop()
            with (
                self.subTest(**setting),
                ofl.Server(IP, self.port, service="drafter", handler=print, **setting) as server,
            ):
                server.start()
                self.client.reconnect()

                def sleeps_after_a_call(seconds):
                    self.call(ofl.OP_ECHO)
                    time.sleep(seconds)
                    [thread] = threads("spinlane-rpc")
                    return is_asleep(thread)

                # Load may delay either thread, so one round as expected is enough.
                self.assertTrue(any(sleeps_after_a_call(n / 20) != spins for n in range(1, 21)))

    @unittest.skipIf(BACKEND_NAME == "rdma" or len(os.sched_getaffinity(0)) == 1, "it needs TCP and two cores")
    def test_the_thread_that_finishes_a_request_avoids_a_core_pinned_later(self):
        self.server.stop()
        cores, payload, submit = os.sched_getaffinity(0), bytes(16 << 20), ofl.lib().ofl_client_submit
        limits = dict(service="drafter", max_req=len(payload), max_resp=0, inflight=2)
        server = ofl.Server(IP, self.port, handler=self.handle, **limits)
        self.addCleanup(server.stop)
        self.addCleanup(self.may_return.set)
        server.start()
        with ofl.Client(BACKEND, IP, self.port, IP, **limits) as client:
            self.addCleanup(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, [min(cores)])
            # While the first request blocks the server, the second fills the socket.
            self.assertEqual(submit(client.h, BLOCK, 0, None, 0, None, 0), 1)
            self.assertEqual(submit(client.h, ofl.OP_ECHO, 0, payload, len(payload), None, 0), 2)
            self.may_return.set()
            deadline = time.monotonic() + 60
            while server.stats()["requests"] < 2:
                self.assertLess(time.monotonic(), deadline)
                time.sleep(0.001)
            self.assertEqual([os.sched_getaffinity(int(task.name)) for task in threads("spinlane-ofl")], [cores])

    def test_libibverbs_is_not_sought_until_rdma_is_used(self):
        self.server.stop()
        program = f"""import ofl
ofl.Server({IP!r}, {self.port}, service="s", handler=print).start()
ofl.Client({BACKEND}, {IP!r}, {self.port}, {IP!r}, service="s", max_req=1, max_resp=1, connect_timeout_ms=60_000)"""
        environment = os.environ | {"PYTHONPATH": FOLDER, "LD_DEBUG": "files"}
        loaded = subprocess.run([sys.executable, "-B", "-c", program], env=environment, capture_output=True, check=True)
        self.assertEqual(
            (b"libofl.so" in loaded.stderr, b"libibverbs" in loaded.stderr), (True, BACKEND_NAME == "rdma")
        )

    @unittest.skipIf(BACKEND_NAME == "rdma", "it does not depend on the backend")
    def test_ofl_lib_is_used_and_a_running_server_lets_python_exit(self):
        self.server.stop()
        program = f"import ofl; ofl.Server({IP!r}, {self.port}, service='s', handler=print).start()"
        for library, code in ((os.path.join(FOLDER, "libofl.so"), 0), ("missing.so", 1)):
            environment = os.environ | {"PYTHONPATH": FOLDER, "OFL_LIB": library}
            ended = subprocess.run(
                [sys.executable, "-B", "-c", program], env=environment, capture_output=True, timeout=60
            )
            self.assertEqual(ended.returncode, code, ended.stderr)


unittest.main(argv=sys.argv[:1])
