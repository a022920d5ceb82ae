"""Two hosts on a cable, made of network namespaces that vanish with the test."""

import contextlib
import ctypes
import os
import subprocess
from dataclasses import dataclass

DEVICE = "eth0"
CLONE_NEWNS, MS_REC, MS_PRIVATE = 0x20000, 0x4000, 0x40000


@dataclass(frozen=True)
class Host:
    address: str
    holder: int  # The process that keeps the namespaces alive.

    @property
    def entry(self):
        """The start of a command that runs on the host."""
        return ["nsenter", f"--target={self.holder}", "--user", "--net", "--preserve-credentials"]

    def run(self, command):
        return subprocess.check_output([*self.entry, *command.split()], text=True)

    def enter(self):
        """Moves this process, which must have one thread, to the host."""
        libc = ctypes.CDLL(None, use_errno=True)

        def check(result):
            if result != 0:
                raise OSError(ctypes.get_errno(), "cannot enter the host")

        for namespace in [os.open(f"/proc/{self.holder}/ns/{kind}", os.O_RDONLY) for kind in ("user", "net")]:
            check(libc.setns(namespace, 0))
        # UCX finds devices in /sys, which shows those of whoever mounted it.
        check(libc.unshare(CLONE_NEWNS))
        check(libc.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None))
        check(libc.mount(b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(0), None))

    def received_bytes(self):
        with open(f"/proc/{self.holder}/net/dev") as devices:
            return next(int(line.split(":")[1].split()[0]) for line in devices if f"{DEVICE}:" in line)

    @contextlib.contextmanager
    def silent(self):
        """Drops all that the host would send on the cable."""
        self.run("ip route add blackhole 10.77.0.0/25")
        try:
            yield
        finally:
            self.run("ip route delete blackhole 10.77.0.0/25")

    def is_up(self):
        return "state UP" in self.run(f"ip link show dev {DEVICE}")


def can_make_hosts():
    probe = "mount -t sysfs sysfs /sys && ip link add type veth"
    command = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", probe]
    return subprocess.run(command, capture_output=True).returncode == 0


@contextlib.contextmanager
def holder(*command):
    with subprocess.Popen(
        [*command, "sh", "-c", "echo; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as shell:
        try:
            assert shell.stdout.readline(), "cannot make the namespaces"
            yield shell.pid
        finally:
            shell.kill()


@contextlib.contextmanager
def two_hosts():
    with (
        holder("unshare", "--map-root-user", "--net") as first,
        holder("nsenter", f"--target={first}", "--user", "--preserve-credentials", "unshare", "--net") as second,
    ):
        hosts = Host("10.77.0.1", first), Host("10.77.0.2", second)
        hosts[0].run(f"ip link add name {DEVICE} type veth peer name {DEVICE} netns {second}")
        for host in hosts:
            host.run(f"ip address add {host.address}/24 dev {DEVICE}")
            host.run(f"ip link set dev {DEVICE} up")
            host.run("ip link set dev lo up")
        yield hosts
