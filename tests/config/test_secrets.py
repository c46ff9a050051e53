"""Values under `env`, and credentials: as they were typed, and in no message."""

import pytest
import yaml

from ray_slots.config.reading import cluster, file
from ray_slots.errors import ConfigError
from testbed.files import written


@pytest.mark.parametrize(
    "provider",
    [
        {"env": {"HF_TOKEN=hf_secret": None}},
        {"env": {"HF_TOKEN:hf_secret": None}},
        {"env": ["HF_TOKEN=hf_secret"]},
        {"env": "HF_TOKEN=hf_secret"},
        {"env": {"HF_TOKEN": ["hf_secret"]}},
        {"http": {"token": "hf_secret"}},
        {"gcp_credentials": '{"private_key": "hf_secret"}'},
        {"gcp_credentials": {"type": "service_account", "credentials": {"key": "hf_secret"}}},
    ],
)
def test_a_mistake_beside_a_secret_does_not_show_it(provider):
    with pytest.raises(ConfigError) as raised:
        cluster.complete(written(**provider))
    assert "hf_secret" not in raised.value.message


@pytest.mark.parametrize("typed", ["1.10", "yes", "False", "0123", "0x10", "1_000", "12:30", "7"])
def test_a_variable_has_the_text_that_was_typed(tmp_path, typed):
    text = yaml.safe_dump(written(env={"A": "TYPED"})).replace("TYPED", typed)
    (path := tmp_path / "cluster.yaml").write_text(text)
    assert file.load(str(path)).fleet.hosts["a"].settings.env == {"A": typed}


def test_only_the_head_takes_its_gpus_from_env():
    config, env = written(), {"CUDA_VISIBLE_DEVICES": "3"}
    hosts = config["provider"]["hosts"]
    hosts.update(a={**hosts["a"], "env": env}, b=hosts["a"])
    assert cluster.complete(config).fleet.hosts["a"].settings.env == env
    hosts.update(a=hosts["b"], b=hosts["a"])
    with pytest.raises(ConfigError, match=r"hosts\.b\.env: CUDA_VISIBLE_DEVICES is set for each"):
        cluster.complete(config)
