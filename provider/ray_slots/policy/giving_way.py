"""When there are too few GPUs: who gives way, and where a waiter goes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_WHOLE = 1 + 1e-9


@dataclass(frozen=True)
class Occupant:
    id: str
    share: float
    used_at: float = 0
    is_going: bool = False
    is_in_the_way: bool = False  # Of this waiter, whatever their shares.
    is_idle: bool = False
    gives_way_at: float = math.inf  # Never, for a minimum. Once its turn is over, if it is busy.


@dataclass(frozen=True)
class Option:
    """A slot on which the waiter could be."""

    slot: str
    share: float  # What the waiter would need of it.
    occupants: Sequence[Occupant] = ()
    preference: tuple[float, ...] = field(default=())  # Among equals, the lowest is taken.


class Choice(NamedTuple):
    slot: str
    victims: tuple[str, ...]  # Those that have to give way,
    at: float  # and when the last of them will.


def room_on(option: Option, now: float) -> tuple[tuple[float, ...], Choice] | None:
    staying = [each for each in option.occupants if not each.is_going]
    victims = [each for each in staying if each.is_in_the_way]
    others = [each for each in staying if not each.is_in_the_way]
    others.sort(key=lambda each: (max(now, each.gives_way_at), not each.is_idle, each.used_at))
    taken = []
    while others and option.share + sum(each.share for each in others) > _WHOLE:
        taken.append(others.pop(0))
    for each in reversed(taken):  # A large one may have made room enough for a small one to stay.
        fits = option.share + each.share + sum(other.share for other in others) <= _WHOLE
        (others if fits else victims).append(each)
    at = max([now, *(each.gives_way_at for each in victims)])
    if at == math.inf or option.share > _WHOLE:
        return None
    going = [each for each in option.occupants if each.is_going]
    left = 1 - option.share - sum(each.share for each in others)
    has_to_wait = any(each.is_in_the_way for each in going) or (
        sum(each.share for each in going) > left + 1e-9
    )
    cost = (
        at,
        any(not each.is_idle for each in victims),
        bool(victims),
        *option.preference[:1],
        max((each.used_at for each in victims), default=0),
        has_to_wait,
        left,  # Packing keeps whole slots free.
        *option.preference[1:],
    )
    return cost, Choice(option.slot, tuple(each.id for each in victims), at)


def choose(options: Iterable[Option], now: float) -> Choice | None:
    """Free room, or else that of the idle who were used least recently, or else the next turn."""
    found = filter(None, (room_on(option, now) for option in options))
    best = min(found, default=None)
    return best and best[1]
