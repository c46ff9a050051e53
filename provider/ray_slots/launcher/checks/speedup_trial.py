"""A program for the head. It tries the speed-ups on a Ray that is newer than any tested one.

That takes a real cluster, so it makes one of its own, with one slot and no GPU, and takes it down.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ray_slots.ray_compat import adaptations
from ray_slots.system import envvars

STEP_S = 90
# What to turn off for each try. The last is left only if every try fails.
RETREATS = ((), (adaptations.PRELOAD_RAY.name,), (adaptations.EVERY,))
_JOB = """
import glob, importlib.util, os, sys, time, ray, own
ray.init(address="auto", runtime_env={"env_vars": {"GIVEN": "1"}})
states = [f"{sys.argv[1]}/clusters/*/*/{each}" for each in ("slots/3/record", "preloads/*/status")]
def texts(place): return "".join(open(each).read() for each in glob.glob(f"{states[place]}.json"))
while '"parked": true' not in texts(0) or '"loading"' in texts(1): time.sleep(0.2)
names = "GIVEN", "CUDA_VISIBLE_DEVICES", sys.argv[2]
def look():
    import own
    context, table = ray.get_runtime_context(), None
    if importlib.util.find_spec("pyarrow"):
        table = importlib.import_module("pyarrow").table({"a": [1, 2]})
    print("printed-by-a-task", flush=True)
    given = [os.environ[name] for name in names]
    inner = ray.get(ray.remote(num_cpus=0)(lambda: 7).remote())
    return [context.get_job_id(), own.VALUE, inner, *given], table
task = ray.remote(num_gpus=1, resources={"second": 1}, max_retries=0)(look)
seen, table = ray.get(task.remote(), timeout=30)
assert seen == [ray.get_runtime_context().get_job_id(), 5, 7, "1", "3", "second"], seen
assert table is None or table.to_pydict() == {"a": [1, 2]}
time.sleep(3)
"""


def _cluster_file(folder: Path, off: tuple[str, ...]) -> dict[str, object]:
    slot = {"gpus": 3, "types": ["first", "second"], "object_store_memory": "80MiB"}
    head = "ray start --head --include-dashboard=false --object-store-memory=100000000"
    return {
        "cluster_name": f"trial-{os.getpid()}",
        "max_workers": 1,
        **{f"{role}setup_commands": [] for role in ("", "head_", "worker_")},
        "head_start_ray_commands": [f"{head} --disable-usage-stats --autoscaling-config=x"],
        "provider": {
            "type": "external",
            "module": "ray_slots.StaticSlotNodeProvider",
            "check_gpus": False,
            "state_dir": str(folder / "state"),
            "speedups_off": list(off),
            "preload": {"second": ["wave"]},
            "hosts": {"localhost": {"slots": [slot]}},
        },
    }


def failure(off: tuple[str, ...]) -> str | None:
    """What goes wrong with a job when all but these speed-ups are on."""
    with tempfile.TemporaryDirectory(prefix="ray-slots-trial-") as name:
        folder, env = Path(name), {**os.environ, envvars.ON_TRIAL: "1"}
        (path := folder / "cluster.yaml").write_text(json.dumps(_cluster_file(folder, off)))
        (folder / "job.py").write_text(_JOB)
        (folder / "own.py").write_text("VALUE = 5")
        script = shutil.which("ray", path=os.path.dirname(sys.executable)) or "ray"

        def ray(*given: str) -> str:
            command = [script, given[0], str(path), *given[1:]]
            return subprocess.check_output(
                command, env=env, text=True, stderr=subprocess.STDOUT, timeout=STEP_S
            )

        try:
            ray("up", "-y")
            said = ray("exec", f"{sys.executable} {folder}/job.py {folder}/state {envvars.TYPE}")
            return None if "printed-by-a-task" in said else "a task's output was lost"
        except subprocess.TimeoutExpired as error:
            return f"`ray {error.cmd[1]}` did not end"
        except subprocess.CalledProcessError as error:
            errors = [line for line in error.output.splitlines() if "Error" in line]
            return f"`ray {error.cmd[1]}` failed: {''.join(errors[:1]).strip()[:200]}"
        finally:
            ray("down", "-y")


def main() -> None:
    """It prints why each speed-up has to be off, after the mark that it is given."""
    cause = ""
    for off in RETREATS:
        if off == RETREATS[-1] or not (found := failure(off)):
            break
        cause = found
    failed = (speedup.name for speedup in adaptations.SPEEDUPS if speedup.is_off_in(off))
    print(sys.argv[1] + json.dumps(dict.fromkeys(failed, f"in a trial on this Ray, {cause}")))
