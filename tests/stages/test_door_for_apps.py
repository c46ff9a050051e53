"""OpenAI's client, FastAPI and Gradio at the front door. There is no Ray here."""

import asyncio
import contextlib
import json
import re
import urllib.request
from dataclasses import replace

import aiohttp
import openai
import pytest

from ray_slots.model.door import DoorStage
from ray_slots.stages.door.answering import MOST_BODY
from ray_slots.system import envvars
from testbed.door import Door

APP = """
import fastapi
app = fastapi.FastAPI()
@app.get("/items/")
def items(): return "the items"
"""
SOCKETS = """
import os
from aiohttp import web
async def shout(request):
    await (line := web.WebSocketResponse()).prepare(request)
    async for message in line: await line.send_str(message.data.upper())
app = web.Application()
app.add_routes([web.get("/", shout)])
web.run_app(app, host="127.0.0.1", port=int(os.environ["RAY_SLOTS_PORT"]))
"""
GRADIO = """
import os, gradio
demo = gradio.Interface(lambda text: text.upper(), "text", "text", api_name="shout")
demo.launch(server_port=int(os.environ["RAY_SLOTS_PORT"]))
"""


@pytest.fixture(scope="module")
def door(shared_bed):
    with contextlib.closing(Door(shared_bed.folder)) as door:
        door.models = (
            DoorStage("chat", models=("lab/chat",), backends=(door.service(),)),
            DoorStage("audio", models=("lab/audio", "lab/tts"), backends=(door.service(),)),
            DoorStage("asleep", models=("lab/asleep",)),
        )
        yield door


@pytest.fixture
def client(door):
    door.serve(*door.models)
    with openai.OpenAI(base_url=f"http://127.0.0.1:{door.port}/v1", api_key="x") as client:
        yield client


def slot(raw):
    return json.loads(raw.text)["slot"]


def test_the_model_is_found_in_json_a_form_or_the_query(door, client):
    long = [{"role": "user", "content": '"model": "lab/audio" ' * 100_000}]
    raw = client.chat.completions.with_raw_response.create(messages=long, model="lab/chat")
    assert (slot(raw), json.loads(raw.text)["path"]) == ("here/0", "/v1/chat/completions")
    audio = client.audio.transcriptions.with_raw_response
    assert slot(audio.create(file=bytes(MOST_BODY + 9), model="lab/audio")) == "here/1"
    parts = ['name="file"; filename="model"\r\n\r\nlab/chat', 'name="model"\r\n\r\nlab/tts']
    form = "".join(f"--b\r\nContent-Disposition: form-data; {each}\r\n" for each in parts) + "--b--"
    kind = {"Content-Type": "multipart/form-data; boundary=b"}
    assert door.client.echo("/v1/audio/x", "POST", form, kind)["slot"] == "here/1"
    assert door.client.echo("/v1/realtime?model=lab%2Ftts")["slot"] == "here/1"


def test_a_job_is_polled_without_naming_its_model(door):
    chat, audio, _ = door.models
    door.serve(chat, replace(audio, job_id="task_id"))
    job = door.client.echo("/job/new?model=lab/audio", "POST")["task_id"]
    assert door.client.echo(f"/v1/videos/{job}")["slot"] == "here/1"
    assert door.client.text("/v1/videos/unknown")[0] == 404


def test_the_models_are_listed_and_none_is_woken(door, client):
    assert [each.id for each in client.models.list()] == [
        "lab/chat",
        "lab/audio",
        "lab/tts",
        "lab/asleep",
    ]
    assert client.models.retrieve("lab/asleep").id == "lab/asleep"
    assert not door.counts("asleep").peak


def test_the_doors_own_errors_have_openais_shape(door, client):
    with pytest.raises(openai.NotFoundError) as raised:
        client.embeddings.create(input="x", model="lab/typo")
    assert raised.value.code == "model_not_found" and "lab/chat" in raised.value.body["message"]
    with pytest.raises(openai.APIStatusError, match="not in the first 32 MiB") as raised:
        client.embeddings.create(input="x" * MOST_BODY * 2, model="lab/chat")
    assert raised.value.status_code == 413


def test_the_client_does_not_resend_what_may_have_been_acted_on(door, client):
    elsewhere = client.with_options(base_url=f"http://127.0.0.1:{door.port}/drop", max_retries=3)
    with pytest.raises(openai.InternalServerError, match="may have acted"):
        elsewhere.embeddings.create(input="x", model="lab/chat")
    assert door.text("notes") == "POST dropped\n"


@pytest.mark.parametrize("knows_its_route", [True, False])
@pytest.mark.libraries
def test_fastapis_redirects_and_docs_page_work_under_a_route(door, knows_its_route):
    (door.folder / "app.py").write_text(APP)
    env = envvars.of_route("/app") if knows_its_route else {}
    backend = door.service("-m", "uvicorn", "app:app", "--port", "{port}", **env)
    door.serve(DoorStage("app", "/app", backends=(backend,)))
    base = f"http://127.0.0.1:{door.port}"
    assert json.load(urllib.request.urlopen(f"{base}/app/items")) == "the items"
    link = re.search(r"url: '(.*)'", door.client.text("/app/docs")[1])[1]
    from_page = {} if knows_its_route else {"Referer": f"{base}/app/docs"}
    schema = json.load(
        urllib.request.urlopen(urllib.request.Request(base + link, headers=from_page))
    )
    assert "/items/" in schema["paths"]


@pytest.mark.parametrize("relayed", [True, False])
def test_a_websocket_passes_and_counts_as_a_request(door, relayed):
    door.serve(DoorStage("ws", "/ws", backends=(door.service("-c", SOCKETS, relayed=relayed),)))

    async def talk():
        url = f"http://127.0.0.1:{door.port}/ws"
        async with aiohttp.ClientSession() as session, session.ws_connect(url) as line:
            while door.counts("ws").requests != 1:
                await asyncio.sleep(0.05)
            await line.send_str("quiet" * 10**5)
            return await line.receive_str()

    assert asyncio.run(talk()) == "QUIET" * 10**5


@pytest.mark.libraries
def test_gradio_works_under_a_route(door):
    from gradio_client import Client

    env = {**envvars.of_route("/demo"), "GRADIO_ANALYTICS_ENABLED": "False"}
    door.serve(DoorStage("demo", "/demo", backends=(door.service("-c", GRADIO, **env),)))
    base = f"http://127.0.0.1:{door.port}/demo"
    assert f'"root":"{base}"' in (page := door.client.text("/demo/")[1])
    assert door.client.text("/demo/" + re.search(r'src="\./(assets/[^"]+)"', page)[1])[0] == 200
    with contextlib.closing(Client(base, verbose=False)) as client:
        assert client.predict("quiet", api_name="/shout") == "QUIET"
