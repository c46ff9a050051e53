"""Making the plan, and giving it to the head."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from ray_slots.config.generating import autoscaler_file
from ray_slots.config.reading import node_types
from ray_slots.config.reading.fleet import MOUNTS_KEY, WRITTEN_KEY
from ray_slots.errors import SlotsError
from ray_slots.fleet import sync
from ray_slots.fleet.fleet import Fleet
from ray_slots.launcher import credentials, tokens
from ray_slots.launcher.checks.suite import HeadsRay
from ray_slots.launcher.teardown import cancel_jobs, stored_plan
from ray_slots.model.hardware import Facts
from ray_slots.model.hops import Hops
from ray_slots.model.nodes import Node
from ray_slots.model.spec import HostSpec
from ray_slots.protocol import calls, paths, records
from ray_slots.protocol.codec import digest
from ray_slots.protocol.plan import Plan, read_view
from ray_slots.ray_compat import adaptations, ray_launcher
from ray_slots.system.users import caller


class PlanDelivery:
    def __init__(self, fleet: Fleet, config: dict[str, Any], restarts: bool, edition: str) -> None:
        """Unless Ray `restarts` on the head, the autoscaler that runs there gets the new plan."""
        self.previous = stored_plan(fleet)
        mounted = config["file_mounts"].pop(ray_launcher.TOKEN_PATH, None)
        needs_token = restarts and config.get("auth_mode") != "disabled"
        self._token = tokens.for_cluster(mounted) if needs_token else ""
        self._door_token = tokens.for_door(fleet.spec)
        self._fleet = fleet
        self._config = config
        self._restarts = restarts
        self._edition = edition
        self._head = fleet.connections[fleet.spec.head]
        self._written = config["provider"].get(WRITTEN_KEY, {})

    def facts(self) -> dict[str, Facts]:
        earlier = self.previous.facts if self.previous else {}
        found = {
            name: _completed(self._fleet.connections[name].facts, earlier.get(name))
            for name in self._fleet.spec.hosts
        }
        return {name: facts for name, facts in found.items() if facts}

    def types(self) -> dict[str, dict[str, Any]]:
        return node_types.derive(
            self._fleet.spec,
            self.facts(),
            self._written,
            self._config,
            {name: power.vm.gpu_model for name, power in self._fleet.power.items()},
        )

    def deliver(self, ray: HeadsRay) -> Plan:
        head, view = self._head, self._fleet.head_node()
        if not (view and head.facts):
            raise SlotsError("the head node has ended; `ray-slots events` shows why")
        hops_by_host, files = credentials.for_head(self._fleet, "private/keys")
        plan = self._plan(view.node, hops_by_host, ray)
        path = os.path.join(head.facts.cluster_dir, paths.PLAN_FILE)
        files[paths.AUTOSCALER_FILE] = autoscaler_file.render(plan, path)
        if self._restarts:
            files[paths.TOKEN_FILE] = self._token
            cancel_jobs(head, caller())
            # The old autoscaler must not start workers from the new plan.
            head.insist(calls.StopNodesRay(view.slot, view.node.id), 3600)
            reports = paths.STAGES_FILE, paths.STAGE_METRICS_FILE, paths.WAITING_FILE
            files.update(dict.fromkeys([*reports, paths.PINS_FILE], ""))
        files[paths.HTTP_TOKEN_FILE] = self._door_token
        head.insist(calls.Put({**files, paths.PLAN_FILE: records.dumps(plan).decode()}))
        return plan

    def _plan(self, head: Node, hops_by_host: dict[str, Hops], ray: HeadsRay) -> Plan:
        config, previous, written = self._config, self.previous, self._written
        kept = None if self._restarts else previous
        v1 = kept.v1 if kept else ray_launcher.chose_autoscaler_v1()
        retired, types = self._retired(), self.types()
        earlier_hops = previous.routes if previous else {}
        retired_hops = {h.name: earlier_hops[h.name] for h in retired if h.name in earlier_hops}
        rest = {key: value for key, value in config.items() if key not in ("provider", "auth")}
        mounts = config["provider"].get(MOUNTS_KEY, {}).values()
        reasons = adaptations.reasons_off(self._fleet.spec.speedups_off, ray.obstacles, v1)
        plan = Plan(
            self._fleet.spec,
            self.facts(),
            {**hops_by_host, **retired_hops},
            {**rest, "available_node_types": types},
            kept.epoch if kept else self._fleet.runtime.token(8),
            head.ip,
            head.ports["gcs"],
            ray.version,
            v1=v1,
            token_auth=kept.token_auth if kept else bool(self._token),
            mounts_version=sync.fingerprint(mounts, rest["rsync_exclude"], rest["rsync_filter"]),
            written_resources={name: entry.get("resources", {}) for name, entry in written.items()},
            written_limits={
                name: written.get(name, {}).get("max_workers", config["max_workers"])
                for name in types
            },
            retired=retired,
            speedups=tuple(name for name, reason in reasons.items() if not reason),
            edition=self._edition,
        )
        file = {key: value for key, value in plan.ray.items() if key != "no_restart"}
        return replace(plan, content=digest(plan.epoch, plan.fleet, file, plan.mounts_version))

    def _retired(self) -> tuple[HostSpec, ...]:
        """Hosts that the file has dropped, until the head has seen them clean."""
        if self.previous is None:
            return ()
        view = read_view(self._head.call(calls.Get(paths.VIEW_FILE)))
        gone = {*view.cleaned, *self._fleet.spec.hosts}
        earlier = (*self.previous.fleet.hosts.values(), *self.previous.retired)
        return tuple(host for host in earlier if host.name not in gone)


def _completed(facts: Facts | None, earlier: Facts | None) -> Facts | None:
    """A GPU that cannot be read just now keeps its slots, and so its nodes."""
    if not (facts and earlier):
        return facts or earlier
    known = {gpu.index: gpu for gpu in earlier.gpus}
    gpus = tuple(known.get(gpu.index, gpu) if gpu.failure else gpu for gpu in facts.gpus)
    return replace(facts, gpus=gpus)
