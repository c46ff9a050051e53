"""Reading users' commands. None of them is run."""

import pytest

from ray_slots.config.commands import shell
from ray_slots.model.spec import RayInvocation
from ray_slots.protocol.node_shell import SHIM


@pytest.mark.parametrize(
    "command",
    [
        "cd /x && sudo -E ray stop --force",
        "nohup sudo ray stop",
        "python -m ray.scripts.scripts stop",
        "uv run python -m ray.scripts.scripts stop",
        "$RAY_BIN stop",
        "$(which ray) stop",
        '"`command -v ray`" stop',
        "ssh other ray stop",
        "docker exec c ray stop",
        "sh -c 'conda activate x; ray stop'",
        "bash -c 'exec ray stop'",
        "cat > x.sh <<EOF\n/opt/bin/ray stop\nEOF",
        "pkill -f raylet",
        "x=$(sudo ray stop)",
    ],
)
def test_forms_that_reach_past_the_node_are_refused(command):
    assert shell.unscopable(command)


@pytest.mark.parametrize(
    "command",
    [
        "conda activate x && ray stop; A=1 ray start --head",
        "if true; then ray stop; fi",
        "bash -c 'ray stop'",
        "eval ray stop",
        "echo ray stop; pip install ray",
        "python train.py --note 'then ray stop'",
        "sudo systemctl stop x; $PYTHON start",
        "true # don't sudo ray stop",
        "uv run ray status",
        "pkill -f my-ray-exporter",
    ],
)
def test_forms_that_stay_in_the_node_are_left_alone(command):
    assert (shell.unscopable(command), shell.scoped(command)) == (None, command)


@pytest.mark.parametrize(
    "marked",
    [
        "cd ~/project && uv run @ray stop && uv run --with ray @ray start --head",
        "numactl -N0 @ray start",
        "env A='x y' B=$(id -u) @ray start 2>&1 | tee log",
        "conda run -n ray @ray start",
        "nohup nice -n 5 \\\n  @ray start &",
        "command @ray stop",
        '@"$VENV/bin/ray" stop',
        "true\nA=1 @~/bin/ray --logging-level=info stop",
        'echo "$(timeout 9 @ray stop)"',
    ],
)
def test_a_wrapper_or_a_path_is_given_the_shim(marked):
    command = marked.replace("@", "")
    assert shell.unscopable(command) is None
    assert shell.scoped(command) == marked.replace("@", f"{SHIM} ")


@pytest.mark.parametrize(
    ("commands", "safe"),
    [
        (["ray stop", "ulimit -n 9 2>&1; conda activate x && ray start", "python after.py"], True),
        (["source ~/venv/bin/activate; ray start"], True),
        (["env A=1 ray stop", "numactl -N0 /opt/bin/ray start"], True),
        (["python load_model.py", "ray start"], False),
        (['export A="$(python load_model.py)"; ray start'], False),
        (["ray start & python x.py"], False),
        (["uv run ray start"], False),
        (["timeout 60 ray start"], False),
        (["./start.sh"], False),
    ],
)
def test_only_plain_start_commands_are_run_ahead(commands, safe):
    assert shell.safe_to_warm(commands) is safe


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        (["source a; ray stop", "ray start"], RayInvocation()),
        (["cd ~/p && A=1 uv run ray start"], RayInvocation("cd ~/p || exit", "A=1 uv run ")),
        (
            ['eval "$(conda shell.bash hook)"; rm -r x; ray stop; conda activate y && ~/ray start'],
            RayInvocation('eval "$(conda shell.bash hook)"\nconda activate y || exit', "", "~/ray"),
        ),
        (["conda install z; V=/v; . $V/activate; ray start"], RayInvocation("V=/v\n. $V/activate")),
        (["./start.sh"], None),
    ],
)
def test_the_way_to_ray_leaves_out_all_other_work(commands, expected):
    assert shell.way_in(commands) == expected


def test_flags_are_read_and_changed_behind_a_wrapper():
    command = "timeout --port=1 ray start --a 1 --b=2 --port 7 --c='x y' > log; echo --a"
    assert shell.flag([command], "--port") == "7"
    assert shell.with_flags(command, ["--new"], ["--a", "--b", "--c"]) == (
        "timeout --port=1 ray start --port 7 > log --new; echo --a",
        ["--a 1", "--b=2", "--c='x y'"],
    )
    assert shell.with_flags("ray start --a 1", ["--new"], ["--a"])[0] == "ray start --new"
