"""A client's request to a pipeline."""

from __future__ import annotations

import io
import json
import os
import tempfile
from typing import IO

import aiohttp
from aiohttp import web

from ray_slots.model.spec import Api
from ray_slots.policy.flow import Flow
from ray_slots.protocol import paths
from ray_slots.stages.door import access, generation, routing, transfers, videos
from ray_slots.stages.door.lanes import Lanes
from ray_slots.stages.door.proxy import Exchange
from ray_slots.stages.door.refusals import Refusal
from ray_slots.stages.door.runs import PipelineRun, PipelineRunner

_IN_MEMORY, _LONGEST_BODY = 2**16, 4 * 2**30
_PATHS = {Api.IMAGES: "/v1/images/generations", Api.VIDEOS: videos.PATH}


class PipelineDesk:
    def __init__(self, lanes: Lanes, directory: str) -> None:
        self.runner = PipelineRunner(lanes)
        self.videos = videos.Videos(os.path.join(directory, paths.VIDEOS), lanes, self.runner)
        self._directory = directory

    async def answer(self, exchange: Exchange, flow: Flow, target: str) -> web.StreamResponse:
        request, api = exchange.request, flow.pipeline.api
        content_type = request.headers.get("Content-Type", "")
        if request.method != "POST":
            raise Refusal(405, f"the pipeline {flow.name} takes only POST")
        for lane in flow.lanes:
            access.check_is_public(lane, target)
        if api is None:
            with tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=self._directory) as body:
                await exchange.save(body, _LONGEST_BODY)
                return await self._run(exchange, flow, target, content_type, body)
        if routing.plain_path(target) != _PATHS[api]:
            raise Refusal(404, f"{flow.name} makes {api.value}; ask for one at {_PATHS[api]}")
        await exchange.hold(generation.LONGEST_BODY, on_growth=lambda: None)
        kind = generation.VideoGeneration if api is Api.VIDEOS else generation.ImageGeneration
        parameters = generation.read(kind, content_type, bytes(exchange.held))
        if api is Api.VIDEOS:
            return self.videos.create(flow, flow.pipeline.models[0], parameters)
        checked = io.BytesIO(json.dumps(parameters).encode())
        return await self._run(exchange, flow, target, "application/json", checked)

    async def _run(
        self, exchange: Exchange, flow: Flow, target: str, content_type: str, body: IO[bytes]
    ) -> web.StreamResponse:
        async def deliver(reply: aiohttp.ClientResponse) -> web.StreamResponse:
            exchange.response = await transfers.pass_on(reply, exchange.request)
            return exchange.response

        return await self.runner.run(flow, PipelineRun(target, content_type, body), deliver)
