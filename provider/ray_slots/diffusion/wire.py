"""What passes between the steps, and what the last one gives the client. Nothing is pickled."""

from __future__ import annotations

import base64
import io
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from diffusers.utils.export_utils import export_to_video

CONTENT_TYPE = "application/x-safetensors"
_PLAIN = "plain values"  # A tensor of bytes, which are JSON.


def pack(values: dict[str, Any]) -> bytes:
    tensors = {key: value for key, value in values.items() if isinstance(value, torch.Tensor)}
    plain = json.dumps({key: value for key, value in values.items() if key not in tensors})
    copies = {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}
    copies[_PLAIN] = torch.frombuffer(bytearray(plain.encode()), dtype=torch.uint8)
    return bytes(safetensors.torch.save(copies))


def unpack(data: bytes) -> dict[str, Any]:
    tensors = safetensors.torch.load(data)
    return {**json.loads(tensors.pop(_PLAIN).numpy().tobytes()), **tensors}


def images_reply(images: list[Any]) -> bytes:
    listed = []
    for image in images:
        image.save(png := io.BytesIO(), "PNG")
        listed.append({"b64_json": base64.b64encode(png.getvalue()).decode()})
    return json.dumps(
        {"created": int(time.time()), "data": listed, "output_format": "png"}
    ).encode()


def mp4(frames: Any, frames_a_second: int) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = export_to_video(list(frames), f"{folder}/video.mp4", fps=frames_a_second)
        return Path(path).read_bytes()
