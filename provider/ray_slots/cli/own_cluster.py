"""Starting the user's own cluster, on this machine's GPUs."""

from __future__ import annotations

import fcntl
import os
import subprocess
import sys

import click

from ray_slots.cli import create, desk, output
from ray_slots.errors import SlotsError
from ray_slots.system import envvars, store

_UNUSED_S = "3600"
_LAST_OUTPUT_BYTES = 3000


def ensure_up(path: str) -> None:
    """A head that is there is left alone, whatever state it is in: it may have work."""
    store.make_dirs(os.path.dirname(path))
    with open(f"{path}.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (os.path.exists(path) and _has_head(path)):
            env = {envvars.ENDS_UNUSED_S: _unused_s()}
            store.write_private(path, create.own_file(env).encode())
            _ray_up(path, lock.fileno())


def _unused_s() -> str:
    text = os.environ.get(envvars.UNUSED_S, _UNUSED_S).strip()
    if not (text.isdecimal() and int(text)):
        raise click.UsageError(f"{envvars.UNUSED_S} is {text!r}; give it a number of seconds")
    return text


def _has_head(path: str) -> bool:
    with desk.linked(path) as fleet:
        return desk.is_running(fleet)


def _ray_up(path: str, lock: int) -> None:
    click.echo(f"Starting your own cluster on this machine's GPUs, from {path}.", err=True)
    log_path = path.removesuffix(".yaml") + ".log"
    command = [os.path.join(os.path.dirname(sys.executable), "ray"), "up", "-y", path]
    with open(log_path, "wb", opener=store.open_private) as log, output.progress("ray up"):
        # In a session of its own, it finishes even if the terminal is lost.
        process = subprocess.Popen(
            [*command, "--no-config-cache", "--disable-usage-stats"],
            cwd=os.path.dirname(path),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            pass_fds=[lock],
        )
        if process.wait():
            said = store.tail(log_path, _LAST_OUTPUT_BYTES).decode(errors="replace").strip()
            raise SlotsError(f"your own cluster has not started; {log_path} ends:\n{said}")
