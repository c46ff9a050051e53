"""LightX2V's files, imported."""

import json

import yaml

from ray_slots.config.importing import lightx2v
from ray_slots.config.reading import cluster, slots


def imported(tmp_path, **disagg):
    path = tmp_path / "controller.json"
    path.write_text(json.dumps({"disagg_config": disagg}))
    text, left = lightx2v.convert(str(path))
    return cluster.complete(yaml.safe_load(text)).fleet, left


def test_a_lightx2v_controller_is_carried_over(tmp_path):
    fleet, left = imported(
        tmp_path,
        bootstrap_addr="two.example.com",
        service_env={"A": 1},
        remote_workdir="/srv/x",
        remote_activate_cmd="conda activate x",
        ssh_user="ml",
        ssh_options=["-i", "~/k", "-p2222", "-o", "Compression=yes"],
        unheard_of=7,
        static_instance_slots=[
            {"instance_type": "Encoder", "host": "one.example.com", "engine_rank": 4},
            {"instance_type": "decoder", "host": "two.example.com", "engine_rank": 5}
            | {"cuda_device": "1", "env": {"B": "b"}, "workdir": "/srv/y", "ssh_user": "ops"},
        ],
    )
    (one,), (two,) = slots.fleet_slots(fleet, {}).values()
    assert (one.gpus, one.types, one.service_ports) == (
        ("4",),
        ("encoder",),
        {"encoder": (12792, 7792)},
    )
    assert (two.gpus, two.rank) == (("1",), 5)
    assert two.env.items() >= {"B": "b", "LIGHTX2V_WORKDIR": "/srv/y"}.items()
    head = fleet.hosts[fleet.head]
    assert (head.name, head.login.user, head.login.port, head.login.key) == (
        two.host,
        "ops",
        2222,
        "~/k",
    )
    assert (head.settings.env["A"], head.settings.activate) == ("1", "conda activate x")
    assert fleet.stages["encoder"].workdir == "/srv/x"
    assert ["Compression" in left[0], "unheard_of: 7" in left[1]] == [True, True]


def test_lightx2v_ranks_alone_are_local_gpus_for_any_stage(tmp_path):
    found = slots.fleet_slots(imported(tmp_path, ranks=3)[0], {})["localhost"]
    assert [(s.gpus, len(s.types)) for s in found] == [((str(n),), 3) for n in range(3)]


def test_a_file_with_only_the_roles_ranks_has_a_slot_for_each(tmp_path):
    ranks = {"encoder_engine_rank": 3, "transformer_engine_rank": 0, "decoder_engine_rank": 3}
    found = slots.fleet_slots(imported(tmp_path, **ranks)[0], {})["localhost"]
    assert [(s.rank, s.types) for s in found] == [
        (3, ("encoder", "decoder")),
        (0, ("transformer",)),
    ]
