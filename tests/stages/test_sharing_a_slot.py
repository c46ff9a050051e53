"""More stages than slots, on a real cluster. `test_simulated.py` has the rules themselves."""

import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from testbed import door, llama
from testbed.cluster import LEAN_HEAD
from testbed.system import accepts, alive, free_port, kill, until

pytestmark = pytest.mark.cluster
TOKEN, SLOT = "s3cret", "localhost/0"
OWN = {"EDITION": "it's $OWN"}


@pytest.fixture(scope="session")
def weights():
    return llama.model_file()


@pytest.fixture(scope="module")
def cluster(weights, shared_bed):
    folder, port, gpus = shared_bed.folder, free_port(), shared_bed.gpus(1)
    (folder / "token").write_text(f"\ufeff{TOKEN}\r\n")
    (folder / "notes").touch()

    def stage(name, *given, **more):
        usual = {"slot_type": "worker", "route": name, "scale": {"cooldown_s": 3600}}
        return door.stage(folder, *given, **{**usual, **more})

    stages = {
        "chat": llama.stage(weights, "lab/chat"),
        "poet": llama.stage(weights, "lab/poet"),
        "half": stage("half", gpu_share=0.5, start_timeout_s=8),
        "small": stage("small", gpu_share="8GiB"),
        "other": stage(
            "other", slot_type="other", env=OWN, activate="export RAY_SLOTS_SEEN=$EDITION"
        ),
        "broken": stage("broken", "broken"),
    }
    cluster = shared_bed.cluster(
        {"localhost": {"slots": [{"gpus": 0, "types": ["worker", "other"], "cpus": 3}]}},
        {"head_start_ray_commands": LEAN_HEAD},
        stages=stages,
        http={"listen": f"0.0.0.0:{port}", "token_file": str(folder / "token")},
        check_gpus=True,
        env={**gpus.env, "ACCESS_LOG": 1, "EDITION": "the slot's"},
    )
    del cluster.config["provider"]["reuse_cooldown_s"]
    cluster.save()
    cluster.client, cluster.stage = door.Client(port, TOKEN), stage
    said = cluster.up()
    assert f"The stage half is at http://0.0.0.0:{port}/half" in said and "lab/chat is at" in said
    yield cluster
    assert "SIGKILL" not in cluster.down() + cluster.stage_log()
    cluster.await_no_processes()
    assert not accepts(port)


@pytest.fixture
def client(cluster):
    return cluster.client


@pytest.fixture
def half_is_up(client):
    client.echo("/half")


def services(cluster, stage):
    return cluster.pids("", RAY_SLOTS_STAGE=stage)


def test_openais_client_gets_two_llama_servers_in_turn(cluster):
    url = f"http://127.0.0.1:{cluster.client.address[1]}/v1"
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    given = {"messages": asked, "temperature": 0, "max_tokens": 12}
    with openai.OpenAI(base_url=url, api_key=TOKEN, max_retries=0) as client:
        whole = client.chat.completions.create(model="lab/chat", **given).choices[0].message.content
        first = services(cluster, "chat")
        parts = client.chat.completions.create(model="lab/poet", stream=True, **given)
        words = [each.choices[0].delta.content or "" for each in parts if each.choices]
    assert "Paris" in whole and "".join(words) == whole and len(words) > 4
    assert first and not any(map(alive, first)) and services(cluster, "poet")


@pytest.mark.usefixtures("half_is_up")
def test_shares_run_side_by_side_and_another_type_takes_over_without_a_new_node(cluster, client):
    half, small = (client.echo(f"/{name}")["env"] for name in ("half", "small"))
    assert (half["RAY_SLOTS_GPU_SHARE"], small["RAY_SLOTS_GPU_SHARE"]) == ("0.5", "0.1")
    assert client.echo("/half")["env"] == half and services(cluster, "small")
    other = client.echo("/other")["env"]
    assert (other["RAY_SLOTS_TYPE"], other["RAY_SLOTS_STAGE"]) == ("other", "other")
    assert other["RAY_SLOTS_SEEN"] == OWN["EDITION"] and "RAY_SLOTS_SEEN" not in half
    assert other["OMP_NUM_THREADS"] == "3"
    assert other["RAY_SLOTS_NODE_ID"] == half["RAY_SLOTS_NODE_ID"]
    assert not services(cluster, "half") + services(cluster, "small")


@pytest.mark.usefixtures("half_is_up")
def test_a_wait_has_its_reason_and_the_log_has_no_probes(cluster, client):
    with ThreadPoolExecutor() as pool, client.open("/half/hold/a") as held:
        waiting = pool.submit(client.echo, "/other")
        said = r"The stage other has waited \d+ s for a slot: localhost/0: .*half"
        until(lambda: re.search(said, cluster.cli("status")), what=cluster.story)
        (cluster.folder / "a").touch()
        assert held.read().endswith(b"done\n") and waiting.result()
    log = cluster.cli("logs", "half")
    assert f"{SLOT}: " in log and "GET /hold/a" in log and "GET /health" not in log


@pytest.mark.usefixtures("half_is_up")
def test_a_silent_service_is_restarted_only_once_it_has_no_request(cluster, client, stays):
    with client.open("/half/hold/b") as held:
        for pid in (hung := services(cluster, "half")):
            (cluster.folder / f"hang-{pid}").touch()
        until(lambda: not cluster.instances("half"), what=cluster.stage_log)
        stays(lambda: all(map(alive, hung)), 10)
        (cluster.folder / "b").touch()
        assert held.read().endswith(b"done\n")
    until(lambda: not any(map(alive, hung)), what=cluster.stage_log)
    assert client.echo("/half") and "it has hung: /health did not answer" in cluster.cli("status")


def test_requests_wait_out_a_crash(cluster, client):
    client.echo("/small")
    kill(before := services(cluster, "small"))
    until(lambda: not any(map(alive, before)) and not cluster.instances("small"))
    assert before and client.echo("/small", "POST", b"x")["method"] == "POST"


def test_a_service_that_cannot_start_gives_503_with_the_cause(cluster, client):
    status, text = client.text("/broken")
    assert status == 503 and "the service exited with 1" in text
    assert text.endswith("the weights are missing\n") and "weights are missing" in cluster.cli(
        "status"
    )
    (shown,) = (each for each in cluster.status()["stages"] if each["name"] == "broken")
    assert shown["crashes"] == 1 and "exited with 1" in shown["last_error"]
    until(lambda: 'requests_total{code="503",stage="broken"}' in cluster.metrics())


@pytest.mark.usefixtures("half_is_up")
def test_the_door_outlives_its_controller_and_is_started_again(cluster, client):
    before = client.echo("/half")
    with client.open("/half/hold/c") as held:
        kill(controllers := cluster.pids("ray::Controller"))
        assert controllers and client.echo("/half") == before
        (cluster.folder / "c").touch()
        assert held.read().endswith(b"done\n")
    assert client.echo("/small") and client.echo("/half") == before
    kill(doors := cluster.pids("ray-slots: door"))
    until(lambda: not any(map(alive, doors)) and accepts(client.address[1]))
    assert doors and client.echo("/half") == before


@pytest.mark.usefixtures("half_is_up")
def test_an_idle_instance_gives_way_to_a_task_and_an_idle_node_to_a_stage(cluster, client):
    client.echo("/half")
    task = cluster.drive("result(ray.get(where.options(**on('worker')).remote()))")
    assert task["RAY_SLOTS_SLOT"] == SLOT and not services(cluster, "half")
    assert client.echo("/other")["env"]["RAY_SLOTS_TYPE"] == "other"


@pytest.mark.usefixtures("half_is_up")
def test_a_stage_is_added_and_another_removed_without_a_restart(cluster, client):
    stages = cluster.config["provider"]["stages"]
    stages["late"] = cluster.stage("late", gpu_share=0.25)
    kept = client.echo("/half")
    cluster.save()
    cluster.up("--no-restart")
    assert client.echo("/late") and client.echo("/half") == kept
    del stages["late"]
    cluster.save()
    cluster.up("--no-restart")
    until(lambda: not services(cluster, "late"), what=cluster.stage_log)
    assert client.text("/late")[0] == 404
