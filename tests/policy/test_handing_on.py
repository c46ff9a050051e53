"""Nodes that hand GPUs on, nodes of any size, and queues that take turns, in the simulator."""

import contextlib
import json
from pathlib import Path

import pytest

from ray_slots.controllers import giving_way
from ray_slots.protocol import paths
from testbed.simulator.scenario import submit, waited
from testbed.simulator.world import simulated

SLOW_ROUNDS = {"speedups_off": ["early-tick"]}


def like_init(gpus=4):
    narrow = {"gpus": f"0-{gpus - 1}", "types": "w"}
    return [narrow, {**narrow, "gpus_per_slot": "any", "types": "wide"}]


@pytest.fixture
def make():
    with contextlib.ExitStack() as stack:
        labs = []

        def clusters(count=1, gpus=4, slots=None, prepare=lambda host: None, **more):
            labs.append(lab := stack.enter_context(simulated(0, {"a": gpus})))
            host = lab.hosts["a"]
            prepare(host)
            more = {"top": {"max_workers": gpus}, "idle_s": 60, **SLOW_ROUNDS, **more}
            hosts = {"a": slots or like_init(gpus)}
            made = [lab.cluster(f"c{number}", hosts, **more) for number in range(count)]
            host.start_s, host.stop_s = 1, 0.5
            lab.me.sleep(3)
            return lab.me.sleep, *made

        yield clusters
        assert [each for lab in labs for each in lab.judge.violations + lab.clock.crashes] == []


def nodes(cluster):
    """Each one's slot, with the GPUs that it still has."""
    supervisors = (each.supervisor for each in cluster.gcs.nodes.values())
    return sorted((each.slot, [card.index for card in each.cards]) for each in supervisors)


def remarks(cluster):
    return list(json.loads(Path(cluster.folder, paths.REMARKS_FILE).read_text()).values())


def launches(cluster):
    return len(cluster.judge.started)


@pytest.mark.parametrize(
    ("left", "why"),
    [({"owns_s": 200}, "a worker that owns"), ({"stores_s": 200}, "objects in its store")],
)
def test_a_node_hands_on_its_gpu_and_ends_when_nothing_needs_it(make, left, why):
    sleep, cluster = make()
    submit(cluster, 1, 1, **left)
    sleep(5)
    (wide,) = submit(cluster, 4, 1)
    sleep(150)
    assert waited(wide) < 12 and nodes(cluster) == [("a/0", [])] and why in remarks(cluster)[0]
    sleep(70)
    assert nodes(cluster) == []


def test_an_owner_does_not_time_out(make):
    sleep, cluster = make()
    submit(cluster, 1, 1, owns_s=200)
    sleep(190)
    assert nodes(cluster) == [("a/0", [0])] and "one of its workers owns" in remarks(cluster)[0]
    sleep(30)
    assert nodes(cluster) == []


def test_a_new_autoscaler_goes_on_with_a_node_that_lingers(make):
    sleep, cluster = make()
    submit(cluster, 1, 1, owns_s=60)
    sleep(5)
    (wide,) = submit(cluster, 4, 1)
    sleep(2.5)
    cluster.restart_autoscaler()
    sleep(150)
    assert wide.is_done and nodes(cluster) == []


def test_results_move_to_the_head_only_where_many_nodes_linger(make, monkeypatch):
    monkeypatch.setattr(giving_way, "_MOST_STORING", 2)
    sleep, cluster = make()
    submit(cluster, 1, 4, 4, stores_s=9999)
    sleep(10)
    submit(cluster, 4, 1)
    sleep(30)
    assert [gpus for _, gpus in nodes(cluster)] == [[], [], [0, 1, 2, 3]]


@pytest.mark.parametrize("kind", ["task", "actor", "group"])
def test_work_without_a_gpu_starts_none_and_keeps_none(make, kind):
    sleep, cluster = make()
    submit(cluster, 0, 20, 500, kind=kind)
    sleep(10)
    assert nodes(cluster) == [("a/cpu", [])]
    four = submit(cluster, 1, 30, 4, cpus=0, kind="actor")  # As many as `max_workers` allows.
    sleep(5)
    assert all(each.began_at for each in four)
    (wide,) = submit(cluster, 4, 1, cpus=0)
    sleep(45)
    assert wide.is_done


def test_a_file_that_has_slots_without_a_gpu_gets_no_other(make):
    sleep, cluster = make(slots=[{"gpus": "0-3", "types": "w"}, {"count": 1, "types": "mine"}])
    (work,) = submit(cluster, 0, 1)
    sleep(5)
    assert work.slots == ("a/cpu-0",) and not cluster.autoscaler.provider.cache.slot("a/cpu")


@pytest.mark.parametrize("kind", ["task", "actor", "group"])
def test_narrow_work_on_a_wide_node_leaves_the_rest_to_a_colleague(make, kind):
    sleep, own, other = make(2)
    submit(own, 4, 1)
    sleep(8)
    (narrow,) = submit(own, 1, 100, kind=kind)
    sleep(3)
    assert narrow.slots == ("a/wide-0",) and remarks(own) == ["3 of its 4 GPUs are idle"]
    (three,) = submit(other, 3, 1)
    sleep(15)
    assert three.gpus == (1, 2, 3) and nodes(own) == [("a/wide-0", [0])]
    assert not any(each.is_draining for each in own.gcs.nodes.values())
    sleep(100)
    assert narrow.is_done and nodes(own) == []


@pytest.mark.parametrize(("busy", "gpus"), [((0, 3), (1, 2)), ((2,), (0, 1, 3))])
def test_any_free_gpus_make_a_node(make, busy, gpus):
    sleep, cluster = make()
    for gpu in range(4):
        submit(cluster, 1, 999 if gpu in busy else 20, kind="actor")
        sleep(4)
    sleep(20)
    (wide,) = submit(cluster, len(gpus), 1)
    sleep(8)
    assert wide.gpus == gpus


@pytest.mark.parametrize("left", [{}, {"stores_s": 99}, {"owns_s": 99}])
@pytest.mark.parametrize("before", [[1, 1, 1, 1], [2, 2], [3, 1]])
def test_a_packed_group_is_not_spread_over_idle_nodes_that_could_be_joined(make, before, left):
    sleep, cluster = make()
    for gpus in before:
        submit(cluster, gpus, 15, **left)
        sleep(3)
    sleep(20)
    assert len(nodes(cluster)) == len(before)
    (group,) = submit(cluster, 1, 5, kind="group", bundles=4)
    sleep(15)
    assert waited(group) < 8 and len(set(group.slots)) == 1


def test_a_packed_group_whose_gpus_cannot_be_joined_gets_several_nodes(make):
    def prepare(host):
        for card in host.cards[2:]:
            card.name = "NVIDIA L4"

    sleep, cluster = make(prepare=prepare)
    submit(cluster, 1, 5, 4)
    sleep(15)
    before = launches(cluster)
    groups = submit(cluster, 1, 5, 3, kind="group", bundles=4)
    sleep(40)
    assert [len(set(group.slots)) for group in groups] == [2, 2, 2]
    assert launches(cluster) == before + 2


def test_a_packed_group_uses_the_nodes_that_a_minimum_keeps(make):
    types = {"w": {"min_workers": 4}}
    sleep, cluster = make(top={"max_workers": 4, "available_node_types": types})
    sleep(10)
    before = launches(cluster)
    (group,) = submit(cluster, 1, 5, kind="group", bundles=2)
    sleep(30)
    assert waited(group) == 0 and launches(cluster) == before


def test_the_best_connected_gpus_are_joined_even_past_an_idle_node(make):
    def link(host):
        for one, other in ((0, 3), (3, 0)):
            host.cards[one].nvlinks = (f"bus-{other}",)

    sleep, cluster = make(prepare=link)
    (narrow,) = submit(cluster, 1, 1)
    sleep(6)
    (pair,) = submit(cluster, 2, 1)
    sleep(8)
    assert (narrow.gpus, pair.gpus) == ((0,), (0, 3))


@pytest.mark.parametrize("gpus", [1, 2])
def test_work_gets_the_model_that_it_names(make, gpus):
    def mix(host):
        for card, name in zip(host.cards, ["H100", "L4", "H100", "L4"], strict=True):
            card.name = f"NVIDIA {name}"

    sleep, cluster = make(prepare=mix)
    (work,) = submit(cluster, gpus, 1, node_type="accelerator_type:L4")
    sleep(6)
    assert work.gpus == (1, 3)[:gpus]


def test_work_that_needs_all_of_the_hosts_cpus_needs_only_its_own_gpu(make):
    sleep, cluster = make()
    submit(cluster, 1, 999, kind="actor")
    sleep(4)
    cpus = cluster.autoscaler.provider.context.plan.facts["a"].cpus
    (work,) = submit(cluster, 1, 1, cpus=cpus)
    sleep(5)
    assert work.gpus == (1,)


@pytest.mark.parametrize("is_a_colleague", [False, True])
def test_gpus_are_not_held_for_a_waiter_that_depends_on_them(make, is_a_colleague):
    sleep, own, other = make(2)
    (parent,) = submit(own, 1, 20)
    sleep(4)
    (wide,) = submit(other if is_a_colleague else own, 4, 1)
    sleep(12)
    (child,) = submit(own, 1, 1, parent=parent)
    sleep(30)
    assert waited(child) < 10 and wide.is_done


@pytest.mark.parametrize("kind", ["actor", "group"])
def test_a_queue_reuses_its_nodes_and_a_colleague_waits_for_one_trial(make, kind):
    sleep, own, other = make(2)
    trials = submit(own, 1, 15, 40, kind=kind)
    sleep(50)
    assert launches(own) == 2 + 4 and sum(each.is_done for each in trials) >= 8
    (work,) = submit(other, 1, 1)
    sleep(150)
    assert waited(work) < 15 + 8 and all(each.is_done for each in trials)


@pytest.mark.parametrize("kind", ["task", "actor", "group"])
def test_the_types_of_one_slot_take_turns(make, kind):
    sleep, cluster = make(gpus=1, slots=[{"gpus": 0, "types": ["encoder", "decoder"]}])
    stream = submit(cluster, 1, 2, 100, "encoder", kind=kind)
    sleep(5)
    (work,) = submit(cluster, 1, 1, node_type="decoder")
    sleep(40)
    assert waited(work) < 18 and launches(cluster) == 1 + 3
    assert any((each.began_at or 0) > work.began_at for each in stream)


def test_a_turn_is_a_multiple_of_the_nodes_start(make):
    sleep, cluster = make(gpus=1, slots=[{"gpus": 0, "types": ["x", "y"]}], warm_slots_per_host=0)
    cluster.hosts["a"].least_start_s = 60
    work = [*submit(cluster, 1, 5, 200, "x"), *submit(cluster, 1, 5, 200, "y")]
    sleep(750)
    assert launches(cluster) <= 1 + 4 and sum(each.is_done for each in work) * 5 > 0.65 * 750


def test_a_group_that_is_made_anew_every_minute_keeps_its_place_behind_long_tasks(make):
    sleep, cluster = make(warm_slots_per_host=0)
    for place in range(4):
        submit(cluster, 1, 130 + 60 * place)
    submit(cluster, 1, 310, 99)
    sleep(10)
    for _ in range(12):
        (group,) = submit(cluster, 1, 5, kind="group", bundles=4)
        sleep(60)
        if group.began_at:
            break
        cluster.gcs.waiting.remove(group)
        sleep(3)
    assert group.began_at and group.began_at < cluster.gcs.waiting[0].submitted_at + 330


def test_gpus_do_not_stand_empty_for_ever_beside_work_that_does_not_end(make):
    sleep, cluster = make(warm_slots_per_host=0)
    submit(cluster, 1, 10**6)
    stream = submit(cluster, 1, 30, 999)
    sleep(20)
    submit(cluster, 1, 1, kind="group", bundles=4)
    sleep(100)
    before, since = launches(cluster), cluster.clock.now
    sleep(400)
    assert launches(cluster) == before
    assert sum((each.began_at or 0) > since for each in stream) >= 3 * (400 // 30)


def test_a_colleague_is_not_stuck_on_the_tasks_that_do_not_end(make):
    sleep, own, other = make(2, warm_slots_per_host=0)
    submit(own, 1, 10**6, 3)
    sleep(5)
    submit(own, 1, 20, 999)
    sleep(15)
    (work,) = submit(other, 1, 1)
    sleep(230)
    assert work.is_done
