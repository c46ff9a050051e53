"""Slots that join and split, in the simulator: the real scheduler and hosts on a virtual clock."""

import contextlib

import pytest

from ray_slots.config.reading.fleet import WRITTEN_KEY
from testbed.simulator.scenario import submit, waited
from testbed.simulator.supervisor import SimulatedSupervisor
from testbed.simulator.world import simulated


def sizes(gpus, *widths):
    wider = ({"gpus_per_slot": each, "types": f"w-{each}"} for each in widths)
    return [{"gpus": f"0-{gpus - 1}", **each} for each in ({"types": "w"}, *wider)]


@pytest.fixture
def make():
    with contextlib.ExitStack() as stack:
        labs = []

        def cluster(gpus=8, widths=(2, 4), hosts="a", **more):
            labs.append(lab := stack.enter_context(simulated(0, dict.fromkeys(hosts, gpus))))
            made = lab.cluster("own", {each: sizes(gpus, *widths) for each in hosts}, **more)
            for host in lab.hosts.values():
                host.start_s, host.stop_s = 1, 0.5
            made.sleep, made.lab = lab.me.sleep, lab
            made.sleep(2)
            return made

        yield cluster
        assert [each for lab in labs for each in lab.judge.violations + lab.clock.crashes] == []


def nodes(cluster):
    """Those that have a GPU."""
    supervisors = (each.supervisor for each in cluster.gcs.nodes.values())
    return sorted(each.slot for each in supervisors if each.cards)


def reasons(cluster):
    return [each.why for each in cluster.waits()]


@pytest.mark.parametrize(("gpus", "width"), [(0.5, 1), (1, 1), (2, 2), (3, 4), (4, 4)])
def test_work_starts_the_narrowest_slot_that_fits(make, gpus, width):
    cluster = make()
    submit(cluster, gpus, 99)
    cluster.sleep(5)
    assert [len(each.split("+")) for each in nodes(cluster)] == [width]


def test_small_work_is_packed_so_that_wide_groups_stay_free(make):
    cluster = make(8, (2, 4, 8), "ab")
    for gpus in (1, 2, 1, 1):
        submit(cluster, gpus, 99)
        cluster.sleep(3)
    assert nodes(cluster) == ["a/0", "a/1", "a/2+3", "a/4"]


def test_wide_slots_are_never_warm(make):
    cluster = make(4, idle_s=5)
    submit(cluster, 4, 1)
    cluster.sleep(40)
    warm = [node.slot for node in cluster.hosts["a"].supervisors.values() if node.spec.warm]
    assert sorted(warm) == ["a/0", "a/1", "a/2", "a/3"]


@pytest.mark.parametrize("stores_s", [0, 9999])
def test_idle_nodes_give_way_at_once_in_both_directions(make, stores_s):
    cluster = make(4)
    submit(cluster, 1, 3, 4, stores_s=stores_s)
    cluster.sleep(8)
    assert len(nodes(cluster)) == 4
    (wide,) = submit(cluster, 4, 1, stores_s=stores_s)
    cluster.sleep(6)
    (narrow,) = submit(cluster, 1, 1, node_type="w")
    cluster.sleep(6)
    assert waited(wide) < 3 and waited(narrow) < 3 and len(nodes(cluster)) == 1


@pytest.mark.parametrize("task_s", [2, 70])
@pytest.mark.parametrize(
    ("stream", "work"),
    [
        ({}, {"gpus": 1, "kind": "group", "bundles": 4}),
        ({"node_type": "w"}, {"gpus": 4}),  # These small tasks cannot run on the wide node.
    ],
)
def test_a_stream_of_small_tasks_takes_turns_with_wide_work(make, stream, work, task_s):
    cluster = make(4, speedups_off=["early-tick"])
    for place in range(4):
        submit(cluster, 1, task_s * (1 + place / 4), **stream)
    small = submit(cluster, 1, task_s, 200, **stream)
    cluster.sleep(15)
    (wide,) = submit(cluster, seconds=5, **work)
    cluster.sleep(5 * task_s + 10)  # The first try runs out of patience, after a minute.
    assert wide.is_done and set(wide.slots) == {"a/0+1+2+3"}
    cluster.sleep(10)
    assert any((each.began_at or 0) > wide.began_at for each in small) and cluster.gcs.waiting


@pytest.mark.parametrize("gpus", [4, 8])
@pytest.mark.parametrize("head_start_s", [0, 15])
def test_a_wide_task_waits_behind_narrow_ones_and_no_node_restarts(make, gpus, head_start_s):
    cluster = make(gpus, speedups_off=["early-tick"])
    small = submit(cluster, 1, 2, 50 * gpus)
    cluster.sleep(head_start_s)
    (wide,) = submit(cluster, 4, 5)
    cluster.sleep(10)
    launched = set(cluster.judge.started)
    cluster.sleep(60)
    assert set(cluster.judge.started) == launched == {cluster.gcs.head, *cluster.gcs.nodes}
    assert wide.is_done or any("behind narrower tasks" in each for each in reasons(cluster))
    cluster.sleep(50)
    assert wide.is_done and all(each.is_done for each in small)


@pytest.mark.parametrize("has_barrier", [True, False])
def test_a_group_that_spans_hosts_needs_the_barrier_against_a_stream(
    make, monkeypatch, has_barrier
):
    if not has_barrier:
        monkeypatch.setattr(SimulatedSupervisor, "is_behind_barrier", False)
    cluster = make(2, [2], "ab", speedups_off=["early-tick"])
    small = submit(cluster, 1, 2, 200)
    cluster.sleep(15)
    (group,) = submit(cluster, 1, 5, kind="group", bundles=4)
    cluster.sleep(30)
    assert group.is_done == has_barrier and small[20].is_done


def test_a_barrier_comes_down_if_the_rest_of_its_group_fails_to_start(make):
    cluster = make(2, [2], "ab", speedups_off=["early-tick"])
    cluster.hosts["b"].starts_to_fail = 99
    submit(cluster, 1, 5, kind="group", bundles=4)
    (small,) = submit(cluster, 1, 1)
    cluster.sleep(10)
    assert small.is_done


def test_a_stream_of_wide_jobs_does_not_starve_a_small_task(make):
    cluster = make(4)
    wide = submit(cluster, 4, 3, 50)
    cluster.sleep(15)
    (small,) = submit(cluster, 1, 1, node_type="w")
    cluster.sleep(30)
    assert waited(small) < 8 and any((each.began_at or 0) > small.began_at for each in wide)


def test_two_streams_settle_on_half_each(make):
    cluster = make(8, speedups_off=["early-tick"])
    submit(cluster, 1, 2, 400, "w")
    cluster.sleep(15)
    submit(cluster, 4, 2, 200)
    cluster.sleep(20)
    launches = len(cluster.judge.started)
    cluster.sleep(100)
    assert len(nodes(cluster)) == 5 and len(cluster.judge.started) == launches


def test_the_group_with_least_work_is_freed_and_its_gpus_are_held(make):
    cluster = make(8)
    submit(cluster, 1, 50, 5)
    cluster.sleep(15)
    (wide,) = submit(cluster, 4, 1)
    cluster.sleep(3)
    submit(cluster, 1, 1, 3)
    cluster.sleep(5)
    assert nodes(cluster) == ["a/0", "a/1", "a/2", "a/3", "a/4"]
    assert "it gets a/4+5+6+7 next: the w node on a/4 is finishing its work" in reasons(cluster)
    assert cluster.autoscaler.provider.cache.status("a/4").state == "draining"
    cluster.sleep(40)
    assert wide.is_done


@pytest.mark.parametrize(
    ("kind", "why"),
    [("actor", "has an actor"), ("group", "has a placement group"), ("task", "has not ended")],
)
def test_what_does_not_end_keeps_its_gpu_and_smaller_work_uses_the_rest(make, kind, why):
    cluster = make(4)
    submit(cluster, 1, 9999, kind=kind)
    cluster.sleep(15)
    submit(cluster, 4, 1)
    cluster.sleep(5)
    (small,) = submit(cluster, 1, 1)
    cluster.sleep(70)
    (reason,) = reasons(cluster)
    assert reason.startswith("the w node on a/0 ") and reason.endswith(why)
    assert waited(small) < (65 if kind == "task" else 3)


def test_a_packed_group_gets_one_node_or_else_as_few_as_it_can(make):
    cluster = make(4, hosts="ab")
    (three,) = submit(cluster, 1, 1, kind="group", bundles=3)
    cluster.sleep(6)
    (six,) = submit(cluster, 1, 1, kind="group", bundles=6)
    cluster.sleep(6)
    assert set(three.slots) == {"a/0+1+2+3"} and set(six.slots) == {"a/0+1+2+3", "b/0+1"}


def test_a_group_that_no_wide_slot_can_take_is_put_together_from_narrow_ones(make):
    cluster = make(4, widths=[4])
    submit(cluster, 1, 9999, kind="actor")
    cluster.sleep(3)
    (group,) = submit(cluster, 1, 1, kind="group", bundles=3)
    cluster.sleep(6)
    assert sorted(group.slots) == ["a/1", "a/2", "a/3"]


def test_a_groups_first_node_does_not_time_out_while_its_last_is_starting(make):
    cluster = make(4, hosts="ab", idle_s=1)
    cluster.hosts["b"].start_s = 600
    (group,) = submit(cluster, 1, 1, kind="group", bundles=8)
    cluster.sleep(20)
    assert group.began_at is None and nodes(cluster) == ["a/0+1+2+3"]
    assert len(cluster.judge.started) == 3  # With the head.


def test_minimums_start_side_by_side_and_never_give_way(make):
    top = {"available_node_types": {"w": {"min_workers": 3}, "w-4": {"min_workers": 1}}}
    cluster = make(8, (2, 4, 8), top=top)
    cluster.sleep(5)
    before = set(cluster.gcs.nodes)
    submit(cluster, 8, 1)
    cluster.sleep(30)
    assert nodes(cluster) == ["a/0+1+2+3", "a/4", "a/5", "a/6"] and before == set(cluster.gcs.nodes)
    assert "that the `min_workers` of" in reasons(cluster)[0]


def test_max_workers_holds_for_a_type_and_for_all(make):
    top = {"max_workers": 3, "available_node_types": {"w": {"max_workers": 2}}}
    cluster = make(8, top=top)
    submit(cluster, 1, 99, 4, "w")
    cluster.sleep(3)
    submit(cluster, 2, 99, 2)
    cluster.sleep(5)
    assert nodes(cluster) == ["a/0", "a/1", "a/2+3"]
    assert all("max_workers" in each for each in reasons(cluster))


@pytest.mark.parametrize("of_type", [True, False])
def test_nodes_above_a_lowered_limit_finish_their_work_first(make, of_type):
    cluster = make(4, ())
    (actor,) = submit(cluster, 1, 9999, kind="actor")
    work = submit(cluster, 1, 30, 9)
    cluster.sleep(10)
    limited = cluster.config["provider"][WRITTEN_KEY].setdefault("w", {}) if of_type else None
    (cluster.config if limited is None else limited)["max_workers"] = 2
    cluster.up_without_restart()
    cluster.sleep(10)
    assert len(nodes(cluster)) == 4
    cluster.sleep(20)
    assert len(nodes(cluster)) == 2 and actor.slots[0] in nodes(cluster)
    cluster.sleep(200)
    assert all(each.is_done for each in work) and len(cluster.judge.started) == 5  # With the head.


def test_a_gpu_out_of_service_takes_out_just_the_slots_that_contain_it(make):
    cluster = make(4)
    cluster.hosts["a"].cards[1].has_stranger = True
    cluster.sleep(10)
    slots = cluster.autoscaler.provider.cache.slots()
    assert [s.name for s, status in slots if not status.available] == ["a/1", "a/0+1", "a/0+1+2+3"]
    submit(cluster, 2, 99)
    submit(cluster, 4, 99)
    cluster.sleep(5)
    assert nodes(cluster) == ["a/2+3"] and reasons(cluster)[0].startswith("a/0+1+2+3 is busy: ")


def test_a_fault_ends_a_node_that_is_giving_way(make):
    cluster = make(4)
    submit(cluster, 1, 9999)
    cluster.sleep(15)
    submit(cluster, 4, 1)
    cluster.sleep(5)
    (node,) = (each.supervisor for each in cluster.gcs.nodes.values())
    node.cards[0].is_lost, node.cards[0].faulty_until = 1, cluster.clock.now + 999
    cluster.sleep(60)
    assert "the health check found" in node.ending


@pytest.mark.parametrize(
    ("work", "remedy"),
    [
        ({"gpus": 2}, "`- {gpus: [0, 1, 2, 3], gpus_per_slot: 2, types: w-2}` to provider.hosts.a"),
        ({"gpus": 3, "node_type": "big"}, "{gpus: [0, 1, 2], gpus_per_slot: 3, types: big}"),
        ({"gpus": 5}, "no host has over 4 GPUs"),
        ({"gpus": 1, "node_type": "typo"}, "has 'typo'; name a type"),
        ({"gpus": 1, "kind": "group", "bundles": 5}, "the cluster has only 4 GPUs"),
    ],
)
def test_work_that_no_slot_could_serve_says_what_to_add(make, work, remedy):
    cluster = make(4, widths=())
    submit(cluster, seconds=1, **work)
    cluster.sleep(3)
    (wait,) = cluster.waits()
    assert not wait.can_be_served and remedy in wait.why and not nodes(cluster)


def test_the_whole_host_is_a_size_whatever_its_count():
    with simulated(0, {"a": 3, "b": 2, "c": 6}) as lab:
        entries = [{"gpus_per_slot": each, "types": f"w-{each}"} for each in (1, 2, "all")]
        slots = [{"gpus": "all", **each} for each in entries]
        cluster = lab.cluster("own", dict.fromkeys("abc", slots))
        for gpus, slot in ((5, "c/0+1+2+3+4+5"), (3, "a/0+1+2"), (2, "b/0+1")):
            (work,) = submit(cluster, gpus, 99)
            lab.me.sleep(3)
            assert work.slots == (slot,)


def test_a_draining_node_does_not_count_against_max_workers(make):
    cluster = make(2, (), top={"max_workers": 1})
    submit(cluster, 1, 9999)
    cluster.sleep(5)
    cluster.gcs.preempt(*cluster.gcs.nodes)
    (work,) = submit(cluster, 1, 1)
    cluster.sleep(6)
    assert work.slots == ("a/1",)
