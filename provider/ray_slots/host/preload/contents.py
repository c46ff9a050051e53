"""A preload's imports, with all that is known about what they depend on."""

from __future__ import annotations

import functools
import gc
import importlib
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from ray_slots.host.preload import hazards, imports, watching
from ray_slots.host.preload.origins import Origins
from ray_slots.host.preload.seeds import RandomSeeds
from ray_slots.host.preload.spec import CannotFork, PreloadSpec, Progress
from ray_slots.host.preload.threads import Threads
from ray_slots.model.preloads import Kind
from ray_slots.policy import forking
from ray_slots.ray_compat import adaptations, agents, workers
from ray_slots.system import envvars, log

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"  # Or `torch.cuda.is_available()` initialises CUDA.


class Contents:
    def __init__(self, spec: PreloadSpec, tell: Callable[[Progress], None]) -> None:
        """This does the imports. If forks could not rely on them, it tells why and exits."""
        self.modules = spec.preload.modules
        self.cwd = os.getcwd()
        self._tell = tell
        self._importing = ""
        self._given_path = [workers.folder(), *python_path(os.environ.get("PYTHONPATH", ""))]
        sys.path[:] = [workers.folder(), *filter(None, sys.path)]
        sys.argv[:] = [workers.script()]
        self._has_ray = adaptations.PRELOAD_RAY.is_on() and adaptations.PRELOAD_RAY.applies()
        lazy_arrow = adaptations.LAZY_ARROW.is_on() and adaptations.LAZY_ARROW.applies()
        os.environ[_ASK_NVML] = "1"
        self.threads, self.seeds, self.origins = Threads(), RandomSeeds(), Origins()
        self.hazards = hazards.Hazards(lambda: self._give_up(hazards.CUDA, is_final=True))
        self.files, variables = watching.Files(), watching.Variables()

        if spec.preload.kind is Kind.AGENTS:
            self._import("ray", agents.import_ahead)
        elif self._has_ray:
            self._import("ray", lambda: workers.import_ahead(imports.after if lazy_arrow else None))
        self.origins.ray_is_imported()
        folders = [os.path.abspath(os.path.expanduser(each)) for each in spec.preload.folders]
        for module in self.modules:
            self.origins.borrow(module, folders)
            self._import(module, functools.partial(importlib.import_module, module))

        for watcher in (variables, self.files, self.hazards, self.origins, self.seeds):
            watcher.stop()
        self.threads.stop()
        variables.readers.pop(_ASK_NVML, None)
        self.env_use = forking.EnvironmentUse(
            spec.env, variables.readers, variables.scanners, bool(self.modules)
        )
        now = {k: v for k, v in os.environ.items() if k not in (_ASK_NVML, envvars.SCOPE)}
        self.set_variables = dict(now.items() - spec.env.items())
        self.unset_variables = spec.env.keys() - now.keys() - {_ASK_NVML}
        gc.collect()
        gc.freeze()  # Or a collection in any fork would copy the pages that they all share.

    def _import(self, name: str, work: Callable[[], object]) -> None:
        self._importing = name
        self._tell(Progress(importing=name))
        try:
            work()
        except (Exception, SystemExit) as error:
            log.crash(f"importing {self._importing}")
            remedy = "`ray-slots logs FILE HOST` has the traceback"
            if getattr(error, "name", None) == self._importing.partition(".")[0]:
                remedy = "install it, or put its folder on PYTHONPATH in `env`"
            self._give_up(f"raised {type(error).__name__}: {str(error)[:200]}; {remedy}")
        if workers.is_imported() and not self._has_ray:
            self._give_up("imports Ray, which takes the speed-up `preload-ray`; see `doctor`")
        if hazard := self.hazards.find():
            self._give_up(hazard)

    def _give_up(self, what: str, is_final: bool = False) -> NoReturn:
        self._tell(Progress(failure=f"{self._importing} {what}", is_final=is_final))
        os._exit(1)

    def require_current(self) -> None:
        if path := self.files.changed():
            raise CannotFork(f"{path} has changed since it was preloaded")
        if name := self.origins.changed():
            raise CannotFork(f"the module {name} has been installed or removed since the preload")

    def without_own_changes(self, env: dict[str, str]) -> dict[str, str]:
        """For a fork's child, which inherits what the imports did to the environment."""
        undone = {name for name, _ in env.items() & self.set_variables.items()}
        undone |= self.unset_variables - env.keys()
        given = {name: value for name, value in self.env_use.env.items() if name in undone}
        return {**{name: value for name, value in env.items() if name not in undone}, **given}

    def path_for(self, first: str, env_path: str) -> list[str]:
        """`sys.path`, had the imports been made by that program with that PYTHONPATH."""
        ours = self._given_path
        place = sys.path.index(ours[0]) if ours[0] in sys.path else 0
        theirs = python_path(env_path)
        if not getattr(sys.flags, "safe_path", False):
            theirs.insert(0, first)
        rest = [each for each in sys.path[place:] if each not in ours and each not in theirs]
        return [*sys.path[:place], *theirs, *rest]


def python_path(text: str) -> list[str]:
    return list(dict.fromkeys(map(os.path.abspath, text.split(os.pathsep)))) if text else []
