"""`make test-gpu`: what stand-ins cannot show, on a machine that has an idle GPU.

The first part needs only PyTorch and nvidia-ml-py. The second is the main job, and needs what
`pip install .` brings.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ray_slots.host.devices.nvml import Nvml
from ray_slots.model.hardware import Tolerance
from ray_slots.policy import health
from ray_slots.system import programs
from ray_slots.system.programs import CODE_DIR
from testbed.preloads import Preloads
from testbed.system import until

WEIGHTS = """
import os, torch
LOADED_BY, HAS_GPU = os.getpid(), torch.cuda.is_available()
matrix = torch.rand(1024, 1024, generator=torch.Generator().manual_seed(0))
def compute():
    there = matrix.to(DEVICE)
    return {"forked": LOADED_BY != os.getpid(), "sum": (there @ there).sum().item(), "gpu": HAS_GPU}
"""
COMPUTE = "import weights; result(weights.compute()); sys.stdin.read()"
TASK = """
    def work():
        import weights
        return weights.compute(), os.environ["CUDA_VISIBLE_DEVICES"]
    result(ray.get(ray.remote(work).options(**on("t")).remote()))
"""


def check(what, holds, detail=""):
    print(f"{'ok    ' if holds else 'FAILED'} {what}{detail and f': {detail}'}", flush=True)
    if not holds:
        sys.exit(1)


class Gpu:
    def __init__(self, index, is_real):
        self.index, self.is_real, self._nvml = index, is_real, Nvml({})
        self.weights = WEIGHTS.replace("DEVICE", repr("cuda" if is_real else "cpu"))

    def read(self):
        return self._nvml.read(self.index)

    def occupant(self):
        return health.occupant(self.read(), Tolerance())

    def check_is_seen(self, who):
        if self.is_real:
            check(f"{who} is seen on the GPU", occupant := self.occupant(), occupant or "")
        else:
            print(f"not run: whether {who} is seen on the GPU")

    def check_comes_back(self, before):
        began = time.monotonic()
        until(lambda: self.read().memory_used <= before.memory_used + 16 * 2**20, 15, self.read)
        check("the memory comes back", not self.occupant(), f"{time.monotonic() - began:.2f} s")


def computed(rig, gpu, who, forked):
    before, began = gpu.read(), time.monotonic()
    with rig.start(COMPUTE, forked=forked, stdin=subprocess.PIPE) as process:
        seen = json.loads(process.stdout.readline())
        seconds = time.monotonic() - began
        why = rig.why_fresh() if forked else ""
        check(
            f"{who} computes", seen["forked"] == forked, why or f"first result in {seconds:.2f} s"
        )
        gpu.check_is_seen(who)
    gpu.check_comes_back(before)
    return seen["sum"], seen["gpu"]


def without_ray(folder, gpu):
    first = gpu.read()
    described = f"{first.name}, {first.uuid}, {first.memory_used} of {first.memory_total} bytes"
    check("NVML reads the GPU", first.uuid and first.memory_total, first.failure or described)
    fault, occupant = health.fault(first, first.ecc_errors or 0), gpu.occupant()
    check("it is healthy and idle", not (fault or occupant), fault or occupant or "")
    with contextlib.closing(Preloads(folder, sys.executable)) as rig:
        inherited = {**os.environ, **rig.env, "HOME": os.path.expanduser("~")}
        rig.env = {**inherited, "CUDA_VISIBLE_DEVICES": first.uuid}
        rig.write("weights.py", gpu.weights)
        rig.keep("weights")
        status = until(lambda: (s := rig.status()) and s.phase.value != "loading" and s, 120)
        check("PyTorch is preloaded", status.phase.value == "ready", status.reason)
        now = gpu.read()
        is_idle = now.processes == first.processes and now.memory_used <= first.memory_used + 2**24
        check("the preload holds no GPU memory", is_idle)
        results = []
        for who in ("a fork", "another fork"):
            until(lambda: rig.status().phase.value == "ready", 120, rig.status)
            results.append(computed(rig, gpu, who, forked=True))
            if status.reason:  # It had one use.
                until(lambda: rig.status().phase.value != "ready", 10)
                status = rig.reach("ready")
        results.append(computed(rig, gpu, "a stranger's fresh process", forked=False))
    check("all three agree", len(set(results)) == 1, str(results))
    return results[0][0]


def main_job(folder, gpu, expected):
    from testbed.cluster import Cluster

    (folder / "weights.py").write_text(gpu.weights)
    kept = {k: v for k, v in os.environ.items() if k.startswith(("LD_", "NVML_"))}
    cluster = Cluster(
        folder,
        {"localhost": {"slots": [{"gpus": gpu.index, "types": "t"}]}},
        {"idle_timeout_minutes": 0.05},
        check_gpus=True,
        preload={"t": "weights"},
        env={**kept, "PYTHONPATH": str(folder)},
    )
    cluster.env["PYTHONPATH"], slot, before = CODE_DIR, f"localhost/{gpu.index}", gpu.read()
    cluster.ray("up", "-y")
    try:
        record = folder / "state/clusters/test/localhost/preloads/t/status.json"
        until(lambda: record.exists() and '"ready"' in record.read_text(), 120)
        seen, visible = cluster.drive(TASK)
        is_right = seen["forked"] and abs(seen["sum"] / expected - 1) < 1e-5
        check("a task is forked on its slot", is_right and visible == str(gpu.index), str(seen))
        until(lambda: cluster.records()[slot]["state"] == "cached", 60)
        gpu.check_comes_back(before)
    finally:
        cluster.down()
    cluster.await_no_processes()
    print("ok     `ray down` leaves no process")


def one_image(folder, gpu):
    """A tiny SDXL, split in three, against the whole pipeline on the same device."""
    if not importlib.util.find_spec("diffusers"):
        return print("not run: an image, which needs `pip install '.[diffusers]'`")
    from ray_slots.diffusion import wire
    from ray_slots.diffusion.step import DiffusionStep
    from testbed import tiny_pipeline

    device, dtype = ("cuda", "float16") if gpu.is_real else ("cpu", "float32")
    asked = {"prompt": "a fox", "negative_prompt": "", "seed": 7, "steps": 3, "size": "64x64"}
    model = str(tiny_pipeline.save("sdxl", folder / "model"))
    steps = [DiffusionStep(model, name, dtype) for name in ("encoder", "transformer", "decoder")]
    values = steps[0].inputs(asked)
    for step in steps:
        step.move_to(device)
        values = step.run(wire.unpack(wire.pack(values)))
    (whole,) = tiny_pipeline.draw(model, asked, dtype, device)
    check("three steps draw the whole pipeline's image", values["images"][0] == whole)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=int, default=0, help="its index, as nvidia-smi has it")
    parser.add_argument("--without-ray", action="store_true", help="only the first part")
    parser.add_argument("--stand-in", action="store_true", help="compute on the CPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="slots-") as folder:
        # The package as a link stores it on a host: with NVML's binding in it.
        shutil.copytree(f"{CODE_DIR}/ray_slots", code := Path(folder, "code/ray_slots"))
        shutil.copy(importlib.util.find_spec("pynvml").origin, code / "_pynvml.py")
        programs.CODE_DIR = str(code.parent)
        gpu = Gpu(options.gpu, not options.stand_in)
        expected = without_ray(Path(folder), gpu)
        if not options.without_ray:
            main_job(Path(folder), gpu, expected)
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu.read().uuid
        one_image(Path(folder), gpu)  # Last, since this process then keeps the GPU.


if __name__ == "__main__":
    main()
