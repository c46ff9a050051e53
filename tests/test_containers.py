"""Whole clusters with Ray's `docker` section, on a real daemon."""

import json
import os
import pty
import subprocess
import time

import pytest

from testbed.cluster import LEAN_HEAD, WITHOUT_DASHBOARD
from testbed.containers import Docker, Podman, Registry, programs
from testbed.door import Client, Load
from testbed.namespaces import make_lan
from testbed.system import EXIT_S, free_port, kill, need_root, until
from testbed.workstation import UID, USER, Workstation, users_processes

pytestmark = pytest.mark.cluster
SERVE_ETC = "python -m http.server -d /etc $RAY_SLOTS_PORT"
LOOK = """
    def look():
        from pathlib import Path
        files = ["/etc/image", "~/ran", "~/app/model.txt", "/opt/new/key"]
        found = [Path(each).expanduser() for each in files]
        texts = [path.read_text() for path in found if path.exists()]
        return {**here(), "uid": os.getuid(), "files": texts, "preloaded": "wave" in sys.modules}
"""


def on(kind):
    return f"{LOOK}    result(ray.get(ray.remote(look).options(**on({kind!r})).remote()))"


def section(bed, image, *options, **more):
    keys = {"image": image, "container_name": "ray_container", "pull_before_run": False}
    return {**keys, "run_options": [*programs(bed.prefix), *options], **more}


def attach(cluster, typed):
    ours, theirs = pty.openpty()
    command = [cluster.binaries / "ray", "attach", cluster.path]
    with subprocess.Popen(command, env=cluster.env, stdin=theirs, stdout=theirs) as ray:
        shown = b""
        while b"bash" not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, typed)
        assert ray.wait(60) == 0
    os.close(ours)
    os.close(theirs)


def test_the_main_job_over_ssh_with_two_images_whose_users_are_not_ours(bed, secret):
    need_root()
    make_lan()
    server, gpus = bed.sshd(port=22, start=False), bed.gpus(2)
    bed.callback((machine := Workstation(bed.folder, server.home)).close)
    docker = bed.engine(Docker, enter=machine.enter, nvidia=True)
    (server.home / ".bashrc").write_text(f"export DOCKER_HOST={docker.env['DOCKER_HOST']}\n")
    server.prefix, server.address, server.user = machine.enter, machine.ip, USER
    server.start()
    (app := bed.folder / "app").mkdir()
    (app / "model.txt").write_text("v1")
    (key := bed.folder / "secret").write_text("s3")
    key.chmod(0o600)
    subprocess.run(["chown", "-R", str(UID), server.home], check=True)
    subprocess.run(["chmod", "-R", "a+rwX", gpus.folder], check=True)
    bed.folder.chmod(0o755)
    hosts = {
        name: server.host({"gpus": gpu, "types": kind}, state_dir=f"/var/tmp/{name}")
        for name, gpu, kind in [("a", 0, "encoder"), ("b", 1, "transformer")]
    }
    image = docker.image("ray", bed.prefix)
    top = {
        "docker": section(bed, image, f"-v {gpus.folder}:{gpus.folder}", "-e OUTER=$USER"),
        "available_node_types": {
            "transformer": {"docker": {"worker_image": docker.image("big", bed.prefix, uid=0)}}
        },
        "idle_timeout_minutes": 0.03,
        "file_mounts": {"~/app": str(app), "/opt/new/key": str(key)},
        "initialization_commands": ["echo init >> ~/ran"],
        "setup_commands": ["echo setup $(cat ~/app/model.txt) >> ~/ran"],
        "worker_setup_commands": ["echo worker >> ~/ran"],
        "head_start_ray_commands": WITHOUT_DASHBOARD,
    }
    stages = {"encoder": {"command": SERVE_ETC}}
    env = {**gpus.env, "HF_TOKEN": str(secret)}
    more = {"env": env, "check_gpus": True, "temp_dir": "/var/tmp/scratch", "stages": stages}
    cluster = bed.cluster(
        hosts, top, warm_slots_per_host=1, preload={"transformer": "wave"}, **more
    )
    assert secret not in cluster.cli("doctor") + cluster.up()
    secret.others.append((cluster.home / ".ray/auth_token").read_text().strip())
    (heads,) = docker.containers()
    assert docker("inspect", "--format={{.HostConfig.Runtime}}", heads) == "nvidia"

    first = cluster.drive(on("transformer"))
    assert (first["uid"], first["CUDA_VISIBLE_DEVICES"], first["OUTER"]) == (0, "1", USER)
    assert first["files"] == ["big", "setup v1\nworker\n", "v1", "s3"]
    assert first["HF_TOKEN"] == secret
    until(lambda: cluster.slots()["b/1"]["warm"], what=cluster.story)
    until(lambda: cluster.status()["preloads"][-1]["state"] == "ready", what=cluster.story)
    second = cluster.drive(on("transformer"))
    assert second["preloaded"] and second["CUDA_VISIBLE_DEVICES"] == "1", cluster.story()
    assert second["RAY_SLOTS_NODE_ID"] != first["RAY_SLOTS_NODE_ID"]
    assert second["files"] == first["files"] and "afresh" not in cluster.cli("logs", "b/1")

    # This type has the head's image and is on its host, so it shares the head's container.
    instance = json.loads(cluster.cli("instance create", "encoder", "--json"))
    fetch = (
        f"import urllib.request as r; print(r.urlopen('http://{instance['address']}/image').read())"
    )
    script = bed.folder / "fetch.py"
    script.write_text(f"{fetch}; import os; print('as', os.getuid(), open('ran').read().split())")
    assert "b'ray'\nas 1000 ['setup', 'v1', 'worker']" in cluster.ray("submit", script)
    job = "run", cluster.path, "--type", "transformer", "--", "sh", "-c", "id -u"
    with cluster.start("ray-slots", *job, cwd="/") as run:
        assert run.stdout.read().endswith("0\n")
    assert "on b/1, GPU 1" in cluster.cli("events")
    assert len(docker.containers()) == 2 and (server.home / "ran").read_text() == "init\n" * 2
    assert f"as {UID}\n" in cluster.ray("exec", "--run-env=host", "echo as $(id -u)")

    attach(cluster, b"echo $(tty) $(stat -c '%u %a' /opt/new/key) > app/seen; exit\n")
    cluster.ray("rsync-up", key, "~/app/")
    cluster.ray("rsync-down", "~/app", bed.folder / "back")
    assert sorted(os.listdir(back := bed.folder / "back/app")) == ["model.txt", "secret", "seen"]
    assert (back / "seen").read_text() == "/dev/pts/0 1000 600\n"

    cluster.down()
    assert docker.containers("--all") == []
    until(lambda: not users_processes(), EXIT_S, users_processes)
    assert machine.run("find /tmp /var/tmp/scratch -mindepth 2 -path '*/ray-slots-*'") == ""


def test_new_images_take_effect_at_ray_up_and_a_killed_container_is_replaced(bed):
    docker, port = bed.engine(Docker), free_port()
    docker.image("model", bed.prefix, files={"etc/image": "old"})
    top = {
        "docker": section(bed, "model", head_image=docker.image("lead", bed.prefix)),
        "setup_commands": ["echo setup >> ~/ran"],
        "head_start_ray_commands": [f"{LEAN_HEAD[0]} --temp-dir=/tmp/elsewhere"],
    }
    hosts = {"localhost": {"slots": [{"gpus": "0-1", "types": "t"}, {"gpus": 2, "types": "web"}]}}
    web = {"command": SERVE_ETC, "route": "/", "scale": {"min": 0}}
    more = {"stages": {"web": web}, "http": {"listen": port}}
    cluster = bed.cluster(hosts, top, env=docker.env, warm_slots_per_host=0, **more)
    cluster.up()
    held = f"{LOOK}    result(ray.get(hold('t', 'first').run.remote(look)))"
    old = cluster.drive(held)
    (old_name,) = docker.containers("--filter=ancestor=model")

    def request():
        time.sleep(0.2)
        return Client(port).text("/image")

    assert request() == (200, "old")
    docker.image("model", bed.prefix, files={"etc/image": "new"})
    docker.image("lead", bed.prefix, files={"etc/image": "new lead"})
    own = {"worker_image": docker.image("another", bed.prefix)}
    cluster.config["available_node_types"] = {"web": {"docker": own}}
    cluster.save()
    with Load(request, 1).running() as load:
        assert "web is being rolled out" in cluster.up("--no-restart")
        until(lambda: load.answered[200, "another"], what=cluster.stage_log)
    assert not load.failures and set(load.answered) == {(200, "old"), (200, "another")}
    both = f"""{LOOK}
    first, second = ray.get_actor("first"), hold("t", "second")
    result([look(), *ray.get([each.run.remote(look) for each in (first, second)])])
    """
    head, kept, new = cluster.drive(both)
    assert (head["files"][0], kept, new["files"]) == ("lead", old, ["new", "setup\n"])

    docker("kill", old_name)
    assert f"its container {old_name} was killed" == cluster.cause_of_end(old["RAY_SLOTS_NODE_ID"])
    until(lambda: old_name not in docker.containers("--all"))

    cluster.up("--restart-only")
    assert "new leadsetup\n" in cluster.ray("exec", "cat /etc/image ~/ran")
    assert cluster.drive(on("t"))["files"] == ["new", "setup\n"]
    assert len(docker.containers("--all")) == 3

    kill(cluster.pids("ray-slots: guard") + cluster.pids("ray-slots: supervisor"))
    cluster.down()
    assert docker.containers("--all") == []
    cluster.await_no_processes()


def test_with_podman_files_follow_the_heads_and_stop_leaves_no_container(bed):
    podman = bed.engine(Podman)
    lead, image = (podman.image(f"localhost/{name}", bed.prefix) for name in ("lead", "model"))
    (app := bed.folder / "app").mkdir()
    (app / "model.txt").write_text("v1")
    top = {
        "docker": section(bed, image, head_image=lead, use_podman=True),
        "file_mounts": {"~/app": str(app)},
        "file_mounts_sync_continuously": True,
        "head_start_ray_commands": LEAN_HEAD,
    }
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t"}]}}
    cluster = bed.cluster(hosts, top, env=podman.env, warm_slots_per_host=0)
    cluster.up()
    follow = f"""{LOOK}
    actor = hold("t", "reader")
    before = ray.get(actor.run.remote(look))["files"]
    with open(os.path.expanduser("~/app/model.txt"), "w") as file:
        file.write("v2")
    while (after := ray.get(actor.run.remote(look))["files"]) == before:
        time.sleep(0.2)
    result([before, after])
    """
    assert cluster.drive(follow) == [[image, "v1"], [image, "v2"]]
    cluster.ray("exec", "--tmux", "--stop", "true")
    until(lambda: not podman.containers("--all"), what=cluster.story)
    cluster.await_no_processes()


@pytest.fixture(scope="module")
def docker(shared_bed):
    docker = shared_bed.engine(Docker)
    docker.registry = shared_bed.engine(Registry)
    docker.image("ray", shared_bed.prefix)
    docker.image("bare")
    return docker


def missing_image(bed, docker):
    image = f"127.0.0.1:{docker.registry.port}/typo"
    return {"worker_image": image}, {}, f"the image {image} cannot be pulled", "correct its name"


def no_daemon(bed, docker):
    env = {**docker.env, "DOCKER_HOST": f"unix://{bed.folder}/nobody"}
    return {}, {"env": env}, "Cannot connect to the Docker daemon", "systemctl start docker"


def no_runtime(bed, docker):
    more = {"env": {**docker.env, **bed.gpus(1).env}, "check_gpus": True}
    return {}, more, "cannot see GPU 0, as it has no NVIDIA runtime", "nvidia-ctk runtime configure"


def no_ray(bed, docker):
    return {"worker_image": "bare"}, {}, "in bare: ray[default]==", "add to the image"


@pytest.mark.parametrize("fault", [missing_image, no_daemon, no_runtime, no_ray])
def test_what_cannot_work_is_named_with_its_fix_and_nothing_is_left(shared_bed, docker, fault):
    keys, more, cause, fix = fault(shared_bed, docker)
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t"}]}}
    top = {"docker": section(shared_bed, "ray", **keys)}
    cluster = shared_bed.cluster(hosts, top, **{"env": docker.env, **more})
    checks = json.loads(cluster.cli("doctor", "--json", code=1))["checks"]
    (found,) = [check["text"] for check in checks if check["level"] == "failure"]
    assert cause in found and fix in found
    assert found in cluster.ray("up", "-y", code=1)
    assert docker.containers("--all") == [] and len(docker("images", "--quiet").split()) == 2
    cluster.await_no_processes()
