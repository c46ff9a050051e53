"""What any other user of this machine could see."""

import contextlib
import os
import stat
import threading
import time
from pathlib import Path

from testbed.system import find

_YOUNG_S = 3  # For that long, a process may still replace its program.


@contextlib.contextmanager
def command_lines():
    """The set of all that are shown meanwhile, in containers too."""
    seen, born, done = set(), {}, threading.Event()

    def watch():
        while not done.wait(0.01):
            now = time.monotonic()
            for pid in filter(str.isdigit, os.listdir("/proc")):
                if now < born.setdefault(pid, now) + _YOUNG_S:
                    with contextlib.suppress(OSError):
                        seen.add(Path(f"/proc/{pid}/cmdline").read_text(errors="replace"))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


def open_files_with(secret, *folders):
    """Those below the folders that hold it, and that others could read if they got that far."""

    def is_open(path, top):
        between = [each for each in path.parents if top in each.parents]
        mode = path.lstat().st_mode
        is_readable = stat.S_ISREG(mode) and mode & stat.S_IROTH
        return is_readable and all(each.stat().st_mode & stat.S_IXOTH for each in between)

    found = []
    for top in map(Path, folders):
        for path in find(top):
            with contextlib.suppress(FileNotFoundError):
                if is_open(path, top) and secret.encode() in path.read_bytes():
                    found.append(path)
    return found
