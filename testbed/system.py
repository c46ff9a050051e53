"""Waiting, ports and processes."""

import contextlib
import ctypes
import fcntl
import fnmatch
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

PATIENCE_S = 240  # Only a hang should reach it, however slow and busy the machine.
EXIT_S = 45  # For what was told to end. After 60 s without a head, Ray ends by itself.
# The environment that has Ray without its libraries. The others are inside it.
PLAIN = Path(sys.prefix.removesuffix("/full"))


class Unavailable(Exception):
    """This machine lacks something that a test needs."""


class Process(subprocess.Popen):
    def __exit__(self, failure, *rest):
        if failure:  # Or a failed test would wait for it for ever.
            self.kill()
        super().__exit__(failure, *rest)


def program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if not found:
        raise Unavailable(f"needs the program {name}")
    return found


def environment(name):
    """One that `make test-all` has made, such as `conda/3.10`."""
    prefix = PLAIN / name
    if not (prefix / ".ready").exists():
        raise Unavailable(f"needs the environment {name}: run `make environments`, with micromamba")
    return prefix


def python_folders(prefix):
    """What an environment needs besides /usr: itself, and its Python if that is, say, pyenv's."""
    python = Path(prefix, "bin/python").resolve()
    is_apart = not (python.is_relative_to("/usr") or python.is_relative_to(prefix))
    return [Path(prefix), *[python.parents[1]] * is_apart]


def need_root():
    assert "TESTBED_SHORT" not in os.environ, "`make test` needs no root: mark this test `long`"
    if os.geteuid():
        raise Unavailable("needs root, for namespaces and a second user")


@contextlib.contextmanager
def private_network():
    """Move this thread, and all that it starts, to a network with nothing but loopback."""
    if os.geteuid():
        raise Unavailable("needs root, for a network namespace")
    ip, libc, new_network = program("ip"), ctypes.CDLL(None), 0x40000000
    with open("/proc/thread-self/ns/net") as before:
        if libc.unshare(new_network):
            raise Unavailable("needs the right to make a network namespace")
        try:
            subprocess.run([ip, "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(before.fileno(), new_network) == 0


@contextlib.contextmanager
def heavy_turn():
    """One test at a time starts many Pythons at once, so that the others' deadlines hold."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def until(condition, timeout_s=PATIENCE_S, what=None):
    """The first true value of `condition()`."""
    began = asked = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > timeout_s:
            detail = what() if what else ""
            raise AssertionError(f"still false after {timeout_s} s: {condition.__code__} {detail}")
        # A condition that runs a command would otherwise take a core from what it waits for.
        longest_s = min(max(1, 2 * (time.monotonic() - asked)), 5)
        time.sleep(min(max(0.02, waited / 5), longest_s))
        asked = time.monotonic()
    return value


def find(folder, pattern="*"):
    """The paths below `folder` that end like `pattern`.

    pathlib's own search raises if a folder goes meanwhile, as a running cluster's folders do.
    """
    last = pattern.rpartition("/")[2]
    named = (
        Path(place, name)
        for place, folders, files in os.walk(folder)
        for name in fnmatch.filter(folders + files, last)
    )
    return [path for path in named if path.match(pattern)]


_promised = []


def free_port(count=1):
    """The first of some ports that nothing will take by chance: not the kernel, nor other tests."""
    for first in range(13000, 19000, 10):
        promise = socket.socket(socket.AF_UNIX)
        try:
            promise.bind(f"\0testbed-port-{first}")
            for port in range(first, first + count):
                socket.create_server(("", port)).close()
        except OSError:
            promise.close()
            continue
        _promised.append(promise)
        return first
    raise Unavailable("needs a free port")


def accepts(port, host="127.0.0.1"):
    with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def processes(**variables):
    """{pid: command line} of the processes whose variables begin with these values."""
    wanted = [f"\0{name}={value}".encode() for name, value in variables.items()]
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            environ = b"\0" + (entry / "environ").read_bytes()
            if all(each in environ for each in wanted) and int(entry.name) != os.getpid():
                line = (entry / "cmdline").read_bytes().replace(b"\0", b" ")
                found[int(entry.name)] = line.decode(errors="replace")
    return found


def kill(pids, number=signal.SIGKILL):
    for pid in list(pids):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
