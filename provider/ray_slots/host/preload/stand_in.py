"""What runs in place of Python. It asks a preload for a fork, or else becomes Python.

It then stays for as long as the fork does, passing signals on, and ends as the fork ended.
Work is waiting meanwhile and each fork has one, so it imports little.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import _socket as socket
import marshal
import os
import sys

from ray_slots.system import envvars

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    Source = tuple[bytes, str]  # A preload's socket, and its folder.

READY, GO = b"\0", b"!"  # Any other answer than `READY` is the reason for a refusal.
PASSED_ON = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2),
)
WORKER, AGENT = "worker", "agent"  # The names under which Ray starts it.
LAST_USE, SERVICE = "used", "service"  # In a preload's folder.
_PATIENCE_S, _LONGEST_RECORD = 10, 2**20


def main(python: str, by_name: dict[str, Source], rays: dict[str, Source], log: str) -> NoReturn:
    """`by_name` has the preloads of modules, and `rays` those of Ray alone."""
    own_folder, name = os.path.split(sys.argv[0])
    is_rays, arguments = name in (WORKER, AGENT), sys.argv[1:]
    command = [python if is_rays else _real(name, own_folder), *arguments]
    if not is_rays:
        python, arguments = _as_python(command)
    # Ray gives a worker's `env_vars` among its arguments.
    wants_modules = name != AGENT and not any(
        envvars.NO_MODULES in argument for argument in arguments
    )
    own = by_name.get(os.environ.get(envvars.STAGE, "")) or by_name.get(os.environ[envvars.TYPE])
    sources = [source for source in (wants_modules and own, rays.get(name)) if source]
    if sources and not (is_rays or program_of(arguments)):
        note_start(label(name, arguments), "it is not `python FILE` or `python -m MODULE`", log)
        sources = []
    for source in sources:
        caller = socket.socket(socket.AF_UNIX)
        reason = _ask(caller, source[0], (name, python, arguments))
        if reason and envvars.INSTANCE in os.environ:  # The next load is made for this very start.
            started_as = [python, *arguments], os.getcwd(), dict(os.environ)
            _write(f"{source[1]}/{SERVICE}", os.O_TRUNC, marshal.dumps(started_as), 0o600)
        _write(f"{source[1]}/{LAST_USE}", os.O_TRUNC, os.fsencode(reason))
        if source is sources[0]:
            note_start(label(name, arguments), reason, log)
        if not reason:
            _follow(caller)
        caller.close()
    os.execv(command[0], command)


def program_of(arguments: list[str]) -> list[str]:
    """Without `-u`, if they are `FILE ...` or `-m MODULE ...`. Otherwise empty."""
    rest = arguments[1:] if arguments[:1] == ["-u"] else arguments
    runs_module = rest[:1] == ["-m"] and len(rest) > 1
    return rest if runs_module or (rest and os.path.isfile(rest[0])) else []


def label(name: str, arguments: list[str]) -> str:
    return " ".join([name, *arguments[:2]]) if name.startswith("python") else name


def note_start(program: str, why_fresh: str, log: str = os.devnull) -> None:
    """As `protocol/starts.py` reads it."""
    parts = program[:80], os.environ.get(envvars.INSTANCE, ""), why_fresh
    line = "\t".join(" ".join(part.split()) for part in parts)
    path = os.path.join(os.environ[envvars.NODE_DIR], "starts")
    is_long = os.path.exists(path) and os.path.getsize(path) > _LONGEST_RECORD
    _write(path, os.O_TRUNC if is_long else os.O_APPEND, os.fsencode(f"{line}\n"))
    if why_fresh:
        what = {WORKER: "A worker", AGENT: "An agent"}.get(program, f"`{program}`")
        _write(log, os.O_APPEND, os.fsencode(f"{what} starts fresh: {why_fresh}.\n"))


def _real(name: str, own_folder: str) -> str:
    """From here on, the PATH is as it would be without stand-ins."""
    path = [folder for folder in os.environ["PATH"].split(os.pathsep) if folder != own_folder]
    os.environ["PATH"] = os.pathsep.join(path)
    for candidate in (os.path.join(folder, name) for folder in path):
        if os.path.isfile(candidate) and os.access(candidate, os.X_OK):
            return candidate
    print(f"{name}: command not found", file=sys.stderr)
    sys.exit(127)


def _as_python(command: list[str]) -> tuple[str, list[str]]:
    """The interpreter and its arguments. A script names the first in its first line."""
    with open(command[0], "rb") as file:
        line = os.fsdecode(file.readline(256))
    return (line[2:].strip(), command) if line.startswith("#!") else (command[0], command[1:])


def _ask(caller: socket.socket, address: bytes, request: tuple[str, str, list[str]]) -> str:
    """Why there is no fork, if there is none."""
    try:
        caller.settimeout(_PATIENCE_S)
        caller.connect(address)
        credentials = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if int.from_bytes(credentials[4:8], sys.byteorder) != os.getuid():
            return "the preload belongs to another user"
        body = marshal.dumps(request)
        streams = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, streams
        caller.sendmsg([len(body).to_bytes(4, "big")], [rights])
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


def _write(path: str, how: int, data: bytes, mode: int = 0o666) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | how, mode), "wb") as file:
            file.write(data)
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
    code = int(caller.recv(16) or 1)  # Without its adopter, the fork's code is not known.
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)
