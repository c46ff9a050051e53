"""A stand-in for a server such as vLLM: a slow start, batches, sleep, and state behind ids.

Its memory is shown on the stand-in GPU. A file named `no-sleep` or `no-wake` makes that call fail.
"""

import argparse
import asyncio
import json
import os
import sys
import time
import uuid
from pathlib import Path

from aiohttp import web

_MEGABYTE = bytes(10**6)


def show_memory(mib):
    """False if the GPU has too little."""
    if not (folder := os.environ.get("NVML_STANDIN")):
        return True
    listed = Path(folder, "0.compute")
    lines = listed.read_text().splitlines() if listed.exists() else []
    others = [line for line in lines if int(line.split()[0]) != os.getpid()]
    lines = [line for line in others if Path("/proc", line.split()[0]).exists()]
    lines += [f"{os.getpid()} {mib}"] if mib else []
    if (used := sum(int(line.split()[1]) for line in lines)) > 80 * 1024:
        return False
    for key, text in (("used_mib", str(used)), ("compute", "".join(f"{n}\n" for n in lines))):
        (staging := Path(folder, f"{os.getpid()}.new")).write_text(text)
        staging.replace(Path(folder, f"0.{key}"))
    return True


class Model:
    def __init__(self, options):
        self.options, self.is_asleep = options, False
        self.batch = asyncio.Semaphore(options.at_once)
        self.known = {}

    async def work(self, request):
        assert not self.is_asleep
        async for _ in request.content.iter_any():
            pass
        async with self.batch:
            await asyncio.sleep(self.options.request_s)
        if self.options.reply_mb:
            return await self._flood(request)
        return web.json_response({"pid": os.getpid(), "slot": os.environ["RAY_SLOTS_SLOT"]})

    async def _flood(self, request):
        await (reply := web.StreamResponse()).prepare(request)
        for _ in range(self.options.reply_mb):
            await reply.write(_MEGABYTE)
        return reply

    async def sleep(self, request):
        if Path("no-sleep").exists() or request.query.get("level") != "1":
            raise web.HTTPInternalServerError
        self.is_asleep = True
        show_memory(self.options.asleep_mib)
        return web.Response()

    async def wake(self, request):
        if Path("no-wake").exists() or not show_memory(self.options.mib):
            raise web.HTTPInternalServerError
        self.is_asleep = False
        return web.Response()

    def _create(self, prefix, **fields):
        made = {"id": f"{prefix}{uuid.uuid4().hex}", "slot": os.environ["RAY_SLOTS_SLOT"], **fields}
        self.known[made["id"]] = made
        return made

    def _find(self, name):
        if name not in self.known:
            raise web.HTTPNotFound
        return self.known[name]

    async def respond(self, request):
        asked = await request.json()
        if earlier := asked.get("previous_response_id"):
            self._find(earlier)
        made = self._create(
            "resp_", object="response", status="completed", model=asked.get("model")
        )
        if not asked.get("stream"):
            return web.json_response(made)
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        for kind, status in (("created", "in_progress"), ("completed", "completed")):
            event = {"type": f"response.{kind}", "response": {**made, "status": status}}
            await reply.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
        return reply

    async def film(self, request):
        model = (await request.post()).get("model")
        made = self._create("video_", object="video", status="queued", model=model)
        return web.json_response(made)

    async def upload(self, request):
        await request.read()
        return web.json_response(self._create("file-", object="file"))

    async def retrieve(self, request):
        return web.json_response({**self._find(request.match_info["id"]), "status": "completed"})

    async def content(self, request):
        return web.Response(body=self._find(request.match_info["id"])["slot"].encode())


def main():
    parser = argparse.ArgumentParser()
    for name, usual in {"start-s": 0.0, "request-s": 0.0, "at-once": 1, "mib": 0}.items():
        parser.add_argument(f"--{name}", type=type(usual), default=usual)
    for name in ("--asleep-mib", "--reply-mb"):
        parser.add_argument(name, type=int, default=0)
    parser.add_argument("--host", default="127.0.0.1")
    options = parser.parse_args()
    time.sleep(options.start_s)
    if options.mib and not show_memory(options.mib):
        sys.exit("CUDA out of memory")
    model, app = Model(options), web.Application()
    app.add_routes(
        [
            web.route("*", "/work", model.work),
            web.post("/sleep", model.sleep),
            web.post("/wake_up", model.wake),
            web.post("/v1/responses", model.respond),
            web.post("/v1/videos", model.film),
            web.post("/v1/files", model.upload),
            web.get("/v1/{kind}/{id}", model.retrieve),
            web.get("/v1/{kind}/{id}/content", model.content),
        ]
    )
    port = int(os.environ["RAY_SLOTS_PORT"])
    web.run_app(app, host=options.host, port=port, print=None, backlog=1024)
    if options.mib:
        show_memory(0)


if __name__ == "__main__":
    main()
