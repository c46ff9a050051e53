"""`run`, `queue` and `cancel`, and Ray's own job commands, on a real cluster."""

import json
import re
import signal
import subprocess

import pytest

from testbed.cluster import next_result
from testbed.system import PATIENCE_S, Process, alive, kill, until

pytestmark = pytest.mark.cluster
GRACE_S = 8
SAVES_ON_SIGTERM = (
    "trap 'sleep 4; echo saved; exit 0' TERM; echo began; while :; do sleep 0.1; done"
)


@pytest.fixture(scope="module")
def cluster(shared_bed):
    slots = [
        {"gpus": "0-1", "types": "w"},
        {"gpus": "0-1", "gpus_per_slot": "any", "types": "wide"},
    ]
    # Each of these would end a longer wait on plain Ray.
    limits = ("RAY_JOB_START_TIMEOUT_SECONDS", "RAY_RUNTIME_ENV_TEMPORARY_REFERENCE_EXPIRATION_S")
    more = {"terminate_grace_s": GRACE_S, "env": dict.fromkeys(limits, 15)}
    cluster = shared_bed.cluster({"localhost": {"slots": slots}}, **more)
    cluster.up()
    return cluster


def start(cluster, *words, **options):
    return cluster.start("ray-slots", "run", cluster.path, *words, **options)


def detach(cluster, *words):
    return cluster.cli("run", "--detach", *words).strip()


def jobs(cluster, *flags):
    return {job["id"]: job for job in json.loads(cluster.cli("queue", "--json", *flags))["jobs"]}


def await_state(cluster, job_id, state):
    def found():
        job = jobs(cluster, "--all")[job_id]
        return job["state"] == state and job

    return until(found, what=lambda: cluster.cli("queue", "--all") + cluster.story())


def until_there(path):
    return "--", "sh", "-c", f'echo "pid $$"; until [ -e {path} ]; do sleep 0.05; done; echo over'


@pytest.mark.capability
@pytest.mark.contract("job-queue", "own-raylet")
def test_a_command_runs_as_typed_in_the_callers_folder_and_environment(cluster):
    script = """if 1:
        import json, os, subprocess, sys, ray
        ray.init(logging_level=40)
        (own,) = (n for n in ray.nodes() if n["NodeID"] == ray.get_runtime_context().get_node_id())
        left = subprocess.Popen(["sleep", "3000"], start_new_session=True, env={}).pid
        print(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ), own["Labels"], left]))
        sys.stdout.buffer.write(b"\\n" * 10 + b"\\xff")  # Ray's record has the last ten lines.
        sys.exit(7)
    """
    typed = ["a b", "$HOME", "--", "--gpus", "'é\"", ""]
    command = [cluster.binaries / "python", "-c", script, *typed]
    env = {**cluster.env, "MINE": "hf_s3cret", "CUDA_VISIBLE_DEVICES": "5"}
    with start(cluster, "--gpus", 2, "--", *command, env=env, stderr=None) as run:
        printed = run.stdout.buffer.read()
    assert run.returncode == 7 and printed.endswith(b"\xff"), printed
    arguments, folder, env, labels, left = json.loads(printed[:-1].strip().splitlines()[-1])
    assert (arguments, folder) == (typed, str(cluster.folder))
    assert (env["MINE"], env["CUDA_VISIBLE_DEVICES"]) == ("hf_s3cret", "0,1")
    assert "OMP_NUM_THREADS" not in env and labels["ray-slots/type"] == "wide" and not alive(left)
    listed = cluster.cli("queue", "--all", "--json") + cluster.ray("exec", "ray job list")
    assert listed.count("exit code 7") == 2 and "hf_s3cret" not in listed


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["--", "no-such-program"], 127, "`no-such-program` cannot be run on host localhost"),
        (["--gpus", 3, "--", "true"], 1, "no slot could ever serve it"),
        (["--type", "other", "--detach", "--", "true"], 1, "no slot could ever serve it"),
        (["--gpus", 0, "--", "sh", "-c", 'echo "[$CUDA_VISIBLE_DEVICES]"'], 0, "[]"),
        (["--time", "1s", "--", "sleep", 3000], 124, "its time limit of 1 s"),
        (["--", "sh", "-c", "kill -9 $$"], 137, "its command was killed"),
    ],
)
def test_each_way_of_ending_has_its_exit_code_and_its_cause(cluster, words, code, said):
    assert said in cluster.cli("run", *words, code=code)


def test_jobs_wait_in_order_and_outlive_the_autoscaler_and_the_gcs(cluster, stays):
    go = cluster.folder / "go"
    first = detach(cluster, "--name", "long", *until_there(go))
    await_state(cluster, first, "running")
    wide = detach(cluster, "--gpus", 2, "--", "true")
    gone = cluster.folder / "gone"
    gone.mkdir()
    with Process(
        [cluster.binaries / "ray-slots", "run", cluster.path, "--", "true"],
        **{"cwd": gone, "env": cluster.env, "stderr": subprocess.PIPE, "text": True},
    ) as later:
        assert "number 2 in the queue: localhost/" in (said := later.stderr.readline())
        assert f"job {wide}, which came first" in said
        gone.rmdir()
        assert f"job {first} (long)" in cluster.cli("status")
        for words in ("monitor.py --logs-dir", "gcs/gcs_server"):
            kill(
                before := [
                    p for p in cluster.pids(words) if "log_" not in cluster.processes()[p][:200]
                ]
            )
            until(lambda: set(cluster.pids(words)) - set(before))  # noqa: B023
        states = ["running", "waiting", "waiting"]
        stays(lambda: [job["state"] for job in jobs(cluster).values()] == states, 5)
        go.touch()
        assert f"has no folder {gone}; copy or mount it" in later.stderr.read()
    *_, one, two, three = jobs(cluster, "--all").values()
    assert one["ended_at"] < two["started_at"] < two["ended_at"] < three["started_at"]
    assert cluster.cli("logs", "--job", first).endswith("over\n")
    assert f"job {first} (long) ended: its command ended with exit code 0" in cluster.cli("events")


def test_ctrl_c_cancels_with_the_grace_period_and_a_lost_terminal_does_not(cluster, stays):
    default_sigint = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with (
        start(cluster, "--", "sh", "-c", SAVES_ON_SIGTERM, **default_sigint) as cancelled,
        start(cluster, "--name", "left", *until_there("/never")) as left,
    ):
        assert any(line == "began\n" for line in cancelled.stdout)
        pid = int(next(line for line in left.stdout if line.startswith("pid ")).split()[1])
        cancelled.send_signal(signal.SIGINT)
        left.send_signal(signal.SIGHUP)
        printed = cancelled.stdout.read()
    assert cancelled.returncode == 130 and "saved" in printed and "cancelled it" in printed
    assert alive(pid) and "(left)" in cluster.cli("cancel", "left")
    until(lambda: not (alive(pid) or jobs(cluster)))
    assert "there is no job 'left'" in cluster.cli("cancel", "left", code=2)


@pytest.mark.contract
def test_a_job_is_not_starved_by_a_stream_of_tasks(cluster):
    script = """
        task = ray.remote(num_gpus=1, num_cpus=0)(lambda: time.sleep(0.2))
        stream = [task.remote() for _ in range(5000)]
        result(len(ray.wait(stream, num_returns=10)[0]))
        ray.get(stream)
    """
    with cluster.driver(script) as driver:
        assert next_result(driver.stdout) == 10
        assert re.search(
            r"GPU \d\n$", cluster.cli("run", "--", "sh", "-c", "echo GPU $CUDA_VISIBLE_DEVICES")
        )
        assert driver.poll() is None
        driver.kill()
    states = "result([group['state'] for group in ray.util.placement_group_table().values()])"
    assert set(cluster.drive(states)) == {"REMOVED"}


def test_a_job_whose_runner_is_killed_does_not_stay_on_its_gpu(cluster):
    job = detach(cluster, "--", "sh", "-c", "setsid sleep 2998 & sleep 2998")
    until(lambda: len(cluster.pids("sleep 2998")) == 3)
    kill(cluster.pids("ray::Runner"))
    assert "has died" in await_state(cluster, job, "failed")["cause"]
    until(lambda: not cluster.pids("sleep 2998"))


@pytest.mark.contract("kept-working-dirs")
def test_rays_own_commands_stream_the_output_keep_the_files_and_give_the_grace_period(
    cluster, stays
):
    (code := cluster.folder / "code").mkdir()
    (code / "job.sh").write_text(f"echo weights > checkpoint; {SAVES_ON_SIGTERM}")
    submit = f"ray job submit --submission-id own --entrypoint-num-gpus 1 --working-dir {code}"
    submit = f"PYTHONUNBUFFERED=1 {submit}"
    ahead = detach(cluster, "--gpus", 2, *until_there(go := cluster.folder / "submitted"))
    with cluster.start("ray", "exec", cluster.path, f"{submit} -- sh job.sh") as submitted:
        until(lambda: "own" in jobs(cluster))
        stays(lambda: list(jobs(cluster)) == [ahead, "own"], 16)
        go.touch()
        assert any(line.strip() == "began" for line in submitted.stdout)
        cluster.ray("exec", "ray job stop own --no-wait")
        printed = submitted.communicate(timeout=PATIENCE_S)[0]
    folder = jobs(cluster, "--all")["own"]["kept_folder"]
    assert "saved" in printed and f"stays in {folder} on host localhost" in printed
    running = detach(cluster, "--", "sh", "-c", SAVES_ON_SIGTERM)
    waiting = detach(cluster, "--gpus", 2, "--", "true")
    until(lambda: "began" in cluster.cli("logs", "--job", running))

    cluster.down()
    cluster.await_no_processes()
    with open(f"{folder}/checkpoint") as checkpoint:
        assert checkpoint.read() == "weights\n"
    assert "began" in cluster.cli("logs", "--job", "own", "-f")
    assert cluster.cli("logs", "--job", running).endswith("saved\n")
    ended = jobs(cluster, "--all")
    causes = [ended[job]["cause"] for job in (running, waiting)]
    assert all(re.search("ray down.*cancelled it", cause) for cause in causes)
    assert not jobs(cluster) and "ray up" in cluster.cli("run", "--", "true", code=1)
