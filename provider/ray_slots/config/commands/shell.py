"""How a user's shell commands run Ray.

A node's shell has a `ray` function that keeps `start` and `stop` to that node. A wrapper or a path
goes around the function, so the shim is put in there. What cannot be given the shim is refused,
because it would act on the whole host. This catches the usual mistakes, and is no sandbox.
"""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Collection, Iterable, Iterator

from ray_slots.config.commands.shell_words import Command, commands
from ray_slots.model.spec import RayInvocation
from ray_slots.protocol.node_shell import SHIM
from ray_slots.ray_compat import variables

# These run the command that follows them on this host, as this user, with these variables.
_PLAIN_WRAPPERS = {"env", "nohup", "command", "nice", "ionice", "chrt", "numactl", "taskset"}
_RUNNERS = {"uv", "poetry", "pipenv", "pdm", "hatch", "pixi", "conda", "mamba", "micromamba"}
_WRAPPERS = _PLAIN_WRAPPERS | _RUNNERS | {"exec", "timeout", "stdbuf", "setsid", "prlimit"}
_SHELLS = {"bash", "sh", "dash", "zsh", "ksh", "su", "sudo", "ssh", "tmux", "screen"}
_ELSEWHERE = _SHELLS | {"doas", "runuser", "docker", "podman", "apptainer", "singularity", "srun"}
_TALKERS = {"echo", "printf", "grep"}
_KILLERS = {"pkill", "killall"}
_SETTERS = {"", "export", "unset", "cd", "pushd", "set"}
_PLAIN = _SETTERS | {"ray", "ulimit", "true", ":", "echo", "mkdir", "umask"}
_ACTIVATORS = {"conda", "mamba", "micromamba", "pyenv", "module"}
_ACTIVATIONS = {"activate", "deactivate", "shell", "load", "add", "unload", "purge", "use"}
_RAY = re.compile(r"(.*/)?ray")
_RAY_IN_DISGUISE = re.compile(r"ray\.scripts(\.scripts)?|[$`].*ray.*", re.IGNORECASE)
_RAY_PROCESS = re.compile(r"(?<![\w-])(ray|raylet|gcs_server)(?![\w-])")


def _ray_call(command: Command) -> tuple[int, str] | None:
    """Which word of a command is Ray, and whether it is to `start` or to `stop`."""
    for place, word in enumerate(command.words if command.program not in _TALKERS else ()):
        if _RAY.fullmatch(word) or _RAY_IN_DISGUISE.fullmatch(word):
            rest = " ".join(command.words[place + 1 : place + 6])
            if found := re.match(
                r"(?:--logging\S*=\S+ |--logging\S* \S+ )*(start|stop)( |$)", rest
            ):
                return place, found[1]
    return None


def _programs(words: Iterable[str]) -> set[str]:
    return {word.rpartition("/")[2] for word in words}


def _takes_shim(text: str, command: Command, place: int) -> bool:
    is_wrapped = command.program in _WRAPPERS and not _programs(command.words[:place]) & _ELSEWHERE
    may_be_data = "<<" in text[: command.starts[place]]  # In a here-document.
    is_named = _RAY.fullmatch(command.words[place]) is not None
    return is_named and (is_wrapped or not place) and not may_be_data


def _around_the_function(text: str) -> Iterator[tuple[Command, int, str]]:
    for command in commands(text):
        if (call := _ray_call(command)) and command.words[: call[0] + 1] != ["ray"]:
            yield command, *call


@functools.lru_cache(maxsize=64)  # Each launch has the same commands.
def scoped(text: str) -> str:
    """The same text, with the shim before each `ray` that the function would not catch."""
    calls = _around_the_function(text)
    offsets = [call.starts[place] for call, place, _ in calls if _takes_shim(text, call, place)]
    for offset in sorted(offsets, reverse=True):
        text = f"{text[:offset]}{SHIM} {text[offset:]}"
    return text


def unscopable(text: str, is_quoted: bool = False) -> str | None:
    """Why a command cannot be kept to one node, if it cannot."""
    for command, place, verb in _around_the_function(text):
        if is_quoted or not _takes_shim(text, command, place):
            return (
                f"`{' '.join(command.words[: place + 1])} {verb}` would act on the whole host;"
                f" write plain `ray {verb}`, and choose the environment with `activate`"
            )
    for command in commands(text):
        words = command.words if command.program not in _TALKERS else []
        if _programs(words) & _KILLERS and _RAY_PROCESS.search(" ".join(words)):
            return f"`{shlex.join(words)}` would end other nodes on the host; write `ray stop`"
        for inner in (word for word in words if " " in word) if _programs(words) & _SHELLS else ():
            if problem := unscopable(inner, is_quoted=True):
                return problem
            # Bash hands its functions to another bash, but to no other program.
            if words[0] != "bash" and (verbs := ray_verbs(inner)):
                return f"`ray {verbs[0]}` in `{words[0]}` would act on the whole host; run it bare"
    return None


def ray_verbs(text: str) -> list[str]:
    """The `start` and `stop` verbs that a command runs."""
    return [call[1] for command in commands(text) if (call := _ray_call(command))]


def ray_in_activate(text: str) -> str | None:
    if "ray" in text and ray_verbs(text):
        return "runs before every command, so it may not start or stop Ray; use the start commands"
    return None


@functools.lru_cache(maxsize=64)
def _start(text: str) -> tuple[list[Command], Command, int] | None:
    """The commands before `ray start`, that command, and which of its words is Ray."""
    before: list[Command] = []
    for command in commands(text):
        if (call := _ray_call(command)) and call[1] == "start":
            return before, command, call[0]
        before.append(command)
    return None


def safe_to_warm(start_commands: list[str]) -> bool:
    """A warm node runs its commands up to `ray start` without the GPU: none may want one."""
    text = "\n".join(start_commands)
    if not (found := _start(text)) or any(simple.operator == "&" for simple in commands(text)):
        return False  # What runs in the background gets past the gate.
    before, start, place = found
    # A runner brings its environment up to date at each start, and `timeout` would not wait.
    if _programs(start.words[:place]) & (_WRAPPERS - _PLAIN_WRAPPERS):
        return False

    def is_plain(command: Command) -> bool:
        if command.program in ("source", "."):
            return bool(re.search(r"activate|conda|bashrc", " ".join(command.words)))
        activates = command.program in _ACTIVATORS and command.words[1:2] != ["run"]
        return command.program in _PLAIN or activates or bool(_ray_call(command))

    return all(map(is_plain, before))


def safe_to_retype(start_commands: list[str]) -> bool:
    """Whether the shell that runs `ray start` makes no use of the node's type."""
    text = "\n".join(start_commands)
    if any(name in text for name in (*variables.OF_TYPE, "--resources", "--labels")):
        return False
    shells = ((commands(line), found[1]) for line in start_commands if (found := _start(line)))
    return all(list(every)[-1].span == start.span for every, start in shells)


def way_in(start_commands: list[str]) -> RayInvocation | None:
    """How to get where these commands start Ray, without their other work. None if unseen."""
    for text in start_commands:  # Each runs in a shell of its own.
        if found := _start(text):
            before, start, place = found
            steps = [
                text[simple.span] + (" || exit" if simple.operator == "&&" else "")
                for simple in before
                if _sets_environment(simple, text)
            ]
            offset = start.starts[place]
            program = text[offset : start.ends[place]]
            return RayInvocation("\n".join(steps), text[start.span.start : offset], program)
    return None


def _sets_environment(command: Command, text: str) -> bool:
    activates = command.program in _ACTIVATORS and _ACTIVATIONS.intersection(command.words[1:2])
    reads = command.program in ("source", ".") or text[command.span].startswith("eval ")
    sets = command.program in _SETTERS or activates or reads
    return bool(sets) and not (command.is_substituted or _ray_call(command))


def flag(start_commands: list[str], name: str) -> str | None:
    """The value that a `ray start` among the commands gives to a flag."""
    found = _start("\n".join(start_commands))
    words = found[1].words[found[2] :] if found else []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.partition("=")[0] == name:
            return word.partition("=")[2] or following
    return None


def with_flags(text: str, added: Iterable[str], removed: Collection[str]) -> tuple[str, list[str]]:
    """The text with other flags on its `ray start`, and what has been taken out."""
    if not (found := _start(text)):
        return text, []
    _, start, place = found
    text = " ".join([text[: start.span.stop], *added]) + text[start.span.stop :]
    taken: list[str] = []
    for at in reversed(range(place, len(start.words))):
        name, has_value, _ = start.words[at].partition("=")
        if name in removed and (has_value or start.words[at + 1 :]):
            end = start.ends[at if has_value else at + 1]
            taken.insert(0, text[start.starts[at] : end])
            text = text[: start.ends[at - 1]] + text[end:]
    return text, taken
