"""Three users' work over days, and what two other ways of sharing would make of it."""

import heapq
import math
import random
from dataclasses import dataclass

MINUTE_S, HOUR_S, DAY_S = 60, 3600, 86400
USERS = ("trainer", "sweeper", "prototyper")
HOSTS, GPUS_A_HOST = ("a", "b", "c"), 4


@dataclass(frozen=True, eq=False)
class Piece:
    at: float
    user: str
    kind: str
    gpus: int
    seconds: float


def trace(seed, days):
    chance = random.Random(seed)

    def arrivals(a_day):
        at = 0
        while (at := at + chance.expovariate(a_day / DAY_S)) < days * DAY_S:
            yield at

    def between(shortest_s, longest_s):
        return math.exp(chance.uniform(math.log(shortest_s), math.log(longest_s)))

    pieces = []
    for at in arrivals(a_day=2):
        kind, gpus = chance.choice(["actor", "group"]), chance.choice([2, 3, 4, 4])
        pieces.append(Piece(at, "trainer", kind, gpus, between(HOUR_S, 3 * DAY_S)))
    for at in arrivals(a_day=1):
        usual_s = between(10 * MINUTE_S, 6 * HOUR_S)
        trials = (usual_s * chance.uniform(0.5, 1.5) for _ in range(chance.randint(8, 40)))
        pieces += [Piece(at, "sweeper", "group", 1, seconds) for seconds in trials]
    for at in arrivals(a_day=12):
        gpus = chance.choice([1, 1, 1, 2])
        pieces.append(Piece(at, "prototyper", "task", gpus, between(10, 3 * HOUR_S)))
    return sorted(pieces, key=lambda piece: piece.at)


def _starts(pieces, start_some):
    """When each begins. `start_some` picks from the waiting ones, with each host's free GPUs."""
    free, waiting, began = dict.fromkeys(HOSTS, GPUS_A_HOST), [], {}
    events = [(piece.at, number, piece, None) for number, piece in enumerate(pieces)]
    while events:
        now, _, piece, host = heapq.heappop(events)
        if host:
            free[host] += piece.gpus
        else:
            waiting.append(piece)
        for chosen, host in start_some(waiting.copy(), free):
            waiting.remove(chosen)
            free[host] -= chosen.gpus
            began[chosen] = now
            heapq.heappush(events, (now + chosen.seconds, len(pieces) + len(began), chosen, host))
    return began


def like_slurm(pieces):
    """First come, first served, with backfill. Without time limits, which is Slurm's default, a
    later job can only use a host that no earlier one is waiting for."""

    def start_some(waiting, free):
        open_hosts = list(HOSTS)
        for piece in waiting:
            if fitting := [host for host in open_hosts if free[host] >= piece.gpus]:
                yield piece, min(fitting, key=free.get)
            elif open_hosts:
                open_hosts.remove(max(open_hosts, key=free.get))

    return _starts(pieces, start_some)


def on_whole_hosts(pieces):
    """Each user has one host, and starts there whatever fits."""

    def start_some(waiting, free):
        for piece in waiting:
            if free[host := HOSTS[USERS.index(piece.user)]] >= piece.gpus:
                yield piece, host

    return _starts(pieces, start_some)
