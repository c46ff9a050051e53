"""Several clusters on the same GPUs, in the simulator."""

import collections
import contextlib
from types import SimpleNamespace

import pytest

from ray_slots.model.sharing import GpuNote, Notice
from ray_slots.policy.scheduling.fairness import Neighbours
from ray_slots.policy.scheduling.observation import SchedulerMemory
from ray_slots.protocol import calls, notices
from testbed.simulator.cluster import configured, launcher
from testbed.simulator.world import simulated

SLOW_ROUNDS = {"speedups_off": ["early-tick"]}  # Ten a second are most of a long scenario's cost.


@pytest.fixture
def make():
    with contextlib.ExitStack() as stack:
        labs = []

        def clusters(gpus, shares=(1, 1), hosts="a", seed=0, wide=False, **more):
            labs.append(lab := stack.enter_context(simulated(seed, dict.fromkeys(hosts, gpus))))
            slots = [{"gpus": f"0-{gpus - 1}", "types": "w"}]
            slots += [{**slots[0], "gpus_per_slot": gpus, "types": "all"}] if wide else []
            made = [
                lab.cluster(f"c{n}", dict.fromkeys(hosts, slots), share=share, **more)
                for n, share in enumerate(shares)
            ]
            for host in lab.hosts.values():
                host.start_s, host.stop_s, host.latency_s = 1, 0.5, 0.02
            lab.me.sleep(3)
            return lab, *made

        yield clusters
        assert [each for lab in labs for each in lab.judge.violations + lab.clock.crashes] == []


def submit(cluster, seconds, count=1, gpus=1, **more):
    return [cluster.gcs.submit(None, seconds, gpus, **more) for _ in range(count)]


def waited(work):
    return work.began_at - work.submitted_at


def queue(cluster, host="a"):
    found = cluster.autoscaler.provider.cache.snapshot(host).notices
    return {each.cluster: each.wanted for each in found if each.wanted}


def worked(lab, clusters, seconds):
    """Each one's GPUs at work, on average."""
    counts = collections.Counter()
    for _ in range(seconds):
        lab.me.sleep(1)
        for each in clusters:
            counts[each] += sum(len(node.running) for node in each.gcs.nodes.values())
    return [counts[each] / seconds for each in clusters]


def test_idle_nodes_give_way_at_once_the_least_recently_used_first(make):
    lab, first, second = make(4)
    earliest = [submit(first, seconds)[0] for seconds in (22, 3, 16, 10)][1]
    lab.me.sleep(30)
    (work,) = submit(second, 99)
    lab.me.sleep(5)
    assert waited(work) < 3 and work.slots == earliest.slots and len(first.gcs.nodes) == 3


def test_a_first_task_waits_for_one_task_of_a_sweep(make):
    lab, first, second = make(4)
    submit(first, 5, 200)
    lab.me.sleep(5)
    (work,) = submit(second, 1)
    lab.me.sleep(12)
    assert waited(work) < 5 + 4
    assert worked(lab, [first], 10)[0] > 3.5  # What the other does not want goes back.


@pytest.mark.parametrize(
    ("gpus", "shares", "due"),
    [(6, (1, 1, 1), [2, 2, 2]), (4, (1, 3), [1, 3]), (6, (2, 1), [4, 2]), (5, (1, 1), [3, 2])],
)
def test_clusters_settle_on_their_shares_and_then_cause_no_churn(make, gpus, shares, due):
    lab, *clusters = make(gpus, shares, **SLOW_ROUNDS)
    for each in clusters:
        submit(each, 2, 400)
        lab.me.sleep(3)
    lab.me.sleep(20)
    launches = len(lab.judge.started)
    assert worked(lab, clusters, 40) == due and len(lab.judge.started) == launches


@pytest.mark.parametrize(("gpus", "shares"), [(1, (1, 1)), (2, (1, 1, 1)), (1, (3, 1))])
def test_with_fewer_gpus_than_clusters_they_take_turns(make, gpus, shares):
    lab, *clusters = make(gpus, shares, **SLOW_ROUNDS)
    for each in clusters:
        submit(each, 1, 200)
    parts = worked(lab, clusters, 180)
    assert sum(parts) > 0.75 * gpus
    assert [each / sum(parts) for each in parts] == pytest.approx(
        [each / sum(shares) for each in shares], abs=0.1
    )


@pytest.mark.parametrize("seed", range(2))
def test_shares_come_back_after_lost_messages_partitions_and_killed_heads(make, seed):
    lab, *clusters = make(3, (1, 1, 1), "ab", seed, **SLOW_ROUNDS)
    for each in clusters:
        submit(each, 2, 900)
        lab.me.sleep(2)
    for fault in range(12):
        host, cluster = lab.random.choice(list(lab.hosts.values())), lab.random.choice(clusters)
        if fault % 3 == 0:
            host.replies_to_lose = 2
        elif fault % 3 == 1:
            host.cut_off_until = lab.clock.now + 18
        else:
            cluster.restart_autoscaler()
        lab.me.sleep(lab.random.uniform(0, 6))
    lab.me.sleep(90)
    assert worked(lab, clusters, 10) == [2, 2, 2]


def test_only_the_gpus_that_both_could_use_are_contested():
    with simulated(0, {"a": 8}) as lab:
        big = lab.cluster("big", {"a": [{"gpus": "0-7", "types": "w"}]})
        small = lab.cluster("small", {"a": [{"gpus": "0-3", "types": "w"}]})
        for each in (small, big):
            submit(each, 2, 400)
            lab.me.sleep(15)
        assert worked(lab, [big, small], 20) == [6, 2]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("hosts", "gpus"), [("a", 4), ("ab", 2)])
def test_groups_of_different_clusters_do_not_deadlock(make, hosts, gpus, seed):
    lab, *clusters = make(gpus, (1, 1, 1), hosts, seed)
    groups = [submit(each, 5, kind="group", bundles=3)[0] for each in clusters]
    for _ in range(40):
        lab.me.sleep(0 if all(each.is_done for each in groups) else 1)
    assert all(each.is_done for each in groups)


@pytest.mark.parametrize(("stamps", "first"), [((5, 9), "p"), ((9, 5), "q"), ((5, 5), "p")])
def test_two_clusters_that_claim_one_gpu_agree_on_who_is_first(stamps, first):
    claims = dict(zip("pq", stamps, strict=True))
    posted = [Notice(party, gpus=(GpuNote("0", claimed_ms=at),)) for party, at in claims.items()]
    for party, at in claims.items():
        seen = SimpleNamespace(
            party=party, share=1, shared_hosts={"a": SimpleNamespace(notices=posted)}
        )
        ahead = Neighbours(seen, {}, SchedulerMemory(claims={"a/0": at}), 0).claimants.values()
        assert [each.party for each in ahead] == ([] if party == first else [first])


@pytest.mark.parametrize(
    "work", [{"gpus": 4}, {"kind": "group", "bundles": 4}, {"kind": "group", "bundles": 7}]
)
def test_a_stream_of_small_tasks_does_not_starve_another_clusters_group(make, work):
    lab, first, second = make(4, hosts="ab", wide=True)
    submit(first, 2, 900)
    lab.me.sleep(15)
    (group,) = submit(second, 5, **work)
    lab.me.sleep(25)
    assert group.is_done and worked(lab, [first], 10)[0] > 6


def test_actors_and_minimums_keep_their_gpus_and_the_waiter_is_told(make):
    top = {"available_node_types": {"w": {"min_workers": 2}}}
    lab, first = make(2, [1], top=top)
    second = lab.cluster("c1", {"a": [{"gpus": "0-1", "types": "w"}]})
    submit(first, 9999, kind="actor")
    before = set(first.gcs.nodes)
    submit(second, 1)
    lab.me.sleep(30)
    assert set(first.gcs.nodes) == before and len(before) == 2 and queue(first) == {"c1": 1}
    assert "cluster c0 (user " in second.waits()[0].why and "not give way" in second.waits()[0].why


def test_a_waiter_stays_next_in_line_for_a_long_task(make):
    lab, first, second = make(1, **SLOW_ROUNDS)
    submit(first, 200, 5)
    lab.me.sleep(20)
    (work,) = submit(second, 1)
    lab.me.sleep(200)
    assert waited(work) < 190


def test_a_waiter_leaves_the_queue_when_it_is_content_or_dead(make):
    lab, first, second = make(1)
    submit(first, 9999, kind="actor")
    lab.me.sleep(3)
    for leave in (second.gcs.waiting.clear, second.autoscaler.provider.close):
        submit(second, 1)
        lab.me.sleep(2)
        assert queue(first) == {"c1": 1}
        leave()
        lab.me.sleep(5)
        assert queue(first) == {}


def test_a_stalled_waiter_holds_a_gpu_up_only_until_its_notice_lapses(make):
    lab, first, second = make(1)
    stream = submit(first, 5, 99)
    lab.me.sleep(15)
    submit(second, 1)
    lab.me.sleep(2)
    second.gcs.silent_until, began = lab.clock.now + 999, lab.clock.now
    lab.me.sleep(30)
    assert (
        min(e.began_at for e in stream if (e.began_at or 0) > began) < began + notices.LEASE_S + 5
    )


def test_a_claim_that_is_never_taken_up_ends_no_work_and_is_ignored_in_the_end(make):
    lab, first = make(2, [1], **SLOW_ROUNDS)
    submit(first, 9999, kind="actor")
    submit(first, 5, 99)
    lab.me.sleep(15)
    liar = launcher(
        configured("liar", {"a": [{"gpus": "0-1", "types": "w"}]}, lab.hosts), lab.hosts, lab.clock
    )
    liar.matching({})
    claims = tuple(GpuNote(each, claimed_ms=1) for each in "01")
    for seconds in range(0, 160, 5):
        liar.fleet.connections["a"].call(calls.Post(Notice("bad", 100, 2, 1, claims)))
        lab.me.sleep(5)
        assert len(first.gcs.nodes) == (1 if seconds < 110 else 2) or seconds in (
            0,
            *range(110, 135),
        )


def test_a_holder_that_does_not_cooperate_keeps_what_it_has_and_nothing_more(make):
    lab, first = make(2, [1])
    old = launcher(
        configured("old", {"a": [{"gpus": 0, "types": "r"}]}, lab.hosts), lab.hosts, lab.clock
    )
    lab.judge.requested += 1
    old.create({"ray-node-type": "worker", "ray-user-node-type": "r"}, 1)
    work = submit(first, 99, 2)
    lab.me.sleep(10)
    assert [each.slots for each in work] == [("a/1",), ()]
    assert "has GPU a/0 and does not give way" in first.waits()[0].why


def test_usage_is_by_cluster_and_tells_work_from_idling_and_waiting(make):
    lab, first, second = make(1)
    submit(first, 40, kind="actor")
    lab.me.sleep(10)
    submit(second, 20)
    lab.me.sleep(140)
    spent = first.autoscaler.provider.fleet.connections["a"].call(calls.Usage(0))
    found = {e.cluster: (e.held_s - e.idle_s, e.waited_s, e.idle_s > 30) for e in spent}
    assert found == {
        "c0": (pytest.approx(41, abs=2), 0, False),
        "c1": (pytest.approx(21, abs=2), pytest.approx(32, abs=2), True),
    }
