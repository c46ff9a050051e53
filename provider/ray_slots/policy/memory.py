"""Which slot loses a worker when its host runs short of memory."""

from __future__ import annotations

from collections.abc import Collection

AGREE_S = 0.3  # For every node of the host to notice, and say how far it is over its share.
_STALLED_S = 10.0  # A node that has not acted by then is stalled, or its claim is false.
_GROWTH = 4 * 2**30  # Bytes a second: about the fastest that a host fills.


def gives_way(excess: int, rivals: Collection[int], short_for_s: float) -> bool:
    """`excess` and `rivals` are bytes over a share: the node's own, and the other nodes'."""
    if excess <= 0 or short_for_s < AGREE_S:
        return False
    return excess >= max(rivals, default=0) or short_for_s > _STALLED_S


def pause_s(headroom: int) -> float:
    """Until the next look at the host."""
    return min(max(0.1, headroom / _GROWTH), 3.0)
