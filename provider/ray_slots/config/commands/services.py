"""How a stage's command will start its Python, as far as its text shows."""

from __future__ import annotations

import os
import re
import shlex

from ray_slots.config.commands.shell_words import commands
from ray_slots.model.preloads import Invocation

_ASSIGNMENT, _REDIRECTION = re.compile(r"(\w+)=(.*)", re.DOTALL), re.compile(r"\d*[<>]|&>")


def invocation(text: str, workdir: str) -> Invocation:
    """A wrong guess costs one fresh start, since every fork is checked against the real one."""
    words: list[str] = []
    folder, env = workdir or "~", {}
    for command in (simple for simple in commands(text) if not simple.is_substituted):
        try:
            given = shlex.split(text[command.span])
        except ValueError:  # An odd quote inside a substitution.
            continue
        while given and (given[0] in ("exec", "env", "export") or _ASSIGNMENT.fullmatch(given[0])):
            if assignment := _ASSIGNMENT.fullmatch(given.pop(0)):
                env[assignment[1]] = assignment[2]
        if given[:1] == ["cd"] and len(given) == 2:
            folder = given[1] if given[1][0] in "~$" else os.path.join(folder, given[1])
        elif given:
            ends = [place for place, word in enumerate(given) if _REDIRECTION.match(word)]
            words = given[: ends[0]] if ends else given
        if command.operator == "|":
            break
    return Invocation(tuple(words), folder, env)
