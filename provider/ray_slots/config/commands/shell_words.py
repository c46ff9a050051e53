"""Shell text as simple commands. This follows everyday forms, and is no parser of Bash."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

_KEYWORDS = {"!", "{", "}", "if", "then", "elif", "else", "while", "until", "do", "time"}
_SUBSTITUTION = r"\$\((?P<inner>[^()]*)\)|`(?P<quoted>[^`]*)`"
_TOKEN = re.compile(
    rf"""\\\n | \#[^\n]*
    | (?P<word>(?:'[^']*' | "(?:\\.|[^"\\])*" | \\[^\n] | {_SUBSTITUTION} | [<>]& | &>
        | [^\s;&|()'"\\`])+)
    | (?P<operator>&& | \|\| | [;&|()\n] | \Z)""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Command:
    words: list[str]  # Unquoted, from the program on.
    starts: list[int]  # Of those words, in the text.
    ends: list[int]
    span: slice  # With any assignments and `eval` before the program.
    operator: str  # What follows it.
    is_substituted: bool

    @property
    def program(self) -> str:
        return self.words[0].rpartition("/")[2] if self.words else ""


def commands(text: str, start: int = 0, end: int | None = None) -> Iterator[Command]:
    """Each simple command, after any whose output it uses."""
    found: list[re.Match[str]] = []
    for token in _TOKEN.finditer(text, start, len(text) if end is None else end):
        if token["word"] and (found or token["word"] not in _KEYWORDS):
            found.append(token)
            for part in re.finditer(f"'[^']*'|{_SUBSTITUTION}", token["word"]):
                if part.lastgroup:
                    first, last = part.span(part.lastgroup)
                    yield from commands(text, token.start() + first, token.start() + last)
        elif token["operator"] is not None and found:
            span = slice(found[0].start(), found[-1].end())
            while found and re.match(r"\w+=|eval$", found[0][0]):
                del found[0]
            words = [_unquoted(word[0]) for word in found]
            starts, ends = [word.start() for word in found], [word.end() for word in found]
            yield Command(words, starts, ends, span, token["operator"], end is not None)
            found = []


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word)) if re.search(r"""['"\\]""", word) else word
    except ValueError:  # An odd quote inside a substitution.
        return word
