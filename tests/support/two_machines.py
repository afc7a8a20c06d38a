"""Two machines for Ray: network namespaces of our own, with one cable between them and none to anywhere else."""

import contextlib
import ctypes
import os
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Machine:
    def __init__(self, name, address):
        self.name, self.address = name, address
        self.prefix = ["ip", "netns", "exec", name]

    def plug(self, is_in):
        """Pulling the cable closes no connection: the other side only hears nothing more."""
        ip("-n", self.name, "link", "set", "cable", "up" if is_in else "down")

    def switch_off(self):
        for _ in range(2):  # one may have been starting another
            for pid in ip("netns", "pids", self.name).split():
                with contextlib.suppress(psutil.Error):
                    if int(pid) != os.getpid():
                        psutil.Process(int(pid)).kill()

    def run(self, function):
        """Calls it in a thread that is on this machine's network, as are the threads and processes that it starts."""

        def inside():
            with open(f"/run/netns/{self.name}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()


def can_be_made():
    name = f"tokenloom-{secrets.token_hex(4)}"
    try:
        ip("netns", "add", name)
        ip("netns", "delete", name)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


@contextlib.contextmanager
def two_machines():
    machines = [Machine(f"tokenloom-{secrets.token_hex(4)}", address) for address in ADDRESSES]
    with contextlib.ExitStack() as stack:
        for machine in machines:
            ip("netns", "add", machine.name)
            stack.callback(ip, "netns", "delete", machine.name)
            stack.callback(machine.switch_off)
        first, second = (machine.name for machine in machines)
        ip("link", "add", "cable", "netns", first, "type", "veth", "peer", "name", "cable", "netns", second)
        for machine in machines:
            ip("-n", machine.name, "address", "add", f"{machine.address}/24", "dev", "cable")
            ip("-n", machine.name, "link", "set", "lo", "up")
            machine.plug(True)
        yield machines
