"""From latents to a PNG file."""

import io

import parts
import torch
from fastapi import Request, Response
from safetensors.torch import load

pipeline = parts.load("vae")
app = parts.serving(pipeline)


@app.post("/")
async def decode(request: Request):
    latents, vae = load(await request.body())["latents"].to(pipeline.device), pipeline.vae
    with torch.no_grad():
        pixels = vae.decode(latents / vae.config.scaling_factor).sample
    pipeline.image_processor.postprocess(pixels)[0].save(file := io.BytesIO(), "PNG")
    return Response(file.getvalue(), media_type="image/png")
