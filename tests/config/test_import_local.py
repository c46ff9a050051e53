import pytest
import yaml
from click.testing import CliRunner

from ray_slots.cli.main import main
from ray_slots.config.reading import file, slots
from testbed.files import bootstrapped

MACHINES = {"type": "local", "head_ip": "192.0.2.1", "worker_ips": ["192.0.2.2", "192.0.2.3"]}


@pytest.fixture
def convert(tmp_path):
    def run(*flags, code=0, **old):
        path = tmp_path / "old.yaml"
        path.write_text(yaml.safe_dump({"cluster_name": "lab", "provider": MACHINES, **old}))
        result = CliRunner().invoke(main, ["import-local", str(path), *flags])
        assert result.exit_code == code, result.output
        if code:
            assert result.stdout == ""
            return result.stderr
        path.write_text(result.stdout)
        bootstrapped(yaml.safe_load(result.stdout))
        return file.load(str(path)), result.stderr

    return run


def test_every_machine_becomes_a_host_and_the_rest_is_kept(convert):
    kept = {
        "auth": {"ssh_user": "$USER", "ssh_private_key": "~/key"},
        "file_mounts": {"~/a b": "/data/caf\u00e9"},
        "idle_timeout_minutes": 0.5,
        "setup_commands": ["pip install '{x}' # y\necho $HOME"],
        "worker_start_ray_commands": ["ray stop", "uv run ray start --address=$RAY_HEAD_IP:6379"],
    }
    new, _ = convert(**kept, head_node={}, worker_nodes=None, head_setup_commands=None)
    assert new.config.items() >= kept.items()
    assert (new.fleet.cluster, new.fleet.head) == ("lab", "192.0.2.1")
    groups = [(g.gpus, g.types) for host in new.fleet.hosts.values() for g in host.groups]
    assert groups == [(None, ("worker",)), (None, ("worker-wide",))] * 3


def test_containers_are_carried_over(convert):
    docker = {"image": "team/trainer:1", "container_name": "c", "run_options": ["-v /data:/data"]}
    new, notes = convert(docker={**docker, "head_image": "lead"})
    found = {name: (each.image, each.options) for name, each in new.fleet.containers.items()}
    assert found.pop("head") == ("lead", "-v /data:/data")
    assert len(found) == 2 and set(found.values()) == {("team/trainer:1", "-v /data:/data")}
    assert "docker" not in notes


def test_without_gpus_each_host_is_one_slot(convert):
    new, _ = convert("--no-gpus", provider={**MACHINES, "worker_ips": "192.0.2.1, b, b"})
    found = [slot.name for each in slots.fleet_slots(new.fleet, {}).values() for slot in each]
    assert (found, new.config["max_workers"]) == (["192.0.2.1/cpu-0", "b/cpu-0"], 2)


def test_a_head_with_two_addresses_is_the_way_to_the_workers(convert):
    provider = {**MACHINES, "external_head_ip": "login.example.com"}
    head, *workers = convert(provider=provider, auth={"ssh_user": "ml"})[0].fleet.hosts.values()
    assert (head.login.address, head.node_ip) == ("login.example.com", "192.0.2.1")
    assert [worker.login.jump for worker in workers] == ["ml@login.example.com"] * 2


@pytest.mark.parametrize(
    ("counts", "least", "most"),
    [
        ({}, 0, 192),
        ({"min_workers": 2, "max_workers": 2}, 2, 192),
        ({"min_workers": 9, "max_workers": 9}, 3, 192),
        ({"min_workers": 0, "max_workers": 1}, 0, 128),
        ({"max_workers": 0}, 0, 64),
    ],
)
def test_counts_of_machines_become_counts_of_slots(convert, counts, least, most):
    new, notes = convert(**counts)
    assert new.config["available_node_types"]["worker"]["min_workers"] == least
    assert new.config["max_workers"] == most and "Changed: max_workers" in notes


@pytest.mark.parametrize(("most", "hosts"), [(0, ["192.0.2.1"]), (1, ["192.0.2.1", "192.0.2.2"])])
def test_a_limit_on_machines_leaves_that_many_with_all_of_their_gpus(convert, most, hosts):
    new, notes = convert(max_workers=most)
    assert list(new.fleet.hosts) == hosts
    assert f"192.0.2.3: `max_workers` allowed only {most} beside the head" in notes


def test_a_lone_machine_keeps_its_minimum_and_its_resources(convert):
    new, notes = convert(
        provider={"type": "local", "head_ip": "localhost", "worker_ips": []},
        min_workers=2,
        worker_start_ray_commands=["ray start --resources='{\"licence\":1}'"],
    )
    entry = new.config["available_node_types"]["worker"]
    assert (entry["min_workers"], entry["resources"]["licence"]) == (1, 1)
    assert "Changed: min_workers: 1 " in notes and "only 1 are sure" in notes


def test_all_that_is_changed_or_left_out_is_listed(convert):
    new, notes = convert(
        cluster_name="my lab",
        provider={**MACHINES, "cache_stopped_nodes": True},
        upscaling_speed=1.0,
        target_utilization_fraction=0.8,
        **{"odd\x1b\nkey": 1},
        setup_commands=["sudo ray stop", "true"],
        head_start_ray_commands=["ray start --head --num-gpus 4"],
        worker_start_ray_commands=["ulimit -n 9", "sudo ray start --num-cpus=64"],
    )
    assert new.config["setup_commands"] == ["true"]
    assert new.config["head_start_ray_commands"] == [
        "ray start --head --autoscaling-config=~/ray_bootstrap_config.yaml"
    ]
    assert new.config["worker_start_ray_commands"] == ["ulimit -n 9", "ray start"]
    for words in (
        "cluster_name: my-lab",
        "provider.cache_stopped_nodes",
        "upscaling_speed",
        "target_utilization_fraction",
        'setup_commands[0], "sudo ray stop"',
        "head_start_ray_commands[0], --num-gpus 4",
        "--autoscaling-config",
        "worker_start_ray_commands[1]",
    ):
        assert words in notes


@pytest.mark.parametrize(
    ("old", "message"),
    [
        ({"provider": {"type": "aws"}}, "is not `local`"),
        ({"provider": {"type": "local", "coordinator_address": "h:1"}}, "ray-slots init"),
        ({"provider": {"type": "local"}}, "provider.head_ip: is missing"),
        ({"provider": {**MACHINES, "worker_ips": ["a b"]}}, "provider.worker_ips: 'a b' is not"),
        ({"max_workers": "TYPICALLY_THE_NUMBER_OF_WORKER_IPS"}, "write a whole number"),
        ({"setup_commands": "true"}, "setup_commands: 'true' will not do"),
    ],
)
def test_a_file_that_cannot_be_converted_prints_nothing(convert, old, message):
    assert message in convert(code=2, **old)
