"""Ending a node's processes in an order that gives its work the grace period.

A raylet that gets SIGTERM kills its workers at once, and a worker kills what it has started.
So the work goes first, and Ray goes last.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Collection

from ray_slots.ray_compat import default_worker, ray_node
from ray_slots.system import envvars, procs
from ray_slots.system.procs import Process

_RAYS_GRACE_S = 0.3  # Its daemons can hang in their own shutdown when their peers have gone.
# Python's and joblib's. Each ignores SIGTERM, and stays for as long as its parent does.
_RESOURCE_TRACKERS = "multiprocessing.resource_tracker", "loky.backend.resource_tracker"


def end_node(
    find: Callable[[], set[Process]],
    grace_s: float,
    daemons: Collection[Process] = (),
    log_path: str = os.devnull,
) -> set[Process]:
    """Returns what survives SIGKILL. `daemons` are Ray's, whatever their command lines say."""
    paused: set[Process] = set()

    def find_work() -> set[Process]:
        return single_out_work(find().difference(daemons), paused)

    def find_ray() -> set[Process]:
        return {process for process in find() - paused - stuck if not procs.attends_a_fork(process)}

    if grace_s and find():
        stuck = procs.end(find_work, grace_s, log_path)
        procs.end(find_ray, min(grace_s, _RAYS_GRACE_S))
    return procs.end(find, 0)


def single_out_work(left: set[Process], paused: set[Process]) -> set[Process]:
    """The user's programs, and the workers in which the user's code handles SIGTERM.

    A worker that has started any of these is stopped, and added to `paused`. It must not run
    again: it would report a program's early end as the outcome of its task, which Ray would
    then not retry.
    """
    lines = {
        process: procs.command_line(process)
        for process in left
        if not procs.attends_a_fork(process)
    }
    rays = {process for process, line in lines.items() if ray_node.is_daemon(line)}
    agents = [process.pid for process, line in lines.items() if ray_node.is_agent(line)]
    workers = {process for process, line in lines.items() if _is_plain_worker(process, line)}
    trackers = {
        process for process in lines if any(name in lines[process] for name in _RESOURCE_TRACKERS)
    }
    work = lines.keys() - rays - workers - trackers
    if not (work and (workers or agents)):
        return work
    tree = procs.Tree()
    work -= tree.below(agents, None)
    for worker in workers - paused:
        started = work & tree.below([worker.pid], None)
        # A stage's holder and a job's runner have no task to report, and carry their output.
        if started and not any(
            procs.variable(process.pid, envvars.OWNED_PROCESS) for process in started
        ):
            procs.send(worker, signal.SIGSTOP)
            paused.add(worker)
    return work


def _is_plain_worker(process: Process, line: str) -> bool:
    if not ray_node.is_worker(line):
        return False
    directory = procs.variable(process.pid, envvars.NODE_DIR)
    return not (directory and os.path.exists(default_worker.handler_note(directory, process.pid)))
