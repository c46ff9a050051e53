"""Asking something of an image, in a container that is removed at once."""

from __future__ import annotations

import json
import shlex

from ray_slots.host.container import arguments, shares
from ray_slots.host.container.engine import CALL_S, Engine
from ray_slots.host.container.lifecycle import RunningContainers
from ray_slots.model.containers import Container
from ray_slots.model.spec import HostSettings
from ray_slots.protocol import contained, control
from ray_slots.protocol.codec import decode
from ray_slots.protocol.questions import Inside
from ray_slots.system.errors import HostError
from ray_slots.system.programs import Program
from ray_slots.system.runtime import REAL

_TRY_PULL_S = 20.0


def run(
    settings: HostSettings, container: Container, command: list[str], given: str, timeout_s: float
) -> contained.ShellOutput:
    engine, name = Engine(container.engine, settings), f"{container.name}-trial-{REAL.token(5)}"
    shares.open_code()
    options = arguments.for_run(engine, container, settings, ())
    rest = shlex.join([container.image, *command])
    text = f"run --rm --interactive --pull=never --name={name} {options} {rest}"
    result = engine.attempt(text, timeout_s, given)
    if result.code is None:
        engine.attempt(f"rm --force {name}")
        raise HostError(
            f"a container of {container.image} has not answered in {timeout_s:.0f} s; if its entry"
            " point does not run its arguments, add --entrypoint='' to `run_options`"
        )
    return contained.ShellOutput(result.out, result.last_words)


def ask(
    settings: HostSettings, container: Container, running: str, probe: contained.Probe
) -> contained.ShellOutput:
    """In the cluster's own container if that is running, since it has had its setup commands."""
    in_use = RunningContainers(settings)
    if not running and (known := in_use.running(container)):
        running = known.name
    if running:
        return control.ask(in_use.socket(running), probe, probe.timeout_s + 10)
    return run(settings, container, probe.command, probe.given, probe.timeout_s)


def survey(settings: HostSettings, container: Container, reads_gpus: bool) -> Inside | None:
    engine = Engine(container.engine, settings)
    is_here = engine.image_id(container.image)
    if (container.pulls or not is_here) and not engine.try_pull(container.image, _TRY_PULL_S):
        return None
    request = json.dumps([reads_gpus, settings.env])
    said = run(
        settings, container, arguments.in_python(settings, Program.IMAGE_SURVEY), request, CALL_S
    )
    _, is_marked, found = said.out.partition("ray-slots-survey:")
    if not is_marked:
        raise HostError(
            f"a container of {container.image} does not start ({said.err}); it needs Bash, Python"
            " and valid `run_options`, and its user has to be able to get to `state_dir`"
        )
    return decode(Inside, json.loads(found))
