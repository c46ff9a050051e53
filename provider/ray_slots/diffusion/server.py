"""Serves one step over HTTP, one request at a time."""

from __future__ import annotations

import asyncio
import json
import os
import traceback

import torch
from aiohttp import web

from ray_slots.diffusion import wire
from ray_slots.diffusion.step import FRAMES_A_SECOND, Abandoned, DiffusionStep
from ray_slots.model.diffusion import DECODER, ENCODER
from ray_slots.system import envvars


def reply_to(step: DiffusionStep, body: bytes) -> tuple[bytes, str]:
    """With its content type."""
    values = step.run(step.inputs(json.loads(body)) if step.name == ENCODER else wire.unpack(body))
    if step.name != DECODER:
        return wire.pack(values), wire.CONTENT_TYPE
    if step.is_video:
        return wire.mp4(values["videos"][0], FRAMES_A_SECOND), "video/mp4"
    return wire.images_reply(values["images"]), "application/json"


def serve(step: DiffusionStep) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    step.move_to(device)
    at_work = asyncio.Lock()

    def outcome(body: bytes) -> web.Response:
        try:
            data, content_type = reply_to(step, body)
        except Abandoned:
            return web.Response()
        except Exception as error:  # Such as too little memory for this size. The next may fit.
            traceback.print_exc()
            return web.Response(status=500, text=f"{type(error).__name__}: {error}")
        return web.Response(body=data, content_type=content_type)

    async def answer(request: web.Request) -> web.Response:
        body = await request.read()
        async with at_work:
            step.is_abandoned.clear()
            work = asyncio.ensure_future(asyncio.to_thread(outcome, body))
            try:
                return await asyncio.shield(work)
            except asyncio.CancelledError:
                step.is_abandoned.set()
                await work
                raise

    app = web.Application(client_max_size=2**33)
    app.router.add_post("/{path:.*}", answer)
    port = int(os.environ[envvars.PORT])
    web.run_app(app, host="127.0.0.1", port=port, handler_cancellation=True, print=None)
