"""The host's KV cache, run by the command."""

import contextlib
import os
import signal
import subprocess
import tempfile

import psutil
from servers import eventually

import spinlane


class Daemon:
    def __init__(self, capacity="256M"):
        # A socket's path is short, and pytest's folders are not.
        self.folder = tempfile.TemporaryDirectory(dir="/tmp")
        self.socket, self.capacity, self.process = f"{self.folder.name}/cache", capacity, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.folder.cleanup()

    def connector(self, role="kv_both"):
        settings = {"socket": self.socket}
        return {"kv_connector": "SpinlaneCacheConnector", "kv_role": role, "kv_connector_extra_config": settings}

    def command(self, verb, *options):
        return [os.environ["SPINLANE_BIN"], "cache", verb, f"--socket={self.socket}", *options]

    def start(self):
        self.process = subprocess.Popen(self.command("serve", f"--capacity={self.capacity}"))
        with spinlane.CacheClient(self.socket) as client:
            eventually("the daemon answers", lambda: client.is_ready or self.process.poll() is not None)
        assert self.process.poll() is None, "the daemon has ended"
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def clear(self):
        subprocess.run(self.command("clear"), check=True)

    @contextlib.contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        eventually("the daemon is stopped", lambda: psutil.Process(self.process.pid).status() == "stopped")
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)
