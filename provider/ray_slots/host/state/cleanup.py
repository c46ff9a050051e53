"""What is done when a node's processes have gone, by whoever saw them go."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil

from ray_slots.host.state import job_logs, occupancy, presence, temp_folder
from ray_slots.host.state.ledger import Ledger
from ray_slots.model.nodes import Node, is_head
from ray_slots.model.spec import HostSettings
from ray_slots.protocol import control, paths, records
from ray_slots.protocol.paths import host_dir
from ray_slots.ray_compat import session
from ray_slots.system import log, store
from ray_slots.system.errors import HostError

_KEPT_FILES = 40
_KEPT_BYTES = 128 * 1024


def finish(
    settings: HostSettings,
    ledger: Ledger,
    node: Node,
    cause: str,
    failed: bool,
    is_clean: bool = False,
) -> None:
    ledger = ledger.of_node(node.id)
    occupancy.await_end(ledger.directory, node.id)
    clear_directory(ledger, node)
    # If the record cannot be changed now, the host program fixes it when it next looks.
    with log.failure(f"release {node.id}", OSError, HostError, records.Damaged), ledger.locked():
        ledger.release(node.id, cause, failed, is_clean)
    slots = os.path.join(host_dir(settings), "slots")
    if not settings.cache and not any(_has_worker(settings, name) for name in os.listdir(slots)):
        forget_setup(settings)


def _has_worker(settings: HostSettings, name: str) -> bool:
    with contextlib.suppress(records.Damaged):  # It may have one.
        return not is_head(name) and Ledger(settings, name).read().node is not None
    return True


def finished_setups(settings: HostSettings) -> tuple[str, ...]:
    directory = os.path.join(host_dir(settings), paths.SETUP_DIR)
    return tuple(sorted(os.listdir(directory))) if os.path.isdir(directory) else ()


def forget_setup(settings: HostSettings) -> None:
    for stamp in glob.glob(os.path.join(glob.escape(host_dir(settings)), paths.SETUP_DIR, "*")):
        store.remove(stamp)
    store.remove(os.path.join(host_dir(settings), paths.SYNCED))


def clear_directory(ledger: Ledger, node: Node) -> None:
    """Remove Ray's folder, but keep the ends of its logs for a post-mortem."""
    with log.failure(f"keep the logs of {node.id}", OSError):
        _keep_ray_logs(ledger, node)
        job_logs.keep(ledger, node)
    temp_folder.remove(ledger, node)
    occupancy.clear(ledger.directory, node.id)
    presence.clear(ledger.directory, control.scope_of(ledger.scope, node.id))


def _keep_ray_logs(ledger: Ledger, node: Node) -> None:
    logs = glob.glob(os.path.join(session.logs(node.directory), "*.*"))
    logs = sorted(filter(os.path.getsize, logs), key=os.path.getmtime)[-_KEPT_FILES:]
    kept = os.path.join(ledger.directory, paths.RAY_LOGS)
    if logs:
        shutil.rmtree(kept, ignore_errors=True)
    for path in logs:
        name = os.path.join(kept, os.path.basename(path))
        store.write_private(name, store.tail(path, _KEPT_BYTES))
