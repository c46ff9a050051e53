"""Tiny diffusers pipelines of random weights, built from their configs. Nothing is downloaded."""

from pathlib import Path

import diffusers
import torch
import transformers
from tokenizers import pre_tokenizers

_T5 = {"vocab_size": 128, "d_model": 32, "d_kv": 8, "d_ff": 37, "num_layers": 1, "num_heads": 4}
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_LAYERS = {"intermediate_size": 37, "num_attention_heads": 4, "num_hidden_layers": 2}


def _t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *map(chr, range(33, 127))]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def _clip_tokenizer():
    words = ["<|startoftext|>", "<|endoftext|>", *_BYTES, *(f"{byte}</w>" for byte in _BYTES)]
    vocabulary = {word: number for number, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def _clip_config():
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "vocab_size": 520}
    return transformers.CLIPTextConfig(hidden_size=32, projection_dim=32, **ids, **_LAYERS)


def _image_vae(**more):
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[8] * 3,
        norm_num_groups=4,
        **more,
    )


def _video_vae(kind):
    sizes = {"base_dim": 4, "z_dim": 16, "dim_mult": [1] * 4, "num_res_blocks": 1}
    return kind(**sizes, temperal_downsample=[False, True, True])


def _wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 1}
    return diffusers.WanPipeline(
        tokenizer=_t5_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5)),
        transformer=diffusers.WanTransformer3DModel(text_dim=32, rope_max_seq_len=64, **sizes),
        vae=_video_vae(diffusers.AutoencoderKLWan),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    )


def _flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=[4, 4, 8],
        guidance_embeds=True,
    )
    return diffusers.FluxPipeline(
        tokenizer=_clip_tokenizer(),
        text_encoder=transformers.CLIPTextModel(_clip_config()),
        tokenizer_2=_t5_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**_T5)),
        transformer=transformer,
        vae=_image_vae(shift_factor=0.06, scaling_factor=1.5),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )


def _qwen_image():
    rope = {"mrope_section": [1, 1, 2], "rope_type": "default", "rope_theta": 1e6}
    text = {"hidden_size": 32, "num_key_value_heads": 2, "vocab_size": 300, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**text, **_LAYERS}, vision_config={**vision, "num_heads": 2}
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        axes_dims_rope=(8, 4, 4),
    )
    vocabulary = {word: number for number, word in enumerate([*_BYTES, "<|endoftext|>"])}
    return diffusers.QwenImagePipeline(
        tokenizer=transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[]),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        transformer=transformer,
        vae=_video_vae(diffusers.AutoencoderKLQwenImage),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )


def _sdxl():
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(2, 4),
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
        cross_attention_dim=64,
    )
    return diffusers.StableDiffusionXLPipeline(
        tokenizer=_clip_tokenizer(),
        text_encoder=transformers.CLIPTextModel(_clip_config()),
        tokenizer_2=_clip_tokenizer(),
        text_encoder_2=transformers.CLIPTextModelWithProjection(_clip_config()),
        unet=unet,
        vae=_image_vae(),
        scheduler=diffusers.EulerDiscreteScheduler(timestep_spacing="leading", steps_offset=1),
    )


FAMILIES = {"wan": _wan, "flux": _flux, "qwen-image": _qwen_image, "sdxl": _sdxl}


def save(family, folder):
    torch.manual_seed(0)
    FAMILIES[family]().save_pretrained(folder)
    return folder


def _call(asked, more):
    width, height = map(int, asked["size"].split("x"))
    given = {key: asked[key] for key in ("prompt", "negative_prompt")}
    given.update(width=width, height=height, num_inference_steps=asked["steps"], **more)
    return {**given, "generator": torch.Generator().manual_seed(asked["seed"])}


def draw(folder, asked, dtype="float32", device="cpu", **more):
    """With diffusers' modular pipeline, whole. `asked` is as the front door takes it."""
    dtypes = {"default": getattr(torch, dtype)}
    if is_video := "num_frames" in more:
        dtypes["vae"] = torch.float32
    whole = diffusers.ModularPipeline.from_pretrained(str(folder))
    stored = [name for name in whole.pretrained_component_names if Path(folder, name).exists()]
    whole.load_components(stored, torch_dtype=dtypes)
    if "unet" in stored:  # SDXL's blocks have another default than its classic pipeline.
        whole.update_components(guider=whole.guider.new(guidance_scale=5.0))
    return whole.to(device)(**_call(asked, more), output="videos" if is_video else "images")


def draw_classically(folder, asked, **more):
    return diffusers.DiffusionPipeline.from_pretrained(folder)(**_call(asked, more))[0]
