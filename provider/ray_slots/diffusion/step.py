"""One of diffusers' modular blocks, with its own weights and no others."""

from __future__ import annotations

import inspect
import json
import threading
from typing import Any

import diffusers
import torch
from diffusers.modular_pipelines import PipelineState

from ray_slots.model.diffusion import BLOCKS, DECODER, ENCODER, step_of_component

_GUIDERS = ("guider", "guider_2")
_OWN_DEFAULTS = ("num_inference_steps", "height", "width", "num_frames", "max_sequence_length")
FRAMES_A_SECOND, _FRAMES_A_LATENT = 16, 4


class Abandoned(Exception):
    """Its client has left."""


class _Outline:
    """Another step's model, without weights. Blocks read their sizes from such neighbours."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class DiffusionStep:
    def __init__(self, model: str, name: str, dtype: str) -> None:
        self.name = name
        self.is_abandoned = threading.Event()
        library: Any = diffusers
        index = library.DiffusionPipeline.load_config(model)
        usual = inspect.signature(getattr(library, index["_class_name"]).__call__).parameters
        self._defaults = {key: parameter.default for key, parameter in usual.items()}
        self._whole = whole = library.ModularPipeline.from_pretrained(model)
        block = whole.blocks.sub_blocks[BLOCKS[name]]
        self._pipeline = type(whole)(blocks=block, pretrained_model_name_or_path=model)
        self.is_video = "num_frames" in self._defaults
        dtypes = {"default": getattr(torch, dtype)}
        if self.is_video:  # Wan's VAE loses detail in half precision.
            dtypes["vae"] = torch.float32
        stored = [key for key, entry in index.items() if isinstance(entry, list) and entry[0]]
        for key in stored:
            component_dtype = dtypes.get(key, dtypes["default"])
            if step_of_component(key) == name and key in self._pipeline.components:
                self._load(key, component_dtype)
            elif index[key][0] == "diffusers" and key != "scheduler":
                kind = getattr(library, index[key][1])
                with torch.device("meta"):
                    outline = kind.from_config(kind.load_config(model, subfolder=key))
                setattr(self._pipeline, key, _Outline(torch.nn.Module.to(outline, component_dtype)))

    def _load(self, key: str, dtype: torch.dtype) -> None:
        """Not by `load_components`, which only logs a failure."""
        component = self._pipeline.get_component_spec(key).load(torch_dtype=dtype)
        self._pipeline.register_components(**{key: component})
        if isinstance(component, torch.nn.Module):
            component.register_forward_pre_hook(self._stop_if_abandoned)

    def _stop_if_abandoned(self, *_: object) -> None:
        if self.is_abandoned.is_set():
            raise Abandoned

    @property
    def weights(self) -> dict[str, torch.nn.Module]:
        components = self._pipeline.components.items()
        return {key: found for key, found in components if isinstance(found, torch.nn.Module)}

    def move_to(self, device: str) -> None:
        for module in self.weights.values():
            torch.nn.Module.to(module, device)

    def inputs(self, asked: dict[str, Any]) -> dict[str, Any]:
        """For the first step. What a request leaves out is as the whole pipeline has it."""
        values = {key: self._defaults.get(key) for key in _OWN_DEFAULTS}
        scale = self._defaults.get("guidance_scale") or self._defaults.get("true_cfg_scale")
        values.update(
            prompt=asked["prompt"],
            negative_prompt=asked.get("negative_prompt"),
            seed=asked["seed"],
            guidance_scale=asked.get("guidance_scale", scale),
            num_images_per_prompt=asked.get("n", 1),
            output_type="np" if self.is_video else "pil",
        )
        if "steps" in asked:
            values["num_inference_steps"] = asked["steps"]
        if "size" in asked:
            values["width"], values["height"] = map(int, asked["size"].split("x"))
        if "seconds" in asked:
            latents = max(1, round(asked["seconds"] * FRAMES_A_SECOND / _FRAMES_A_LATENT))
            values["num_frames"] = latents * _FRAMES_A_LATENT + 1
        return {key: value for key, value in values.items() if value is not None}

    def run(self, values: dict[str, Any]) -> dict[str, Any]:
        """What the next step needs. The last step's has `images` or `videos`."""
        pipeline, state = self._pipeline, PipelineState()
        for key in _GUIDERS:
            if guider := getattr(pipeline, key, None):
                setattr(pipeline, key, guider.new(guidance_scale=values["guidance_scale"]))
        kinds = json.loads(values.get("kinds", "{}"))
        for key, value in values.items():
            is_tensor = isinstance(value, torch.Tensor)
            state.set(key, value.to(pipeline.device) if is_tensor else value, kinds.get(key))
        generator = torch.Generator().manual_seed(values["seed"])
        state.set("generator", generator)
        state = pipeline(state=state)
        if self.name == DECODER:
            return dict(state.values)
        grouped = state.kwargs_mapping.items()
        state.set("kinds", json.dumps({key: kind for kind, keys in grouped for key in keys}))
        decoders = self._whole.blocks.sub_blocks[BLOCKS[DECODER]].input_names
        return {
            key: value
            for key, value in state.values.items()
            if isinstance(value, (str, int, float))
            or (isinstance(value, torch.Tensor) and (self.name == ENCODER or key in decoders))
        }
