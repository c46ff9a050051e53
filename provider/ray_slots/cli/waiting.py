"""For `status`: who holds each GPU, and who waits, in this cluster and in the others."""

from __future__ import annotations

import json
from typing import Any

from ray_slots.cli import output
from ray_slots.cli.inspect import gpu_list
from ray_slots.fleet.fleet import Fleet
from ray_slots.model.demand import Wait
from ray_slots.model.sharing import who
from ray_slots.protocol.codec import decode


def read(text: str) -> list[dict[str, Any]]:
    try:
        return [vars(decode(Wait, each)) for each in json.loads(text)]
    except (ValueError, TypeError):  # It has yet to be written, or is damaged.
        return []


def holders(fleet: Fleet) -> list[dict[str, Any]]:
    return [
        {
            "host": host,
            "gpu": gpu_list((each.gpu,))[0],
            "user": each.user,
            "cluster": each.cluster,
            "since": each.since or None,
            "ours": each.is_ours,
        }
        for host in fleet.reachable()
        for each in fleet.cache.snapshot(host).holdings
    ]


def queue(fleet: Fleet) -> list[dict[str, Any]]:
    """The clusters that wait on a host which they share, the longest first."""
    found: dict[str, dict[str, Any]] = {}
    for host, snapshot in fleet.cache.shared_hosts().items():
        for each in (each for each in snapshot.notices if each.wanted):
            entry = {"user": each.user, "cluster": each.cluster, "share": each.share}
            entry.update(gpus=each.wanted, since=each.waiting_since, next_for=[])
            claimed = (f"{host}/{note.gpu}" for note in each.gpus if note.claimed_ms)
            found.setdefault(each.party, entry)["next_for"] += claimed
    return sorted(found.values(), key=lambda each: each["since"])


def lines(report: dict[str, Any]) -> list[str]:
    said = [
        f"Waiting: {Wait(**each).what} since {output.moment(each['since'])}: {each['why']}"
        for each in report["waiting"]
    ]
    for each in report["queue"]:
        gpus = f"{each['gpus']} GPU{'' if each['gpus'] == 1 else 's'}"
        wait = f"waits for {gpus} since {output.moment(each['since'])}"
        turn = f", and is next for {', '.join(each['next_for'])}" if each["next_for"] else ""
        said.append(f"Queue: {who(each['cluster'], each['user'])} {wait}{turn}")
    return said
