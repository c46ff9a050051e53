"""Giving Ray's connections to a silent host a deadline, so that its tasks are run elsewhere.

The gRPC in recent Rays ends a call when a ping has had no answer for one minute, unless its
keepalive timeout is infinite. So `variables.patience` makes it infinite. But gRPC gives that
timeout to TCP too, which would then never give up on a host that does not come back.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterable

from ray_slots.model.spec import Timing
from ray_slots.protocol import node_shell
from ray_slots.ray_compat import variables
from ray_slots.system import envvars, log, ports, procs

_TIMEOUT = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT


def watch(scope: str, timing: Timing) -> None:
    """In a supervisor: for its node's processes, and for drivers that no node has started."""
    while True:
        time.sleep(variables.node_is_given_up_s(timing) / 4)
        if unanswered := ports.unanswered():
            tree = procs.Tree()
            processes = [
                process
                for process in set(tree.all) - tree.marked(envvars.FORKED, scope, scope)
                if procs.variable(process.pid, envvars.SCOPE) in (None, scope)
            ]
            _set_deadlines(processes, unanswered, timing)


def check_descendants(node_directory: str) -> None:
    """In a fork's adopter. Under Yama, as on Ubuntu, only an ancestor can reach into a process."""
    if (unanswered := ports.unanswered()) and (spec := node_shell.spec_in(node_directory)):
        descendants = procs.Tree().below([os.getpid()], spec.scope)
        _set_deadlines(descendants, unanswered, spec.settings.timing)


def _set_deadlines(
    processes: Iterable[procs.Process], inodes: Iterable[int], timing: Timing
) -> None:
    # Any sooner, a caller would ask the silent node why its task has failed, and wait once more.
    limit_s = variables.node_is_given_up_s(timing)
    unanswered = {f"socket:[{inode}]" for inode in inodes}
    for process in processes:
        for number, name in procs.open_files(process).items():
            if name in unanswered:
                with log.failure("give a connection to a silent host a deadline", OSError):
                    _set_deadline(process, number, limit_s)


def _set_deadline(process: procs.Process, number: int, limit_s: int) -> None:
    with socket.socket(fileno=procs.copy_of_descriptor(process, number)) as connection:
        if connection.getsockopt(*_TIMEOUT) == variables.NEVER_MS:
            connection.setsockopt(*_TIMEOUT, 1000 * limit_s)
