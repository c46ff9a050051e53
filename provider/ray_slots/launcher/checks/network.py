"""Each worker must reach the head, and the head each worker and the Compute API."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import replace

from ray_slots.errors import Refused
from ray_slots.fleet import addresses
from ray_slots.fleet.connection import Connection
from ray_slots.fleet.fleet import Fleet
from ray_slots.launcher import credentials
from ray_slots.launcher.checks.findings import Finding, on_each, verdict
from ray_slots.launcher.checks.software import Environment
from ray_slots.model.hops import Hops
from ray_slots.protocol import calls, questions
from ray_slots.protocol.codec import encode
from ray_slots.retry import _retry
from ray_slots.transport import openssh
from ray_slots.transport.dial import from_inside
from ray_slots.transport.hops import handshake_turn


def check(fleet: Fleet, on_head: Environment | None) -> list[Finding]:
    """Without an environment on the head, only the way from the workers is tried."""
    others = {name: host for name, host in fleet.spec.hosts.items() if name != fleet.spec.head}
    workers = [name for name in fleet.reachable() if name in others and others[name].login]
    vms = [name for name, host in others.items() if host.vm]
    if not (workers or vms) or not fleet.connections[fleet.spec.head].up:
        return []
    findings = _to_head(fleet, workers) if workers else []
    if on_head is None:
        return findings
    found = from_head(fleet, workers, vms, on_head)
    for name, failure in found.ssh.items():
        text = f"{failure}. The head gets only the keys that the cluster file names"
        findings += verdict(name, "ssh from head", [text] if failure else [], "connected")
    for name, failure in found.google.items():
        text = f"the head, which starts and stops this VM, cannot read it: {failure}"
        findings += verdict(name, "google from head", [text] if failure else [], "readable")
    return findings


def _to_head(fleet: Fleet, workers: list[str]) -> list[Finding]:
    head = fleet.connections[fleet.spec.head]
    ip = addresses.node_ip(fleet, head.host.name)
    try:
        port = head.call(questions.Listen(ip))
    except Refused as error:
        return [Finding(head.host.name, "head", "failure", error.message)]

    def dial(connection: Connection) -> Iterator[Finding]:
        failure = connection.call(questions.Dial(ip, port))
        text = (
            f"it cannot connect to the head at {ip}:{port} ({failure}); open the `ports` range"
            " and 6379 between the hosts, or set the head's `node_ip`"
        )
        return verdict(connection.host.name, "head", [text] if failure else [], f"reaches {ip}")

    return on_each(fleet, "head", workers, dial)


def from_head(
    fleet: Fleet, workers: list[str], vms: list[str], environment: Environment
) -> questions.Reached:
    head, hosts = fleet.connections[fleet.spec.head], fleet.spec.hosts
    assert head.facts
    folder = f"private/trial-{fleet.runtime.token(4)}"
    hops_by_host, files = credentials.for_head(fleet, folder)
    contained = bool(fleet.spec.containers)
    tried = {name: hosts[name] for name in workers if not contained}
    trial = questions.Trial(
        tried, hops_by_host, {name: hosts[name].vm for name in vms}, fleet.spec.cloud
    )
    name, python = f"{folder}/request.json", environment.python()
    try:
        head.call(calls.Put({**files, name: json.dumps(encode(trial))}))
        reached = questions.Reached({}, {})
        if tried or vms:
            path = os.path.join(head.facts.cluster_dir, name)
            reached = head.call(questions.Reach(path, python), python.patience_s + 30)
        if contained:
            return replace(reached, ssh=_with_hosts_ssh(fleet, workers, hops_by_host, folder))
        return reached
    except Refused as error:
        failure = error.message
        return questions.Reached(dict.fromkeys(workers, failure), dict.fromkeys(vms, failure))
    finally:
        head.call(calls.Discard(folder))


def _with_hosts_ssh(
    fleet: Fleet, workers: list[str], hops_by_host: dict[str, Hops], folder: str
) -> dict[str, str | None]:
    """As a head in a container logs in."""
    head = fleet.connections[fleet.spec.head]

    def log_in(worker: Connection) -> None:
        name, login = f"{folder}/{worker.host.name}.trusted", worker.host.login
        head.call(calls.Put({name: openssh.trusted_text(hops_by_host[worker.host.name][-1])}))

        def attempt(hops: Hops) -> None:
            assert login and head.facts
            trusted = os.path.join(head.facts.cluster_dir, name)
            command = openssh.command(login, hops, True, trusted, elsewhere=True)
            wait_s = sum(hop.connect_s for hop in hops) + openssh.LOG_IN_S
            with handshake_turn(hops[0]):
                if said := head.call(questions.TryCommand(command, wait_s), wait_s + 30):
                    raise openssh.failure(said, hops)

        _retry(from_inside)(hops_by_host[worker.host.name], attempt)

    failures = fleet.each(workers, log_in)
    return {name: error.message if error else None for name, error in failures.items()}
