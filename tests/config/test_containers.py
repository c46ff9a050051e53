import pytest

from ray_slots.config.reading import cluster, fleet
from ray_slots.errors import ConfigError
from ray_slots.model.containers import Container
from testbed.files import bootstrapped, written

NAMED = {"image": "base", "container_name": "c"}


def file_with(docker, **by_type):
    types = {name: {"docker": block} for name, block in by_type.items()}
    top = {"available_node_types": types, **({"docker": docker} if docker else {})}
    return written({"gpus": 0, "types": ["t", "u"]}, top=top)


def test_the_head_and_each_type_get_what_ray_would_give_them():
    options = {f"{role}run_options": [f"-e {role}A"] for role in ("", "head_", "worker_")}
    own = {"worker_image": "big", "worker_run_options": ["-e u"], "pull_before_run": False}
    config = bootstrapped(file_with({**NAMED, "head_image": " lead ", **options}, u=own))
    assert fleet.parse(config["provider"], "test").containers == {
        "head": Container("lead", "c", "-e A -e head_A"),
        "t": Container("base", "c", "-e A -e worker_A"),
        "u": Container("big", "c", "-e A -e u", pulls=False),
    }


def test_the_switches_are_read():
    keys = ("use_podman", "disable_automatic_runtime_detection", "disable_shm_size_detection")
    found = cluster.complete(file_with({**NAMED, **dict.fromkeys(keys, True)})).fleet.containers
    assert found["t"] == Container("base", "c", "", "podman", True, False, False)


def test_ray_never_sees_the_section_since_it_would_stop_any_container_of_that_name():
    config = bootstrapped(file_with(NAMED, t={"worker_image": "big"}))
    assert "docker" not in {**config, **config["available_node_types"]["t"]}


@pytest.mark.parametrize(
    ("config", "mistake"),
    [
        (file_with({"image": "i"}), "docker.container_name: is missing"),
        (file_with({"container_name": "c", "head_image": "i"}), "docker.image: is missing"),
        (file_with({**NAMED, "container_name": "a;b"}), "docker.container_name: 'a;b' is not safe"),
        (file_with({**NAMED, "image": "--privileged"}), "docker.image: '--privileged' is not an"),
        (file_with({**NAMED, "imag": "i"}), "did you mean `image`"),
        (file_with({**NAMED, "run_options": "--rm"}), "docker.run_options: '--rm' will not do"),
        (file_with({**NAMED, "run_options": ["-e 'A"]}), "run_options: No closing quotation"),
        (file_with({**NAMED, "run_options": [{"-v a": "b"}]}), "run_options: a dict is not text"),
        (file_with({**NAMED, "head_run_options": ["--net", "b"]}), "need the host's network"),
        (file_with(NAMED, t={"worker_run_options": ["--restart=always"]}), "t.docker.worker_run"),
        (file_with(NAMED, t={"image": "i"}), "t.docker.image: unknown key"),
        (file_with(NAMED, head={"worker_image": "i"}), "head.docker: is for workers"),
        (file_with(None, t={"worker_image": "i"}), "t.docker: only adds to a top-level"),
    ],
)
def test_a_mistake_is_named(config, mistake):
    with pytest.raises(ConfigError) as raised:
        cluster.complete(config)
    (found,) = raised.value.mistakes
    assert mistake in found
