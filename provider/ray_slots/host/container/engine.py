"""Docker or Podman, called as the user would call it, with a remedy for each usual failure."""

from __future__ import annotations

import glob
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

from ray_slots.model.spec import HostSettings
from ray_slots.policy.containers import GpuSupport
from ray_slots.system import bash, envvars, procs, store
from ray_slots.system.errors import HostError
from ray_slots.system.programs import Program
from ray_slots.system.runtime import REAL
from ray_slots.system.users import user_name

CALL_S = 120.0
PULL_S = 2700.0  # Ray gives up on a node after an hour.
_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
_STATUS = re.compile(r"\nray-slots-status:(\d+)\n")
_DOWNLOADING = re.compile(r"Pulling fs layer|Copying blob")


class Unanswered(HostError):
    """The engine cannot be used at all, so it has said nothing about what was asked."""


class Result(NamedTuple):
    code: int | None  # None if it was cut short.
    out: str
    err: str

    @property
    def last_words(self) -> str:
        lines = [x for x in self.err.strip().splitlines() if x and "--help'" not in x]
        return " | ".join(lines[-3:])[-600:] or "no output"


class Engine:
    def __init__(self, name: str, settings: HostSettings) -> None:
        self.name = name
        self._settings = settings

    def attempt(
        self,
        text: str,
        timeout_s: float = CALL_S,
        given: str = "",
        enough: Callable[[str], object] = lambda _: False,
        outlives: bool = False,
    ) -> Result:
        """`text` follows the engine's name in a login shell. It is cut short once its output is
        `enough`. What it leaves running `outlives` the node that has called."""
        # A supervisor reaps every child of its own, so the exit code comes with the output.
        script = f"{bash.exports(self._settings.env)}(eval {shlex.quote(f'{self.name} {text}')})"
        script += "\nprintf '\\nray-slots-status:%s\\n' $?"
        command, given = bash.script_from_input(script, given)
        env = {**os.environ, envvars.ENGINE_CALL: REAL.token(8)}
        if outlives:
            command, env[envvars.SCOPE] = [*Program.ENGINE_CALL.command, *command], "container"
        with _file(given) as stdin, _file() as out, _file() as err:
            process = subprocess.Popen(
                command, stdin=stdin, stdout=out, stderr=err, env=env, start_new_session=True
            )
            deadline, cut_short = time.monotonic() + timeout_s, False
            while process.poll() is None and not _STATUS.search(_text(out)):
                if time.monotonic() > deadline or enough(_text(out) + _text(err)):
                    cut_short = True
                    procs.end(
                        procs.tracker(
                            envvars.ENGINE_CALL,
                            env[envvars.ENGINE_CALL],
                            env.get(envvars.SCOPE, ""),
                        ),
                        0,
                    )
                time.sleep(0.02)
            said, code, *_ = (*_STATUS.split(_text(out)), None)
            if cut_short and code != "0":
                code = None  # The shell may have lived long enough to report our own signal.
            result = Result(int(code) if code else None, said or "", _text(err))
        if result.code and (remedy := self._remedy(result.err)):
            raise Unanswered(f"`{self.name}` cannot be used ({result.last_words}); {remedy}")
        return result

    def _remedy(self, error: str) -> str | None:
        remedies = {
            f"{self.name}: command not found": f"install {self.name.title()} on the host",
            "permission denied while trying to connect": (
                f"run there: sudo usermod -aG docker {user_name()}"
            ),
            "cannot connect to the docker daemon|failed to connect to the docker": (
                "start its daemon there: sudo systemctl start docker"
            ),
        }
        return next((v for k, v in remedies.items() if re.search(k, error, re.IGNORECASE)), None)

    def call(self, text: str, outlives: bool = False) -> str:
        result, verb = self.attempt(text, outlives=outlives), text.partition(" ")[0]
        if result.code is None:
            raise Unanswered(
                f"`{self.name} {verb}` has not answered in {CALL_S:g} s; restart its daemon"
            )
        if result.code:
            remedy = "; correct the image, or `run_options`" if verb in ("run", "start") else ""
            raise HostError(f"`{self.name} {verb}` failed ({result.last_words}){remedy}")
        return result.out.strip()

    def inspect(self, kind: str, name: str, template: str) -> str | None:
        """None if there is no such image or container."""
        result = self.attempt(shlex.join([kind, "inspect", "--format", template, name]))
        if result.code is None:
            raise Unanswered(f"`{self.name}` has not answered in {CALL_S:g} s; restart its daemon")
        return None if result.code else result.out.strip()

    def image_id(self, image: str) -> str | None:
        return self.inspect("image", image, "{{.Id}}")

    def gpu_offers(self) -> GpuSupport:
        if self.name == "podman":
            return GpuSupport(runtime=False, cdi=_lists_gpus(_CDI_FOLDERS), hook=False)
        said = self.attempt("info -f '{{json .}}'").out.strip()
        info = json.loads(said) if said.startswith("{") else {}  # If not, `run` will say why.
        hook = self.attempt("--version >/dev/null; type -P nvidia-container-runtime-hook")
        runtimes, folders = info.get("Runtimes") or (), info.get("CDISpecDirs") or ()
        return GpuSupport("nvidia" in runtimes, _lists_gpus(folders), hook.code == 0)

    def pull(self, image: str, is_called_off: Callable[[], bool]) -> None:
        if not self._pull(image, PULL_S, lambda _: is_called_off()):
            raise HostError(
                f"the image {image} was not pulled within {PULL_S:g} s; pull it on the host, with"
                f" `{self.name} pull`"
            )

    def try_pull(self, image: str, timeout_s: float) -> bool:
        """Go only as far as to know that the registry has it. True if nothing is left to pull."""
        return self._pull(image, timeout_s, _DOWNLOADING.search)

    def _pull(self, image: str, timeout_s: float, enough: Callable[[str], object]) -> bool:
        result = self.attempt(f"pull {shlex.quote(image)}", timeout_s, enough=enough)
        if result.code:
            remedy = f"correct its name, or run `{self.name} login` on the host"
            if self.image_id(image):
                remedy = "to use the copy that the host has, set `pull_before_run: false`"
            raise HostError(f"the image {image} cannot be pulled ({result.last_words}); {remedy}")
        return result.code == 0


def _lists_gpus(cdi_folders: Sequence[str]) -> bool:
    paths = (path for folder in cdi_folders for path in glob.glob(f"{glob.escape(folder)}/*"))
    return any(re.search(r"""kind"?:\s*["']?nvidia\.com/gpu\b""", store.text(p)) for p in paths)


def _file(text: str = "") -> IO[bytes]:
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    os.pwrite(file.fileno(), os.fsencode(text), 0)
    return file


def _text(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


def main() -> None:
    """Run a command, and adopt what it leaves. Podman has no daemon, so its containers would
    otherwise be the children of the node that started them, and end with it."""
    procs.become_subreaper()
    os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:])
    try:
        while True:
            os.wait()
    except ChildProcessError:
        return
