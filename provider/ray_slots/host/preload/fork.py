"""A fork of a preload, from a stand-in's call until it is the program that was wanted.

It steps aside if it could differ from a fresh Python. Until then it has done nothing that shows.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import marshal
import os
import runpy
import select
import socket
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from ray_slots.host.preload import process_settings, stand_in
from ray_slots.host.preload.imports import Imports, argv_of, first_on_path
from ray_slots.host.preload.proc_environ import ProcEnviron
from ray_slots.host.preload.spec import CannotFork
from ray_slots.policy import forking
from ray_slots.protocol import control, node_shell
from ray_slots.ray_compat import agents, workers
from ray_slots.system import envvars, log, procs, programs

TAKEN, OUT_OF_DATE = b"+", b"!"  # For the server. The first is only for one that has a single use.
_REQUEST_S = 10


class Fork:
    def __init__(
        self, imports: Imports, environ: ProcEnviron, adopter: socket.socket, server: socket.socket
    ) -> None:
        """The server forks the next when its line closes."""
        self._imports, self._environ = imports, environ
        self._adopter, self._server = adopter, server

    def await_caller(self, listener: socket.socket) -> Callable[[], None]:
        """What to run."""
        try:
            if self._server in select.select([listener, self._server], [], [])[0]:
                os._exit(0)
            with listener:
                caller = listener.accept()[0]
            if control.trusted(caller) and (program := self._answer(caller)):
                caller.detach()  # It stays open: should the adopter be killed, the stand-in waits.
                return program
        except (ConnectionError, socket.timeout):  # The caller has given up.
            pass
        except Exception:
            log.crash("taking over from a stand-in")
        os._exit(0)

    def _tell_server(self, outcome: bytes) -> None:
        with self._server, contextlib.suppress(OSError):  # It has ended, or been told.
            self._server.send(outcome)

    def _answer(self, caller: socket.socket) -> Callable[[], None] | None:
        caller.settimeout(_REQUEST_S)
        header, streams, _, _ = socket.recv_fds(caller, 4, 3)
        with caller.makefile("rb") as file:
            body = file.read(int.from_bytes(header, "big"))
        if not body:
            return None
        name, python, arguments = marshal.loads(body)
        caller.settimeout(None)
        try:
            if reason := self._imports.out_of_date():
                self._tell_server(OUT_OF_DATE)
                raise CannotFork(reason)
            if not self._imports.single_use:
                self._server.close()
            marks = self._become(control.peer(caller)[0], name, python, arguments, streams)
        except CannotFork as reason:
            caller.sendall(os.fsencode(str(reason)))
            return None
        self._tell_server(TAKEN)
        with self._adopter:
            control.send(self._adopter, marks, [caller.fileno()])
            if self._adopter.recv(1) != stand_in.GO:
                return None
        unbuffered = arguments[0] == "-u" or bool(os.environ.get("PYTHONUNBUFFERED"))
        process_settings.take_streams(streams, unbuffered)
        return functools.partial(_run, self._program)

    def _become(
        self, pid: int, name: str, python: str, arguments: list[str], streams: list[int]
    ) -> dict[str, str]:
        """Returns the variables by which its node will know it."""
        imports, is_worker = self._imports, name == stand_in.WORKER
        is_rays = is_worker or name == stand_in.AGENT
        if not _is_this_python(python):
            raise CannotFork(f"it runs {python}, and the preload runs {sys.executable}")
        given = dict(pair.partition("=")[::2] for pair in procs.words(pid, "environ") if pair)
        _set_environment(given)
        marks = {name: value for name, value in given.items() if name.startswith(envvars.PREFIX)}
        marks[envvars.FORKED] = marks[envvars.SCOPE]
        self._environ.show(marks)
        self._node, self._name = given[envvars.NODE_DIR], stand_in.label(name, arguments)
        stand_ins = os.path.join(self._node, procs.STAND_INS)
        os.chdir(f"/proc/{pid}/cwd")
        if is_worker:
            program = self._as_worker(arguments, stand_ins)
        elif is_rays:
            program = agents.enter(arguments)
        else:
            process_settings.require_plain_streams(pid, streams)
            program = stand_in.program_of(arguments)
            os.environ["PATH"] = node_shell.shared_path(given["PATH"], stand_ins)
            if program[0] != "-m" and b"\0" in Path(program[0]).read_bytes():
                raise CannotFork(f"{program[0]} is no Python source")
        # Ray sets a title only if it finds the command line that Python was started with.
        programs.show_as(sys.orig_argv if is_rays else [python, *arguments])
        first = workers.folder() if is_rays else first_on_path(program)
        sys.path[:] = imports.path_for(first, os.environ.get("PYTHONPATH", ""))
        self._program = program[:2] if program[0] == "-m" else [os.path.abspath(program[0])]
        argv, folder = argv_of(program, sys.path), os.getcwd()
        imports.settings.take_on(pid, folder)

        unsettled = workers.set_for_each_task(os.environ) if is_worker else set()
        reason = imports.obstacle(self._environment(inherits=not is_rays), argv, folder, unsettled)
        if not reason:
            workers.read_settings_again()
            jobs_folders = workers.jobs_folders(argv) if is_worker and imports.modules else []
            if jobs_folders is None:
                raise CannotFork("Ray has started it ahead of any job, whose modules may differ")
            reason = imports.paths.obstacle(sys.path, jobs_folders)
        if reason:
            raise CannotFork(reason)
        imports.arguments.take(argv)
        imports.renew(count_comes_later=forking.THREAD_COUNTS[0] in unsettled)
        self._entered = folder, os.getcwd(), argv, list(sys.argv)
        imports.paths.hold_back(self._still_fits)
        return marks

    def _environment(self, inherits: bool) -> dict[str, str]:
        env = {**os.environ, "PATH": node_shell.shared_path(os.environ.get("PATH", ""), self._node)}
        return forking.inherited(self._imports.variables.use, env) if inherits else env

    def _still_fits(self) -> bool:
        """When the program imports one of the user's own modules, after its own first lines."""
        imports, (folder, folder_left, argv, argv_left) = self._imports, self._entered
        folder = folder if os.getcwd() == folder_left else os.getcwd()
        argv = argv if sys.argv == argv_left else sys.argv
        changed = imports.files.changed(libraries_too=False)
        reason = changed and f"{changed} has changed since it was preloaded"
        reason = reason or imports.own_obstacle(self._environment(inherits=True), argv, folder)
        if reason:
            stand_in.note_start(self._name, f"it imported its modules again, as {reason}")
        else:
            imports.set_variables()
            imports.settings.set_handlers_again()
        return not reason

    def _as_worker(self, arguments: list[str], stand_ins: str) -> list[str]:
        worker = workers.enter_runtime_env(arguments)
        if not worker:
            raise CannotFork("its runtime_env has a Python or packages of its own")
        if worker.runs_a_job and os.path.exists(
            f"{stand_ins}/python"
        ):  # So that the job's own Python is forked.
            os.environ["PATH"] = os.pathsep.join([stand_ins, os.environ.get("PATH", "")])
        return worker.arguments


def _is_this_python(python: str) -> bool:
    """Its folder decides which packages it has."""
    places = [
        (os.path.dirname(program), os.path.realpath(program))
        for program in (python, sys.executable)
    ]
    return places[0] == places[1]


def _set_environment(env: dict[str, str]) -> None:
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env.items() - os.environ.items())


def _run(program: list[str]) -> None:
    """As Python does. `runpy`'s public functions would take `__main__` away again at the end."""
    main = sys.modules["__main__"]  # A module may have kept it.
    main.__class__ = ModuleType
    vars(main)["__builtins__"] = builtins
    if program[0] == "-m":
        runpy._run_module_as_main(program[1])  # type: ignore[attr-defined]
    else:
        main.__file__ = path = program[0]
        main.__loader__ = loader = SourceFileLoader("__main__", path)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
