"""Either end of a file sync. Filters mean what they do to rsync, which hosts need not have."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

CHUNK = 2**20
_STAGING = ".ray-slots-"
_ABANDONED_S = 900  # Longer than a caller waits for one piece.
Entry = list[Any]  # Kind (d, f or l), size or link target, modification time in ns, mode.
_Rule = tuple[str, str]  # The folder that a pattern is anchored to, and the pattern.
_WILDCARDS = {"**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class Listing:
    root: str
    entries: dict[str, Entry]
    is_single_file: bool = False


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    def translate(token: str) -> str:
        if len(token) > 2 and token[0] == "[":
            body = token[1:-1].replace("\\", "\\\\").replace("[", "\\[")
            return f"[^/{body[1:]}]" if body[0] in "!^" else f"[{body}]"
        return _WILDCARDS.get(token) or re.escape(token[-1])

    body = pattern.strip("/")
    suffix = "(/.*)?" if body.endswith("/***") else ""
    body = body.removesuffix("/***")
    start = "" if pattern.startswith("/") else "(.*/)?"
    if body.startswith("**/") and start:
        body = body[3:]
    tokens = re.findall(r"\*\*|\[[^\]]+\]|\\.|.", body, re.DOTALL)
    return re.compile(start + "".join(map(translate, tokens)) + suffix, re.DOTALL)


def _excluded(name: str, is_dir: bool, rules: list[_Rule]) -> bool:
    for base, pattern in rules:
        relative = name[len(base) :].lstrip("/") if pattern.startswith("/") else name
        if (is_dir or not pattern.endswith("/")) and _compiled(pattern).fullmatch(relative):
            return True
    return False


def _entry(path: str) -> Entry | None:
    try:
        info = os.lstat(path)
        if stat.S_ISLNK(info.st_mode):
            return ["l", os.readlink(path), 0, 0]
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(info.st_mode):
        return ["d", 0, 0, stat.S_IMODE(info.st_mode)]
    if stat.S_ISREG(info.st_mode):
        return ["f", info.st_size, info.st_mtime_ns, stat.S_IMODE(info.st_mode)]
    return None


def _walk(root: str, name: str, rules: list[_Rule], filters: list[str]) -> Iterator[Any]:
    folder = os.path.join(root, name)
    for filter_name in filters:
        with (
            contextlib.suppress(FileNotFoundError),  # Most folders have none.
            open(os.path.join(folder, filter_name), errors="replace") as file,
        ):
            lines = file.read().splitlines()
            rules = rules + [(name, line) for line in lines if line and line[0] not in "#;"]
    for child in sorted(os.listdir(folder)):
        path = os.path.join(name, child)
        entry = _entry(os.path.join(root, path))
        is_staging = re.fullmatch(re.escape(_STAGING) + "[0-9a-f]{12}", child)
        if entry and not is_staging and not _excluded(path, entry[0] == "d", rules):
            yield path, entry
            if entry[0] == "d":
                yield from _walk(root, path, rules, filters)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):  # A later copy to that folder tries again.
        os.unlink(path)


def _link(target: str, path: str) -> None:
    """In one step, as for a file: a host that shares this folder may be doing the same."""
    staging = os.path.join(os.path.dirname(path), _STAGING + os.urandom(6).hex())
    os.symlink(target, staging)
    try:
        os.replace(staging, path)
    except OSError:
        _remove(staging)
        raise


def _remove_abandoned(folder: str) -> None:
    """What was left half copied by a program that was killed."""
    for path in glob.glob(os.path.join(glob.escape(folder), _STAGING + "[0-9a-f]" * 12)):
        if (entry := _entry(path)) and time.time() - entry[2] / 1e9 > _ABANDONED_S:
            _remove(path)


class Files:
    def __init__(self) -> None:
        self._unfinished: set[str] = set()

    def abandon(self) -> None:
        for path in self._unfinished.copy():
            _remove(path)

    def listing(self, source: str, excludes: list[str], filters: list[str]) -> Listing:
        """What to copy. As with rsync, `dir/` is a folder's contents and `dir` the folder."""
        source = os.path.expanduser(source)
        rules = [("", pattern) for pattern in excludes]
        if source.endswith(("/", "/.")) or source == ".":
            return Listing(source, dict(_walk(source, "", rules, filters)))
        root, name = os.path.split(source)
        # A single file that is a link is meant as what it points to.
        entry = _entry(os.path.realpath(source))
        if entry is None:
            raise FileNotFoundError(2, "No such file or directory", source)
        entries = {} if _excluded(name, entry[0] == "d", rules) else {name: entry}
        if entries and entry[0] == "d":
            entries.update(_walk(root, name, rules, filters))
        return Listing(root, entries, entry[0] == "f")

    def plan(self, target: str, listing: Listing) -> dict[str, str]:
        """Make the folders and links, and say where each file that differs must go."""
        target, entries = os.path.expanduser(target), listing.entries
        renamed = listing.is_single_file and not (target.endswith("/") or os.path.isdir(target))
        os.makedirs((os.path.dirname(target) if renamed else target) or ".", exist_ok=True)
        links = tuple(f"{name}/" for name, entry in entries.items() if entry[0] == "l")
        needed = {}
        for name, entry in entries.items():
            if name.startswith(("/", *links)) or ".." in name.split("/"):
                raise PermissionError(1, "A listed path leads out of the target", name)
            path = target if renamed else os.path.join(target, name)
            present = _entry(path)
            if entry[0] == "d":
                os.makedirs(path, entry[3] | 0o700, exist_ok=True)
            elif entry[0] == "l" and present != entry:
                _link(entry[1], path)
            elif entry[0] == "f" and entry not in (present, _entry(os.path.realpath(path))):
                needed[name] = path
        folders = (os.path.dirname(os.path.join(target, name)) for name in entries)
        for folder in {os.path.dirname(target)} if renamed else set(folders):
            _remove_abandoned(folder)
        return needed

    def fetch(self, pieces: list[list[Any]]) -> list[bytes]:
        """For each [path, offset], up to a chunk of the file."""
        chunks = []
        for path, offset in pieces:
            with open(path, "rb") as file:
                file.seek(offset)
                chunks.append(file.read(CHUNK))
        return chunks

    def store(self, pieces: list[list[Any]], tag: str) -> None:
        """Write each [path, offset, data, entry]. A file appears whole, with its last piece."""
        for path, offset, data, entry in pieces:
            staging = os.path.join(os.path.dirname(path), _STAGING + tag)
            self._unfinished.add(staging)
            # Made again for a later piece, it would have zeros in place of the earlier ones.
            flags = os.O_WRONLY if offset else os.O_WRONLY | os.O_CREAT
            try:
                with open(os.open(staging, flags, 0o600), "wb") as file:
                    file.seek(offset)
                    file.write(data)
                    file.truncate()
                if offset + CHUNK >= entry[1]:
                    os.chmod(staging, entry[3])
                    os.utime(staging, ns=(entry[2], entry[2]))
                    os.replace(staging, path)
                    self._unfinished.discard(staging)
            except OSError:
                _remove(staging)
                raise
