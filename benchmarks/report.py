"""Samples to figures, and figures against their targets."""

from statistics import median

PIPELINES = [(0.3, 3, 0.3), (1.4, 0.5, 2.2)]  # Each step's seconds.
LINKS = {"1 Gbit/s": "1gbit", "10 Gbit/s": "10gbit"}
# A figure, what it is divided by, and the bound on the result.
TARGETS = [
    ("first answer: not preloaded, s", "first answer: preloaded, s", ">=", 10),
    ("less the model's work: not preloaded, s", "less the model's work: preloaded, s", ">=", 10),
    ("through uvicorn: not preloaded, s", "through uvicorn: preloaded, s", ">=", 10),
    ("through uvicorn: different answers", None, "<=", 1),
    ("first answer: local provider, s", "first answer: preloaded, s", ">=", 20),
    ("first answer: preloaded, changing type, s", "first answer: preloaded, s", "<=", 1.3),
    ("first answer: different answers", None, "<=", 1),
    *(
        (f"model memory: 4 running, {what}, MB", f"model memory: 1 running, {what}, MB", "<=", 1.3)
        for what in ("whole host", "preload and forks")
    ),
    ("launch: local provider, s", "launch: cached slot, s", ">=", 30),
    ("launch: cached slot, s", "launch: bare ray start, s", "<", 0.5),
    ("launch: local provider, s", "launch: cold slot, s", ">=", 2.5),
    ("cached launch: in a container, s", "cached launch: bare, s", "<=", 1.5),
    ("ray up: local provider, s", "ray up: ray-slots, s", ">=", 1.5),
    ("ray down: local provider, s", "ray down: ray-slots, s", ">=", 1.5),
    ("tick: local provider, 1024 nodes, ms", "tick: 1024 simulated nodes, ms", ">=", 200),
    ("tick: 10240 simulated nodes, ms", "tick: 1024 simulated nodes, ms", "<=", 12),
    ("create_node: 10240 simulated slots, ms", "create_node: 1024 simulated slots, ms", "<=", 12),
    ("tick: 64 SSH hosts, one frozen, ms", "tick: 64 SSH hosts, ms", "<=", 2),
    ("copy 1 GB: paramiko, s", "copy 1 GB: rsync, s", "<=", 1.5),
    ("copy 1 GB: openssh, s", "copy 1 GB: rsync, s", "<=", 1.5),
    ("status: 1000 silent, s", "status: 1 silent, s", "<=", 1.5),
    ("join: four idle nodes to one, s", "join: a cached launch, s", "<=", 5),
    ("trace: sizes 1, 2, 4 and 8, s", "trace: the best fixed split, s", "<=", 0.75),
    (*(f"scheduler's round: 1024 GPUs, {n}, ms" for n in ("four sizes", "one size")), "<=", 4),
    *(
        (f"{program}: ray-slots, s", f"{program}: plain Ray, s", "<=", 1.1)
        for program in ("tune", "train", "data", "stages")
    ),
    ("ray-slots: first line, s", None, "<", 1),
    ("ray-slots: from a job's end to the next one's start, s", None, "<", 1),
    ("ray job submit: first line, s", "ray-slots: first line, s", ">=", 3),
    ("ray-slots: the first run on a machine, s", None, "<", 15),
    ("1,000 jobs: `queue`, s", None, "<", 1),
    ("colleague: beside a Tune sweep, s", None, "<=", 18),  # One trial, and 3 s.
    ("colleague: beside a sweep, s", None, "<=", 10),  # One task, and 5 s.
    ("colleague: beside idle nodes, s", "colleague: a cached launch, s", "<=", 5),
    ("colleague: two groups of three, s", None, "<=", 30),
    ("three clusters: furthest from its share, %", None, "<=", 10),
    ("three clusters: GPUs at work, %", None, ">=", 90),
    ("GCS killed: calls lost", None, "<=", 0),
    *(
        (f"cut {way}: calls lost", None, "<=", 0)
        for way in ("both ways", "head to worker", "worker to head")
    ),
    ("memory: running slot, MB", None, "<=", 25),
    ("memory: host, MB", None, "<=", 60),
    ("memory: warm slot, MB", None, "<=", 160),
    ("idle CPU: host with 8 warm slots, %", None, "<", 1),
    ("idle CPU: host with 8 running slots, %", None, "<", 1),
    ("wake: Serve on the local provider, s", "wake: preloaded stage, s", ">=", 10),
    ("wake: different answers", None, "<=", 1),
    ("added latency: front door, ms", None, "<", 2),
    ("bottleneck: multi-type, requests/s", "bottleneck: fixed, requests/s", ">=", 1.6),
    ("swap: stages of one type, s", "swap: first start, s", "<=", 2),
    ("swap: types of one slot, s", "swap: first start, s", "<=", 2),
    ("wait beside steady traffic, s", None, "<=", 11),  # `turn_s`, a request and a swap.
    ("burst of 40 one-second requests, s", None, "<", 20),
    ("throughput: door, requests/s", None, ">=", 1000),
    ("llama-server swap: stages, s", "llama-server swap: router mode, s", "<=", 1),
    ("PyTorch swap: by hand, s", "PyTorch swap: preloaded stages, s", ">=", 8),
    ("150 s start: 160 s later, s", None, "<", 1),
    ("two 40 s models: failed requests", None, "<=", 0),
    ("32 clients: door, answers", "32 clients: direct, answers", ">=", 0.9),
    ("beside a sweep: loads", None, "<=", 1),
    *(
        (f"three steps: default, {what}", f"three steps: fixed by hand, {what}", ">=", 0.9)
        for what in ("answers", "after 30 s")
    ),
    ("swap by sleep, s", None, "<", 0.1),
    *((f"pipeline {costs}: of the best fixed split", None, ">=", 0.9) for costs in PIPELINES),
    *(
        (f"pipeline {costs}: first answer, less start and work, s", None, "<=", 2)
        for costs in PIPELINES
    ),
    *((f"500 MB, {link}: pipeline, s", f"500 MB, {link}: direct, s", "<=", 1.25) for link in LINKS),
    ("500 MB: through the head, %", None, "<", 1),
    ("endurance: failed requests", None, "<=", 0),
]


def summarise(samples):
    figures = {
        name: {"median": median(values), "worst": max(values), "samples": values}
        for name, values in samples.items()
    }
    targets = []
    for name, base, sign, bound in TARGETS:
        if name in figures:
            value = figures[name]["median"] / (figures[base]["median"] if base else 1)
            met = {">=": value >= bound, "<=": value <= bound, "<": value < bound}[sign]
            what = f"[{name}] / [{base}]" if base else name
            targets.append({"what": what, "value": value, "target": f"{sign} {bound}", "met": met})
    return {"figures": figures, "targets": targets}


def table(result):
    lines = [str(result["machine"]), f"{'':48}{'median':>10}{'worst':>10}{'n':>4}"]
    for name, each in result["figures"].items():
        lines.append(
            f"{name:48}{each['median']:10.3f}{each['worst']:10.3f}{len(each['samples']):4}"
        )
    for each in result["targets"]:
        verdict = "met   " if each["met"] else "MISSED"
        lines.append(f"{verdict} {each['value']:8.2f} {each['target']:7} {each['what']}")
    return "\n".join(lines)
