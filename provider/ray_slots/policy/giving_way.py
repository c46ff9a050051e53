"""When there are too few GPUs: who gives way, and where a waiter goes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Occupant:
    """A node or a stage's instance, as it stands to one waiter."""

    id: str
    share: float  # Of the slot.
    used_at: float = 0
    is_going: bool = False
    is_in_the_way: bool = False  # It has to go, whatever their shares.
    is_idle: bool = False
    gives_way_at: float | None = None  # None if it stays, as a minimum does.


@dataclass(frozen=True)
class Option:
    """A slot on which the waiter could be."""

    slot: str
    share: float  # What the waiter would need of it.
    occupants: Sequence[Occupant] = ()
    penalty: float = 0  # Outweighs who was used last.
    rank: tuple[float, ...] = ()  # Among equals, the lowest is taken.


class Cost(NamedTuple):
    """Options are compared by these, in this order. Lower is better."""

    free_at: float  # When the last victim gives way.
    has_busy_victims: bool
    has_victims: bool
    penalty: float
    victims_used_at: float
    awaits_a_leaver: bool
    unused_share: float  # Packing keeps whole slots free.
    rank: tuple[float, ...]


class Choice(NamedTuple):
    cost: Cost
    slot: str
    victims: tuple[str, ...]  # The ids of those that have to give way.


def fits_one_slot(shares: Iterable[float]) -> bool:
    return sum(shares) <= 1 + _ROUNDING


def evaluate(option: Option, now: float) -> Choice | None:
    """What it takes to put the waiter there. None if somebody who stays is in the way."""
    victims = _victims(option, now)
    remaining = [occupant for occupant in option.occupants if occupant not in victims]
    staying = [occupant for occupant in remaining if not occupant.is_going]
    if not _fits_beside(option, staying) or any(occupant.is_in_the_way for occupant in staying):
        return None
    is_blocked = any(occupant.is_in_the_way for occupant in remaining)
    cost = Cost(
        free_at=max((_leaves_at(victim, now) for victim in victims), default=now),
        has_busy_victims=any(not victim.is_idle for victim in victims),
        has_victims=bool(victims),
        penalty=option.penalty,
        victims_used_at=max((victim.used_at for victim in victims), default=0),
        awaits_a_leaver=is_blocked or not _fits_beside(option, remaining),
        unused_share=1 - option.share - sum(occupant.share for occupant in staying),
        rank=option.rank,
    )
    return Choice(cost, option.slot, tuple(victim.id for victim in victims))


def _victims(option: Option, now: float) -> list[Occupant]:
    """As few as will do: the soonest to leave first, and then the least recently used."""
    present = [occupant for occupant in option.occupants if not occupant.is_going]
    movable = [occupant for occupant in present if occupant.gives_way_at is not None]
    victims = [occupant for occupant in movable if occupant.is_in_the_way]
    staying = [occupant for occupant in present if occupant not in victims]

    def eagerness(occupant: Occupant) -> tuple[float, bool, float]:
        return _leaves_at(occupant, now), not occupant.is_idle, occupant.used_at

    removed = []
    for occupant in sorted(movable, key=eagerness):
        if occupant in staying and not _fits_beside(option, staying):
            staying.remove(occupant)
            removed.append(occupant)
    for occupant in reversed(removed):  # A large one may have freed enough for a small one to stay.
        if _fits_beside(option, [*staying, occupant]):
            staying.append(occupant)
        else:
            victims.append(occupant)
    return victims


def _leaves_at(occupant: Occupant, now: float) -> float:
    assert occupant.gives_way_at is not None
    return max(now, occupant.gives_way_at)


def _fits_beside(option: Option, occupants: Sequence[Occupant]) -> bool:
    return fits_one_slot([option.share, *(occupant.share for occupant in occupants)])
