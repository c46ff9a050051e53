"""A node's outermost process. It starts the supervisor, and cleans up if that is killed.

Each of the two is a subreaper and holds the locks, so either can die without anything escaping.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import sys

from ray_slots.host.node import exit_reason
from ray_slots.host.node.keyring import Keyring
from ray_slots.host.node.supervisor import Supervisor
from ray_slots.host.state import cleanup, grace
from ray_slots.host.state.ledger import Ledger
from ray_slots.protocol.codec import decode
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.protocol.paths import host_dir
from ray_slots.system import log, procs, programs


def main() -> None:
    handed = json.load(sys.stdin)
    spec = decode(NodeSpec, handed["spec"])
    if os.fork():
        os._exit(0)  # The host program may go at any time, and leaves no zombie.
    null = os.open(os.devnull, os.O_RDWR)
    log.begin(host_dir(spec.settings), f"supervisor of {spec.launch.slot.name}")
    for stream in (0, 1, 2):
        os.dup2(null, stream)
    sys.excepthook = lambda *error: log.crash("supervision", error)
    for descriptor in (handed["listener"], *handed["ports"]):
        os.set_inheritable(descriptor, False)
    os.chdir(home if os.path.isdir(home := os.path.expanduser("~")) else "/")
    keyring = Keyring()
    if not spec.warm:
        keyring.fill(handed["gpus"])
    procs.become_subreaper()
    slot = f"{spec.settings.cluster}/{spec.launch.slot.name}"
    programs.set_name(f"guard {slot}")
    supervisor = os.fork()
    if not supervisor:
        programs.set_name(f"supervisor {slot}")
        procs.become_subreaper()
        listener = socket.socket(fileno=handed["listener"])
        Supervisor(spec, listener, keyring).run()
        os._exit(0)
    keyring.close_copies()
    _guard(spec, supervisor)


def _guard(spec: NodeSpec, supervisor: int) -> None:
    if identity := procs.identify(supervisor):
        signal.signal(signal.SIGTERM, lambda *_: procs.send(identity, signal.SIGTERM))
    while (result := os.wait())[0] != supervisor:
        continue
    if result[1]:
        cause = f"its supervisor {exit_reason.of_status(os.waitstatus_to_exitcode(result[1]))}"
        log.note(f"ending {spec.node.id}: {cause}")
        grace_s = spec.settings.timing.grace_s
        while grace.end_node(lambda: procs.Tree().of_node(os.getpid(), spec.scope), grace_s):
            grace_s = 0
        ledger = Ledger(spec.settings, spec.launch.slot.name)
        cleanup.finish(spec.settings, ledger, spec.node, cause, failed=False)
    procs.reap_all()
    os._exit(0)
