"""What runs in place of Python. It asks its type's preload for a fork, or else becomes Python.

It then stays for as long as the fork does, passing signals on, and ends as the fork ended.
Work is waiting meanwhile, so it imports little.
"""

from __future__ import annotations

import marshal
import os
import signal
import socket
import sys

from ray_slots.system import envvars

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    # A preload's socket, its note of the last use, and whether it has modules.
    Source = tuple[bytes, str, bool]

READY, GO = b"\0", b"!"  # Any other answer than `READY` is the reason for a refusal.
PASSED_ON = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2),
)
WORKER, AGENT = "worker", "agent"  # The names under which a raylet starts it.
_PATIENCE_S = 10


def main(python: str, by_type: dict[str, Source], agents: Source | None, log_path: str) -> NoReturn:
    own_folder, name = os.path.split(sys.argv[0])
    source = agents if name == AGENT else by_type.get(os.environ.get(envvars.TYPE, ""))
    is_rays, arguments = name in (WORKER, AGENT), sys.argv[1:]
    if not is_rays:
        python = _real(name, own_folder)
    if source and (is_rays or (source[2] and program_of(arguments))):
        with socket.socket(socket.AF_UNIX) as caller:
            reason = _ask(caller, source[0], (name, python, arguments))
            _write(source[1], os.O_TRUNC, reason)
            if not reason:
                _follow(caller)
        command = f"`{name} {' '.join(arguments[:2])}`"
        what = {WORKER: "A worker", AGENT: "An agent"}.get(name, command)
        _write(log_path, os.O_APPEND, f"{what} starts fresh: {reason}.\n")
    os.execv(python, [python, *arguments])


def program_of(arguments: list[str]) -> list[str]:
    """Without `-u`, if they are `FILE ...` or `-m MODULE ...`. Otherwise empty."""
    rest = arguments[1:] if arguments[:1] == ["-u"] else arguments
    runs_module = rest[:1] == ["-m"] and len(rest) > 1
    runs_file = rest and rest[0].endswith(".py") and os.path.isfile(rest[0])
    return rest if runs_module or runs_file else []


def _real(name: str, own_folder: str) -> str:
    """From here on, the PATH is as it would be without stand-ins."""
    path = [each for each in os.get_exec_path() if each != own_folder]
    os.environ["PATH"] = os.pathsep.join(path)
    for each in (os.path.join(folder, name) for folder in path):
        if os.path.isfile(each) and os.access(each, os.X_OK):
            return each
    print(f"{name}: command not found", file=sys.stderr)
    sys.exit(127)


def _ask(caller: socket.socket, address: bytes, request: tuple[str, str, list[str]]) -> str:
    """Why there is no fork, if there is none."""
    try:
        caller.settimeout(_PATIENCE_S)
        caller.connect(address)
        credentials = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if int.from_bytes(credentials[4:8], sys.byteorder) != os.getuid():
            return "the preload belongs to another user"
        body = marshal.dumps(request)
        socket.send_fds(caller, [len(body).to_bytes(4, "big")], [0, 1, 2])
        caller.sendall(body)
        answer = caller.recv(4096)
        if answer != READY:
            return os.fsdecode(answer) or "the preload has just ended"
    except ConnectionRefusedError:
        return "the preload is not ready"
    except OSError as error:
        return f"the preload has not answered ({error})"
    caller.settimeout(None)
    return ""


def _write(path: str, how: int, text: str) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | how, 0o666), "wb") as file:
            file.write(os.fsencode(text))
    except OSError:  # A full disk is no reason to fail the work.
        pass


def _follow(caller: socket.socket) -> NoReturn:
    def pass_on(number: int, _: object) -> None:
        try:  # noqa: SIM105
            caller.send(bytes([number]))
        except OSError:  # The fork has just ended.
            pass

    caller.sendall(GO)
    for number in PASSED_ON:
        signal.signal(number, pass_on)
    with caller.makefile("rb") as answers:
        code = int(answers.readline() or 1)  # Without its adopter, the fork's code is not known.
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)
