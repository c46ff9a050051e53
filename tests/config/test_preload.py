import pytest

from ray_slots.config.commands import services, shell
from ray_slots.config.reading import fleet
from ray_slots.errors import ConfigError

SLOTS = {"slots": [{"gpus": 0, "types": "encoder, decoder"}]}


def parsed(**keys):
    hosts = {"a": SLOTS, "b": {**SLOTS, "preload_memory": "1 GiB"}}
    return fleet.parse({"hosts": hosts, **keys}, "test")


@pytest.mark.parametrize("typed", [["torch", "my.weights"], " torch,my.weights, torch "])
def test_modules_and_memory_as_people_type_them(typed):
    found = parsed(preload={"Encoder": typed, "decoder": None}, preload_memory="2Gi")
    assert found.preload == {"encoder": ("torch", "my.weights")}
    assert [host.settings.preload_memory for host in found.hosts.values()] == [2**31, 2**30]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"preload": ["torch"]}, "provider.preload: must give each type its modules"),
        ({"preload": {"encodr": "torch"}}, "did you mean `encoder`"),
        ({"preload": {"encoder": "model.py"}}, "preload.encoder: 'model.py' is not a module's"),
        ({"preload": {"encoder": "a b"}}, "with commas between names"),
        ({"preload": {"encoder": "os; import x"}}, "is not a module's name"),
        ({"preload": {"encoder": "a", "ENCODER": "b"}}, "preload.ENCODER: given twice"),
        ({"preload": {"encoder": "a"}, "cache_stopped_nodes": False}, "remove one of the two"),
        ({"preload_memory": 64}, "provider.preload_memory: 64 is 64 bytes"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(ConfigError, match=message):
        parsed(**keys)


@pytest.mark.parametrize(
    ("commands", "is_safe"),
    [
        (["ray stop", "ulimit -n 9; ray start --address=x", "./register.sh"], True),
        (["ray start && ./register.sh"], False),
        (["export MODEL=$RAY_SLOTS_TYPE; ray start"], False),
        (["ray start --resources='{}'"], False),
    ],
)
def test_a_warm_node_changes_type_only_if_its_shell_cannot_have_used_the_old(commands, is_safe):
    assert shell.safe_to_retype(commands) == is_safe


@pytest.mark.parametrize(
    ("command", "words", "folder", "env"),
    [
        ("python -m app --size 'very large'", "python|-m|app|--size|very large", "/w", {}),
        ("exec env A=1 uvicorn app:app >log 2>&1", "uvicorn|app:app", "/w", {"A": "1"}),
        (
            "export A='x y'\ncd sub && B=$A python a.py | tee log",
            "python|a.py",
            "/w/sub",
            {"A": "x y", "B": "$A"},
        ),
        ("./prepare.sh; cd ~/app; python a.py", "python|a.py", "~/app", {}),
    ],
)
def test_a_stages_modules_are_imported_as_its_command_would(command, words, folder, env):
    found = services.invocation(command, "/w")
    assert ("|".join(found.words), found.folder, found.env) == (words, folder, env)
