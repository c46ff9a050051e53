"""A notice as lock names, which any user can read and which go with the process that holds them.

Later releases read the same names. Anyone can make any name, so each is checked as it is read.

    who/POSTER/USER/CLUSTER
    tenant/POSTER/PARTY/UNTIL/SHARE/WANTED/SINCE
    use/POSTER/LOCK/USE/WIDTH/UP_AT/USED_AT/CLAIMED_MS
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Mapping

from ray_slots.model.sharing import LEAST_SHARE, MOST_SHARE, GpuNote, Notice, Use

LEASE_S = 15  # A notice whose head has stalled, or is cut off, is void after this long.
KINDS = ("who/", "tenant/", "use/")
_MOST_PARTIES = 64
_MOST_WIDTH = 256
MOST_NAMES = 20_000
_POSTER, _NUMBER = "([0-9a-f]{8})", "([0-9]{1,13})"
_WHO = re.compile(f"who/{_POSTER}/([^/]*)/([^/]*)")
_TENANT = re.compile(f"tenant/{_POSTER}/([0-9a-f]{{1,16}})/{_NUMBER}/{_NUMBER}/{_NUMBER}/{_NUMBER}")
_USES = "|".join(use.value for use in Use)
_USE = re.compile(f"use/{_POSTER}/([0-9a-f]{{16}})/({_USES})" + f"/{_NUMBER}" * 4)


def plain(name: str) -> str:
    """A user's or a cluster's name, fit for a terminal, a log and a lock's name."""
    return re.sub(r"[^A-Za-z0-9._@-]", "?", name[:24])


def write(notice: Notice, poster: str, locks: Mapping[str, str], now: float) -> set[str]:
    """`locks` has the name of each GPU's lock. `now` is on the host's monotonic clock."""
    numbers = int(now + LEASE_S), round(1000 * notice.share), notice.wanted, notice.waiting_since
    names = {
        f"who/{poster}/{plain(notice.user)}/{plain(notice.cluster)}",
        f"tenant/{poster}/{notice.party}/{'/'.join(map(str, numbers))}",
    }
    for note in (note for note in notice.gpus if note.gpu in locks):
        times = f"{note.up_at}/{note.used_at}/{note.claimed_ms}"
        names.add(f"use/{poster}/{locks[note.gpu]}/{note.use.value}/{note.width}/{times}")
    return names


def read(names: Iterable[str], gpus: Mapping[str, str], now: float) -> tuple[Notice, ...]:
    """Those that are about these GPUs, which are given by their locks' names."""
    whos: dict[str, tuple[str, str]] = {}
    tenants = []
    notes: dict[str, dict[str, GpuNote]] = collections.defaultdict(dict)  # By poster and GPU.
    for name in sorted(names):
        if found := _WHO.fullmatch(name):
            whos[found[1]] = plain(found[2]), plain(found[3])
        elif (found := _TENANT.fullmatch(name)) and now < int(found[3]) <= now + LEASE_S + 1:
            until, share, wanted, since = map(int, found.groups()[2:])
            tenants.append((found[2], until, share, wanted, since, found[1]))
        elif (found := _USE.fullmatch(name)) and (gpu := gpus.get(found[2])):
            width, *times = map(int, found.groups()[3:])
            notes[found[1]][gpu] = GpuNote(gpu, Use(found[3]), min(width, _MOST_WIDTH), *times)
    notices = {}
    for party, _, share, wanted, since, poster in sorted(tenants):  # A party's latest comes last.
        if poster in whos and poster in notes:
            weight = min(max(share / 1000, LEAST_SHARE), MOST_SHARE)
            said = tuple(notes[poster].values())
            notices[party] = Notice(party, weight, min(wanted, 99999), since, said, *whos[poster])
    return tuple(notices.values())[:_MOST_PARTIES]
