"""A program for the head, which ends its own cluster."""

from __future__ import annotations

import os
import sys

from ray_slots.errors import SlotsError
from ray_slots.fleet.connection import Access
from ray_slots.fleet.fleet import Fleet
from ray_slots.launcher.teardown import Teardown
from ray_slots.protocol import plan as plans
from ray_slots.system import envvars


def main() -> None:
    plan = plans.read(os.environ[envvars.PLAN])
    fleet = Fleet(Access(from_head=True))
    fleet.configure(plan.fleet, plan.facts, plan.routes, plan.retired)
    try:
        Teardown(fleet).everything()  # Its last step ends this process with the rest of the head.
    except SlotsError as error:
        sys.exit(error.message)
