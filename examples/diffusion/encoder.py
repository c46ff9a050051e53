"""From a prompt to its embeddings."""

import parts
import torch
from fastapi import Request, Response
from safetensors.torch import save

NAMES = "prompt_embeds", "prompt_attention_mask"
pipeline = parts.load("text_encoder")
app = parts.serving(pipeline)


@app.post("/")
async def encode(request: Request):
    prompt = (await request.body()).decode()
    with torch.no_grad():
        tensors = pipeline.encode_prompt(prompt, device=pipeline.device, clean_caption=True)
    names = [*NAMES, *(f"negative_{name}" for name in NAMES)]
    return Response(save({name: each.cpu() for name, each in zip(names, tensors, strict=True)}))
