"""What can be told about a user's shell command by reading it.

A node's shell has a `ray` function that keeps `start` and `stop` to that node. Any way of running
Ray's command that goes around the function would act on the whole host.
"""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Iterator

_KEYWORDS = {"!", "{", "}", "if", "then", "elif", "else", "while", "until", "do", "time", "eval"}
_TALKERS = {"echo", "printf", "grep"}
_SHELLS = {"bash", "sh", "dash", "zsh", "ksh", "su", "sudo", "ssh", "tmux", "screen", "eval"}
_KILLERS = {"pkill", "killall"}
_PLAIN = {"ray", "ulimit", "export", "unset", "cd", "true", ":", "echo", "mkdir", "umask", "set"}
_ACTIVATORS = {"conda", "mamba", "micromamba", "pyenv", "module"}
_RAY = re.compile(r"(.*/)?ray|ray\.scripts(\.scripts)?")
_RAY_PROCESS = re.compile(r"\bray\b|raylet|gcs_server")


def _commands(text: str) -> Iterator[list[str]]:
    """The words of each simple command, without leading keywords and assignments."""
    text = re.sub(r"(?m)^\s*#.*$", "", text.replace("\\\n", " "))
    lexer = shlex.shlex(text, posix=True, punctuation_chars=";&|()`\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        tokens = list(lexer)
    except ValueError:  # An odd quote, as in a here-document: judge the bare words.
        tokens = re.findall(r"[;&|()`\n]|[^\s;&|()`'\"]+", text)
    for is_break, run in itertools.groupby(tokens, lambda t: bool(re.fullmatch(r"[;&|()`\n]+", t))):
        words = list(itertools.dropwhile(lambda w: w in _KEYWORDS or re.match(r"\w+=", w), run))
        if words and not is_break:
            yield words


def _ray_verbs(words: list[str]) -> Iterator[tuple[int, str]]:
    for place, word in enumerate(words):
        if _RAY.fullmatch(word) or (place == 0 and word.startswith("$")) or word == "$":
            rest = re.sub(
                r"^(--logging\S*=\S+ |--logging\S* \S+ )*", "", " ".join(words[place + 1 :])
            )
            verb = rest.partition(" ")[0]
            if verb in ("start", "stop") and (word[0] != "$" or "ray" in word.lower()):
                yield place, verb


def unscopable(text: str) -> str | None:
    """Why a command cannot be kept to one node, if it cannot."""
    if found := re.search(r"(?:which|command -v|type -[pP]) ray[)`]\"? +(start|stop)", text):
        return f"a looked-up `ray` would act on the whole host; write plain `ray {found[1]}`"
    for words in _commands(text):
        programs = {word.rpartition("/")[2] for word in words}
        if words[0] in _TALKERS:
            continue
        if programs & _KILLERS and _RAY_PROCESS.search(" ".join(words)):
            return f"`{shlex.join(words)}` would end other nodes on the host; write `ray stop`"
        for place, verb in _ray_verbs(words):
            if place or words[0] != "ray":
                return (
                    f"`{' '.join(words[: place + 1])} {verb}` would act on the whole host; write"
                    f" plain `ray {verb}`, and choose the environment with `activate`"
                )
        # Bash hands its functions to another bash, but to no other program.
        inherits = words[0] == "bash"
        for inner in (word for word in words if " " in word) if programs & _SHELLS else ():
            if problem := unscopable(inner):
                return problem
            if not inherits and (verbs := ray_verbs(inner)):
                return f"`ray {verbs[0]}` in `{words[0]}` would act on the whole host; run it bare"
    return None


def ray_verbs(text: str) -> list[str]:
    """The `start` and `stop` verbs that a command runs."""
    return [verb for words in _commands(text) for _, verb in _ray_verbs(words)]


def ray_in_activate(text: str) -> str | None:
    if "ray" in text and ray_verbs(text):
        return "runs before every command, so it may not start or stop Ray; use the start commands"
    return None


def safe_to_warm(commands: list[str]) -> bool:
    """A warm node runs its commands up to `ray start` without the GPU: none may want one."""
    text = "\n".join(commands)
    if re.search(r"(?<![&>])&(?![&>])", text):
        return False  # Something runs in the background, and so past the gate.
    for words in _commands(text):
        if words[:2] == ["ray", "start"]:
            return True
        sourced = words[0] in ("source", ".") and re.search(
            r"activate|conda|bashrc", words[-1] + " ".join(words)
        )
        activates = words[0] in _ACTIVATORS and words[1:2] != ["run"]
        if not (words[0] in _PLAIN or sourced or activates):
            return False
    return False


def flag(commands: list[str], name: str) -> str | None:
    """The value that a `ray start` among the commands gives to a flag."""
    for words in _commands("\n".join(commands)):
        for word, following in zip(words, [*words[1:], ""], strict=True):
            if words[:2] == ["ray", "start"] and word.partition("=")[0] == name:
                return word.partition("=")[2] or following
    return None
