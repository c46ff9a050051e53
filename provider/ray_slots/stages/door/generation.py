"""The parameters of OpenAI's calls for images and videos. They are checked before a step wakes."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ray_slots.stages.door import routing
from ray_slots.stages.door.refusals import Refusal

LONGEST_BODY = 2**17
_SIDE_UNIT, _LEAST_SIDE = 16, 64
_Text = Annotated[str, Field(max_length=8000)]


class Generation(BaseModel):
    """What is left out is the model's own default."""

    model_config = ConfigDict(allow_inf_nan=False)
    prompt: Annotated[_Text, Field(min_length=1)]
    negative_prompt: _Text | None = None
    seed: int = Field(default_factory=lambda: secrets.randbits(31), ge=0, lt=2**63)
    steps: int | None = Field(None, ge=1, le=200)
    guidance_scale: float | None = Field(None, ge=0, le=50)
    size: str | None = None

    @classmethod
    def most_pixels(cls) -> int:
        return 2048 * 2048

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: str | None) -> str | None:
        if size is None or size == "auto":
            return None
        if not (found := re.fullmatch(r" *([0-9]{1,5}) *[xX*] *([0-9]{1,5}) *", size)):
            raise ValueError("write it as WIDTHxHEIGHT, as in 832x480")
        width, height = map(int, found.groups())
        if width % _SIDE_UNIT or height % _SIDE_UNIT or min(width, height) < _LEAST_SIDE:
            raise ValueError(f"each side has to be a multiple of {_SIDE_UNIT}, from {_LEAST_SIDE}")
        if width * height > cls.most_pixels():
            raise ValueError(f"it may have {cls.most_pixels():,} pixels at most")
        return f"{width}x{height}"


class ImageGeneration(Generation):
    n: int = Field(1, ge=1, le=4)
    response_format: Literal["b64_json"] = "b64_json"
    output_format: Literal["png"] = "png"
    stream: Literal[False] = False


class VideoGeneration(Generation):
    seconds: float | None = Field(None, gt=0, le=15)

    @classmethod
    def most_pixels(cls) -> int:
        return 1280 * 720


_SPELLINGS = {"num_inference_steps": "steps"}
_PICTURES = (b'name="input_reference', b'"input_reference"')


def read(kind: type[Generation], content_type: str, body: bytes) -> dict[str, Any]:
    if any(word in body for word in _PICTURES):
        raise Refusal(400, "input_reference: this pipeline starts from text alone; leave it out")
    if len(body) > LONGEST_BODY:
        raise Refusal(400, f"the request is over {LONGEST_BODY >> 10} KiB; shorten the prompt")
    given = _fields([*kind.model_fields, *_SPELLINGS], content_type, body)
    named = {_SPELLINGS.get(key, key): value for key, value in given.items() if value is not None}
    try:
        return kind.model_validate(named).model_dump(exclude_none=True)
    except ValidationError as error:
        mistakes = (f"{found['loc'][0]}: {found['msg']}" for found in error.errors())
        raise Refusal(400, "; ".join(mistakes).replace("Value error, ", "")) from None


def _fields(names: list[str], content_type: str, body: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):  # It may be a form.
        if isinstance(given := json.loads(body), dict):
            return given
    return {name: routing.field(name, content_type, body) for name in names}
