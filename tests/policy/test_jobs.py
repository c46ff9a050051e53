"""The order of jobs, in the simulator."""

import contextlib
import itertools
import random

import pytest

from ray_slots.model.demand import Condition
from ray_slots.model.jobs import QueuedJob, Ruling
from testbed.simulator.jobs import SimulatedJobs
from testbed.simulator.scenario import waited
from testbed.simulator.world import simulated

ANY = [{"gpus": "0-3", "types": "w"}, {"gpus": "0-3", "gpus_per_slot": "any", "types": "wide"}]


@pytest.fixture
def make():
    with contextlib.ExitStack() as stack:
        labs = []

        def queues(count=1, hosts="a", slots=ANY):
            labs.append(lab := stack.enter_context(simulated(0, dict.fromkeys(hosts, 4))))
            # The queue wakes the scheduler, and ten rounds a second would take most of the time.
            options = {"speedups_off": ["early-tick"]}
            clusters = [
                lab.cluster(f"c{n}", dict.fromkeys(hosts, slots), **options) for n in range(count)
            ]
            for host in lab.hosts.values():
                host.start_s, host.stop_s = 1, 0.5
            lab.me.sleep(3)
            return lab, *map(SimulatedJobs, clusters)

        yield queues
        assert [each for lab in labs for each in lab.judge.violations + lab.clock.crashes] == []


def test_later_narrow_jobs_do_not_pass_a_wide_one_however_long_it_waits(make):
    lab, jobs = make()
    first, wide = jobs.submit(150), jobs.submit(5, gpus=4)
    later = [jobs.submit(5) for _ in range(8)]
    lab.me.sleep(140)
    assert first.began_at and not any(each.began_at for each in [wide, *later])
    assert "job 2, which came first" in jobs.why(later[0]) and "has a job" in jobs.why(wide)
    lab.me.sleep(50)
    assert waited(wide) < 160 and all(each.began_at > wide.began_at for each in later)


def test_they_pass_it_on_gpus_that_it_is_not_waiting_for(make):
    lab, jobs = make(hosts="ab")
    running = [jobs.submit(60, gpus=3), jobs.submit(60, gpus=2)]
    wide, later, last = jobs.submit(5, gpus=4), jobs.submit(99), jobs.submit(99)
    lab.me.sleep(20)
    assert later.work.slots[0][0] == running[0].work.slots[0][0]  # The fuller host.
    assert not (wide.began_at or last.began_at)


@pytest.mark.parametrize(("limit_s", "passes"), [(20, True), (70, False), (0, False)])
@pytest.mark.parametrize("first_limit_s", [100, 0])
def test_one_passes_if_the_time_limits_show_that_it_will_be_done(
    make, limit_s, passes, first_limit_s
):
    lab, jobs = make()
    jobs.submit(90, time_s=first_limit_s)
    lab.me.sleep(4)
    wide, later = jobs.submit(5, gpus=4), jobs.submit(10, time_s=limit_s)
    lab.me.sleep(10)
    assert bool(later.began_at) == (passes and first_limit_s > 0) and not wide.began_at


def test_a_long_queue_runs_in_order_on_the_same_nodes_and_holds_back_no_other_type(make):
    lab, jobs = make(slots=[{"gpus": "0-2", "types": "w"}, {"gpus": 3, "types": "x"}])
    queue = [jobs.submit(1, node_type="w") for _ in range(1000)]
    other, hopeless = jobs.submit(1, node_type="x"), jobs.submit(1, gpus=5)
    lab.me.sleep(25)
    begun = [each.number for each in queue if each.work]
    assert len(begun) > 30 and begun == list(range(1, len(begun) + 1))
    assert max(wait.count for wait in lab.clusters[0].waits()) > 900
    assert other.is_done and len(lab.judge.started) == 5  # With the head.
    assert jobs.queue.verdicts[hopeless.number].ruling is Ruling.HOPELESS


def test_two_users_with_long_queues_each_get_half(make):
    lab, one, other = make(2)
    queues = [[one.submit(20) for _ in range(60)]]
    lab.me.sleep(10)
    queues.append([other.submit(20) for _ in range(60)])
    lab.me.sleep(25)
    launches = len(lab.judge.started)
    for _ in range(8):
        lab.me.sleep(10)
        assert [len(each.gcs.nodes) for each in lab.clusters] == [2, 2]
    assert len(lab.judge.started) == launches


def test_the_tasks_of_a_running_job_are_not_held_back_by_a_job_that_waits(make):
    lab, jobs = make()
    jobs.submit(100), jobs.submit(5, gpus=4)
    lab.me.sleep(5)
    task = lab.clusters[0].gcs.submit(None, 1, gpus=2)
    lab.me.sleep(10)
    assert task.is_done


@pytest.mark.parametrize("task_s", [0.5, 40])
def test_a_job_and_a_stream_of_tasks_take_turns(make, task_s):
    lab, jobs = make(slots=[{"gpus": 0, "types": "w"}])
    gcs = lab.clusters[0].gcs
    stream = [gcs.submit(None, task_s, gpus=1) for _ in range(200)]
    lab.me.sleep(5)
    job = jobs.submit(1)
    lab.me.sleep(max(10, task_s) + 10)
    assert job.is_done and not jobs.returns
    assert any(task.began_at and task.began_at > job.began_at for task in stream)


def test_a_job_whose_slot_is_taken_first_keeps_its_place(make):
    lab, jobs = make(slots=[{"gpus": 0, "types": "w"}])
    first, second = jobs.submit(1), jobs.submit(1)
    while not first.work:
        lab.me.sleep(0.01)
    gcs = lab.clusters[0].gcs
    actor = gcs.submit(None, 10, gpus=1, kind="actor")
    gcs.waiting.reverse()
    lab.me.sleep(30)
    assert actor.began_at < first.began_at < second.began_at


@pytest.mark.parametrize("seed", [0, 1])
def test_on_one_host_no_job_delays_an_earlier_one_and_all_run_through_restarts(make, seed):
    lab, jobs = make()
    chance = random.Random(seed)
    queue = [jobs.submit(chance.uniform(1, 6), chance.choice([1, 1, 2, 3, 4])) for _ in range(16)]
    for _ in range(200):
        lab.me.sleep(1)
        if chance.random() < 0.03:
            lab.clusters[0].restart_autoscaler()
        if all(each.is_done for each in queue):
            break
    admitted_at = [each.work.submitted_at for each in queue]
    assert all(one <= other + 1e-3 for one, other in itertools.pairwise(admitted_at))


def test_rays_label_selectors_are_read():
    selector = {"a": "x", "b": "!x", "c": "in(y, x)", "d": "!in(x)"}
    assert QueuedJob(1, "1", {}, selector).bundle.selectors == (
        (
            Condition("a", ("x",)),
            Condition("b", ("x",), is_among=False),
            Condition("c", ("x", "y")),
            Condition("d", ("x",), is_among=False),
        ),
    )
