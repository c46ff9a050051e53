"""Errors, typed by what the caller should do about them.

They derive from click's exception so that Ray's command line prints them without a traceback.
"""

from __future__ import annotations

from collections.abc import Iterable

import click


class SlotsError(click.ClickException):
    """Trying again will not help: the message says what to change."""


class ConfigError(SlotsError):
    """The cluster file has mistakes. No host has been changed."""

    exit_code = 2

    def __init__(self, mistakes: Iterable[str]) -> None:
        self.mistakes = list(dict.fromkeys(mistakes))
        count = "1 mistake" if len(self.mistakes) == 1 else f"{len(self.mistakes)} mistakes"
        super().__init__(f"the cluster file has {count}:\n  " + "\n  ".join(self.mistakes))


class TransientError(SlotsError):
    """A link or an API failed in a way that can heal: try again."""


class TimedOut(TransientError):
    """The other side has had its time, so each further try would take as long."""


class Refused(SlotsError):
    """A host turned a request down. With `soon`, the same request will succeed shortly."""

    def __init__(self, message: str, soon: bool = False) -> None:
        super().__init__(message)
        self.soon = soon
