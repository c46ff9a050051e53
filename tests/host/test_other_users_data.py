"""Notices and usage records come from other users, and are read as untrusted text."""

import json
import os
import random

from ray_slots.host.state import usage
from ray_slots.model.sharing import KEPT_DAYS, GpuNote, Notice, Spent, Use
from ray_slots.protocol import notices
from ray_slots.system import locks

LOCK = "0123456789abcdef"
NOTE = GpuNote("3", Use.ENDING, 256, 2**32, 2**32, 2**42)
NOTICE = Notice("f" * 16, 100, 99999, 2**32, (NOTE,), "u" * 24, "c" * 24)


def names(notice=NOTICE, poster="aaaaaaaa", now=10**8):
    return notices.write(notice, poster, {"3": LOCK}, now)


def test_the_longest_notice_fits_in_its_names_and_lapses():
    assert all(locks.address(each).endswith(each.encode()) for each in names())
    assert notices.read(names(), {LOCK: "3"}, 10**8 + 1) == (NOTICE,)
    for now in (10**8 + notices.LEASE_S, 10**8 - 60):  # Nor can one be made to last for ever.
        assert notices.read(names(), {LOCK: "3"}, now) == ()
    assert notices.read(names(), {"other": "3"}, 10**8) == ()


def test_the_format_is_the_one_that_other_releases_read():
    written = [
        "who/aaaaaaaa/user/lab",
        "tenant/aaaaaaaa/1f/15/1500/2/7",
        f"use/aaaaaaaa/{LOCK}/idle/1/5/6/9",
    ]
    notice = Notice("1f", 1.5, 2, 7, (GpuNote("3", Use.IDLE, 1, 5, 6, 9),), "user", "lab")
    assert names(notice, now=0) == set(written) and notices.read(written, {LOCK: "3"}, 0) == (
        notice,
    )


def test_damaged_names_give_only_plain_and_bounded_notices():
    chance, seen = random.Random(0), 0
    for _ in range(3000):
        mangled = []
        for name in sorted(names()):
            place = chance.randrange(2 * len(name))
            mangled.append(name[:place] + chance.choice("\x1b\x9b/09٣ ") + name[place + 1 :])
        for each in notices.read([*mangled, *sorted(names())[:2]], {LOCK: "3"}, 10**8):
            assert each.who.isprintable() and each.who.isascii() and 0.01 <= each.share <= 100
            seen += 1
    assert seen > 100


def test_a_flood_of_parties_is_cut_short():
    flood = [n for p in range(500) for n in names(Notice(f"{p:x}", gpus=(NOTE,)), f"{p:08x}")]
    assert len(notices.read(flood, {LOCK: "3"}, 10**8)) == 64


def record(stem, run, *spent):
    usage.record(stem, "lab", run, spent, {"3": LOCK})


def test_usage_is_safe_to_repeat_and_old_hours_are_dropped(tmp_path):
    stem, last = f"{tmp_path}/usage-", 1001 + 24 * KEPT_DAYS
    for held_s in (10, 30):
        record(stem, "a", Spent(1000, "3", "t", 5), Spent(1001, "3", "t", held_s, 2, 1))
    record(stem, "b", Spent(1001, "3", "t", 7))
    sums = [
        (e.held_s, e.idle_s, e.waited_s)
        for n in (0, 1001)
        for e in usage.read(stem, n, {LOCK: "3"})
    ]
    assert sums == [(42, 2, 1), (37, 2, 1)] and usage.read(stem, 0, {"other": "3"}) == ()
    record(stem, "b", Spent(last, "3", "t", 1))
    assert sorted(os.listdir(f"{stem}{os.getuid()}")) == [
        "1001-a.json",
        "1001-b.json",
        f"{last}-b.json",
    ]


def test_garbage_among_the_usage_records_is_passed_over(tmp_path):
    record(stem := f"{tmp_path}/usage-", "a", Spent(1, "3", "t", 5))
    (other := tmp_path / "usage-other").mkdir()
    (tmp_path / "usage-file").touch()
    os.mkfifo(other / "1-0.json")
    (other / "1-1.json").symlink_to("/dev/zero")
    (other / "1-2.json").mkdir()
    rows = [[[LOCK, "t", n, 0, 0]] for n in (-1, 1e300, "x", float("nan"), 10**400)] + [7, [[1]]]
    texts = [json.dumps({"cluster": "lab", "rows": each}) for each in rows]
    texts += [
        "[" * 50000,
        "\0" * 2**20,
        json.dumps({"cluster": [1], "rows": [[LOCK, {}, 1, 0, 0]]}),
    ]
    texts += [json.dumps({"cluster": "\x1b[2J", "rows": [[LOCK, "t", 1, 0, 0]]})]
    for number, text in enumerate(texts, 3):
        (other / f"1-{number}.json").write_text(text)
    found = usage.read(stem, 0, {LOCK: "3"})
    assert [(each.cluster, each.held_s) for each in found] == [("lab", 5), ("??2J", 1)]
