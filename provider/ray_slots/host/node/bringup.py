"""A worker's setup and start commands."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence

from ray_slots.host.node.work import Work
from ray_slots.protocol import node_shell, paths
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.protocol.paths import host_dir
from ray_slots.system import log, store
from ray_slots.system.errors import HostError

SETUP_TIMEOUT_S = 3600
_HOME_LOCK = "~/.cache/ray-slots/setup.lock"


@contextlib.contextmanager
def _home_to_ourselves(log_path: str) -> Iterator[None]:
    """Hosts may share a home over NFS, where two `pip install` at once would spoil each other.

    Only the lock of a file that is open for writing reaches an NFS server. Its holder's commands
    have a deadline, so this wait needs none.
    """
    path = os.path.expanduser(_HOME_LOCK)
    with contextlib.ExitStack() as stack:
        with log.failure("keep other hosts' setup commands out of this home", OSError):
            store.make_dirs(os.path.dirname(path))
            lock = stack.enter_context(open(path, "ab"))
            if not store.try_lock(lock.fileno()):
                store.append(log_path, b"--- waiting for other setup commands in this home\n")
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class Commands:
    def __init__(
        self, spec: NodeSpec, work: Work, is_warm: Callable[[], bool], on_host: bool = False
    ) -> None:
        self._is_warm = is_warm
        self._spec = spec
        self._work = work
        self._on_host = on_host
        self._log_path = spec.log_path

    def run(self, text: str, timeout_s: float | None = None, setup: bool = False) -> None:
        store.append(self._log_path, f"$ {text}\n".encode())
        null, output = os.open(os.devnull, os.O_RDONLY), store.open_log(self._log_path)
        command = node_shell.command(self._spec, text, setup, self._on_host)
        try:
            code = self._work.run(command, (null, output, output), timeout_s=timeout_s)
        except TimeoutError:
            raise HostError(f"`{text}` did not end within {timeout_s:.0f} s") from None
        if code:
            raise HostError(f"`{text}` exited with {code}: {self.last_words()}")

    def last_words(self) -> str:
        lines = store.tail(self._log_path, 4096).decode(errors="replace").splitlines()
        own = itertools.takewhile(lambda line: not line.startswith("$ "), reversed(lines))
        return next(filter(None, map(str.strip, own)), "no output")[:400]

    def set_up(self, commands: Sequence[str], key: str, container_id: str = "") -> None:
        """The slots of a host share its disk: a list runs once, and never beside another."""
        directory = os.path.join(host_dir(self._spec.settings), paths.SETUP_DIR)
        stamp = os.path.join(directory, key)

        def has_run() -> bool:
            return os.path.exists(stamp) and store.text(stamp) == container_id

        if not commands or has_run():
            return
        if self._is_warm():  # It has no claim on a GPU, and may be killed at any moment.
            store.remove(stamp)  # It is for a container that has gone.
            raise HostError("the setup commands have not run, and only a real launch runs them")
        with store.locked(directory, SETUP_TIMEOUT_S):
            if has_run():
                return
            with _home_to_ourselves(self._log_path):
                deadline = time.monotonic() + SETUP_TIMEOUT_S
                for text in commands:
                    self.run(text, max(0.1, deadline - time.monotonic()), setup=True)
            with log.failure("record that setup has run", OSError):
                store.write_private(stamp, container_id.encode())
