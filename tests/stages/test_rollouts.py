"""New code replaces the old, and no request fails."""

import contextlib

import pytest

from testbed import door
from testbed.cluster import LEAN_HEAD, next_result
from testbed.system import alive, free_port, until

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster(shared_bed):
    folder, port = shared_bed.folder, free_port()
    (folder / "source.txt").write_text("old")
    stages = {
        "web": door.stage(folder, route="/", scale={"min": 2, "max": 2}),
        "plain": door.stage(folder),
    }
    slots = [{"gpus": "0-2", "types": "web"}, {"gpus": 3, "types": "plain"}]
    top = {
        "head_start_ray_commands": LEAN_HEAD,
        "file_mounts": {"~/mounted.txt": str(folder / "source.txt")},
    }
    options = {"stages": stages, "http": {"listen": port}, "warm_slots_per_host": 1}
    cluster = shared_bed.cluster({"localhost": {"slots": slots}}, top, **options)
    cluster.client, cluster.provider = door.Client(port), cluster.config["provider"]
    cluster.up()
    until(lambda: len(cluster.instances("web")) == 2, what=cluster.stage_log)
    yield cluster
    cluster.down()
    cluster.await_no_processes()


@contextlib.contextmanager
def under_load(cluster):
    def request():
        return tuple(cluster.client.echo("/work/0.2", "POST", b"x")["version"])

    with door.Load(request, 3).running() as load:
        yield load
    assert load.answered and not load.failures, cluster.stage_log()


def apply(cluster):
    cluster.save()
    return cluster.up("--no-restart")


def roll_out(cluster):
    before = {each["version"] for each in cluster.instances("web")}
    assert "web is being rolled out" in apply(cluster)

    def is_done():
        now = [each["version"] for each in cluster.instances("web")]
        return len(now) == 2 and not before.intersection(now)

    until(is_done, what=cluster.stage_log)
    return cluster.client.echo("/")["version"]


def test_a_version_that_never_starts_and_then_a_changed_command(cluster):
    web, earlier = cluster.provider["stages"]["web"], len(cluster.decisions("replacing the web"))
    with under_load(cluster):
        good = {each["id"] for each in cluster.instances("web")}
        web.update(door.stage(cluster.folder, "broken"))
        apply(cluster)
        notice = until(lambda: [n for n in cluster.status()["notices"] if "has stopped" in n])[0]
        assert "rollout of web" in notice and "exited with 1" in notice
        assert "the weights are missing" in cluster.cli("instance restart", "web", code=1)
        assert {each["id"] for each in cluster.instances("web")} == good
        web.update(door.stage(cluster.folder, "2"))
        assert roll_out(cluster)[0] == "2"
    replacements = cluster.decisions("replacing the web")[earlier:]
    assert replacements and all(each.endswith("from a free slot") for each in replacements)


@pytest.mark.capability
def test_a_drain_and_then_a_changed_file_with_no_spare_slot(cluster):
    slot = cluster.instances("web")[0]["slot"]
    with under_load(cluster):
        assert "cordoned" in cluster.cli("drain", slot, "--wait")
        assert not cluster.records()[slot]["node"]
        (cluster.folder / "source.txt").write_text("new")
        assert roll_out(cluster)[2] == "new"
    assert cluster.decisions("replacing the web")[-1].endswith("as no slot is free")
    cluster.cli("uncordon", slot)


def test_a_stage_without_a_route_on_its_only_slot(cluster):
    cluster.cli("instance create", "plain")
    web = {each["id"] for each in cluster.instances("web")}
    script = """
        import ray_slots, urllib.request
        seen = None
        while seen != "2":
            url = f"http://{ray_slots.pick_instance('plain')}/"
            now = json.load(urllib.request.urlopen(url))["version"][1] or "1"
            if seen != (seen := now): result(seen)
            time.sleep(0.1)
    """
    with cluster.driver(script) as driver:
        assert next_result(driver.stdout) == "1"
        services = cluster.pids("http_service.py", RAY_SLOTS_TYPE="plain")
        assert "Instances replaced: 1" in cluster.cli("instance restart", "plain")
        assert services and not any(map(alive, services))
        cluster.provider["hosts"]["localhost"]["slots"][1]["env"] = {"EDITION": "2"}
        apply(cluster)
        assert next_result(driver.stdout) == "2"
    assert {each["id"] for each in cluster.instances("web")} == web
    cluster.cli("instance reclaim", "plain")
