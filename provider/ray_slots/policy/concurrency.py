"""Finding how many requests an instance serves at once, by what it does under load.

Its best throughput, times the latency of a request that waits for no other, is the work that it
does at once. That is 1 for a server that takes requests in turn, however many it is sent, and 32
for one with batches of 32.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ray_slots.model.measures import Measures, Tally

_LEAST_S = 1e-6
_REMEMBERED = 20  # Requests of each kind, or four rounds if that is more.
_ROUNDS_REMEMBERED = 4
_ENOUGH = 8  # Requests, for their mean to be relied on.
_SLOWED = 1.2  # Times the shortest latency.
_SATURATED = 2
_TRIAL = 4  # Times what it is known to finish, while it may do more.


def level(tally: Tally) -> str:
    """The power of two that is nearest to the number in flight."""
    return str(2 ** max(0, round(math.log2(tally.in_flight))))


class Meter:
    """Cuts one instance's time into rounds, in which as many requests end as were in flight.

    Over any shorter time, a batch would show either no throughput or far too much.
    """

    def __init__(self, now: float) -> None:
        self.in_flight = 0
        self.peak = 0  # In this round.
        self._began_at = now
        self._ended = 0
        self._request_s = 0.0

    def begin(self) -> None:
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)

    def end(self, sent_at: float, now: float, is_answered: bool) -> Tally | None:
        """The round, if this ends one that says anything about the instance."""
        self.in_flight -= 1
        self._ended += 1
        self._request_s += max(_LEAST_S, now - sent_at)
        if is_answered and self.in_flight and self._ended < self.peak:
            return None
        tally = Tally(self._ended, self._request_s, busy_s=max(_LEAST_S, now - self._began_at))
        self._began_at, self._ended, self._request_s = now, 0, 0.0
        self.peak = self.in_flight
        is_only_a_tail = tally.busy_s < tally.latency_s / 2
        return tally if is_answered and not is_only_a_tail else None


def first(seconds: float, peak: int) -> Tally:
    """It found its instance empty. The more have joined it, the more they may have slowed it."""
    seconds = max(_LEAST_S, seconds)
    return Tally(requests=1, request_s=seconds, busy_s=seconds).times(1 / peak)


def _added(news: Tally, known: Tally, most: int) -> Tally:
    total = known.plus(news)
    return total.times(most / total.requests) if total.requests > most else total


def learn(known: Measures, firsts: Tally, news: Mapping[str, Tally]) -> Measures:
    """`news` are by level."""
    firsts = _added(firsts, known.firsts, _REMEMBERED)
    if not (news and firsts.requests):
        return replace(known, firsts=firsts)
    tallies = dict(known.tallies)
    for key, tally in news.items():
        most = max(_REMEMBERED, _ROUNDS_REMEMBERED * int(key))
        tallies[key] = _added(tally, tallies.get(key, Tally()), most)

    latest_level = max(news, key=int)
    latest = tallies[latest_level]
    is_sure = latest.requests >= _ENOUGH
    shortest_s = min(firsts.latency_s, latest.latency_s) if is_sure else firsts.latency_s
    if is_sure and latest.latency_s > _SATURATED * shortest_s:
        # More in flight can gain little. What says otherwise is of lighter requests.
        tallies = {key: tally for key, tally in tallies.items() if int(key) <= int(latest_level)}
    at_once = (min(tally.in_flight, tally.per_second * shortest_s) for tally in tallies.values())
    concurrency = max(1, round(max(at_once)))
    highest = tallies[max(tallies, key=int)]
    return replace(
        known,
        service_s=min(latest.in_flight, concurrency) / latest.per_second,
        concurrency=concurrency,
        may_do_more=concurrency > 1 and highest.latency_s < _SLOWED * shortest_s,
        firsts=firsts,
        tallies=tallies,
    )


def per_second(measures: Measures) -> float:
    """What one instance can finish. 0 before its first answer."""
    return measures.concurrency / measures.service_s if measures.service_s else 0


def limit(measures: Measures, within_s: float) -> int:
    """How many to send to an instance while others wait at the door, for a new instance or for
    the end of a turn. It gets a batch ahead, or all that it will finish until then."""
    will_finish = per_second(measures) * within_s
    if measures.may_do_more:
        will_finish *= _TRIAL
    return max(2 * measures.concurrency, int(will_finish))
