"""Which of a host's preloads stay in memory, and when one that has ended is loaded again."""

from __future__ import annotations

from collections.abc import Iterable

from ray_slots.model.preloads import Phase, PreloadKind, PreloadStatus

_LONGEST_PAUSE_S = 3600.0
_CLAIMS = Phase.READY, Phase.LOADING, Phase.DROPPED  # Among those that were never used.


def kept(preloads: Iterable[PreloadStatus], allowance: int) -> set[str]:
    """The names of those that fit, taking the most recently used first."""
    wanting = (preload for preload in preloads if preload.phase in _CLAIMS)
    names = set()
    for preload in sorted(wanting, key=lambda p: (-p.used_at, _CLAIMS.index(p.phase), p.name)):
        if preload.kind is not PreloadKind.MODULES:  # It saves each node more than its own size.
            names.add(preload.name)
        elif preload.size <= allowance:
            allowance -= preload.size
            names.add(preload.name)
    return names


def pause_s(endings: int) -> float:
    """After that many in a row. A module that downloads may well pass on its second try."""
    return min(_LONGEST_PAUSE_S, 8.0 ** min(endings - 1, 4))
