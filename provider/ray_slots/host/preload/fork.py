"""A fork of the loaded process, from a stand-in's call until it is the program that was wanted.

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
from types import ModuleType

from ray_slots.host.preload import process_state, stand_in
from ray_slots.host.preload.contents import Contents
from ray_slots.host.preload.proc_environ import ProcEnviron
from ray_slots.host.preload.spec import CannotFork
from ray_slots.policy import forking
from ray_slots.protocol import control, node_shell
from ray_slots.ray_compat import agents, workers
from ray_slots.system import envvars, log, procs, programs

_REQUEST_S = 10


class Fork:
    def __init__(self, contents: Contents, environ: ProcEnviron, adopter: socket.socket) -> None:
        self._contents = contents
        self._environ = environ
        self._adopter = adopter

    def await_caller(self, listener: socket.socket, loaded: socket.socket) -> Callable[[], None]:
        """What to run. The `loaded` process forks the next when that line closes."""
        try:
            poller = select.poll()
            for each in (listener, loaded):
                poller.register(each, select.POLLIN)
            if loaded.fileno() in dict(poller.poll()):
                os._exit(0)
            with listener:
                caller = listener.accept()[0]
            if control.trusted(caller) and (program := self._answer(caller, loaded)):
                caller.detach()  # It stays open: should the adopter be killed, the stand-in waits.
                return program
        except (ConnectionError, socket.timeout):  # The caller has given up.
            pass
        except Exception:
            log.crash("taking over from a stand-in")
        os._exit(0)

    def _answer(self, caller: socket.socket, loaded: socket.socket) -> Callable[[], None] | None:
        caller.settimeout(_REQUEST_S)
        header, streams, _, _ = socket.recv_fds(caller, 4, 3)
        with caller.makefile("rb") as file:
            body = file.read(int.from_bytes(header, "big"))
        if not body:
            return None
        name, python, arguments = marshal.loads(body)
        caller.settimeout(None)
        try:
            with loaded:
                self._require_current(loaded)
            marks = self._become(control.peer(caller)[0], name, python, arguments, streams)
        except CannotFork as reason:
            caller.sendall(os.fsencode(str(reason)))
            return None
        with self._adopter:
            control.send(self._adopter, marks, [caller.fileno()])
            if self._adopter.recv(1) != stand_in.GO:
                return None
        unbuffered = arguments[0] == "-u" or bool(os.environ.get("PYTHONUNBUFFERED"))
        process_state.take_streams(streams, unbuffered)
        return functools.partial(_run, sys.argv)

    def _require_current(self, loaded: socket.socket) -> None:
        try:
            self._contents.require_current()
        except CannotFork:
            with contextlib.suppress(OSError):  # It has ended anyway.
                loaded.send(b"!")
            raise

    def _become(
        self, pid: int, name: str, python: str, arguments: list[str], streams: list[int]
    ) -> dict[str, str]:
        """Returns the variables by which its node will know it."""
        contents, is_worker = self._contents, name == stand_in.WORKER
        if not _is_this_python(python):
            raise CannotFork(f"it runs {python}, and the preload runs {sys.executable}")
        process_state.take_on(pid)
        given = dict(each.partition("=")[::2] for each in procs.words(pid, "environ") if each)
        _set_environment(given)
        marks = {name: value for name, value in given.items() if name.startswith(envvars.PREFIX)}
        marks[envvars.FORKED] = marks[envvars.SCOPE]
        self._environ.show(marks)
        stand_ins = os.path.join(given[envvars.NODE_DIR], procs.STAND_INS)
        if is_worker:
            sys.argv = self._as_worker(arguments, stand_ins)
        elif name == stand_in.AGENT:
            sys.argv = agents.enter(arguments)
        else:
            process_state.require_plain_streams(pid, streams)
            sys.argv = stand_in.program_of(arguments)
            os.environ["PATH"] = node_shell.shared_path(given["PATH"], stand_ins)
        # Ray sets a title only if it finds the command line that Python was started with.
        is_rays = name in (stand_in.WORKER, stand_in.AGENT)
        programs.show_as(sys.orig_argv if is_rays else [python, *arguments])

        unsettled = workers.set_for_each_task(os.environ) if is_worker else set()
        shared = node_shell.shared_path(os.environ.get("PATH", ""), given[envvars.NODE_DIR])
        env = {**os.environ, "PATH": shared}
        env = env if is_rays else contents.without_own_changes(env)
        if reason := forking.obstacle(contents.env_use, env, unsettled):
            raise CannotFork(reason)
        if contents.files.relative and os.getcwd() != contents.cwd:
            raise CannotFork(
                f"the preload read {contents.files.relative} in another working folder"
            )
        first = os.path.dirname(os.path.realpath(sys.argv[0]))
        first = os.getcwd() if sys.argv[0] == "-m" else first
        first = workers.folder() if is_rays else first
        sys.path[:] = path = contents.path_for(first, os.environ.get("PYTHONPATH", ""))
        workers.read_settings_again()
        jobs_folders = self._jobs_folders() if is_worker and contents.modules else []
        contents.origins.fit_to(path, jobs_folders)

        os.environ.update(contents.set_variables)
        for variable in contents.unset_variables:
            os.environ.pop(variable, None)
        contents.hazards.reopen_files()
        contents.seeds.renew()
        contents.threads.release(count_comes_later=forking.THREAD_COUNTS[0] in unsettled)
        return marks

    def _as_worker(self, arguments: list[str], stand_ins: str) -> list[str]:
        worker = workers.enter_runtime_env(arguments)
        if not worker:
            raise CannotFork("its runtime_env has a Python or packages of its own")
        if worker.runs_a_job and self._contents.modules:  # So that the job's own Python is forked.
            os.environ["PATH"] = os.pathsep.join([stand_ins, os.environ.get("PATH", "")])
        return worker.arguments

    def _jobs_folders(self) -> list[str]:
        if (folders := workers.jobs_folders(sys.argv)) is None:
            raise CannotFork(
                "Ray has started it ahead of any job, whose modules may shadow the preload"
            )
        return folders


def _is_this_python(python: str) -> bool:
    """Its folder decides which packages it has."""
    places = [(os.path.dirname(each), os.path.realpath(each)) for each in (python, sys.executable)]
    return places[0] == places[1]


def _set_environment(env: dict[str, str]) -> None:
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env.items() - os.environ.items())


def _run(arguments: list[str]) -> None:
    """As Python does. `runpy`'s public functions would take `__main__` away again at the end."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if arguments[0] == "-m":
        runpy._run_module_as_main(arguments.pop(1))  # type: ignore[attr-defined]
    else:
        main.__file__ = path = os.path.abspath(arguments[0])
        main.__loader__ = loader = SourceFileLoader("__main__", path)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
