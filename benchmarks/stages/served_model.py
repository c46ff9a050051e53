"""From a request at zero instances to an answer, through uvicorn with diffusers imported."""

import collections
import functools
import time

from benchmarks import model
from benchmarks.stages.wake import QUESTION
from testbed.door import Client

APP = """
import functools, diffusers, fastapi, flan
from diffusers import DiffusionPipeline
app, answerer = fastapi.FastAPI(), functools.cache(flan.Answerer)
@app.post("/")
async def ask(request: fastapi.Request):
    return answerer().answer((await request.body()).decode())
"""


def _stage(rig, config, preload):
    model.slots(rig, config, types=["transformer"], preload=False)
    (rig.worker.sshd.home / "app.py").write_text(APP)
    command = "uvicorn app:app --port $RAY_SLOTS_PORT"
    config["provider"].update(
        stages={"transformer": {"command": command, "route": "/", "scale": {"cooldown_s": 2}}},
        http={"listen": f"{rig.head.ip}:8000", "auth": "none"},
        preload={"transformer": ["app"]} if preload else {},
    )


def measure(count):
    rigs = {
        name: model.up(f"uvicorn-{preload}", functools.partial(_stage, preload=preload))
        for name, preload in (("preloaded", True), ("not preloaded", False))
    }
    samples, answers = collections.defaultdict(list), set()
    for number in range(count + 1):  # The first round fills the caches, and is not counted.
        for name, rig in rigs.items():
            for each in rigs.values():
                each.await_workers(0)
                model.await_cached(each)
            time.sleep(1)
            began = time.monotonic()
            answers.add(Client(8000, ip=rig.head.ip).echo("/", "POST", QUESTION))
            samples[f"through uvicorn: {name}, s"] += [time.monotonic() - began] if number else []
    for rig in rigs.values():
        rig.close()
    return {**samples, "through uvicorn: different answers": [len(answers)]}
