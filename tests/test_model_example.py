"""The README's example, with a real model."""

import select
import socket

import pytest
import yaml

from testbed import door, models
from testbed.cluster import LEAN_HEAD
from testbed.system import find, need_root, program, until

pytestmark = [pytest.mark.cluster, pytest.mark.libraries]
MODEL = "google/flan-t5-small"
QUESTION = "translate English to German: The house is small."


@pytest.fixture(scope="session")
def variables():
    need_root()  # The example's port is fixed, so the test needs a network of its own.
    models.fetch(MODEL)
    return models.variables(MODEL)


@pytest.fixture(scope="module")
def cluster(variables, shared_bed):
    folder, cluster = shared_bed.folder, shared_bed.cluster({})
    cluster.config = yaml.safe_load((models.EXAMPLE / "cluster.yaml").read_text())
    cluster.config["file_mounts"] = {"~/ray-slots-model": str(models.EXAMPLE)}
    cluster.config["provider"].update(state_dir=str(folder / "state"), env=variables)
    cluster.config["head_start_ray_commands"] = LEAN_HEAD
    cluster.save()
    cluster.up()
    # The model's preload, and those of Ray's workers and agents.
    until(lambda: sum('"ready"' in p.read_text() for p in find(folder, "status.json")) == 3)
    yield cluster
    cluster.down()
    cluster.await_no_processes()


def test_forks_answer_as_a_fresh_python_does(cluster, variables):
    printed = cluster.ray("submit", models.EXAMPLE / "ask.py")
    served = cluster.run(program("curl"), "-sS", "-d", QUESTION, "localhost:8000/ask")
    assert "fresh" not in (log := cluster.cli("logs", "localhost/0")), log
    assert cluster.processes(_RAY_SLOTS_FORKED="", RAY_SLOTS_INSTANCE="")
    plain = f"import flan; print(flan.Answerer().answer({QUESTION!r}))"
    cluster.env.update(variables, PYTHONPATH=str(models.EXAMPLE))
    answer = cluster.run("python", "-c", plain).splitlines()[-1]
    assert len(answer) > 3 and f"{answer} (" in printed and served == f"{answer}\n"


def test_the_default_door_serves_this_machine_alone_and_passes_nothing_else_on(cluster):
    client = door.Client(8000)
    with socket.create_server(("127.0.0.3", 8000)) as bystander:
        status, text = client.text("/mine", headers={"Authorization": "Bearer mine"})
        assert status == 404 and "give Serve another in its `http_options`" in text
        assert not select.select([bystander], [], [], 0)[0]
    for header in ({"Host": "rebound.example:8000"}, {"Origin": "https://page.example"}):
        assert client.text("/ask", "POST", "hello", header)[0] == 403
    local = {"Origin": "http://localhost:3000"}
    assert client.text("/ask", "GET", headers=local)[0] == 501  # Our service takes only POST.
