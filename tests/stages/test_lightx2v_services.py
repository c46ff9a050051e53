"""An imported file starts services that want what LightX2V's want."""

import json

import pytest
import yaml

from ray_slots.config.importing import lightx2v
from testbed import lightx2v_standin
from testbed.cluster import LEAN_HEAD
from testbed.system import need_root

pytestmark = pytest.mark.cluster


def test_only_the_models_own_arguments_are_left_to_fill_in(bed):
    need_root()  # The ports are fixed, so the test needs a network of its own.
    folder = bed.folder / "light x2v"
    lightx2v_standin.install(folder)
    disagg = {"encoder_engine_rank": 0, "decoder_engine_rank": 2, "remote_workdir": str(folder)}
    (folder / "wan_controller.json").write_text(json.dumps({"disagg_config": disagg}))
    (folder / "wan_encoder.json").write_text('{"role": "encoder"}')
    cluster = bed.cluster({})
    cluster.config = yaml.safe_load(lightx2v.convert(str(folder / "wan_controller.json"))[0])
    cluster.config["head_start_ray_commands"] = LEAN_HEAD
    provider = cluster.config["provider"]
    provider.update(state_dir=str(bed.folder / "state"), check_gpus=False, warm_slots_per_host=0)
    provider["env"].update(LIGHTX2V_MODEL_CLS="wan", LIGHTX2V_TASK="t2v", LIGHTX2V_MODEL_PATH="a b")
    cluster.save()
    cluster.up()
    assert cluster.cli("instance create", "encoder").split()[-1].endswith(":12788")
    assert cluster.cli("instance create", "decoder").split()[-1].endswith(":12790")
    encoder, decoder = (
        json.loads((folder / f"{k}.seen").read_text()) for k in ("encoder", "decoder")
    )
    assert (encoder["config"], encoder["model_path"]) == ({"role": "encoder"}, "a b")
    assert (decoder["config"], decoder["engine_rank"]) == ({"disagg_config": disagg}, "2")
    ports = [
        port
        for r in cluster.records().values()
        if r["node"]
        for port in r["node"]["ports"].values()
    ]
    assert ports and max(port for port in ports if port < 40000) < 17788
