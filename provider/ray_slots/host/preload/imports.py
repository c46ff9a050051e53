"""A preload's imports, with all that is known about what they depend on."""

from __future__ import annotations

import atexit
import functools
import gc
import importlib
import os
import shutil
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

from ray_slots.host.devices import cuda_guard
from ray_slots.host.preload import callers, hazards, module_paths, stand_in
from ray_slots.host.preload.file_use import FileUse, Tracer, stamp
from ray_slots.host.preload.process_settings import FOLDER, INPUT, ProcessSettings
from ray_slots.host.preload.random_seeds import RandomSeeds
from ray_slots.host.preload.spec import CannotFork, PreloadSpec, Progress
from ray_slots.host.preload.thread_pools import ThreadPools
from ray_slots.host.preload.variable_use import Arguments, Variables
from ray_slots.host.state import preloads
from ray_slots.model.preloads import PreloadKind
from ray_slots.policy import forking
from ray_slots.ray_compat import adaptations, agents, workers
from ray_slots.system import import_hooks, log, page_cache

_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.posix_spawn")
_SEE_LOG = "`ray-slots logs FILE HOST` has the traceback"


def python_path(text: str) -> list[str]:
    return list(dict.fromkeys(map(os.path.abspath, text.split(os.pathsep)))) if text else []


def first_on_path(program: Sequence[str]) -> str:
    """What Python puts there for `FILE ...` or `-m MODULE ...`."""
    return os.getcwd() if program[0] == "-m" else os.path.dirname(os.path.realpath(program[0]))


def argv_of(program: Sequence[str], path: Sequence[str]) -> list[str]:
    """What that program finds in `sys.argv`."""
    if program[0] != "-m":
        return list(program)
    files = (module_paths.origin(name, path) for name in (f"{program[1]}.__main__", program[1]))
    return [next(filter(None, files), "-m"), *program[2:]]


def _expected_program(words: Sequence[str]) -> list[str]:
    """From a stage's command."""
    if words and not os.path.basename(words[0]).startswith("python"):
        words = ["python", shutil.which(words[0]) or "", *words[1:]]
    return stand_in.program_of(list(words[1:]))


class Imports:
    def __init__(self, spec: PreloadSpec, tell: Callable[[Progress], None], keeper: int) -> None:
        """This does them. If forks could not rely on them, it tells why and exits."""
        self.modules = spec.preload.modules
        self.single_use: str | None = None  # Why no more than one fork may be made.
        self._tell, self._spec, self._keeper = tell, spec, keeper
        self._hazards: hazards.Hazards | None = None
        self._hooks: dict[str, Callable[[Any], None]] = {}
        program = _expected_program(spec.preload.service.words) or [workers.script()]
        self._given_path = [first_on_path(program), *python_path(os.environ.get("PYTHONPATH", ""))]
        sys.path[:] = [self._given_path[0], *filter(None, sys.path)]
        sys.argv[:] = [workers.script()]
        self._has_ray = adaptations.PRELOAD_RAY.is_on() and adaptations.PRELOAD_RAY.applies()
        self.threads, self.paths = ThreadPools(), module_paths.ModulePaths()
        self.variables = Variables(spec.env, bool(self.modules))
        self._import_ray()
        self.files = FileUse()
        own = (
            getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
        )
        marker = preloads.PreloadFolder(spec.host_directory, spec.preload.name).reload_marker
        earlier = {path: stamp(path) for path in (marker, *filter(None, own))}
        self.arguments, self.seeds = Arguments(argv_of(program, sys.path)), RandomSeeds()
        self.settings = ProcessSettings()
        if self.modules:
            self._import_modules()
        self.files.stamps.update(earlier)
        self.single_use = self.seeds.stop() or self.single_use
        for watcher in (self.settings, self.arguments, self.threads, self.paths):
            watcher.stop()
        gc.collect()
        self.variables.stop()
        gc.freeze()  # Or a collection in any fork would copy the pages that they all share.
        self.keep_resident()

    def _import_ray(self) -> None:
        lazy_arrow = adaptations.LAZY_ARROW.is_on() and adaptations.LAZY_ARROW.applies()
        on_import = import_hooks.after if lazy_arrow else None
        if self._spec.preload.kind is PreloadKind.AGENTS:
            self._import("ray", agents.import_ahead)
        elif self._has_ray:
            self._import("ray", lambda: workers.import_ahead(on_import))
        self.paths.ray_is_imported()

    def _import_modules(self) -> None:
        callers.named.update(self.modules)
        try:
            tracer = Tracer(unneeded=[self._keeper])
            restore_cuda = cuda_guard.divert_cuda(self._on_cuda)
        except OSError as error:
            self._give_up(f"this host does not let us watch what imports do ({error})", True)
        self._hazards = found = hazards.Hazards(tracer.pid)
        self._hooks = {
            **dict.fromkeys(("os.listdir", "os.scandir"), tracer.note_listing),
            **dict.fromkeys(_STARTS_A_PROGRAM, lambda _: self.variables.note_program()),
            "os.mkdir": tracer.note_new_folder,
            "os.putenv": self.threads.note_variable,
            "ctypes.dlopen": found.note_library,
        }
        hooks = self._hooks  # Python has no way to remove an audit hook, so this is emptied.
        sys.addaudithook(lambda event, given: hooks[event](given[0]) if event in hooks else None)
        folders = [os.getcwd(), os.path.expanduser("~")]
        for module in self.modules:
            self.paths.borrow(module, folders)
            self._import(module, functools.partial(importlib.import_module, module))
        hooks.clear()
        self.files = tracer.stop([*self._given_path, *folders])
        restore_cuda()
        cuda_guard.stop_nvml()
        if self.files.on_gpu:
            self._give_up(f"an import runs `{self.files.on_gpu}` on a GPU; {hazards.LATER}", True)
        if self.files.read_input:
            self.settings.users[INPUT] = "a module"
        made, overwritten = self.files.settle(str(self.settings.before[FOLDER]))
        if overwritten:  # The first time, that may be a cache being brought up to date.
            self._give_up(
                f"an import changes {overwritten[0]}; {hazards.LATER}", self._spec.is_retry
            )
        made = [path for path in made if path not in tracer.cache_folders]
        self.single_use = found.stop() or (f"an import makes {made[0]}" if made else None)

    def _import(self, name: str, work: Callable[[], object]) -> None:
        self._tell(Progress(importing=name))
        try:
            work()
        except (Exception, SystemExit) as error:
            log.crash(f"importing {name}")
            is_absent = getattr(error, "name", None) == name.partition(".")[0]
            remedy = (
                "install it, or put its folder on PYTHONPATH in `env`" if is_absent else _SEE_LOG
            )
            self._give_up(f"{name} raised {type(error).__name__}: {str(error)[:200]}; {remedy}")
        if workers.is_imported() and not self._has_ray:
            self._give_up(
                f"{name} imports Ray, which takes the speed-up `preload-ray`; see `doctor`"
            )
        if self._hazards and cuda_guard.has_cuda():
            self._give_up(f"{name} initialises CUDA at import; {hazards.LATER}", True)
        if self._hazards and (lost := self._hazards.lost_by_a_fork()):
            self._give_up(f"{name} {lost}")

    def _on_cuda(self) -> NoReturn:
        self._give_up(hazards.who_wants_cuda(), True)

    def _give_up(self, reason: str, is_final: bool = False) -> NoReturn:
        self._tell(Progress(failure=reason, is_final=is_final))
        self.end_unused()

    def end_unused(self) -> NoReturn:
        """No fork has what the imports have made, so let them remove it."""
        atexit._run_exitfuncs()
        os._exit(0)

    def keep_resident(self) -> None:
        if self.modules:
            page_cache.touch_mapped_data()

    def out_of_date(self) -> str | None:
        if path := self.files.changed():
            return f"{path} has changed since it was preloaded"
        return self.paths.obstacle(self.paths.path) and "a module has been installed or removed"

    def require_current(self) -> None:
        if reason := self.out_of_date():
            raise CannotFork(reason)

    def obstacle(
        self, env: Mapping[str, str], argv: Sequence[str], folder: str, unsettled: Collection[str]
    ) -> str | None:
        """What the imports would find otherwise in that process."""
        if path := self.files.differing(folder):
            return f"the preload looked for {path} in another working folder"
        reason = forking.variable_obstacle(self.variables.use, env, unsettled)
        return reason or forking.argument_obstacle(self.arguments.use, argv)

    def own_obstacle(self, env: Mapping[str, str], argv: Sequence[str], folder: str) -> str | None:
        """The same, later, for the user's own modules alone. Libraries cannot be imported again."""
        use, settings = self.variables.use, self.settings
        for name in sorted(self.variables.read_for_own):
            if env.get(name) != use.env.get(name):
                return f"{use.readers[name]} read {name} at import, and it now differs"
        if FOLDER in settings.users and folder != settings.before[FOLDER]:
            return f"{settings.users[FOLDER]} used the {FOLDER} at import, and it now differs"
        return self.obstacle(use.env, argv, folder, ()) or self.paths.obstacle(sys.path, own=True)

    def path_for(self, first: str, env_path: str) -> list[str]:
        """`sys.path`, had the imports been made by that program with that PYTHONPATH."""
        ours = self._given_path
        place = sys.path.index(ours[0]) if ours[0] in sys.path else 0
        theirs = python_path(env_path)
        if not getattr(sys.flags, "safe_path", False):
            theirs.insert(0, first)
        rest = [entry for entry in sys.path[place:] if entry not in ours and entry not in theirs]
        return [*sys.path[:place], *theirs, *rest]

    def set_variables(self) -> None:
        for name, value in self.variables.use.changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def renew(self, count_comes_later: bool) -> None:
        """In a fork: make its own whatever it would otherwise share."""
        self.threads.release(count_comes_later)
        self.set_variables()
        if wsgi := sys.modules.get("wsgiref.handlers"):  # Prometheus's client imports it.
            wsgi.BaseHandler.os_environ = wsgi.read_environ()
        self.seeds.renew()
        if self._hazards:
            self._hazards.reopen_files()
            cuda_guard.restart_nvml()
