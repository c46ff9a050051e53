"""What has been measured of a stage. Its durations and its instances' load follow from this."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tally:
    """Of some requests that instances have finished."""

    requests: float = 0
    request_s: float = 0  # The sum of their times.
    busy_s: float = 0  # The time in which that was.

    def plus(self, other: Tally) -> Tally:
        return Tally(
            requests=self.requests + other.requests,
            request_s=self.request_s + other.request_s,
            busy_s=self.busy_s + other.busy_s,
        )

    def times(self, weight: float) -> Tally:
        return Tally(weight * self.requests, weight * self.request_s, weight * self.busy_s)

    @property
    def in_flight(self) -> float:
        return self.request_s / self.busy_s

    @property
    def per_second(self) -> float:
        return self.requests / self.busy_s

    @property
    def latency_s(self) -> float:
        return self.request_s / self.requests


@dataclass(frozen=True)
class Measures:
    """A time that has yet to be measured is None."""

    of: str = ""  # Stands for the command and its variables. Another's are measured anew.
    start_s: float | None = None
    wake_s: float | None = None  # If its last instance was woken.
    service_s: float | None = None  # Of a request that waits for no other.
    concurrency: int = 1  # How many requests' worth of work an instance does at once.
    may_do_more: bool = False  # It batches, and has not been seen to slow down.
    firsts: Tally = Tally()  # Of the requests that found their instance empty,
    tallies: dict[str, Tally] = field(default_factory=dict)  # and of all, by the number in flight.
