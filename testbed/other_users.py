"""Letting another user run this checkout and its Python, even from inside root's home."""

import shlex
import stat
import sys
from pathlib import Path

from testbed.system import Unavailable, need_root, program, python_folders

NOBODY = 65534
_ROOT = Path(__file__).parents[1]


def opening_programs(shared=(), own=()):
    """Shell lines for a mount namespace. Each closed folder above a program, and each of `own`,
    is covered with an empty one. The programs and the `shared` folders are then put back."""
    if not _is_open(_ROOT):
        raise Unavailable(f"needs a checkout that other users can read: chmod o+rx {_ROOT}")
    programs = [_ROOT, *python_folders(sys.prefix)]
    closed = {str(above) for path in programs for above in path.parents if not _is_open(above)}
    covered = map(shlex.quote, sorted({*own, *closed}, reverse=True))
    kept = [shlex.quote(str(path)) for path in (*programs, *shared)]
    return [
        "mount -t tmpfs mnt /mnt",
        *(f"mkdir /mnt/{n}; mount --bind {path} /mnt/{n}" for n, path in enumerate(kept)),
        *(f"mount -t tmpfs own {path}" for path in covered),
        *(f"mkdir -p {path}; mount --bind /mnt/{n} {path}" for n, path in enumerate(kept)),
    ]


def as_nobody():
    """The words before a command that is to run as the user `nobody`."""
    need_root()
    drop = f'exec {program("setpriv")} --reuid={NOBODY} --regid={NOBODY} --clear-groups "$@"'
    script = "\n".join([*opening_programs(), drop])
    return [program("unshare"), "--mount", "sh", "-ec", script, "sh"]


def _is_open(folder):
    return folder.stat().st_mode & stat.S_IXOTH
