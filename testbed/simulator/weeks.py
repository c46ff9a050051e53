"""`make simulate-weeks`: three users' clusters on the same hosts, at real time scales."""

import argparse
import collections
import functools
import statistics
import sys
from dataclasses import dataclass

from testbed.simulator import traces
from testbed.simulator.calendar import Calendar
from testbed.simulator.traces import DAY_S, GPUS_A_HOST, HOSTS, HOUR_S, MINUTE_S, USERS
from testbed.simulator.world import simulated

_ALL = f"0-{GPUS_A_HOST - 1}"
_SLOTS = [{"gpus": _ALL, "types": "w"}, {"gpus": _ALL, "gpus_per_slot": "any", "types": "wide"}]
_QUIET_S = 2.5  # After a change or a skip: two rounds of each scheduler.
_SKIP_GROWTH = 3  # A skip is at most so many times the time since the last change.
_IDLE_S = 2 * MINUTE_S  # Skips make the scheduler's own timers late, so this is generous.
_LONGEST_S = 60 * DAY_S


@dataclass
class Weeks:
    began: dict  # By piece: when.
    failures: list
    launches: int
    unused_launches: int


class _Run:
    def __init__(self, lab, pieces):
        self._lab, self._pieces = lab, pieces
        self._calendar = calendar = Calendar(lab.clock)
        options = {"calendar": calendar, "check_gpus": False, "speedups_off": ["all"]}
        self._clusters = {
            user: lab.cluster(user, dict.fromkeys(HOSTS, _SLOTS), **options) for user in USERS
        }
        for host in lab.hosts.values():
            host.least_start_s, host.start_s, host.stop_s = 1, 2, 1
        self._zero, self._works = calendar.now, {}
        self._fits_since, self.failures = {}, []
        for piece in pieces:
            calendar.after(piece.at, functools.partial(self._submit, piece))

    def _submit(self, piece):
        gcs = self._clusters[piece.user].gcs
        self._works[piece] = gcs.submit(None, piece.seconds, piece.gpus, kind=piece.kind)

    def _state(self):
        nodes = [node for host in self._lab.hosts.values() for node in host.supervisors.values()]
        workers = [node for node in nodes if node.spec.launch.recipe]
        is_steady = all(node.id in node.ray.nodes and not node.ending for node in workers)
        counts = [(len(each.gcs.waiting), each.gcs.gpu_seconds) for each in self._clusters.values()]
        done = sum(work.is_done for work in self._works.values())
        return is_steady, counts, done, [(node.id, len(node.cards)) for node in workers]

    def run(self):
        calendar, last, changed_at = self._calendar, None, 0
        while calendar.now < self._zero + _LONGEST_S and not self.failures:
            self._lab.me.sleep(_QUIET_S)
            self.failures += [*self._lab.judge.violations, *self._lab.clock.crashes]
            if (state := self._state()) != last or not state[0]:
                last, changed_at = state, calendar.now
                continue
            if sum(work.is_done for work in self._works.values()) == len(self._pieces):
                break
            self._check_idle_gpus()
            longest_s = _SKIP_GROWTH * (calendar.now - changed_at)
            until_next_s = (calendar.next_at or calendar.now + longest_s) - calendar.now
            calendar.skip(max(0, min(longest_s, until_next_s - 0.1)))
        began = {
            piece: work.began_at - self._zero
            for piece, work in self._works.items()
            if work.began_at
        }
        self.failures += self._starved(began)
        started = {each for each in self._lab.judge.started if not each.startswith("head")}
        used = {work.node.supervisor.id for work in self._works.values() if work.node}
        if len(started) > len(self._pieces) + 10:
            self.failures.append(f"nodes churn: {len(started)} for {len(self._pieces)} pieces")
        return Weeks(began, self.failures, len(started), len(started - used))

    def _check_idle_gpus(self):
        """They may be held only for wider work than that which fits."""
        now = self._calendar.now
        free = dict.fromkeys(HOSTS, GPUS_A_HOST)
        waiting = []
        for piece, work in self._works.items():
            if work.began_at is None:
                waiting.append(piece)
            elif not work.is_done:
                free[work.node.supervisor.host.name] -= piece.gpus
        widest = max((piece.gpus for piece in waiting), default=0)
        fitting = (piece for piece in waiting if widest == piece.gpus <= max(free.values()))
        self._fits_since = {piece: self._fits_since.get(piece, now) for piece in fitting}
        for piece, since in self._fits_since.items():
            if now > since + _IDLE_S:
                why = [wait.why for wait in self._clusters[piece.user].waits()]
                at = f"{now - self._zero:.0f} s"
                self.failures.append(f"{at}: GPUs idle beside {piece}: {free} are free; {why}")

    def _starved(self, began):
        """A user who has no GPU waits for the work that runs, and for one piece of each other."""
        failures = [f"{piece} has never begun" for piece in self._pieces if piece not in began]
        for user in USERS if not failures else ():
            own = sorted((each for each in self._pieces if each.user == user), key=began.get)
            busy_until = 0
            for piece in own:
                since, until = max(piece.at, busy_until), began[piece]
                meanwhile = [
                    other.seconds
                    for other, at in began.items()
                    if at < until and at + other.seconds > since
                ]
                if until - since > len(USERS) * max(meanwhile, default=0) + _IDLE_S:
                    failures.append(f"{piece} has starved for {until - since:.0f} s")
                busy_until = max(busy_until, until + piece.seconds)
        return failures[:3]


def simulate(seed, pieces):
    with simulated(seed, dict.fromkeys(HOSTS, GPUS_A_HOST)) as lab:
        return _Run(lab, pieces).run()


def _figures(runs, days):
    """`runs` has each trace's starts."""
    waits, worked_s = collections.defaultdict(list), 0
    for piece, at in (pair for began in runs for pair in began.items()):
        waits[piece.user].append((at - piece.at) / HOUR_S)
        worked_s += piece.gpus * max(0, min(piece.seconds, days * DAY_S - at))
    use = worked_s / (len(runs) * days * DAY_S * len(HOSTS) * GPUS_A_HOST)
    by_user = (
        f"{user} {statistics.fmean(waits[user]):.2f} / {max(waits[user]):.1f}" for user in USERS
    )
    return f"GPUs at work {use:.0%}; mean / longest wait in hours: {', '.join(by_user)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=7, help="of each trace")
    parser.add_argument("--traces", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0, help="that of the first trace")
    options = parser.parse_args()
    runs = collections.defaultdict(list)
    for seed in range(options.seed, options.seed + options.traces):
        pieces = traces.trace(seed, options.days)
        outcome = simulate(seed, pieces)
        if outcome.failures:
            sys.exit("\n".join([f"Seed {seed}:", *outcome.failures[:5]]))
        nodes = f"{outcome.launches} nodes, of which {outcome.unused_launches} had no work"
        print(f"Seed {seed} is clean: {len(pieces)} pieces of work on {nodes}.", flush=True)
        runs["ray-slots"].append(outcome.began)
        runs["Like Slurm"].append(traces.like_slurm(pieces))
        runs["A host each"].append(traces.on_whole_hosts(pieces))
    for name, starts in runs.items():
        print(f"{name}: {_figures(starts, options.days)}")


if __name__ == "__main__":
    main()
