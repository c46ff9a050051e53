"""Checks of the Python and the Ray that each host's start commands will find."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ray_slots.config.commands import shell
from ray_slots.errors import SlotsError
from ray_slots.fleet.connection import Connection
from ray_slots.fleet.fleet import Fleet
from ray_slots.launcher.checks.findings import Finding, verdict
from ray_slots.model import diffusion
from ray_slots.model.containers import Container
from ray_slots.model.nodes import HEAD
from ray_slots.model.spec import RayInvocation
from ray_slots.protocol.questions import Installed, Python, Versions
from ray_slots.ray_compat import adaptations
from ray_slots.ray_compat.package import release

_PROBE_S = 90.0
_SYNC_S = 3600.0
_RAYS_PACKAGES = ("ray", "aiohttp")  # The second comes with `ray[default]`.


@dataclass(frozen=True)
class Environment:
    """Where a host's Ray runs."""

    way_in: RayInvocation = field(default_factory=RayInvocation)
    activate: str = ""  # In place of the host's own.
    may_sync: bool = False  # `uv run` installs what its project lacks, and looking must not.
    container: Container | None = None
    running: str = ""  # The name of the container that the head is in.

    @property
    def is_uv_project(self) -> bool:
        return re.search(r"\buv\s(.*\s)?run\s", self.way_in.wrapper) is not None

    def python(self) -> Python:
        way_in, patience_s = self.way_in, _PROBE_S
        if self.is_uv_project and self.may_sync:
            patience_s = _SYNC_S
        elif self.is_uv_project:
            way_in = replace(way_in, steps=f"{way_in.steps}\nexport UV_NO_SYNC=1")
        return Python(way_in, self.activate, patience_s, self.container, self.running)

    def installed(self, connection: Connection, packages: list[str]) -> Installed:
        python = self.python()
        return connection.call(Versions(packages, python), python.patience_s + 30)


class Place(NamedTuple):
    """Where some of a host's nodes have their Ray."""

    host: str
    is_head: bool
    container: Container | None = None

    @property
    def role(self) -> str:
        return "head" if self.is_head else "worker"


class Software:
    def __init__(self, fleet: Fleet, config: dict[str, Any], head_is_set_up: bool) -> None:
        self.on_head: Installed | None = None
        self.heads_place = Place(fleet.spec.head, True, fleet.spec.containers.get(HEAD))
        self._fleet = fleet
        self._config = config
        self._head_is_set_up = head_is_set_up

    def _way_in(self, place: Place) -> RayInvocation | None:
        return shell.way_in(self._config[f"{place.role}_start_ray_commands"])

    def environment(self, place: Place) -> Environment:
        about_to_start = self._head_is_set_up and place.is_head
        head = self._fleet.head_node() if about_to_start else None
        way_in, running = (
            self._way_in(place) or RayInvocation(),
            head.node.container if head else "",
        )
        return Environment(way_in, "", about_to_start, place.container, running)

    def _runs_diffusers(self, host: str) -> bool:
        """With the Python that Ray has."""
        spec = self._fleet.spec
        types = {name for group in spec.hosts[host].groups for name in group.types}
        stages = (stage for stage in spec.stages.values() if stage.slot_type in types)
        return any(diffusion.MODULE in stage.command and not stage.activate for stage in stages)

    def _versions(self, place: Place) -> Installed | SlotsError:
        packages = list(_RAYS_PACKAGES)
        if self._runs_diffusers(place.host):
            packages += diffusion.PACKAGES
        if place.is_head:
            others = [host for name, host in self._fleet.spec.hosts.items() if name != place.host]
            clients = {host.login.client for host in others if host.login and not place.container}
            if "paramiko" in clients:
                packages.append("paramiko")
            if any(host.vm for host in others):
                packages.append("google-api-python-client")
        try:
            return self.environment(place).installed(self._fleet.connections[place.host], packages)
        except SlotsError as error:
            return error

    def check(self, usable: Collection[tuple[str, Container | None]]) -> Iterator[Finding]:
        """`usable` has hosts, each with None or with a container whose image it has."""
        head = self.heads_place
        places = [
            head if image == (head.host, head.container) else Place(image[0], False, image[1])
            for image in usable
        ]
        if self._head_is_set_up and head not in places:
            places.append(head)
        versions = dict(zip(places, self._fleet.runtime.each(self._versions, places), strict=True))
        self.on_head = found if isinstance(found := versions.get(head), Installed) else None
        for place, result in versions.items():
            where = f"in {place.container.image}: " if place.container else ""
            for finding in self._judge(place, result):
                yield replace(finding, text=where + finding.text)

    def _judge(self, place: Place, found: Installed | SlotsError) -> Iterator[Finding]:
        if isinstance(found, SlotsError):
            remedy = "correct `activate` or the start commands"
            problem = f"Python does not start ({found.message}); {remedy}"
            level = "warning" if self._may_change(place, lacks_ray=False) else "failure"
            yield Finding(place.host, "software", level, problem)
            return
        level = "warning" if self._may_change(place, not found.packages["ray"]) else "failure"
        fine = f"Python {found.python}, Ray {found.packages['ray']}"
        yield from verdict(place.host, "software", self._problems(place, found), fine, level)

    def _may_change(self, place: Place, lacks_ray: bool) -> bool:
        """Whether Ray may yet start in another environment than the one that was found."""
        config, environment = self._config, self.environment(place)
        lists = [config, *config["available_node_types"].values()]
        keys = ["initialization_commands", "setup_commands", f"{place.role}_setup_commands"]
        later = any(commands.get(key) for commands in lists for key in keys)
        later = later or (environment.is_uv_project and lacks_ray)
        return self._way_in(place) is None or (later and not environment.may_sync)

    def _problems(self, place: Place, found: Installed) -> Iterator[str]:
        head = self.on_head
        own_ray, heads_ray = found.packages["ray"], head and head.packages["ray"]
        missing = [name for name, version in found.packages.items() if version is None]
        ray = f"ray[default]=={heads_ray}" if heads_ray else "ray[default]"
        where = "add to the image, or to `setup_commands`" if place.container else "run there"
        install = f"{where}: {found.executable} -m pip install"
        if self.environment(place).is_uv_project:
            install = "run in its project: uv sync; if the project lacks it: uv add"
        elif self._way_in(place) is None:
            install = f"unless a script that the start commands call sees to that, {install}"
        if missing:
            names = dict.fromkeys(ray if name in _RAYS_PACKAGES else name for name in missing)
            yield f"{', '.join(names)} is missing; {install} {shlex.join(names)}"
        elif release(str(own_ray)) < adaptations.OLDEST:
            needed = "ray[default]>={}.{}".format(*adaptations.OLDEST)
            yield f"Ray {own_ray} has no authentication; {install} '{needed}'"
        elif heads_ray and own_ray != heads_ray:
            yield f"Ray is {own_ray} but {heads_ray} on the head; {install} '{ray}'"
        elif head and found.python != head.python:
            remedy = "use another image" if place.container else "choose another with `activate`"
            yield (
                f"Python is {found.python} but {head.python} on the head, and Ray needs them"
                f" to match; {remedy}"
            )
