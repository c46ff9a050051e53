"""Whether systemd ends a user's processes, and so their nodes, when they log out."""

from __future__ import annotations

import glob
import os
import re

from ray_slots.system import store

_FOLDERS = ("usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd")  # Last wins.


def kills_at_logout(user: str, root: str = "/") -> bool:
    """By the rules of logind.conf(5)."""
    kills = False
    users: dict[str, list[str]] = {}
    for path in _files(root):
        for key, value in re.findall(r"(?m)^\s*(Kill\w+)[ \t]*=(.*)", store.text(path)):
            if key == "KillUserProcesses":
                kills = value.strip().lower() in ("1", "yes", "y", "true", "t", "on")
            else:  # Lists add up, and an empty one starts afresh.
                users[key] = [*users.get(key, ()), *value.split()] if value.strip() else []
    if user in users.get("KillExcludeUsers", ["root"]):
        return False
    return user in users["KillOnlyUsers"] if users.get("KillOnlyUsers") else kills


def _files(root: str) -> list[str]:
    def found(pattern: str) -> list[str]:
        return [
            path for folder in _FOLDERS for path in glob.glob(os.path.join(root, folder, pattern))
        ]

    drop_ins = {os.path.basename(path): path for path in found("logind.conf.d/*.conf")}
    return [*found("logind.conf")[-1:], *(drop_ins[name] for name in sorted(drop_ins))]
