"""The stages and the pipeline that `init --diffusers` writes."""

from __future__ import annotations

import importlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from ray_slots.errors import SlotsError
from ray_slots.model import diffusion

_INDEX = "model_index.json"
_COVERED = "Wan, Flux, Qwen-Image and SDXL are covered, from text"
_PIPELINE = "diffusion"


class DiffusersModel(NamedTuple):
    source: str  # A whole path, or a name on the Hub.
    name: str  # For requests.
    family: str


def find(given: str) -> DiffusersModel:
    folder = Path(given.strip()).expanduser()
    is_folder = folder.is_dir() or given.strip().startswith(("/", ".", "~"))
    source = os.path.abspath(folder) if is_folder else given.strip()
    try:
        index = json.loads(Path(folder / _INDEX if is_folder else _download(source)).read_bytes())
        family = str(index["_class_name"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        remedy = "give the Hub name or the folder of a whole diffusers pipeline"
        cause = " ".join(str(error).split())[:400]
        raise SlotsError(f"{source}: its {_INDEX} cannot be read ({cause}); {remedy}") from None
    if family not in diffusion.FAMILIES:
        raise SlotsError(f"{source} is a {family}, whose split has not been checked; {_COVERED}")
    if index.get("expand_timesteps"):
        raise SlotsError(f"{source} has a timestep for each token, which diffusers' blocks lack")
    return DiffusersModel(source, os.path.basename(source) if is_folder else source, family)


def _download(name: str) -> str:
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError:
        raise SlotsError("a Hub name needs: pip install 'ray-slots[diffusers]'") from None
    return str(hub.hf_hub_download(name, _INDEX))


def blocks(model: DiffusersModel, has_gpus: bool) -> dict[str, Any]:
    """For the `provider` block."""
    half = "float16" if model.family == "StableDiffusionXLPipeline" else "bfloat16"
    shared = {
        diffusion.MODEL_VARIABLE: model.source,
        diffusion.DTYPE_VARIABLE: half if has_gpus else "float32",
    }
    stages = {
        step: {
            "command": f"python -m {diffusion.MODULE}",
            "env": {**shared, diffusion.STEP_VARIABLE: step},
        }
        for step in diffusion.BLOCKS
    }
    pipeline = {
        "steps": list(stages),
        "models": [model.name],
        "api": diffusion.FAMILIES[model.family].value,
    }
    modules = [f"{diffusion.MODULE}.weights", f"{diffusion.MODULE}.server"]
    preload = dict.fromkeys(stages, modules)
    return {"pipelines": {_PIPELINE: pipeline}, "stages": stages, "preload": preload}
