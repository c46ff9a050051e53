"""Days on a virtual clock, by leaving out the times in which nothing happens.

Work and the scheduler go by the calendar, which can skip. Links and hosts go by the clock beneath
it, which cannot: to them a skip would be silence.
"""

import heapq
import itertools


class Calendar:
    """With the methods of a `Clock`."""

    def __init__(self, clock):
        self.random, self.skipped_s = clock.random, 0
        self._clock, self._queue, self._order = clock, [], itertools.count()

    @property
    def now(self):
        return self._clock.now + self.skipped_s

    @property
    def next_at(self):
        return self._queue[0][0] if self._queue else None

    def after(self, seconds, callback):
        heapq.heappush(self._queue, (self.now + max(0, seconds), next(self._order), callback))
        self._arm()

    def skip(self, seconds):
        self.skipped_s += seconds
        self._arm()

    def _arm(self):
        if self._queue:
            self._clock.after(self.next_at - self.now, self._fire)

    def _fire(self):
        while self._queue and self.next_at <= self.now + 1e-6:
            heapq.heappop(self._queue)[-1]()
            self._arm()


class ByCalendar:
    """A process that tells the time by a calendar."""

    def __init__(self, process, calendar):
        self._process, self._calendar = process, calendar

    def __getattr__(self, name):
        return getattr(self._process, name)

    def now(self):
        return self._calendar.now

    def wall_time(self):
        return self._process.wall_time() + self._calendar.skipped_s
