"""How a diffusers model is split into steps."""

from __future__ import annotations

from ray_slots.model.spec import Api

ENCODER, TRANSFORMER, DECODER = "encoder", "transformer", "decoder"
BLOCKS = {ENCODER: "text_encoder", TRANSFORMER: "denoise", DECODER: "decode"}  # By step.
MODEL_VARIABLE, STEP_VARIABLE, DTYPE_VARIABLE = (
    "DIFFUSERS_MODEL",
    "DIFFUSERS_STEP",
    "DIFFUSERS_DTYPE",
)
MODULE = "ray_slots.diffusion"
FAMILIES = {  # By the class of the whole pipeline.
    "WanPipeline": Api.VIDEOS,
    "FluxPipeline": Api.IMAGES,
    "QwenImagePipeline": Api.IMAGES,
    "StableDiffusionXLPipeline": Api.IMAGES,
}
PACKAGES = ("torch", "diffusers", "transformers", "accelerate", "ftfy", "imageio", "imageio-ffmpeg")


def step_of_component(name: str) -> str:
    if name.startswith(("text_encoder", "tokenizer")):
        return ENCODER
    return DECODER if name == "vae" else TRANSFORMER
