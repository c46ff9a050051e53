"""The three steps give what diffusers' whole pipeline gives. The models are tiny, and random."""

import base64
import io
import json

import pytest

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore:Unexpected input")]
ASKED = {"prompt": "a fox", "negative_prompt": "blur", "seed": 7, "steps": 3, "size": "96x64"}
OWN_WEIGHTS = {
    "wan": [{"text_encoder"}, {"transformer"}, {"vae"}],
    "flux": [{"text_encoder", "text_encoder_2"}, {"transformer"}, {"vae"}],
    "qwen-image": [{"text_encoder"}, {"transformer"}, {"vae"}],
    "sdxl": [{"text_encoder", "text_encoder_2"}, {"unet"}, {"vae"}],
}


def steps_of(folder, dtype="float32"):
    from ray_slots.diffusion.step import DiffusionStep  # `make test` reads this file without torch.

    names = ("encoder", "transformer", "decoder")
    return [DiffusionStep(str(folder), name, dtype) for name in names]


def through(steps, asked):
    from ray_slots.diffusion.server import reply_to

    body = json.dumps(asked).encode()
    for step in steps:
        body, _ = reply_to(step, body)
    return body


def pixels(reply):
    from PIL import Image

    pngs = (base64.b64decode(image["b64_json"]) for image in json.loads(reply)["data"])
    return [Image.open(io.BytesIO(png)).tobytes() for png in pngs]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", OWN_WEIGHTS)
def test_the_result_is_bit_for_bit_the_whole_pipelines(family, dtype, tmp_path):
    from ray_slots.diffusion import wire
    from testbed import tiny_pipeline

    steps = steps_of(tiny_pipeline.save(family, tmp_path), dtype)
    assert [set(step.weights) for step in steps] == OWN_WEIGHTS[family]
    if family == "wan":
        frames = tiny_pipeline.draw(tmp_path, ASKED, dtype, num_frames=9)[0]
        values = steps[0].inputs({**ASKED, "seconds": 0.5})
        for step in steps[:2]:
            values = wire.unpack(wire.pack(step.run(values)))
        assert (steps[2].run(values)["videos"][0] == frames).all() and frames.std() > 0
    else:
        whole = tiny_pipeline.draw(tmp_path, ASKED, dtype, num_images_per_prompt=2)
        assert pixels(through(steps, {**ASKED, "n": 2})) == [image.tobytes() for image in whole]
        assert pixels(through(steps, {**ASKED, "seed": 8})) != [whole[0].tobytes()]


@pytest.mark.parametrize("family", OWN_WEIGHTS)
def test_it_is_the_classic_pipelines_but_for_rounding(family, tmp_path):
    from testbed import tiny_pipeline

    more = {"output_type": "np", **({"num_frames": 5} if family == "wan" else {})}
    modular = tiny_pipeline.draw(tiny_pipeline.save(family, tmp_path), ASKED, **more)
    assert abs(modular - tiny_pipeline.draw_classically(tmp_path, ASKED, **more)).max() < 1e-4


def test_a_step_whose_client_has_left_stops_at_its_next_pass(tmp_path):
    from ray_slots.diffusion.step import Abandoned
    from testbed import tiny_pipeline

    steps = steps_of(tiny_pipeline.save("flux", tmp_path))
    steps[1].is_abandoned.set()
    with pytest.raises(Abandoned):
        through(steps, ASKED)
