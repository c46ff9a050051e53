"""When memory needs a sleeping service to end."""

from __future__ import annotations

_HOSTS_MOST = 0.9  # Below the mark at which Ray and the memory guard end work.
_USUAL_USE = 0.9  # Of its share, by a server that has yet to run. That is vLLM's default.


def is_host_short(used: int, total: int) -> bool:
    return used > _HOSTS_MOST * total


def is_gpu_short(used: int, total: int, share: float, released: int | None) -> bool:
    """For a service that is to start, or to take back what it `released` as it fell asleep."""
    needed = _USUAL_USE * share * total if released is None else released
    return used + needed > total
