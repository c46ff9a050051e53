"""A stage's queue depth. Whatever cannot be read is None, never zero."""

from __future__ import annotations

import http.client
import math
import os
import re
import signal
import string
import subprocess
import urllib.request
from collections.abc import Mapping

from prometheus_client.parser import text_string_to_metric_families

from ray_slots.model.spec import Stage
from ray_slots.system import envvars, log

_TIMEOUT_S = 3


def metric_value(exposition: str, selector: str) -> float | None:
    """The sum of the samples that match `name` or `name{label="value"}`."""
    name, _, rest = selector.partition("{")
    labels = dict(re.findall(r'(\w+)\s*=\s*"([^"]*)"', rest))
    values = [
        sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name == name.strip() and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


def queue_depth(stage: Stage, env: Mapping[str, str]) -> float | None:
    depth = None
    with log.failure("read the queue", OSError, ValueError, KeyError, http.client.HTTPException):
        if stage.queue_url:
            url = string.Template(stage.queue_url).substitute(env)
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(url, timeout=_TIMEOUT_S) as reply:
                depth = metric_value(reply.read(2**24).decode(), stage.queue_metric)
        elif stage.queue_command:
            depth = float(_output(stage, env))
    return depth if depth is not None and math.isfinite(depth) and depth >= 0 else None


def _output(stage: Stage, env: Mapping[str, str]) -> bytes:
    with subprocess.Popen(
        ["bash", "--norc", "-c", stage.queue_command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=env,
        cwd=os.path.expanduser(stage.workdir or "~"),
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=_TIMEOUT_S)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # Not yet reaped, so the group is still ours.
            raise TimeoutError(f"`queue_command` has not ended in {_TIMEOUT_S} s") from None
        if process.returncode:
            raise ValueError(f"`queue_command` exited with {process.returncode}")
        return output


def is_shared(stage: Stage) -> bool:
    """Whether the queue can be read while the stage has no instance."""
    source = stage.queue_url or stage.queue_command
    return bool(source) and envvars.PREFIX not in source
