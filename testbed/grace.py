"""Work that needs a second to save itself when its node ends. Ray alone would kill it at once."""

import os
import tempfile

from testbed.cluster import next_result

SAVERS = """
    import signal, subprocess
    def start(name, **options):
        script = f"trap 'sleep 1; touch {FOLDER}/{name}; exit 1' TERM; echo; sleep 600 & wait"
        program = subprocess.Popen(["bash", "-c", script], stdout=subprocess.PIPE, **options)
        program.stdout.readline()
        return program
    def start_programs(name):
        from multiprocessing import resource_tracker
        resource_tracker.ensure_running()
        sys.kept = start(f"{name}-child"), start(f"{name}-session", start_new_session=True)
    def handle_sigterm(name):
        def save(*_):
            time.sleep(1)
            open(f"{FOLDER}/{name}-handler", "w").close()
            os._exit(0)
        signal.signal(signal.SIGTERM, save)
    def handle_it_for_a_while():
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: None))
    def actor(**options):
        return Holder.options(num_cpus=0, **PLACE, **options).remote()
    fresh = {"runtime_env": {"env_vars": {"LC_NUMERIC": "C"}}}
    plain, threaded, *handlers = actor(), actor(max_concurrency=2, **fresh), actor(), actor(**fresh)
    ray.get([
        plain.run.remote(handle_it_for_a_while),
        plain.run.remote(lambda: start_programs("forked")),
        threaded.run.remote(lambda: start_programs("fresh")),
        handlers[0].run.remote(lambda: handle_sigterm("forked")),
        handlers[1].run.remote(lambda: handle_sigterm("fresh")),
    ])
    waiting = threaded.run.remote(lambda: sys.kept[0].wait())
    result(ray.get(threaded.run.remote())["RAY_SLOTS_NODE_ID"])
    try: result(ray.get(waiting))
    except ray.exceptions.RayActorError: result("no outcome")
"""


def check_work_is_saved(cluster, slot, place, end):
    """`place` has the options that put an actor on the slot. `end` gets the node's id."""
    folder, late = tempfile.mkdtemp(dir=cluster.folder), "SIGKILL after the grace period"
    late_before = cluster.cli("logs", slot).count(late)
    with cluster.driver(f"\n    FOLDER, PLACE = {folder!r}, {place!r}{SAVERS}") as driver:
        end(next_result(driver.stdout))
        assert (outcome := next_result(driver.stdout)) == "no outcome", outcome
    kinds, log = ("child", "session", "handler"), cluster.cli("logs", slot)
    wanted = {f"{worker}-{each}" for worker in ("forked", "fresh") for each in kinds}
    assert not (lost := wanted.difference(os.listdir(folder))), f"{lost}\n{log}"
    assert log.count(late) <= late_before, log


def check_a_drain_saves_work(cluster, slot, place):
    def drain(_):
        cluster.cli("drain", slot, "--deadline", 0, "--wait")
        cluster.cli("uncordon", slot)

    check_work_is_saved(cluster, slot, place, drain)
