"""One long-lived container for each image and set of options, which all of its nodes share."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import itertools
import os
import shlex
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ray_slots.host.container import arguments, shares
from ray_slots.host.container.engine import CALL_S, PULL_S, Engine, Unanswered
from ray_slots.model.containers import Container, ContainerOrder
from ray_slots.model.spec import HostSettings
from ray_slots.protocol import control, paths, records
from ray_slots.protocol.codec import digest
from ray_slots.system import log, programs, store
from ray_slots.system.errors import HostError
from ray_slots.system.programs import Program

_TURN_S = 5 * CALL_S
_ENGINES = ("docker", "podman")


@dataclass(frozen=True)
class RunningContainer:
    """The container that the host last provided for a `Container`."""

    engine: str
    name: str
    id: str  # It changes if the container is made anew, which loses what setup has done.
    edition: str


class RunningContainers:
    def __init__(self, settings: HostSettings) -> None:
        self._settings = settings
        self._directory = os.path.join(paths.host_dir(settings), paths.CONTAINERS)

    def _record_path(self, container: Container) -> str:
        return os.path.join(self._directory, "images", f"{digest(container)}.json")

    def _load(self, path: str) -> RunningContainer | None:
        with contextlib.suppress(records.Damaged):  # The engine is asked again.
            return records.load(RunningContainer, path)
        return None

    def socket(self, name: str) -> str:
        """Of the container's resident."""
        return os.path.join(shares.for_nodes(self._settings), f"{name.rpartition('-')[2]}.sock")

    def folder(self, name: str) -> str:
        """For notes on one container. Each node in it holds a lock on this."""
        return os.path.join(self._directory, "made", name)

    def answers(self, name: str) -> bool:
        with contextlib.suppress(OSError), control.connect(self.socket(name), 5):  # It does not.
            return True
        return False

    def running(self, container: Container) -> RunningContainer | None:
        known = self._load(self._record_path(container))
        return known if known and self.answers(known.name) else None

    def all_running(self) -> list[str]:
        made = glob.glob(os.path.join(glob.escape(self._directory), "made", "*"))
        return list(filter(self.answers, map(os.path.basename, made)))

    @contextlib.contextmanager
    def use(
        self, order: ContainerOrder, waiting: Callable[[str], None], called_off: threading.Event
    ) -> Iterator[RunningContainer]:
        """Provide the container, and keep it from being removed. If it is running, and its image
        has been pulled since the last `ray up`, the engine is not needed."""
        container = order.container
        with contextlib.ExitStack() as held:
            with store.locked(self._directory, _TURN_S):
                known = self.running(container)
                if known and known.edition == order.edition:
                    held.enter_context(self._hold(known.name))
                else:
                    known = None
            if not known:
                path = self._record_path(container)
                waiting(f"the image {container.image}")
                with store.locked(f"{path}.lock", PULL_S + _TURN_S):
                    image_id = self._fetch(order, waiting, called_off)
                    waiting(f"a container of {container.image}")
                    with store.locked(self._directory, _TURN_S):
                        if called_off.is_set():
                            raise HostError("the node is ending")
                        name = self._name(container, image_id)
                        held.enter_context(self._hold(name))
                        known = self._start(order, name, image_id)
                        store.write_private(path, records.dumps(known))
                        self._forget_all_but(order.wanted)
                with log.failure("remove a container that is out of date", HostError):
                    self.remove_unwanted()
            yield known

    @contextlib.contextmanager
    def _hold(self, name: str, how: int = fcntl.LOCK_SH) -> Iterator[None]:
        store.make_dirs(self.folder(name))
        descriptor = os.open(self.folder(name), os.O_RDONLY)
        try:
            fcntl.flock(descriptor, how)
            yield
        finally:
            os.close(descriptor)

    def _fetch(
        self, order: ContainerOrder, waiting: Callable[[str], None], called_off: threading.Event
    ) -> str:
        container, known = order.container, self._load(self._record_path(order.container))
        engine = Engine(container.engine, self._settings)
        is_due = container.pulls and not (known and known.edition == order.edition)
        if is_due or not engine.image_id(container.image):
            waiting(f"the pull of {container.image}")
            engine.pull(container.image, called_off.is_set)
        return engine.image_id(container.image) or container.image

    def _name(self, container: Container, image_id: str) -> str:
        """Whatever would make another container makes another name."""
        settings, alike = self._settings, replace(container, pulls=True)
        made_of = alike, image_id, shares.mounted(settings), settings.check_gpus, programs.CODE_DIR
        hashes = (digest(*made_of, number)[:10] for number in itertools.count())
        names = (f"{container.name}-{settings.cluster}-{fingerprint}" for fingerprint in hashes)
        return next(name for name in names if not os.path.exists(self._retired_mark(name)))

    def _retired_mark(self, name: str) -> str:
        return os.path.join(self.folder(name), "retired")

    def retire(self, running: RunningContainer) -> None:
        """No node starts in it again, and it goes with its last."""
        with store.locked(self._directory, _TURN_S):
            store.write_private(self._retired_mark(running.name), b"")
            for path in self._records():
                if (known := self._load(path)) and known.name == running.name:
                    store.remove(path)

    def _start(self, order: ContainerOrder, name: str, image_id: str) -> RunningContainer:
        container, settings = order.container, self._settings
        engine = Engine(container.engine, settings)
        store.write_private(os.path.join(self._directory, engine.name), b"")  # It has been used.
        if not self.answers(name):
            shares.open_code()
            try:
                if name in self._ours(engine):
                    engine.call(f"restart {name}", outlives=True)
                else:
                    options = arguments.for_run(
                        engine, container, settings, shares.mounted(settings)
                    )
                    given = self.socket(name), *shares.mounted(settings)
                    command = shlex.join(
                        [image_id, *arguments.in_python(settings, Program.RESIDENT, *given)]
                    )
                    engine.call(f"run --detach --name={name} {options} {command}", outlives=True)
                self._await_resident(engine, name)
            except HostError:
                with log.failure(f"remove the container {name}", HostError):
                    self._remove(engine, name)
                raise
        found = engine.inspect("container", name, "{{.Id}}")
        return RunningContainer(engine.name, name, found or "", order.edition)

    def _await_resident(self, engine: Engine, name: str) -> None:
        began = asked = time.monotonic()
        while not self.answers(name):
            if (now := time.monotonic()) > asked + 2:
                asked, state = now, engine.inspect("container", name, "{{.State.Running}}")
                if state != "true" or now > began + self._settings.timing.start_timeout_s:
                    said = engine.attempt(f"logs --tail 3 {name} 1>&2").last_words
                    raise HostError(
                        f"the container has not come up ({said}). If its image has an entry point"
                        " that does not run its arguments, add --entrypoint='' to `run_options`"
                    )
            time.sleep(0.02)

    def _ours(self, engine: Engine) -> list[str]:
        label = shlex.quote(f"label={arguments.owner_label(self._settings)}")
        return engine.call(f"ps --all --filter {label} --format '{{{{.Names}}}}'").split()

    def _remove(self, engine: Engine, name: str) -> None:
        if name in self._ours(engine):
            engine.attempt(f"kill {name}")  # Podman's `rm` would wait.
            result = engine.attempt(f"rm --force --volumes {name}")
            if result.code != 0 and name in self._ours(engine):
                raise HostError(f"the container {name} cannot be removed: {result.last_words}")
        store.remove(self.socket(name))

    def _records(self) -> list[str]:
        return glob.glob(os.path.join(glob.escape(self._directory), "images", "*.json"))

    def _forget_all_but(self, wanted: tuple[Container, ...]) -> None:
        for path in set(self._records()).difference(map(self._record_path, wanted)):
            store.remove(path)

    def await_changes(self) -> None:
        with (
            log.failure("wait for a container", HostError, OSError),
            store.locked(self._directory, _TURN_S),
        ):
            return

    def forget(self) -> None:
        """From now on, each container goes as soon as it has no node."""
        self._forget_all_but(())

    def wanted(self) -> set[str]:
        return {known.name for known in map(self._load, self._records()) if known}

    def remove_unwanted(self, also_ask: str = "") -> None:
        """`also_ask` is an engine that may have some, should this host's records have been lost."""
        used = [
            candidate
            for candidate in _ENGINES
            if os.path.exists(os.path.join(self._directory, candidate))
        ]
        if not (used or also_ask):
            return
        with store.locked(self._directory, _TURN_S):
            for engine in (Engine(name, self._settings) for name in {*used, also_ask} if name):
                try:
                    names = set(self._ours(engine)) - self.wanted()
                except Unanswered:
                    if engine.name in used:
                        raise
                    continue
                for name in names:
                    with (
                        contextlib.suppress(BlockingIOError),  # It still has a node.
                        self._hold(name, fcntl.LOCK_EX | fcntl.LOCK_NB),
                    ):
                        self._remove(engine, name)
                        shutil.rmtree(self.folder(name))
                if not self._ours(engine):
                    store.remove(os.path.join(self._directory, engine.name))

    def why_ended(self, running: RunningContainer) -> str:
        engine, state = Engine(running.engine, self._settings), None
        template = "{{.State.Running}} {{.State.OOMKilled}} {{.State.ExitCode}}"
        deadline = time.monotonic() + 10
        try:
            while (state := engine.inspect("container", running.name, template)) and (
                state.startswith("true") and time.monotonic() < deadline
            ):
                time.sleep(0.2)  # The engine has yet to notice.
        except Unanswered:
            return f"its container {running.name} ended as the daemon was stopped or restarted"
        how = "was removed"
        if state:
            _, out_of_memory, code = state.split()
            hows = {
                "137": "was killed",
                "143": "was stopped, by hand or by a restart of the daemon",
            }
            how = (
                "was restarted"
                if state.startswith("true")
                else hows.get(code, f"exited with {code}")
            )
            if out_of_memory == "true" and code == "137":
                how += " for want of memory"
        return f"its container {running.name} {how}"
