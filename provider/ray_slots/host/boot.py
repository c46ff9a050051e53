"""The first code to run on a host: it stores the package, then becomes the host program.

The link sends this file as text, so it imports nothing of the package at its top. Its arguments are
the mark that tells its lines from a login shell's chatter, `state_dir`, and the package's version.
"""

from __future__ import annotations

import base64
import fcntl
import glob
import importlib
import itertools
import json
import os
import shutil
import stat
import sys
import zlib


class Unsafe(Exception):
    """Another user could tamper with a folder."""


def users_folder(parent: str) -> str:
    """This user's folder in a place such as /tmp, where anyone could have taken its name first.

    It may not exist yet. A substitute begins with a zero, as no other user's id does.
    """

    def is_ours(path: str) -> bool:
        try:
            return os.lstat(path).st_uid == os.getuid()
        except FileNotFoundError:
            return False

    stem = os.path.join(os.path.expanduser(parent), "ray-slots-")
    usual = f"{stem}{os.getuid()}"
    in_use = filter(is_ours, [usual, *sorted(glob.glob(f"{glob.escape(stem)}0[0-9]*"))])
    names = itertools.chain([usual], (f"{stem}0{number}" for number in itertools.count()))
    unclaimed = (path for path in names if not os.path.lexists(path) or is_ours(path))
    return next(itertools.chain(in_use, unclaimed))


def private_dir(path: str) -> str:
    """Create `path` if need be, and make sure that no other user can read, change or swap it."""
    remedy = "remove it, or set `state_dir` to a folder of your own"
    path = os.path.abspath(os.path.expanduser(path))
    os.makedirs(path, 0o700, exist_ok=True)
    if os.lstat(path).st_uid != os.getuid():
        raise Unsafe(f"{path} belongs to another user; {remedy}")
    path = os.path.realpath(path)
    info = os.stat(path)
    if info.st_uid != os.getuid() or (info.st_mode & 0o022 and os.listdir(path)):
        raise Unsafe(f"{path} can be written by other users; {remedy}")
    if info.st_mode & 0o077:
        os.chmod(path, 0o700)
    parent = path
    while parent != "/":
        parent = os.path.dirname(parent)
        info = os.stat(parent)
        # Many systems give each user a group of their own, and make folders writable by it.
        shared = info.st_mode & (0o002 if info.st_gid == os.getgid() == os.getuid() else 0o022)
        if info.st_uid not in (0, os.getuid()) or (shared and not info.st_mode & stat.S_ISVTX):
            raise Unsafe(f"another user could replace {path}, through {parent}; {remedy}")
    return path


def _say(**message: object) -> None:
    print(f"\n{sys.argv[2]}{json.dumps(message)}", flush=True)


def _receive(code_dir: str) -> None:
    _say(need=True)
    files = json.loads(zlib.decompress(base64.b64decode(sys.stdin.buffer.readline())))
    staging = f"{code_dir}.{os.getpid()}"
    try:
        for name, text in files.items():
            path = os.path.join(staging, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w", encoding="utf-8") as file:
                file.write(text)
        os.rename(staging, code_dir)
    except OSError:
        shutil.rmtree(staging, ignore_errors=True)
        if not os.path.isdir(code_dir):  # Otherwise another link was quicker.
            raise


def main(state_dir: str, version: str) -> None:
    state_dir = state_dir or users_folder("/var/tmp")
    umask = os.umask(0o077)  # So that every level of a new folder is private.
    try:
        state_dir = private_dir(state_dir)
        code_dir = os.path.join(state_dir, "code", version)
        # A cleaner of old temporary files may have taken part of a stored copy.
        if _keep(code_dir) and not _whole(code_dir):
            shutil.rmtree(code_dir, ignore_errors=True)
        if not os.path.isdir(code_dir):
            _receive(code_dir)
            _keep(code_dir)
    except Unsafe as error:
        return _say(error=str(error))
    except OSError as error:
        return _say(error=f"cannot write {state_dir}: {error.strerror}; fix it or set `state_dir`")
    os.umask(umask)
    sys.path.insert(0, code_dir)
    _say(ready=True)
    programs = importlib.import_module("ray_slots.system.programs")
    programs.run(programs.Program.HOST, state_dir)


def _keep(code_dir: str) -> bool:
    """Lock it for as long as this process lives, so that no other version removes it."""
    try:
        fcntl.flock(os.open(code_dir, os.O_RDONLY), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    return True


def _whole(code_dir: str) -> bool:
    try:
        with open(os.path.join(code_dir, "CONTENTS")) as file:
            return all(os.stat(os.path.join(code_dir, name)) for name in file.read().split())
    except OSError:
        return False


if __name__ == "__main__":
    main(*sys.argv[3:])
