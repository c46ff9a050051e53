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
        return [vars(decode(Wait, wait)) for wait in json.loads(text)]
    except (ValueError, TypeError):  # It has yet to be written, or is damaged.
        return []


def holders(fleet: Fleet) -> list[dict[str, Any]]:
    return [
        {
            "host": host,
            "gpu": gpu_list((holding.gpu,))[0],
            "user": holding.user,
            "cluster": holding.cluster,
            "since": holding.since or None,
            "ours": holding.is_ours,
        }
        for host in fleet.reachable()
        for holding in fleet.cache.snapshot(host).holdings
    ]


def queue(fleet: Fleet) -> list[dict[str, Any]]:
    """The clusters that wait on a host which they share, the longest first."""
    found: dict[str, dict[str, Any]] = {}
    for host, snapshot in fleet.cache.shared_hosts().items():
        for notice in (notice for notice in snapshot.notices if notice.wanted):
            entry = {"user": notice.user, "cluster": notice.cluster, "share": notice.share}
            entry.update(gpus=notice.wanted, since=notice.waiting_since, next_for=[])
            claimed = (f"{host}/{note.gpu}" for note in notice.gpus if note.claimed_ms)
            found.setdefault(notice.party, entry)["next_for"] += claimed
    return sorted(found.values(), key=lambda entry: entry["since"])


def lines(report: dict[str, Any]) -> list[str]:
    said = [
        f"Waiting: {Wait(**wait).what} since {output.moment(wait['since'])}: {wait['why']}"
        for wait in report["waiting"]
    ]
    for entry in report["queue"]:
        gpus = f"{entry['gpus']} GPU{'' if entry['gpus'] == 1 else 's'}"
        wait = f"waits for {gpus} since {output.moment(entry['since'])}"
        turn = f", and is next for {', '.join(entry['next_for'])}" if entry["next_for"] else ""
        said.append(f"Queue: {who(entry['cluster'], entry['user'])} {wait}{turn}")
    return said
