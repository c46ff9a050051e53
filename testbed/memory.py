"""A host that is short of memory. With a threshold of 1%, it always is."""

import json
import re

from testbed.system import alive, until

SHORT = {
    "RAY_memory_usage_threshold": "0.01",
    "RAY_timeout_ms_task_wait_for_death_info": 60000,  # After 1 s, Ray calls an actor unavailable.
}
SMALL = {"memory": "600MiB", "object_store_memory": "100MiB"}
SLOTS = [{"gpus": 0, "types": "greedy", **SMALL}, {"gpus": 1, "types": "quiet", "memory": "4GiB"}]
FILL = """
    def fill():
        sys.kept = b"x" * 800 * 2**20
        time.sleep(LINGER_S)
        return "survived"
    def outcome(reference):
        try: return ray.get(reference)
        except Exception as error: return type(error).__name__
"""


def _kills(cluster):
    events = json.loads(cluster.cli("events", "--json"))["events"]
    return [(e["slot"], e["cause"]) for e in events if "out of memory" in e["cause"]]


def check_only_the_greedy_lose(cluster):
    script = f"""{FILL}
    on_head = {{"num_cpus": 0, "resources": {{"node:__internal_head__": 0.01}}}}
    actor = Holder.options(name="head", lifetime="detached", **on_head).remote()
    spared = [ray.get(actor.run.remote())["pid"], keep_busy("quiet", "quiet")["pid"]]
    LINGER_S = 200
    task = outcome(ray.remote(max_retries=0, **on("greedy"))(fill).remote())
    result([spared, [task, outcome(Holder.options(**on("greedy")).remote().run.remote(fill))]])
    """
    spared, outcomes = cluster.drive_until_printed(script, "ray-slots: out of memory")
    assert outcomes == ["WorkerCrashedError", "ActorDiedError"], cluster.cli("logs", "localhost")
    assert all(map(alive, spared))
    found = until(lambda: _kills(cluster))
    assert {slot for slot, _ in found} == {"localhost/0"}
    figures = re.search(r"(\S+) GiB of the host's (\S+) GiB .* with (\S+) GiB of 0.68", found[0][1])
    hosts_use, hosts_size, slots_use = map(float, figures.groups())
    assert 0.68 <= slots_use < hosts_use < 0.9 * hosts_size
    assert figures[0] in cluster.output
