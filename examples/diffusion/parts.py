"""What the three stages have in common. Tensors go between them as safetensors."""

import contextlib
import os

import torch
from diffusers import DiffusionPipeline
from fastapi import FastAPI


def load(*wanted):
    """The pipeline with only these of its models, in host memory."""
    left_out = dict.fromkeys({"text_encoder", "transformer", "vae"} - set(wanted))
    return DiffusionPipeline.from_pretrained(os.environ["DIFFUSION_MODEL"], **left_out)


def serving(pipeline):
    """An app that moves the pipeline to its slot's GPU as it starts, and not at import."""

    @contextlib.asynccontextmanager
    async def lifespan(_):
        pipeline.to("cuda" if torch.cuda.is_available() else "cpu")
        yield

    return FastAPI(lifespan=lifespan)
