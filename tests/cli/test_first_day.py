"""From a file for Ray's `local` provider to a finished job, as an ordinary user on conda-forge's
Python, with this machine and an SSH host. Each has a desktop on its GPU."""

import json
import subprocess

import pytest

from testbed.namespaces import make_lan
from testbed.sshd import ray_variables
from testbed.system import EXIT_S, environment, need_root, program, until
from testbed.workstation import UID, USER, Workstation, users_processes

pytestmark = pytest.mark.cluster
OLD_FILE = """\
cluster_name: test
min_workers: 1
max_workers: 1
upscaling_speed: 1.0
idle_timeout_minutes: 0.05
provider:
    type: local
    head_ip: localhost
    worker_ips: [{worker}]
auth:
    ssh_user: $USER
    ssh_private_key: {key}
head_node: {{}}
worker_nodes: {{}}
head_start_ray_commands:
    - {enter} ray stop
    - {enter} ray start --head --port=6379 --temp-dir=/var/tmp/scratch --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
    - {enter} ray stop
    - {enter} ray start --address=$RAY_HEAD_IP:6379 --num-gpus=4
"""  # noqa: E501
JOB = """
    holders = [Holder.options(num_gpus=1, num_cpus=0).remote() for _ in range(2)]
    def look():
        at = os.path.realpath(ray._private.worker.global_worker.node.get_session_dir_path())
        return {**here(), "uid": os.getuid(), "version": sys.version, "at": at}
    on_gpus = ray.get([holder.run.remote(look) for holder in holders])
    squares = ray.remote(lambda n: ray.put(bytes(n * n)))
    made = ray.get([squares.remote(n) for n in (3, 999)])
    result([on_gpus, [len(ray.get(each)) for each in made]])
"""


def with_activation(prefix, homes):
    hook = f'eval "$({program("micromamba")} shell hook --shell bash)"'
    enter = f"{hook} && micromamba activate {prefix} &&"
    return enter, f"{enter} python"


def with_uv(prefix, homes):
    for home in homes:
        (home / "bin/uv").symlink_to(prefix / "bin/uv")
        (project := home / "project").mkdir()
        (project / "pyproject.toml").write_text('[project]\nname = "p"\nversion = "1"\n')
        make = ["-m", "venv", "--without-pip", "--system-site-packages", project / ".venv"]
        subprocess.run([prefix / "bin/python", *make], check=True)
        script = (prefix / "bin/ray").read_text().split("\n", 1)[1]
        (project / ".venv/bin/ray").write_text(f"#!{project}/.venv/bin/python\n{script}")
        (project / ".venv/bin/ray").chmod(0o755)
    return "cd ~/project && uv run", "~/project/.venv/bin/python"


@pytest.mark.parametrize(("version", "set_up"), [("3.10", with_uv), ("3.14", with_activation)])
def test_an_old_file_is_imported_and_runs_a_job(bed, version, set_up):
    need_root()
    bed.hosts_have_code = False
    prefix = environment(f"conda/{version}")
    make_lan()
    own_gpus, far_gpus = (bed.gpus(1, name="NVIDIA GeForce RTX 4090") for _ in range(2))
    driver = " ".join(f"{name}={value}" for name, value in far_gpus.env.items())
    server = bed.sshd(f"SetEnv {driver}", port=22, start=False)
    own, far = Workstation(bed.folder, bed.home), Workstation(bed.folder, server.home, shm="64m")
    for machine, gpus in ((own, own_gpus), (far, far_gpus)):
        bed.callback(machine.close)
        desktop = {machine.start_program("Xorg"): 600}
        gpus.show(0, graphics=desktop, compute={machine.start_program("gnome-remote-de"): 300})
        variables = {"PATH": "~/bin:/usr/bin:/bin", "UV_OFFLINE": 1, **ray_variables()}
        (machine.home / ".bashrc").write_text(
            "".join(f"export {k}={v}\n" for k, v in variables.items())
        )
    server.prefix, server.address = far.enter, far.ip
    server.start()
    cluster = bed.cluster({}, binaries=prefix / "bin")
    cluster.env.update(own_gpus.env, USER=USER)
    cluster.prefix = own.as_user
    enter, cluster.python = set_up(prefix, [own.home, far.home])
    (old := bed.folder / "old.yaml").write_text(
        OLD_FILE.format(worker=far.ip, key=bed.key, enter=enter)
    )
    (own.home / ".ray").mkdir()
    (own.home / ".ray/auth_token").write_text("0123456789abcdef" * 4)  # From some `ray.init()`.
    logind = "/run/systemd/logind.conf.d"
    own.run(
        f"mount -t tmpfs run /run; mkdir -p {logind}; echo KillUserProcesses=yes > {logind}/a.conf"
    )
    owned = [own.home, far.home, own_gpus.folder, far_gpus.folder, bed.key]
    subprocess.run(["chown", "-R", str(UID), *owned], check=True)
    bed.folder.chmod(0o755)

    assert "ray-slots import-local" in cluster.run("ray-slots", "check", old, code=2)
    cluster.path.write_text(
        cluster.run("ray-slots", "import-local", old, stderr=subprocess.DEVNULL)
    )
    report = json.loads(cluster.cli("doctor", "--json"))
    warnings = [(c["host"], c["text"][:24]) for c in report["checks"] if c["level"] != "ok"]
    # The oldest Ray launches without a token.
    assert [each for each in warnings if each[0] != "(here)"] == [
        (far.ip, "/dev/shm has only 64 MiB"),
        ("localhost", "systemd's KillUserProces"),
    ]

    cluster.up()
    until(lambda: cluster.in_state("running") == ["localhost/0"])  # For `min_workers`.
    on_gpus, sizes = cluster.drive(JOB)
    assert sizes == [9, 998001]
    assert {each["RAY_SLOTS_SLOT"] for each in on_gpus} == {"localhost/0", f"{far.ip}/0"}
    for each in on_gpus:
        assert (each["uid"], each["CUDA_VISIBLE_DEVICES"]) == (UID, "0")
        assert each["version"].startswith(version) and "conda-forge" in each["version"]
        assert each["at"].startswith("/var/tmp/scratch/")
    until(lambda: len(cluster.in_state("cached")) == 1, what=cluster.story)
    kept = until(lambda: cluster.in_state("running"))  # Its start commands may still be ending.
    assert cluster.slots()[kept[0]]["node_id"] in {each["RAY_SLOTS_NODE_ID"] for each in on_gpus}
    cluster.down()
    until(lambda: not users_processes(), EXIT_S, users_processes)
    assert [machine.run("ls /var/tmp/scratch") for machine in (own, far)] == ["", ""]
