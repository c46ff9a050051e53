"""This stage's step, in host memory. Importing this loads it, so that it can be preloaded."""

import os

from ray_slots.diffusion.step import DiffusionStep
from ray_slots.model import diffusion

STEP = DiffusionStep(
    model=os.path.expanduser(os.environ[diffusion.MODEL_VARIABLE]),
    name=os.environ[diffusion.STEP_VARIABLE],
    dtype=os.environ.get(diffusion.DTYPE_VARIABLE, "float32"),
)
