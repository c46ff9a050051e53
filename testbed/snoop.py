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
    seen, done = set(), threading.Event()

    def watch():
        known, young = set(), {}
        while not done.wait(0.01):
            now, listed = time.monotonic(), set(os.listdir("/proc"))
            young = {pid: at for pid, at in young.items() if now < at + _YOUNG_S}
            young.update(dict.fromkeys(filter(str.isdigit, listed - known), now))
            known = listed
            for pid in young.keys() & listed:
                with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb", 0) as file:
                    seen.add(os.fsdecode(file.read()))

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
