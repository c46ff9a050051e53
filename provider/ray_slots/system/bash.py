"""Text for Bash, and the way to start it."""

from __future__ import annotations

import shlex
import subprocess
from collections.abc import Mapping

# A Python that was compiled by hand often lacks one of these two modules.
_SUITS = "import sys, ctypes, zlib; print(sys.executable); sys.exit(sys.version_info < (3, 9))"


def exports(env: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())


def defaults(env: Mapping[str, str]) -> str:
    """As `exports`, for plain words, but a variable that has a value keeps it."""
    return "".join(f'export {name}="${{{name}:-{value}}}"\n' for name, value in env.items())


def login_command(script: str) -> list[str]:
    """Bash as Ray's own runner starts it, so that `conda activate` and the like work.

    Whatever the start-up files print or read is kept away from the command's own streams.
    """
    own_streams = "exec <&3 >&4 2>&5 3<&- 4>&- 5>&-"
    inner = f"[ ! -r ~/.bashrc ] || . ~/.bashrc; set +m; ({own_streams}\n{script}\n)"
    outer = 'exec bash --login -i -c "$0" 3<&0 4>&1 5>&2 </dev/null >/dev/null 2>&1'
    return ["bash", "--norc", "-c", outer, inner]  # Under sshd, even this one would read .bashrc.


def script_from_input(script: str, given: str = "") -> tuple[list[str], str]:
    """A login command and its input, for a script with secrets: anyone can read a command line.

    The script gets `given` as its own input.
    """
    return login_command("IFS= read -rd '' _script; eval \"$_script\""), f"{script}\0{given}"


def find_python(activate: str) -> str:
    """Shell text that sets `$python` to one that can run a host's code, or else fails."""
    suits = f"-c {shlex.quote(_SUITS)}"
    activated = login_command(f"eval {shlex.quote(activate or ':')} >&2\npython3 {suits}")
    tries = [f"/usr/bin/python3 {suits}", f"python3 {suits}", shlex.join(activated)]
    return " ||\n".join(f"python=$({attempt} </dev/null 2>/dev/null)" for attempt in tries)


def output_of(command: list[str], given: str, timeout_s: float) -> tuple[str, str]:
    """What a command prints: its output, and the end of its errors on one line."""
    result = subprocess.run(
        command,
        input=given,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,
        timeout=timeout_s,
    )
    return result.stdout, " | ".join(result.stderr.strip().splitlines()[-3:]) or "no output"
