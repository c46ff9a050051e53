"""Ray's launcher on one machine, without SSH."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.cluster import LEAN_HEAD, Cluster
from testbed.pythons import borrowed
from testbed.system import EXIT_S, alive, find, heavy_turn, program, until

pytestmark = pytest.mark.cluster
ROOT = Path(__file__).parents[2]
OURS = "ray_slots"
HOLD, RUN = "hold('t', 'x').run.remote()", "where.options(**on('t')).remote()"
TASK = f"result(ray.get({RUN}))"


def local(*gpus):
    return {"localhost": {"slots": [{"gpus": list(gpus), "types": "t"}]}}


def test_a_bad_file_is_refused_without_a_traceback_before_anything_starts(bed):
    bed.hosts_have_code = False
    cluster = bed.cluster(local(0, 0), {"docker": {"image": "i", "container_name": "c c"}}, hed="x")
    output = cluster.up(code=2)
    assert "3 mistakes" in output and "Traceback" not in output and "mismatch" not in output
    output = bed.cluster(local(0), {"file_mounts": {"~/a": "absent"}}).up(code=2)
    assert "file_mounts.~/a: absent does not exist" in output and "Traceback" not in output
    assert not (bed.folder / "state").exists()


def test_a_head_that_could_not_scale_is_not_left_behind(bed):
    lacking = bed.folder / "lacking"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", lacking], check=True)
    head = bed.sshd().host(activate=f"PATH={lacking}/bin:/usr/bin:/bin")
    cluster = bed.cluster({"a": head, "b": bed.sshd().host({"gpus": 0, "types": "t"})})
    assert f"{lacking}/bin/python -m pip install 'ray[default]' paramiko" in cluster.up(code=1)
    assert not cluster.processes(RAY_SLOTS_SCOPE="")


def test_a_head_that_cannot_log_in_to_a_worker_is_not_left_behind(bed):
    head = bed.sshd()
    hosts = {"a": head.host(), "b": bed.sshd().host({"gpus": 0, "types": "t"})}
    cluster = bed.cluster(hosts, {"head_start_ray_commands": LEAN_HEAD, "auth": {}})
    (bed.home / ".ssh").mkdir(0o700)
    shutil.copy(bed.key, bed.home / ".ssh/id_ed25519")  # The file does not name it.
    assert "The head gets only the keys that the cluster file names" in cluster.up(code=1)
    assert not cluster.processes(RAY_SLOTS_SCOPE="") and not find(head.folder, "private")


@pytest.mark.contract
def test_an_interrupted_up_then_autoscalers_v1_and_v2_on_one_host_then_stop(bed):
    top = {"head_start_ray_commands": ["ray stop", *LEAN_HEAD]}
    slow = "test -e ~/again || { touch ~/again; sleep 600; }"
    own = {**top, "head_setup_commands": [slow], "idle_timeout_minutes": 0.1}
    first = bed.cluster(local(0, 1), own, warm_slots_per_host=1)
    first.env["RAY_UP_enable_autoscaler_v2"] = "0"
    with first.start("ray", "up", "-y", first.path) as up:
        until((bed.home / "again").exists)
        up.kill()
    first.up("--no-restart")
    assert first.pids("autoscaler/_private/monitor.py")
    one, idle = first.drive(f"result([ray.get({HOLD}), ray.get({RUN})])")
    first.await_slot(spare := idle["RAY_SLOTS_SLOT"], state="cached")
    assert alive(one["pid"]) and first.in_state("running") == [one["RAY_SLOTS_SLOT"]]
    assert first.drive(TASK)["RAY_SLOTS_SLOT"] == spare

    second = bed.cluster(local(0, 1), {**top, "cluster_name": "second"}, cache_stopped_nodes=False)
    second.up()
    assert first.status()["head"]["address"] != second.status()["head"]["address"]
    two = second.drive(f"result(ray.get({HOLD}))")
    assert (one["CUDA_VISIBLE_DEVICES"], two["CUDA_VISIBLE_DEVICES"]) == ("0", "1")
    assert "cluster second" in first.await_slot(spare, state="busy")["reason"]
    assert "done" in first.ray("exec", "echo done", "--stop")
    assert not first.processes(RAY_SLOTS_CLUSTER="test") and alive(two["pid"])
    assert not any(slot["warm"] for slot in second.slots().values())
    program("tmux")
    second.ray("exec", "touch ~/in-tmux", "--stop", "--tmux")
    until(lambda: not second.processes(), what=second.processes)
    assert (bed.home / "in-tmux").exists() and not (bed.home / "sudo-was-called").exists()


SDK = """
import sys
from ray.autoscaler import sdk
for command in ("true", f"python {sys.argv[2]}"):
    sdk.create_or_update_cluster(sys.argv[1])
    print(sdk.run_on_cluster(sys.argv[1], cmd=command, with_output=True))
    sdk.teardown_cluster(sys.argv[1])
print("down", flush=True)
input()
"""


def test_from_a_wheel_one_process_twice_creates_a_cluster_whose_hosts_lack_the_package(bed):
    bed.hosts_have_code = False
    launcher = borrowed(Path(sys.prefix), bed.folder / "with-wheel", OURS, "fastapi", "starlette")
    shutil.copytree(ROOT / "provider", bed.folder / "source/provider")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, bed.folder / "source")
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", bed.folder / "source"]
    subprocess.run([launcher / "python", "-m", "pip", *install], check=True, capture_output=True)
    head, worker = (
        borrowed(bed.prefix, bed.folder / "head", OURS),
        borrowed(bed.prefix, bed.folder / "worker", OURS, "paramiko", "nvml"),
    )
    hosts = {
        "a": bed.sshd().host(activate=f"PATH={head}:/usr/bin:/bin"),
        "b": bed.sshd().host({"gpus": 0, "types": "t"}, activate=f"PATH={worker}:/usr/bin:/bin"),
    }
    top = {"auth": {"ssh_private_key": str(bed.key)}, "head_start_ray_commands": LEAN_HEAD}
    cluster = Cluster(bed.folder, hosts, top, binaries=launcher)
    arguments = "-c", SDK, cluster.path, cluster.script(TASK)
    with cluster.start("python", *arguments, stdin=subprocess.PIPE) as process:
        output = "".join(iter(lambda: process.stdout.readline() or "down\n", "down\n"))
        assert '"RAY_SLOTS_SLOT": "b/0"' in output, output[-3000:]
        until(lambda: list(cluster.processes()) == [process.pid], EXIT_S, cluster.processes)
        process.communicate("\n")


def start_demo(bed):
    env = {"PATH": "/usr/bin:/bin", "TMPDIR": str(bed.folder)}
    # A shell's background jobs ignore SIGINT, and so would the demo if the tests were one.
    command = ["env", "--default-signal=INT", bed.prefix / "bin/python", ROOT / "examples/demo.py"]
    with heavy_turn():
        demo = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
        assert any("took" in line for line in demo.stdout)
    return demo


@pytest.mark.capability
def test_in_the_demo_rays_autoscaler_scales_each_stage_up_and_down_and_reuses_its_slots(bed):
    with start_demo(bed) as demo:
        output = demo.stdout.read()
    assert demo.returncode == 0 and output.count("request 4: encoder on") == 2, output
    created = re.findall(r"create_node: (\S+)", output)
    assert sorted(created) == sorted(re.findall(r"terminate_node: (\S+)", output)), output
    reused = re.findall(r"(\w+)-localhost\S+ +a node reused the slot", output)
    for stage in ("encoder", "transformer", "decoder"):
        assert stage in reused and sum(node.startswith(stage) for node in created) >= 2, output
    until(lambda: not bed.processes(), EXIT_S, bed.processes)


def test_the_demo_takes_its_cluster_down_on_ctrl_c(bed):
    with start_demo(bed) as demo:
        assert any("running" in line for line in demo.stdout)
        demo.send_signal(signal.SIGINT)
        assert "ray down" in demo.stdout.read()
    assert demo.returncode == 130
    until(lambda: not bed.processes(), EXIT_S, bed.processes)
