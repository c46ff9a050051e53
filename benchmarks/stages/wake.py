"""From a request at zero instances to a real model's answer."""

import collections
import random
import sys
import time

from benchmarks import latency, model
from testbed.door import Client

QUESTION = "translate English to German: The house is small."
# Serve adds a replica without delay, and has no proxy to start on the worker.
APPLICATION = """
from ray import serve
serve.start(proxy_location="HeadOnly", http_options={"host": "0.0.0.0"})
scaling = {"min_replicas": 0, "max_replicas": 1, "upscale_delay_s": 0, "downscale_delay_s": 2}
scaling.update(look_back_period_s=2, metrics_interval_s=0.2)
@serve.deployment(autoscaling_config=scaling, ray_actor_options={"num_cpus": 1})
class Model:
    def __init__(self):
        import flan
        self.answerer = flan.Answerer()
    async def __call__(self, request):
        return self.answerer.answer((await request.body()).decode())
serve.run(Model.bind())
"""


def _stage(rig, config):
    model.slots(rig, config, types=["transformer"])
    stage = {"command": "python -m answer", "route": "/", "scale": {"min": 0, "cooldown_s": 2}}
    http = {"listen": f"{rig.head.ip}:8000", "auth": "none"}
    config["provider"].update(stages={"transformer": stage}, http=http)


def measure(count):
    ours = model.up("stage", _stage)
    local = model.up(
        "serve", latency.local, latency.DRIVER.replace("kept, ", f"{APPLICATION}kept, ", 1)
    )
    cases = {"preloaded stage": ours, "Serve on the local provider": local}
    samples, answers = collections.defaultdict(list), set()
    for number in range(count + 1):  # The first round fills the caches, and is not counted.
        for name, rig in cases.items():
            ours.await_workers(0)
            local.await_workers(0)
            model.await_cached(ours)
            time.sleep(random.uniform(1, 1 + latency.LOCAL_TICK_S if rig is local else 2))
            began = time.monotonic()
            status, answer = Client(8000, ip=rig.head.ip).text("/", "POST", QUESTION)
            samples[f"wake: {name}, s"] += [time.monotonic() - began] * bool(number)
            assert status == 200, answer
            answers.add(answer.strip())
        print({name: each[-1:] for name, each in samples.items()}, file=sys.stderr)
    for rig in cases.values():
        rig.close()
    return {**samples, "wake: different answers": [len(answers)]}
