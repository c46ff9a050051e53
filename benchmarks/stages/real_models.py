"""Services that start in minutes and that batch, with default settings.

But for `parallel`, a service's time is simulated by sleeping. Everything else is real.
"""

import collections
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.stages.swaps import CLIENT, seconds_of, up
from testbed import door, llama
from testbed.namespaces import FOLDER
from testbed.system import Process, accepts, until

_STEPS = {"encoder": 0.3, "transformer": 3, "decoder": 0.3}


def _stage(name, **options):
    return door.model_stage(FOLDER, name, **options)


def _work(name):
    return CLIENT.echo(f"/{name}/work")


def _loads(cluster):
    return cluster.stage_log().count("created a ")


def _answers(ask, clients, seconds):
    """Those that come within that time."""
    with door.Load(lambda: bool(ask()), clients).running() as load:
        time.sleep(seconds)
        count = load.answered.total()
    assert not load.failures, load.failures
    return count


def slow_start(_):
    cluster = up("slow", {"a": _stage("a", start_s=150)})
    first_s = seconds_of(_work, "a")
    time.sleep(160)
    later_s = seconds_of(_work, "a")
    cluster.down()
    return {"150 s start: first answer, s": [first_s], "150 s start: 160 s later, s": [later_s]}


def turns(_):
    cluster = up("turns", {name: _stage(name, start_s=40, request_s=0.5) for name in "ab"})
    _work("a")
    with door.Load(lambda: bool(_work("a")), 2).running() as load:
        waited_s = seconds_of(_work, "b")
    cluster.down()
    return {
        "two 40 s models: the second's wait, s": [waited_s],
        "two 40 s models: failed requests": [len(load.failures)],
    }


def batches(_):
    """The stage has had no request before, so its concurrency has to be found meanwhile."""
    stage = _stage("a", start_s=20, request_s=2, at_once=32) | {"scale": {"min": 1}}
    cluster = up("batches", {"a": stage}, gpus=2)
    host, _, port = until(lambda: cluster.instances("a"))[0]["address"].partition(":")
    direct = door.Client(int(port), ip=host)
    samples = {
        "32 clients: direct, answers": [_answers(lambda: direct.echo("/work"), 32, 21)],
        "32 clients: door, answers": [_answers(lambda: _work("a"), 32, 21)],
    }
    cluster.down()
    return samples


def beside_a_sweep(_):
    cluster = up("sweep", {"a": _stage("a", start_s=10)}, gpus=2)
    _work("a")
    script = """
        task = ray.remote(num_gpus=1)(lambda: time.sleep(5))
        began = time.monotonic()
        ray.get([task.remote() for _ in range(18)])
        result(time.monotonic() - began)
    """
    waits = []
    with ThreadPoolExecutor() as pool:
        sweep = pool.submit(cluster.drive, script)
        while not sweep.done():
            time.sleep(2)
            waits.append(seconds_of(_work, "a"))
    loads = _loads(cluster)
    cluster.down()
    return {
        "beside a sweep: longest wait, s": [max(waits)],
        "beside a sweep: loads": [loads],
        "beside a sweep: 18 tasks of 5 s, s": [sweep.result()],
    }


def three_steps(_):
    """From zero, for 106 s. The fixed split has had its start before."""
    samples = {}
    for name, counts in {"fixed by hand": (1, 4, 1), "default": None}.items():
        stages = {step: _stage(step, start_s=3, request_s=cost) for step, cost in _STEPS.items()}
        for step, count in zip(_STEPS, counts or (), strict=False):
            stages[step]["scale"] = {"min": count, "max": count}
        for step, stage in stages.items():
            stage["slot_type"] = step
        cluster = up(name.replace(" ", "-"), stages, types=list(_STEPS), gpus=6)
        with door.Load(lambda: all(map(_work, _STEPS)), 24).running() as load:
            time.sleep(30)
            early, loads = load.answered.total(), _loads(cluster)
            time.sleep(76)
            samples[f"three steps: {name}, answers"] = [load.answered.total()]
            samples[f"three steps: {name}, after 30 s"] = [load.answered.total() - early]
            samples[f"three steps: {name}, loads"] = [_loads(cluster)]
            samples[f"three steps: {name}, loads after 30 s"] = [_loads(cluster) - loads]
        assert not load.failures, load.failures
        cluster.down()
    return samples


def sleep(count):
    """The stand-in sleeps and wakes at once, so all of the time is ours."""
    paths = {"sleep_path": "/sleep?level=1", "wake_path": "/wake_up"}
    stages = {name: _stage(name, mib=70_000, asleep_mib=1500) | paths for name in "ab"}
    cluster = up("sleep", stages)
    pids = {_work(name)["pid"] for name in "ab"}
    times = [seconds_of(_work, name) for name in "ab" * count]
    assert _work("a")["pid"] in pids
    cluster.down()
    return {"swap by sleep, s": times}


def parallel(count):
    """A real `llama-server` with eight slots, and eight clients."""
    import openai

    command = f"{llama.server()} -m {llama.model_file()} -c 4096 --parallel 8 --port"
    stage = llama.stage(llama.model_file(), "chat") | {"command": f"exec {command} $RAY_SLOTS_PORT"}
    cluster, samples = up("parallel", {"chat": stage}), collections.defaultdict(list)
    asked = {"messages": [{"role": "user", "content": "Tell a story."}], "max_tokens": 32}

    def tokens_a_second(port):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="x", max_retries=0)

        def ask(_):
            reply = client.chat.completions.create(model="chat", temperature=0, **asked)
            return reply.usage.completion_tokens

        ask(0)
        with client, ThreadPoolExecutor(8) as pool:
            began = time.monotonic()
            return sum(pool.map(ask, range(32))) / (time.monotonic() - began)

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with Process([*command.split(), "8080"], **quiet) as server:
        until(lambda: accepts(8080) and door.Client(8080).text("/health")[0] == 200)
        for _ in range(count):
            for name, port in {"door": 8000, "direct": 8080}.items():
                samples[f"llama-server --parallel 8: {name}, tokens/s"].append(
                    tokens_a_second(port)
                )
        server.terminate()
    (shown,) = cluster.status()["stages"]
    cluster.down()
    return {**samples, "llama-server --parallel 8: concurrency found": [shown["concurrency"]]}
