"""From embeddings to the image's latents. The VAE is loaded only for its sizes."""

import parts
import torch
from fastapi import Request, Response
from safetensors.torch import load, save

pipeline = parts.load("transformer", "vae")
app = parts.serving(pipeline)


@app.post("/")
async def denoise(request: Request, seed: int = 0, steps: int = 20):
    given = {name: each.to(pipeline.device) for name, each in load(await request.body()).items()}
    latents = pipeline(
        **given,
        negative_prompt=None,
        num_inference_steps=steps,
        generator=torch.Generator().manual_seed(seed),
        use_resolution_binning=False,
        output_type="latent",
    ).images
    return Response(save({"latents": latents.cpu()}))
