"""From the demand for an actor to a real model's first answer, and the memory of several."""

import collections
import functools
import json
import random
import re
import sys
import time

from benchmarks import latency
from testbed import models
from testbed.system import parent, processes, until

NAME = "google/flan-t5-base"
TYPES = ["transformer", "decoder"]
DRIVER = """
import json, os, sys, tempfile, time, ray
os.chdir(tempfile.mkdtemp())
with open("job.py", "w") as file:
    file.write("QUESTION = 'translate English to German: The house is small.'")
settings = {"working_dir": ".", "env_vars": {"JOB_SETTING": "1"}}
ray.init(address=sys.argv[1], runtime_env=settings, logging_level=40, log_to_driver=False)
@ray.remote
class Model:
    def __init__(self):
        import job, flan
        self.answerer, self.question = flan.Answerer(), job.QUESTION
    def answer(self):
        began = time.time()
        return self.answerer.answer(self.question), time.time() - began
kept, answers, sys.stdout = [], sys.stdout, open("/dev/null", "w")
for line in sys.stdin:
    command, shapes = json.loads(line)
    began = time.time()
    if command == "count":
        kept.clear()
        value = sum(node["Alive"] for node in ray.nodes()) - 1
    else:
        kept.append(Model.options(**shapes).remote())
        value = [*ray.get(kept[-1].answer.remote()), time.time() - began]
    print("RESULT " + json.dumps(value), file=answers, flush=True)
"""


def on(kind):
    return {"num_gpus": 1, "resources": {kind: 1}}


def give_model(rig):
    given = {**models.variables(NAME), "PYTHONPATH": f"${{PYTHONPATH:-{models.EXAMPLE}}}"}
    for host in (rig.head, rig.worker):
        with (host.sshd.home / ".bashrc").open("a") as file:
            file.writelines(f"export {name}={value}\n" for name, value in given.items())


def slots(rig, config, gpus=7, types=TYPES, preload=True):
    latency.one_slot(rig, config)
    config["provider"]["hosts"]["worker"]["slots"] = [{"gpus": gpus, "types": types}]
    config["provider"]["preload"] = {kind: ["flan"] for kind in types if preload}
    config["provider"]["preload_memory"] = "8GiB"


def await_cached(rig, count=1):
    """Until the slots are warm, and the preloads have loaded."""
    latency.await_warm(rig, count)
    files = "state/clusters/*/*/preloads/*/status.json"

    def states():
        return [json.loads(path.read_text()) for path in rig.worker.sshd.folder.glob(files)]

    until(lambda: all(each["phase"] == "ready" for each in states()), 180, states)


def up(name, provider, script=DRIVER):
    rig = latency.Rig(f"model-{name}", provider, script)
    give_model(rig)
    rig.cluster.up()
    return rig


def measure(count):
    preloaded = up("with", slots)
    plain = up("without", functools.partial(slots, preload=False))
    local = up("local", latency.local)
    samples, answers, kind = collections.defaultdict(list), set(), 0
    cases = {
        "preloaded": preloaded,
        "preloaded, changing type": preloaded,
        "not preloaded": plain,
        "local provider": local,
    }
    for number in range(count + 1):  # The first round fills the caches, and is not counted.
        for name, rig in cases.items():
            for each in (preloaded, plain, local):
                each.await_workers(0)
            await_cached(preloaded)
            await_cached(plain)
            kind += "changing" in name
            shape = {"num_cpus": 1} if rig is local else on(TYPES[kind % 2 * (rig is preloaded)])
            time.sleep(random.uniform(1, 1 + latency.LOCAL_TICK_S if rig is local else 2))
            answer, inference_s, seconds = rig.ask("answer", shape)
            answers.add(answer)
            if number:
                samples[f"first answer: {name}, s"].append(seconds)
                samples[f"less the model's work: {name}, s"].append(seconds - inference_s)
        print({name: round(each[-1], 2) for name, each in samples.items()}, file=sys.stderr)
    for rig in (preloaded, plain, local):
        rig.close()
    return {**samples, "first answer: different answers": [len(answers)], **_memory()}


def _memory():
    """Of a host with one slot, and one with four. Each slot has an actor that has answered."""
    found = {}
    for count in (1, 4):
        rig = up(count, functools.partial(slots, gpus=f"0-{count - 1}", types=TYPES[:1]))
        await_cached(rig, count)
        for _ in range(count):
            rig.ask("answer", on(TYPES[0]))
        time.sleep(10)  # For Ray's helpers to finish starting.
        every = processes(HOME=str(rig.worker.sshd.home))
        typed = processes(HOME=str(rig.worker.sshd.home), RAY_SLOTS_TYPE=TYPES[0])
        forks = processes(HOME=str(rig.worker.sshd.home), _RAY_SLOTS_FORKED="")
        agents = {pid for pid, line in every.items() if re.match(r"ray::\w+Agent", line)}
        own = forks.keys() - agents - set(map(parent, agents))
        own |= {pid for pid, line in typed.items() if line.startswith("ray-slots: preload")}
        found[f"model memory: {count} running, whole host, MB"] = [latency.megabytes(every)]
        found[f"model memory: {count} running, preload and forks, MB"] = [latency.megabytes(own)]
        rig.close()
    return found
