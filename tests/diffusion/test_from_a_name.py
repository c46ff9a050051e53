"""From `init --diffusers` to an answer for OpenAI's client, on a real cluster."""

import base64
import io
import json

import openai
import pytest
import yaml
from click.testing import CliRunner

from ray_slots.cli.main import main
from ray_slots.stages.door import generation
from ray_slots.stages.door.refusals import Refusal
from testbed.cluster import LEAN_HEAD
from testbed.system import find, free_port, kill, until

ASKED = {"prompt": "a fox", "negative_prompt": "blur", "seed": 7, "steps": 3, "size": "96x64"}
EXTRA = {key: ASKED[key] for key in ("negative_prompt", "seed", "steps")}


def served(bed, family, gpus):
    from testbed import tiny_pipeline

    model, cluster, port = (
        tiny_pipeline.save(family, bed.folder / "my model"),
        bed.cluster({}),
        free_port(),
    )
    cluster.config = yaml.safe_load(
        cluster.run("ray-slots", "init", "--diffusers", model, stderr=None)
    )
    provider = cluster.config["provider"]
    provider["hosts"]["localhost"]["slots"][0]["gpus"] = gpus
    provider.update(state_dir=str(bed.folder / "state"), http={"listen": port})
    provider["env"] = {"OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}
    cluster.config["head_start_ray_commands"] = LEAN_HEAD
    cluster.save()
    cluster.up()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="x", max_retries=0)
    return model, cluster, client


@pytest.mark.cluster
@pytest.mark.libraries
@pytest.mark.filterwarnings("ignore:The Sora API")
def test_a_video_on_one_gpu_through_the_doors_death(bed):
    from ray_slots.diffusion import wire
    from testbed import tiny_pipeline

    model, cluster, client = served(bed, "wan", gpus=0)
    with pytest.raises(openai.BadRequestError, match="size: it may have 921,600 pixels at most"):
        client.videos.create(prompt="a fox", size="4096x4096")
    assert not cluster.status()["instances"]
    until(
        lambda: (
            [preload["state"] for preload in cluster.status()["preloads"] if preload["type"]]
            == ["ready"] * 3
        ),
        what=cluster.story,
    )
    video = client.videos.create(prompt="a fox", size="96x64", seconds="1", extra_body=EXTRA)
    kill(cluster.pids("ray-slots: door"))

    def is_over():
        try:
            return client.videos.retrieve(video.id).status in ("completed", "failed")
        except openai.APIConnectionError:
            return False

    until(is_over, what=cluster.stage_log)
    assert client.videos.retrieve(video.id).error is None, cluster.cli("logs", "transformer")
    (frames,) = tiny_pipeline.draw(model, ASKED, num_frames=17)
    assert client.videos.download_content(video.id).content == wire.mp4(frames, 16)
    assert [instance["why_fresh"] for instance in cluster.status()["instances"]] == [""]
    assert client.videos.delete(video.id).deleted and not find(bed.folder, "private/videos/*")


@pytest.mark.cluster
@pytest.mark.libraries
def test_an_image(bed):
    from PIL import Image

    from testbed import tiny_pipeline

    model, cluster, client = served(bed, "sdxl", gpus="0-2")
    reply = client.images.generate(model="my model", prompt="a fox", size="96x64", extra_body=EXTRA)
    image = Image.open(io.BytesIO(base64.b64decode(reply.data[0].b64_json)))
    assert image.tobytes() == tiny_pipeline.draw(model, ASKED)[0].tobytes()
    assert len(cluster.status()["instances"]) == 3


@pytest.mark.cluster
def test_doctor_names_the_packages_that_a_host_lacks(bed):
    (bed.folder / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    cluster = bed.cluster({})
    written = cluster.run("ray-slots", "init", "--diffusers", bed.folder, stderr=None)
    cluster.config = yaml.safe_load(written)
    cluster.config["provider"]["state_dir"] = str(bed.folder / "state")
    cluster.save()
    assert "pip install torch diffusers" in " ".join(cluster.cli("doctor", code=1).split())


@pytest.mark.parametrize(
    ("index", "said"),
    [
        (None, "model_index.json cannot be read"),
        ("[]", "model_index.json cannot be read"),
        ('{"_class_name": "PixArtSigmaPipeline"}', "PixArtSigmaPipeline, whose split has not been"),
        ('{"_class_name": "WanPipeline", "expand_timesteps": true}', "a timestep for each token"),
    ],
)
def test_another_model_is_refused_with_the_reason(tmp_path, index, said):
    if index:
        (tmp_path / "model_index.json").write_text(index)
    result = CliRunner().invoke(main, ["init", "--diffusers", str(tmp_path)])
    assert result.exit_code == 1 and said in " ".join(result.output.split())


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"prompt": ""}, "prompt: String should have at least 1"),
        ({"size": "100x100"}, "size: each side has to be a multiple of 16"),
        ({"size": "big"}, "size: write it as WIDTHxHEIGHT"),
        ({"num_inference_steps": 10**6}, "steps: Input should be less than or equal to 200"),
        ({"seed": -1, "n": 99}, "seed: .*; n: "),
        ({"guidance_scale": float("nan")}, "guidance_scale"),
        ({"response_format": "url"}, "response_format: Input should be 'b64_json'"),
        ({"prompt": "x" * 10**6}, "over 128 KiB"),
    ],
)
def test_a_bad_parameter_is_named(given, said):
    with pytest.raises(Refusal, match=said) as raised:
        generation.read(
            generation.ImageGeneration, "", json.dumps({"prompt": "x", **given}).encode()
        )
    assert raised.value.status == 400


def test_a_form_gives_the_same_as_json():
    form = "application/x-www-form-urlencoded", b"prompt=a+fox&seed=7&size=96+X+64&seconds=4"
    asked = {"prompt": "a fox", "seed": 7, "size": "96x64", "seconds": 4}
    assert generation.read(generation.VideoGeneration, *form) == asked
