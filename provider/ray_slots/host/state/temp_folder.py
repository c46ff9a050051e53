"""Ray's temporary folder, with its logs and spilled objects, away from the node's own folder."""

from __future__ import annotations

import contextlib
import glob
import os
import shlex
import shutil

from ray_slots.host.state import disks
from ray_slots.host.state.ledger import Ledger
from ray_slots.model.nodes import Node
from ray_slots.ray_compat import session
from ray_slots.system import store
from ray_slots.system.errors import HostError

LINK = "t"  # In the node's own folder.
LEFT = ".left"  # Ends the name of a folder that only a container's user can remove.
_KEPT_BYTES = 1024 * 1024


def make(ledger: Ledger, node: Node, place: str) -> str:
    """Make the node's folder under `place`, and return the path that Ray should use for it."""
    link = os.path.join(node.directory, LINK)
    if problem := disks.lack(place):
        raise HostError(f"the disk of {place} {problem}; free some space, or set `temp_dir`")
    if not os.path.islink(link):  # Otherwise Ray has been started on this node before.
        try:
            _make(ledger, node, os.path.abspath(os.path.expanduser(place)), link)
        except OSError as error:
            raise HostError(
                f"Ray's temporary folder cannot be made in {place} ({error.strerror});"
                " set `temp_dir` to a folder that you can write"
            ) from None
    folder = os.readlink(link)
    is_short = len(os.fsencode(folder)) <= session.LONGEST_TEMP_PATH
    is_plain = shlex.quote(folder) == folder  # Ray pastes it into commands.
    return folder if is_short and is_plain else link


def _make(ledger: Ledger, node: Node, place: str, link: str) -> None:
    folder = os.path.join(place, f"ray-slots-{os.path.basename(node.directory)}")
    os.makedirs(place, exist_ok=True)
    store.remove(_note(ledger, node))
    os.symlink(folder, _note(ledger, node))  # First, so that no crash leaves the folder unknown.
    os.mkdir(folder, 0o700)
    store.share_like_parent(folder)
    store.keep_from_cleaners(folder)
    latest = os.path.join(node.directory, session.LATEST)  # Where we look for Ray's logs.
    store.remove(latest)
    os.symlink(os.path.join(LINK, session.LATEST), latest)
    os.symlink(folder, link)


def remove(ledger: Ledger, node: Node) -> None:
    """The node's own folder too."""
    with contextlib.suppress(OSError):  # Most nodes have none.
        _discard(os.readlink(_note(ledger, node)))
        os.unlink(_note(ledger, node))
    _discard(node.directory)


def _discard(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):  # Nothing is left of it.
        os.rename(folder, folder + LEFT)


def release_to_host(node: Node) -> None:
    """In a container, as a node ends: leave Ray's logs where the host can read and remove them."""
    link, latest = (os.path.join(node.directory, name) for name in (LINK, session.LATEST))
    if os.path.islink(link):
        for logs in glob.glob(session.every_runs_logs(node.directory)):
            _keep_ends(logs, os.path.join(node.directory, *logs.split("/")[-2:]))
        run = os.path.basename(os.path.realpath(latest))
        shutil.rmtree(os.readlink(link), ignore_errors=True)
        for made in (link, latest):
            store.remove(made)
        os.symlink(run, latest)
    for folder, _, names in os.walk(node.directory):
        for path in [folder, *(os.path.join(folder, name) for name in names)]:
            if os.lstat(path).st_uid == os.getuid() and not os.path.islink(path):
                os.chmod(path, store.OPEN_TO_ALL if path == folder else 0o666)


def _keep_ends(logs: str, target: str) -> None:
    for path in filter(os.path.isfile, glob.glob(os.path.join(glob.escape(logs), "*"))):
        kept = os.path.join(target, os.path.basename(path))
        store.write_private(kept, store.tail(path, _KEPT_BYTES))
        shutil.copystat(path, kept)


def _note(ledger: Ledger, node: Node) -> str:
    """Kept with the records: a reboot empties /tmp, but not the disk that has the folder."""
    return os.path.join(ledger.directory, f"temp-{os.path.basename(node.directory)}")
