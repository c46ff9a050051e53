"""`status`."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from typing import Any, TypeVar

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from ray_slots.cli import jobs, output, stage_tables, waiting
from ray_slots.cli.hosts import connected
from ray_slots.cli.inspect import gpu_list
from ray_slots.config.reading import file
from ray_slots.errors import SlotsError
from ray_slots.fleet.fleet import Fleet
from ray_slots.launcher.checks.suite import autoscaler_notice
from ray_slots.model.hardware import Gpu
from ray_slots.model.jobs import Job
from ray_slots.model.nodes import Slot, SlotStatus, slot_name_for
from ray_slots.model.preloads import Phase, PreloadKind, PreloadStatus
from ray_slots.policy import eviction, health, placement
from ray_slots.policy.power import reason_to_stay_on
from ray_slots.protocol import calls, paths, stages
from ray_slots.protocol.codec import encode
from ray_slots.protocol.messages import Request
from ray_slots.protocol.starts import Start
from ray_slots.system import ports
from ray_slots.system.runtime import REAL

R = TypeVar("R")
_REFRESH_S = 1.0


class _View:
    def __init__(self, fleet: Fleet) -> None:
        self._waiting: list[dict[str, Any]] = []
        self._removed_slots: list[str] = []
        self._remarks: dict[str, str] = {}  # By node.
        self._fleet = fleet
        self._running: list[Job] = []
        self._readings: dict[str, tuple[Gpu, ...]] = {}
        self._stages = stages.StagesView()
        self._preloads: dict[str, tuple[PreloadStatus, ...]] = {}
        self._starts: dict[str, tuple[Start, ...]] = {}  # By node.

    def read_hosts(self) -> None:
        self._readings, self._preloads = self._ask(calls.Readings()), self._ask(calls.Preloads())
        by_host = self._ask(calls.Starts()).values()
        self._starts = {node.node_id: node.starts for nodes in by_host for node in nodes}
        self._stages = stages.read(self._from_head(paths.STAGES_FILE))
        self._waiting = waiting.read(self._from_head(paths.WAITING_FILE))
        self._remarks = json.loads(self._from_head(paths.REMARKS_FILE) or "{}")
        self._running = [job for job in jobs.of_head(self._fleet, with_ended=False) if job.place]
        self._removed_slots = self._from_head(paths.REMOVED_SLOTS_FILE).split()

    def _from_head(self, name: str) -> str:
        if (head := self._fleet.head_node()) and head.node.ray_up:
            with contextlib.suppress(SlotsError):  # The host is shown as unreachable.
                return self._fleet.connections[head.host].call(calls.Get(name))
        return ""

    def _ask(self, request: Request[R]) -> dict[str, R]:
        found = self._fleet.each(
            self._fleet.reachable(), lambda connection: connection.call(request)
        )
        return {
            name: answer for name, answer in found.items() if not isinstance(answer, SlotsError)
        }

    def _slot(self, slot: Slot, status: SlotStatus) -> dict[str, Any]:
        gpus = [health.find_gpu(self._readings.get(slot.host, ()), ref) for ref in slot.gpus]

        def total(field: str) -> int | None:
            parts = [getattr(gpu, field, None) for gpu in gpus]
            return None if None in parts or not parts else sum(parts)  # type: ignore[arg-type]

        utilisation = total("utilisation")
        blocked = [f"not for {name}: {why}" for name, why in status.blocked_types.items()]
        node = status.node or status.warm
        step = f"waiting for {node.waiting_for}" if node and node.waiting_for else ""
        behind = placement.refusal(status, "") if status.behind else ""
        remark = self._remarks.get(status.node.id, "") if status.node else ""
        return {
            "name": slot.name,
            "host": slot.host,
            "gpus": gpu_list(slot.gpus),
            "types": slot.types,
            "state": status.state.value,
            "node_id": status.node and status.node.id,
            "node_type": status.node and status.node.type,
            "reason": "; ".join(filter(None, [status.reason, remark, behind, step, *blocked])),
            "jobs": [
                {"id": job.id, "name": job.name, "gpus": gpu_list(job.place.gpus)}
                for job in self._running
                if job.place and status.node and job.place.node_id == status.node.id
            ],
            "handed_on": gpu_list(status.node.handed_on if status.node else ()),
            "failed_starts": status.failures,
            "warm": bool(status.warm and status.warm.parked),
            "utilisation": utilisation and utilisation // len(gpus),
            "memory_used": total("memory_used"),
            "memory_total": total("memory_total"),
            "starts": [
                {
                    "program": start.program,
                    "forked": not start.why_fresh,
                    "why_fresh": start.why_fresh,
                }
                for start in self._starts.get(status.node.id if status.node else "", ())
            ],
        }

    def _host(self, name: str) -> dict[str, Any]:
        connection, cache = self._fleet.connections[name], self._fleet.cache
        state, reason = cache.unseen(name) or (None, "")
        if not state and connection.vm:
            stays = reason_to_stay_on(cache.snapshot(name), connection.vm.is_ours)
            reason = f"its VM will be left on: {stays}" if stays else ""
        return {"name": name, "state": state.value if state else "up", "reason": reason}

    def report(self) -> dict[str, Any]:
        fleet = self._fleet
        pairs = fleet.cache.slots_in_use()
        faults = {status.name: status.fault for _, status in pairs if status.fault}
        joined = {slot.name for slot, _ in pairs if slot.is_joined}
        spared = eviction.mass_faults(faults, len(pairs), joined)
        notices = [eviction.mass_fault_notice(len(spared), len(pairs))] if spared else []
        notices += [
            f"{name} has left the file, and its node ends when its work has. To end it sooner, put"
            " the slot back, and use `ray-slots drain`"
            for name in self._removed_slots
        ]
        head = None
        if (view := fleet.head_node()) and view.node.waiting_for:
            notices.append(f"The head is waiting for {view.node.waiting_for}")
        if (view := fleet.head_node()) and view.node.ray_up:
            notices += filter(None, [autoscaler_notice(view.node)])
            if view.node.notice:
                notices.append(f"The head has failed since `ray up`, at {view.node.notice}")
            head_ports = view.node.ports
            head = {
                "host": view.host,
                "node_id": view.node.id,
                "address": ports.join_address(view.node.ip, head_ports["gcs"]),
                "dashboard_port": head_ports["dashboard"],
                "metrics_port": head_ports["autoscaler_metrics"],
            }
        return {
            "cluster": fleet.spec.cluster,
            "head": head,
            "hosts": [self._host(name) for name in fleet.spec.hosts],
            "slots": [self._slot(*pair) for pair in pairs],
            "holders": waiting.holders(fleet),
            "waiting": self._waiting,
            "queue": waiting.queue(fleet),
            "preloads": [
                _preload(host, slot_entry)
                for host, every in self._preloads.items()
                for slot_entry in every
            ],
            "instances": [_instance(instance) for instance in self._stages.instances],
            "stages": [encode(stage) for stage in self._stages.stages],
            "pipelines": encode(self._stages.pipelines),
            "notices": [*notices, *self._stages.notices],
        }


def _instance(listed: stages.ListedInstance) -> dict[str, Any]:
    shown = {key: getattr(listed, key) for key in ("type", "address", "slot", "version")}
    shown.update(age_s=listed.age_s, requests=listed.requests, state=listed.step)
    shown.update(forked=not listed.why_fresh, why_fresh=listed.why_fresh)
    return {**shown, "ready": listed.is_ready, "by_hand": listed.by_hand}


def _slot_title(slot: dict[str, Any]) -> str:
    """With its GPUs, where its name does not say them."""
    gpus = ",".join(map(str, slot["gpus"]))
    is_unsaid = gpus and slot["name"] != slot_name_for(slot["host"], tuple(gpus.split(",")))
    return f"{slot['name']} ({gpus})" if is_unsaid else str(slot["name"])


def _slot_detail(slot: dict[str, Any]) -> str:
    work = [start for start in slot["starts"] if start["program"] != "agent"]
    last = f", its last {work[-1]['program']} {output.how_started(work[-1])}" if work else ""
    node = slot["node_id"] and slot["node_id"] + last
    running = [_job_title(job, len(slot["gpus"]) > 1) for job in slot["jobs"]]
    said = "; ".join(filter(None, [*running, slot["reason"]]))
    return str(said or node or ("warm" if slot["warm"] else ""))


def _job_title(job: dict[str, Any], with_gpus: bool) -> str:
    name = f" ({job['name']})" if job["name"] else ""
    gpus = f" on GPU {','.join(map(str, job['gpus']))}" if with_gpus and job["gpus"] else ""
    return f"job {job['id']}{name}{gpus}"


def _preload(host: str, status: PreloadStatus) -> dict[str, Any]:
    return {
        "host": host,
        "kind": status.kind.value,
        "type": status.name if status.modules else None,
        "modules": status.modules,
        "state": status.phase.value,
        "reason": status.reason,
        "memory": 0 if status.phase is Phase.DROPPED else status.size,
        "started_fresh": status.started_fresh,
    }


def _preloads_table(preloads: list[dict[str, Any]]) -> list[RenderableType]:
    rows = [
        [
            preload["host"],
            preload["type"]
            or ("Ray's agents" if preload["kind"] == PreloadKind.AGENTS.value else "Ray alone"),
            preload["state"],
            f"{output.gibibytes(preload['memory'])} GiB",
            preload["reason"]
            or (
                preload["started_fresh"] and f"the last start was fresh: {preload['started_fresh']}"
            )
            or ", ".join(preload["modules"]),
        ]
        for preload in preloads
    ]
    return ["", output.table(["HOST", "PRELOAD", "STATE", "SIZE", "DETAIL"], rows)] if rows else []


def _shown(slots: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each GPU once: with its node, or else in its narrowest slot."""
    names, covered = set(), set[tuple[str, object]]()
    for slot in sorted(slots, key=lambda row: (not row["node_id"], len(row["gpus"]))):
        gpus = {(slot["host"], gpu) for gpu in slot["gpus"]}
        if slot["node_id"] or slot["failed_starts"] or not gpus or gpus - covered:
            names.add(slot["name"])
            covered |= gpus
    return [row for row in slots if row["name"] in names]


def _slots_table(report: dict[str, Any], every: bool) -> RenderableType:
    holders = {(holding["host"], holding["gpu"]): holding for holding in report["holders"]}
    is_shared = report["queue"] or not all(holding["ours"] for holding in holders.values())

    def holder(slot: dict[str, Any]) -> list[str]:
        found = next(filter(None, (holders.get((slot["host"], e)) for e in slot["gpus"])), None)
        since = output.moment(found["since"]) if found and found["since"] else "-"
        return [f"{found['user']}/{found['cluster']}" if found else "-", since]

    rows = [
        [
            _slot_title(slot),
            slot["node_type"] or ",".join(slot["types"]),
            slot["state"],
            "-" if slot["utilisation"] is None else f"{slot['utilisation']}%",
            "-"
            if slot["memory_total"] is None
            else "/".join(output.gibibytes(slot[k]) for k in ("memory_used", "memory_total"))
            + " GiB",
            *(holder(slot) if is_shared else ()),
            _slot_detail(slot),
        ]
        for slot in (report["slots"] if every else _shown(report["slots"]))
    ]
    holding = ["HOLDER", "SINCE"] if is_shared else []
    return output.table(["SLOT", "TYPE", "STATE", "GPU", "MEMORY", *holding, "DETAIL"], rows)


def _render(report: dict[str, Any], every: bool) -> list[RenderableType]:
    head = report["head"]
    title = f"Cluster {report['cluster']}: " + (
        f"head on {head['host']} at {head['address']}, dashboard on port {head['dashboard_port']}"
        if head
        else "no head is running"
    )
    notes = [
        f"Host {h['name']} is {h['state']}: {h['reason']}" for h in report["hosts"] if h["reason"]
    ]
    notes += waiting.lines(report)
    for stage in report["stages"]:
        if stage["waiting_s"] is not None:
            waited = f"has waited {stage['waiting_s']} s for a slot"
            notes.append(f"The stage {stage['name']} {waited}: {stage['why_waiting']}")
        if stage["last_error"]:
            last = f"{stage['crashes']} failures, the last {stage['last_error']}"
            notes += f"The stage {stage['name']} has had {last}".splitlines()
    table = _slots_table(report, every)
    more = [*stage_tables.tables(report), *_preloads_table(report["preloads"])]
    return [title, table, *more, *map(output.printable, [*notes, *report["notices"]])]


def show(path: str, as_json: bool, watch: bool, every: bool) -> None:
    with connected(file.load(path).fleet) as fleet:
        view = _View(fleet)
        view.read_hosts()
        if watch:
            with contextlib.suppress(KeyboardInterrupt):  # How watching ends.
                _watch(view, as_json, every)
        elif as_json:
            output.show_json(view.report())
        else:
            output.show(*_render(view.report(), every))


def _ageless(report: dict[str, Any]) -> dict[str, Any]:
    return {**report, "instances": [{**instance, "age_s": 0} for instance in report["instances"]]}


def _watch(view: _View, as_json: bool, every: bool) -> None:
    def keep_reading() -> None:
        with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
            while True:
                time.sleep(2 * _REFRESH_S)
                view.read_hosts()

    REAL.spawn("reading the hosts", keep_reading)
    live = Live(auto_refresh=False) if sys.stdout.isatty() and not as_json else None
    shown = None
    with live or contextlib.nullcontext():
        while True:
            report = view.report()
            if live:
                parts = [Text(p) if isinstance(p, str) else p for p in _render(report, every)]
                live.update(Group(*parts), refresh=True)
            elif _ageless(report) == shown:
                pass  # Nothing has changed but the time.
            elif as_json:
                output.show_json(report, indent=None)
            else:
                output.show(*_render(report, every), "")
            shown = _ageless(report)
            time.sleep(_REFRESH_S / 2)
