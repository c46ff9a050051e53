"""`FOLDER PROMPT OUT.png`: save a tiny PixArt pipeline of random weights, and draw with it."""

import os
import sys

import diffusers
import torch
import transformers

folder, prompt, path = sys.argv[1:]
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["FLAN_MODEL"])
sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
transformer = diffusers.PixArtTransformer2DModel(
    sample_size=16,
    num_layers=2,
    attention_head_dim=8,
    num_attention_heads=3,
    caption_channels=32,
    cross_attention_dim=24,
)
blocks = {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "block_out_channels": [32, 32],
}
diffusers.PixArtSigmaPipeline(
    tokenizer=tokenizer,
    text_encoder=transformers.T5EncoderModel(transformers.T5Config(**sizes)),
    vae=diffusers.AutoencoderKL(**blocks),
    transformer=transformer,
    scheduler=diffusers.DPMSolverMultistepScheduler(),
).save_pretrained(folder)
whole = diffusers.DiffusionPipeline.from_pretrained(folder)
seeded = torch.Generator().manual_seed(0)
whole(prompt, generator=seeded, use_resolution_binning=False).images[0].save(path)
