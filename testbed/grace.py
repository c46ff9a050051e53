"""Work that needs a second to save itself when its node ends. Ray alone would kill it at once."""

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
        return Holder.options(num_cpus=0, resources={KIND: 0.1}, **options).remote()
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


def check_work_is_saved(cluster, slot, kind, end):
    """`end` gets the node's id."""
    (folder := cluster.folder / f"saved-{len(list(cluster.folder.glob('saved-*')))}").mkdir()
    with cluster.driver(f"\n    FOLDER, KIND = {str(folder)!r}, {kind!r}{SAVERS}") as driver:
        end(next_result(driver.stdout))
        assert next_result(driver.stdout) == "no outcome"
    kinds = "child", "session", "handler"
    wanted = {f"{worker}-{each}" for worker in ("forked", "fresh") for each in kinds}
    assert {each.name for each in folder.iterdir()} == wanted
    assert "SIGKILL after the grace period" not in cluster.cli("logs", slot)


def check_a_drain_saves_work(cluster, slot, kind):
    def drain(_):
        cluster.cli("drain", slot, "--deadline", 0, "--wait")
        cluster.cli("uncordon", slot)

    check_work_is_saved(cluster, slot, kind, drain)
