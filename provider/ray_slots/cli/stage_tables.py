"""The pipelines, the stages and their instances, as `status` shows them."""

from __future__ import annotations

from typing import Any

from rich.console import RenderableType

from ray_slots.cli import output

_MEASURED_TIMES = {"start_s": "START", "wake_s": "WAKE", "service_s": "REQUEST"}


def tables(report: dict[str, Any]) -> list[RenderableType]:
    return [
        *_pipelines_table(report["pipelines"]),
        *_stages_table(report["stages"]),
        *_instances_table(report["instances"]),
    ]


def _pipelines_table(pipelines: dict[str, list[dict[str, Any]]]) -> list[RenderableType]:
    rows = [
        [
            name,
            step["stage"],
            f"{step['service_s']:g} s" if step["service_s"] else "",
            str(step["queue"]),
            str(step["instances"]),
            "the bottleneck" if step["is_bottleneck"] else "",
        ]
        for name, steps in pipelines.items()
        for step in steps
    ]
    headings = ["PIPELINE", "STEP", "TIME", "QUEUE", "INSTANCES", "DETAIL"]
    return ["", output.table(headings, rows)] if rows else []


def _stages_table(listed: list[dict[str, Any]]) -> list[RenderableType]:
    """Those that have been measured."""
    rows = [
        [
            stage["name"],
            *(f"{stage[key]:g} s" if stage[key] else "" for key in _MEASURED_TIMES),
            str(stage["concurrency"] or ""),
            ", ".join(stage["asleep_on"]),
        ]
        for stage in listed
        if stage["start_s"]
    ]
    headings = ["STAGE", *_MEASURED_TIMES.values(), "AT ONCE", "ASLEEP ON"]
    return ["", output.table(headings, rows)] if rows else []


def _instances_table(instances: list[dict[str, Any]]) -> list[RenderableType]:
    rows = [
        [
            instance["slot"],
            instance["type"],
            instance["address"],
            *output.vitals(instance),
            _instance_detail(instance),
        ]
        for instance in instances
    ]
    headings = ["INSTANCE ON", "TYPE", "ADDRESS", *output.VITALS, "DETAIL"]
    return ["", output.table(headings, rows)] if rows else []


def _instance_detail(instance: dict[str, Any]) -> str:
    remarks = {instance["state"]: not instance["ready"], "made by hand": instance["by_hand"]}
    remarks[output.how_started(instance)] = instance["ready"]
    return ", ".join(text for text, applies in remarks.items() if applies)
