"""A real diffusers pipeline, split into three preloaded stages."""

import json

import pytest
import yaml

from testbed import models, system
from testbed.cluster import LEAN_HEAD
from testbed.system import find, need_root, until

pytestmark = [pytest.mark.cluster, pytest.mark.libraries]
EXAMPLE = models.EXAMPLE.with_name("diffusion")
TOKENIZER, PROMPT = "google/flan-t5-small", "a lighthouse at dawn"


@pytest.fixture(scope="session")
def variables():
    need_root()  # The example's port is fixed, so the test needs a network of its own.
    models.fetch(TOKENIZER)
    return {**models.variables(TOKENIZER), "OMP_NUM_THREADS": "1"}


def test_the_stages_are_forked_and_draw_the_whole_pipelines_image(variables, bed):
    from PIL import Image  # Not above: `make test` reads this file too, and has no Pillow.

    cluster, tiny = bed.cluster({}), bed.folder / "tiny"
    maker = system.__file__.replace("system.py", "tiny_pipeline.py")
    cluster.run("python", maker, tiny, PROMPT, "whole.png", env={**cluster.env, **variables})
    cluster.config = yaml.safe_load((EXAMPLE / "cluster.yaml").read_text())
    cluster.config["file_mounts"] = {"~/ray-slots-diffusion": str(EXAMPLE)}
    cluster.config["provider"].update(
        state_dir=str(bed.folder / "state"),
        preload_memory="6GiB",
        env={"DIFFUSION_MODEL": str(tiny)},
    )
    cluster.config["head_start_ray_commands"] = LEAN_HEAD
    cluster.save()
    cluster.up()

    def ready():
        return sum('"ready"' in p.read_text() for p in find(bed.folder, "preloads/*er/status.json"))

    until(lambda: ready() == 3, what=cluster.story)
    cluster.run("python", EXAMPLE / "draw.py", PROMPT, "split.png")
    whole, split = (Image.open(bed.folder / f"{name}.png") for name in ("whole", "split"))
    assert split.tobytes() == whole.tobytes() and len(whole.getcolors(2**24)) > 100
    listed = json.loads(cluster.cli("instance list", "--json"))["instances"]
    assert [(each["forked"], each["why_fresh"]) for each in listed] == [(True, "")] * 3
