"""Errors, for code that may run on a host. `ray_slots.errors` needs click, which hosts may lack."""

from __future__ import annotations

import errno

_REMEDIES = {
    errno.EACCES: "give this user access to it, and to each folder above it",
    errno.EROFS: "use a place that can be written to",
    errno.ENOSPC: "free some space there",
    errno.EDQUOT: "free some space there, or raise the quota",
    errno.EMFILE: "raise `ulimit -n`",
    errno.ENOENT: "check the path",
}


class HostError(Exception):
    """A refusal for the caller. With `soon`, the same request will succeed shortly."""

    def __init__(self, message: str, soon: bool = False) -> None:
        super().__init__(message)
        self.soon = soon


def describe(error: BaseException) -> str:
    """Any error, in words. One from the system gets its path, its cause and the usual remedy."""
    if isinstance(error, HostError):
        return str(error)
    if not isinstance(error, OSError) or not error.strerror:
        return f"{type(error).__name__}: {error}"
    paths = " and ".join(str(path) for path in (error.filename, error.filename2) if path)
    cause = f"{paths}: {error.strerror.lower()}" if paths else error.strerror.lower()
    remedy = _REMEDIES.get(error.errno or 0)
    return f"{cause}; {remedy}" if remedy else cause
