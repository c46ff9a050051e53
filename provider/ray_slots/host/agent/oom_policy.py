"""Keeping systemd from ending a whole cluster when the kernel kills one process for memory.

By default it then stops the unit that the process was in, such as a tmux pane or a service. Only
logins are exempt. A unit's policy cannot be changed, so nodes start in a scope of their own.
"""

from __future__ import annotations

import functools
import re
import subprocess
from typing import NamedTuple

from ray_slots.system import log, store

_LIMITS = ("MemoryMax", "MemoryHigh", "MemorySwapMax", "AllowedCPUs")
_ANSWER_S = 10


class Unit(NamedTuple):
    name: str
    is_users: bool  # It belongs to the user's own systemd, not to the system's.
    control_group: str


def unit_of(control_groups: str) -> Unit | None:
    """From the text of /proc/PID/cgroup. systemd hears of such kills only with cgroup v2."""
    found = re.fullmatch(r"0::(.*/([^/]+\.(?:service|scope)))(?:/.*)?\n", control_groups)
    if not found:
        return None
    path, name = found.groups()
    return Unit(name, is_users=bool(re.search(r"/user@\d+\.service/", path)), control_group=path)


def _properties(unit: Unit) -> dict[str, str]:
    manager = "--user" if unit.is_users else "--system"
    names = ",".join(["OOMPolicy", "Slice", *_LIMITS])
    command = ["systemctl", manager, "show", f"--property={names}", "--", unit.name]
    with log.failure(f"ask systemd about {unit.name}", OSError, subprocess.SubprocessError):
        answer = subprocess.check_output(command, text=True, timeout=_ANSWER_S)
        return dict(line.split("=", 1) for line in answer.splitlines())
    return {}


def _stops(properties: dict[str, str]) -> bool:
    return properties.get("OOMPolicy") in ("stop", "kill")


@functools.cache
def way_out() -> list[str]:
    """What to put before a node's command. The new scope has this unit's slice and limits."""
    unit = unit_of(store.text("/proc/self/cgroup"))
    if not (unit and unit.is_users and _stops(properties := _properties(unit))):
        return []
    limits = [f"{name}={properties[name]}" for name in _LIMITS if properties.get(name)]
    cpu_max = store.text(f"/sys/fs/cgroup{unit.control_group}/cpu.max").split()
    if cpu_max and cpu_max[0].isdecimal():
        limits.append(f"CPUQuota={100 * int(cpu_max[0]) // int(cpu_max[1])}%")
    # Delegation turns the policy off. An older systemd refuses `OOMPolicy` for a scope.
    settings = [f"--property={setting}" for setting in ("Delegate=yes", *limits)]
    scope = ["--user", "--scope", "--quiet", "--collect", f"--slice={properties['Slice']}"]
    prefix = ["systemd-run", *scope, "--description=ray-slots", *settings, "--"]
    with log.failure(f"leave {unit.name}", OSError, subprocess.SubprocessError):
        subprocess.run([*prefix, "true"], check=True, capture_output=True, timeout=_ANSWER_S)
        return prefix
    return []


def unit_that_would_stop() -> str | None:
    """One that nodes cannot leave, as a system service cannot be left without root."""
    unit = unit_of(store.text("/proc/self/cgroup"))
    return unit.name if unit and _stops(_properties(unit)) and not way_out() else None
