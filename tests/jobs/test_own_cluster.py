"""`run` with no file and no cluster, and what the commands refuse."""

import subprocess

import pytest
from click.testing import CliRunner

from ray_slots.cli import run, which_file
from ray_slots.cli.main import main
from ray_slots.model.jobs import Job, JobEnd, JobState
from ray_slots.protocol import job_files
from ray_slots.protocol.job_files import JobFiles
from testbed.other_users import opening_programs
from testbed.sshd import ray_variables
from testbed.system import PATIENCE_S, need_root, program

SCRIPT = """
cd; ray-slots run -- true 2>&1 | grep 'no NVIDIA driver'
export {gpus} RAY_SLOTS_UNUSED_S=6 RAY_START_HOOK=lean_head.main
ONLY_FIRST=1 ray-slots run --gpus 2 -- sh -c 'echo "first on $CUDA_VISIBLE_DEVICES"' &
ray-slots run --gpus 0 --name other -- true
wait $!
ray-slots run --gpus 0 -- sh -c 'echo "later has [$ONLY_FIRST]"'
until ray-slots status | grep -q 'no head is running'; do sleep 2; done
ray-slots queue --all
"""


@pytest.mark.cluster
def test_the_first_two_runs_start_one_cluster_which_ends_by_itself(bed):
    need_root()  # It uses the default folders, which have to be the test's own.
    gpus = " ".join(f"{name}={value}" for name, value in bed.gpus(2).env.items())
    own_folders = opening_programs(shared=[bed.folder], own=["/tmp", "/var/tmp"])
    script = "\n".join([*own_folders, SCRIPT.format(gpus=gpus)])
    env = {"HOME": str(bed.home), "PATH": f"{bed.prefix}/bin:/usr/bin:/bin", **ray_variables()}
    shell = [program("unshare"), "--mount", "bash", "-ec", script]
    ran = subprocess.run(shell, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
    assert ran.returncode == 0 and ran.stderr.count("Starting your own cluster") == 1, ran
    assert "first on 0,1" in ran.stdout and "later has []" in ran.stdout
    assert ran.stdout.count("succeeded") == 3


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("2h30m", 9000), (" 1.5 H ", 5400), ("10min", 600), ("1w", 604800)],
)
def test_a_time_limit_as_people_type_it(text, seconds):
    assert run.seconds(text) == seconds


@pytest.mark.parametrize(
    ("words", "said"),
    [
        *(
            (["run", "--time", text, "--", "true"], "give its unit")
            for text in ("30", "0s", "1:30", "")
        ),
        (["run", "python", "train.py", "--lr", "1"], "put `--` before the command"),
        (["run", "--"], "put `--` before the command"),
        (["run", "--gpu", "2", "--", "true"], "--gpu"),
        (["run", "--gpus", "-1", "--", "true"], "--gpus"),
        (["cancel"], "name a job"),
        (["status"], "no cluster of your own"),
        (["drain", "cluster.yaml"], "Missing argument TARGET"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(tmp_path, words, said):
    result = CliRunner().invoke(main, words, env={"HOME": str(tmp_path)})
    assert result.exit_code == 2 and said in result.output and not any(tmp_path.iterdir())


def test_without_a_file_a_command_means_the_variables(tmp_path):
    env = {"HOME": str(tmp_path), "RAY_SLOTS_FILE": str(tmp_path / "mine.yaml")}
    for words in (["check"], ["queue"], ["events", "gpu-a/0"], ["run", "--", "true"]):
        assert "mine.yaml" in CliRunner().invoke(main, words, env=env).output
    assert which_file.split(["any-name", "gpu-a"], most=1) == ("any-name", ("gpu-a",))


def test_only_the_oldest_ended_jobs_are_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(job_files, "KEPT_JOBS", 2)
    files = JobFiles(str(tmp_path))
    for number in range(1, 6):
        job = Job(number, str(number), "", "true", "epoch", 0)
        files.save(job if number == 1 else job_files.ended(job, JobEnd(JobState.SUCCEEDED, "")))
    files.remove_oldest()
    assert files.numbers() == [1, 4, 5]
