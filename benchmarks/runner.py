"""Runs a benchmark's sections in namespaces of their own, and prints the figures."""

import argparse
import json
import os
import platform
import sys

from benchmarks import model, report
from benchmarks.stages import swaps
from testbed import llama, models, namespaces
from testbed.system import Unavailable

_MODELS = {"model": [model.NAME], "uvicorn": [model.NAME], "torch": swaps.MODELS.values()}


def parser(description, sections, samples):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--samples", type=int, default=samples)
    made.add_argument("--only", choices=sections, action="append", help="run just this section")
    made.add_argument("--json", action="store_true", help="print every sample, as JSON")
    return made


def run(sections, chosen, options):
    try:
        if not namespaces.is_isolated():
            for name in {each for section in chosen for each in _MODELS.get(section, ())}:
                models.fetch(name)
            if {"llama", "parallel"} & set(chosen):
                llama.model_file()
        namespaces.isolate()
    except Unavailable as error:
        sys.exit(f"The benchmark {error}.")
    import ray

    samples = {}
    for name in chosen:
        print(f"Measuring: {name}", file=sys.stderr, flush=True)
        samples.update(sections[name](options.samples))
    machine = {"cpus": os.cpu_count(), "python": platform.python_version(), "ray": ray.__version__}
    result = {"machine": machine, **report.summarise(samples)}
    print(json.dumps(result, indent=2) if options.json else report.table(result))
    return result
