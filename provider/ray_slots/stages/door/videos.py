"""OpenAI's videos, which are made in the background and kept on the head's disk for a day."""

from __future__ import annotations

import asyncio
import contextlib
import io
import json
import os
import secrets
import time
from typing import Any

import aiohttp
from aiohttp import web

from ray_slots.policy.flow import MOST_RUNS, Flow
from ray_slots.stages.door.lanes import Lanes
from ray_slots.stages.door.refusals import Refusal
from ray_slots.stages.door.runs import PipelineRun, PipelineRunner
from ray_slots.system import log, store

PATH = "/v1/videos"
_KEPT_S = 24 * 3600
_OVER = ("completed", "failed")


class Videos:
    def __init__(self, folder: str, lanes: Lanes, runner: PipelineRunner) -> None:
        self.by_id: dict[str, dict[str, Any]] = {}  # As clients are shown them.
        self._folder = folder
        self._lanes = lanes
        self._runner = runner
        self._making: dict[str, asyncio.Task[None]] = {}
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            with log.failure("read a video's record", ValueError):
                if name.endswith(".json"):
                    video = json.loads(store.text(os.path.join(folder, name)))
                    self.by_id[video["id"]] = video

    def _path(self, video_id: str, ending: str) -> str:
        return os.path.join(self._folder, f"{video_id}.{ending}")

    def _save(self, video: dict[str, Any]) -> None:
        self.by_id[video["id"]] = video
        with log.failure("write a video's record", OSError):
            store.write_private(self._path(video["id"], "json"), json.dumps(video).encode())

    def create(self, flow: Flow, model: str, parameters: dict[str, Any]) -> web.Response:
        if len(self._making) >= MOST_RUNS:
            raise Refusal(503, f"{MOST_RUNS} videos are already being made")
        video = {
            "id": f"video_{secrets.token_hex(16)}",
            "object": "video",
            "model": model,
            "status": "queued",
            "progress": 0,
            "created_at": int(time.time()),
            "prompt": parameters["prompt"],
            "size": parameters.get("size", "auto"),
            "seconds": f"{parameters['seconds']:g}" if "seconds" in parameters else "auto",
            "parameters": parameters,
        }
        self._save(video)
        self._begin(video, flow)
        return web.json_response(video)

    def _begin(self, video: dict[str, Any], flow: Flow) -> None:
        task = self._making[video["id"]] = asyncio.ensure_future(self._make(video, flow))
        task.add_done_callback(lambda _: self._making.pop(video["id"]))

    def tend(self) -> None:
        """Remove the old ones, and take up those that an earlier door has not finished."""
        for video in list(self.by_id.values()):
            if video["status"] in _OVER:
                if time.time() > video["expires_at"]:
                    self._remove(video["id"])
            elif video["id"] not in self._making and self._lanes.table.stages:
                if isinstance(flow := self._lanes.by_model.get(video["model"]), Flow):
                    self._begin(video, flow)
                else:
                    self._end(video, "its pipeline has left the cluster file")

    async def _make(self, video: dict[str, Any], flow: Flow) -> None:
        async def keep(reply: aiohttp.ClientResponse) -> None:
            with open(self._path(video["id"], "mp4"), "wb", opener=store.open_private) as file:
                async for data in reply.content.iter_any():
                    file.write(data)

        body = io.BytesIO(json.dumps(video["parameters"]).encode())
        self.by_id[video["id"]] = {**video, "status": "in_progress"}
        try:
            await self._runner.run(flow, PipelineRun(PATH, "application/json", body), keep)
        except Refusal as refusal:
            self._end(video, str(refusal))
        else:
            self._end(video, failure=None)

    def _end(self, video: dict[str, Any], failure: str | None) -> None:
        now = int(time.time())
        outcome: dict[str, Any] = {"status": "completed", "progress": 100, "completed_at": now}
        if failure:
            outcome = {"status": "failed", "error": {"code": "failed", "message": failure}}
        self._save({**video, **outcome, "expires_at": now + _KEPT_S})

    def _remove(self, video_id: str) -> None:
        if task := self._making.get(video_id):
            task.cancel()
        del self.by_id[video_id]
        for ending in ("mp4", "json"):
            store.remove(self._path(video_id, ending))

    async def answer(self, request: web.BaseRequest, path: str) -> web.StreamResponse | None:
        """None if it is about none of these videos."""
        video_id, _, part = path.removeprefix(f"{PATH}/").partition("/")
        if not (video := self.by_id.get(video_id)):
            return None
        if request.method == "DELETE" and not part:
            self._remove(video_id)
            return web.json_response({"id": video_id, "object": "video.deleted", "deleted": True})
        if request.method != "GET" or part not in ("", "content"):
            raise Refusal(404, "a video can be retrieved, downloaded or deleted")
        if not part:
            return web.json_response(video)
        if video["status"] != "completed":
            raise Refusal(400, f"the video is {video['status']}; download it once it is completed")
        with contextlib.suppress(FileNotFoundError):  # Said below.
            file = open(self._path(video_id, "mp4"), "rb")  # noqa: SIM115 (the response closes it)
            return web.Response(body=file, content_type="video/mp4")
        raise Refusal(404, "the video's file has been removed from the head")
