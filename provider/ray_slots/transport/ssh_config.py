"""What OpenSSH's configuration says of a host.

paramiko follows no `Include` and misreads `Match`, so OpenSSH reads its own files. That takes a
process for each host, so hosts that those files cannot tell apart share one.
"""

from __future__ import annotations

import collections
import os
import pwd
import re
import shutil
import subprocess
import threading
import time
from typing import NamedTuple

from ray_slots.errors import SlotsError
from ray_slots.model.spec import Login
from ray_slots.system import store

Options = dict[str, list[str]]
_SHARING_S = 5.0  # One host's `Match exec` may hang, and must not hold up the others.
# Lines through which anything may depend on a host's name, other than by a `Host` pattern.
_OPAQUE = re.compile(
    r"""(?imx)^[ \t]*(
        match(?![ \t=]+((final|canonical)[ \t]+)?all[ \t]*$) | canonicalize
        | (hostname|include|userknownhostsfile|identityagent|user)\b.*%
    )"""
)


class _Answer(NamedTuple):
    login: Login
    asked_at: float
    options: Options
    patterns: list[re.Pattern[str]] | None  # Of each `Host` line. None if more tells hosts apart.
    keeps_its_name: bool  # No `HostName` line has set it.


_turns: dict[object, threading.Lock] = collections.defaultdict(threading.Lock)
_answers: dict[object, _Answer] = {}


def account_home() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return os.path.expanduser("~")


def ssh_program() -> list[str]:
    own = os.path.expanduser("~/.ssh/config")
    if os.path.expanduser("~") == account_home():
        return ["ssh"]
    return ["ssh", "-F", own if os.path.exists(own) else os.devnull]  # OpenSSH ignores $HOME.


def options(login: Login) -> Options:
    if not shutil.which("ssh"):
        if os.path.exists(own := os.path.expanduser("~/.ssh/config")):
            raise SlotsError(f"{own} can be read only with `ssh`; install the OpenSSH client")
        return {}
    answer = _shared("any", login)
    if answer.login != login and answer.patterns is not None:
        names = login.address, login.address.lower()
        matched = (bool(pattern.fullmatch(name)) for pattern in answer.patterns for name in names)
        answer = _shared((login.user, login.port, *matched), login)
    if answer.login == login:
        return answer.options
    if answer.patterns is None or not answer.keeps_its_name:
        return _ask(login).options
    return {**answer.options, "hostname": [login.address.lower()]}


def _shared(kind: object, login: Login) -> _Answer:
    """For this login, or for another of its kind, but never from before this call."""
    called_at = time.monotonic()
    turn = _turns[kind]
    if not turn.acquire(timeout=_SHARING_S):
        return _ask(login)
    try:
        if kind not in _answers or _answers[kind].asked_at < called_at:
            _answers[kind] = _ask(login)
        return _answers[kind]
    finally:
        turn.release()


def _ask(login: Login) -> _Answer:
    command, asked_at = [*ssh_program(), "-G", "-v"], time.monotonic()
    command += ["-l", login.user] if login.user else []
    command += ["-p", str(login.port)] if login.port else []
    try:
        result = subprocess.run(
            [*command, "--", login.address],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=30,
        )
    except subprocess.TimeoutExpired:
        raise SlotsError(f"`ssh -G {login.address}` hangs; look at `Match exec` lines") from None
    if result.returncode:
        said = re.sub(r"(?m)^(debug\d:|OpenSSH_).*\n", "", result.stderr)
        raise SlotsError(f"OpenSSH rejects its configuration: {said.strip()}")
    found: Options = {}
    for line in result.stdout.splitlines():
        key, _, value = line.partition(" ")
        found.setdefault(key, []).append(value)
    files = re.findall(r"(?m)^debug1: Reading configuration data (.*)", result.stderr)
    text, name = "\n".join(map(store.text, files)), login.address.lower()
    is_named = re.search(rf"(?im)^[ \t]*hostname\W+{re.escape(name)}", text)
    keeps_its_name = found.get("hostname") == [name] and not is_named
    return _Answer(login, asked_at, found, _host_patterns(text) if files else None, keeps_its_name)


def _host_patterns(text: str) -> list[re.Pattern[str]] | None:
    if _OPAQUE.search(text):
        return None
    words = " ".join(re.findall(r"(?im)^[ \t]*host[ \t=](.*)", text))
    patterns = (re.escape(word) for word in re.findall(r"""[^\s"'=!,]+""", words))
    return [re.compile(pattern.replace(r"\*", ".*").replace(r"\?", ".")) for pattern in patterns]
