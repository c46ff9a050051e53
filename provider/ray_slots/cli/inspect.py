"""`check` and `doctor`."""

from __future__ import annotations

import itertools
import sys
from typing import Any

from ray_slots.cli import output
from ray_slots.config.reading import cluster, file, slots
from ray_slots.config.reading.fleet import uncounted
from ray_slots.errors import ConfigError

_FROM_HOST = "(host)"


def check(path: str, as_json: bool) -> None:
    try:
        loaded = file.load(path)
    except ConfigError as error:
        if not as_json:
            raise
        output.show_json({"valid": False, "mistakes": error.mistakes})
        sys.exit(error.exit_code)
    fleet, rows = loaded.fleet, []
    counted = True
    for name, found in slots.fleet_slots(fleet, {}).items():
        remaining = iter(found)
        for group in fleet.hosts[name].groups:
            for slot in itertools.islice(remaining, group.listed_slots):
                rank = slot.rank if counted or group.rank is not None else None
                rows.append(_row(slot.name, name, gpu_list(slot.gpus), rank, group))
            if group.gpus is None:
                rows.append(_row(f"{name}/*", name, "all", None, group))
                counted = False
    types: dict[str, Any] = {
        name: {**entry, "max_workers": None} if uncounted(fleet, name) else entry
        for name, entry in loaded.config["available_node_types"].items()
    }
    warnings = cluster.missing_files(loaded.config["provider"], fleet)
    if as_json:
        result = {"cluster": fleet.cluster, "slots": rows, "node_types": types}
        return output.show_json({"valid": True, "mistakes": [], "warnings": warnings, **result})
    slot_lines = [
        [
            row["name"],
            ",".join(row["types"]),
            _FROM_HOST if row["rank"] is None else row["rank"],
            row["cpus"] or _FROM_HOST,
            f"{output.gibibytes(row['memory'])} GiB" if row["memory"] else _FROM_HOST,
        ]
        for row in rows
    ]
    type_lines = [
        [
            name,
            entry["min_workers"],
            _FROM_HOST if entry["max_workers"] is None else entry["max_workers"],
            _resources(entry["resources"], [r for r in rows if name in r["types"]]),
        ]
        for name, entry in types.items()
    ]
    output.show(
        output.table(["SLOT", "TYPES", "RANK", "CPUS", "MEMORY"], slot_lines),
        "",
        output.table(["NODE TYPE", "MIN", "MAX", "RESOURCES"], type_lines),
        f"\n{path} is valid. The head runs on {fleet.head}. Only a host can tell what is marked"
        f" {_FROM_HOST}.",
        *(f"Warning: {warning}" for warning in warnings),
    )


def gpu_list(refs: tuple[str, ...]) -> list[int | str]:
    return [int(ref) if ref.isdigit() else ref for ref in refs]


def _row(name: str, host: str, gpus: Any, rank: int | None, group: Any) -> dict[str, Any]:
    shares = {"cpus": group.cpus or None, "memory": group.memory or None}
    return {"name": name, "host": host, "gpus": gpus, "types": group.types, "rank": rank, **shares}


def _resources(resources: dict[str, Any], rows: list[dict[str, Any]]) -> str:
    shown = dict(resources)
    for resource, key in (("CPU", "cpus"), ("memory", "memory")):
        if not all(row[key] for row in rows):
            shown[resource] = _FROM_HOST
    return ", ".join(f"{name}: {amount}" for name, amount in shown.items())


def doctor(path: str, as_json: bool) -> None:
    from ray_slots.cli.hosts import connected  # `check` has no use for what contacts hosts.
    from ray_slots.launcher.checks.findings import HERE, Finding
    from ray_slots.launcher.checks.suite import Checks

    loaded = file.load(path)
    missing = cluster.missing_files(loaded.config["provider"], loaded.fleet)
    findings = [Finding(HERE, "files", "failure", text) for text in missing]
    with connected(loaded.fleet) as fleet:
        checks = Checks(fleet, loaded.config)
        findings += [*checks.credentials(), *checks.autoscaler()]
        with output.progress("Checking GPUs, memory, ports and folders"):
            findings += checks.hardware(strict=True)
        with output.progress("Checking containers"):
            findings += checks.images()
        with output.progress("Checking Python and Ray"):
            findings += [*checks.software(), *checks.speedups()]
        with output.progress("Checking the way between the head and the workers"):
            findings += checks.network()
    findings.sort(key=lambda finding: finding.host)
    failures = sum(finding.level == "failure" for finding in findings)
    if as_json:
        output.show_json({"cluster": loaded.fleet.cluster, "ok": not failures, "checks": findings})
    else:
        rows = [[f.host, f.check, f.level, f.text] for f in findings]
        verdict = f"Failures: {failures}." if failures else f"Ready for: ray up {path}"
        output.show(output.table(["HOST", "CHECK", "RESULT", "DETAIL"], rows), f"\n{verdict}")
    sys.exit(bool(failures))
