"""Requests that belong together reach the same instance. There is no Ray here."""

import asyncio
import contextlib
import json
from dataclasses import replace

import aiohttp
import openai
import pytest

from ray_slots.model.door import DoorStage
from ray_slots.system import envvars
from testbed.door import MODEL_SERVICE, Door
from testbed.system import until

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")  # Other servers have those calls.
SOCKETS = """
import os
from aiohttp import web
async def shout(request):
    await (line := web.WebSocketResponse(heartbeat=0.1)).prepare(request)
    async for message in line: await line.send_str(message.data.upper())
app = web.Application()
app.add_routes([web.get("/", shout)])
web.run_app(app, host="127.0.0.1", port=int(os.environ["RAY_SLOTS_PORT"]))
"""
COUNTER = """
import os, gradio
with gradio.Blocks() as demo:
    count, shown = gradio.State(0), gradio.Number()
    gradio.Button().click(lambda n: (n + 1, n + 1), count, [count, shown], api_name="count")
demo.launch(server_port=int(os.environ["RAY_SLOTS_PORT"]))
"""


@pytest.fixture(scope="module")
def door(shared_bed):
    with contextlib.closing(Door(shared_bed.folder)) as door:
        backends = door.service(MODEL_SERVICE), door.service(MODEL_SERVICE, relayed=True)
        door.chat = DoorStage("chat", models=("lab/chat",), backends=backends, quiet_s=0.2)
        yield door


@pytest.fixture
def client(door):
    door.serve(door.chat, DoorStage("other", models=("lab/other",)))
    url = f"http://127.0.0.1:{door.port}/v1"
    with openai.OpenAI(base_url=url, api_key="x", max_retries=0) as client:
        yield client


def begin(client, is_streamed):
    if not is_streamed:
        return client.responses.create(model="lab/chat", input="Hello")
    first, _ = client.responses.create(model="lab/chat", input="Hello", stream=True)
    return first.response


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_conversation_goes_on_where_it_began_and_needs_no_model(door, client, is_streamed):
    begun = [begin(client, is_streamed) for _ in range(4)]
    assert len({response.slot for response in begun}) == 2
    for first in sorted(begun, key=lambda response: response.slot):
        second = client.responses.create(input="And?", previous_response_id=first.id)
        third = client.responses.create(
            model="lab/chat", input="So?", previous_response_id=second.id
        )
        assert client.responses.retrieve(third.id).slot == first.slot
    until(lambda: not door.counts("chat").busy)


def test_a_video_keeps_its_instance_until_it_is_downloaded_also_through_the_doors_death(
    door, client, stays
):
    videos = [client.videos.create(model="lab/chat", prompt="a fox") for _ in range(2)]
    door.kill()
    closed = tuple(replace(backend, is_open=False) for backend in door.chat.backends)
    door.serve(replace(door.chat, backends=closed))
    assert {client.videos.retrieve(video.id).status for video in videos} == {"completed"}
    stays(lambda: len(door.counts("chat").busy) == 2, 1)
    assert {client.videos.download_content(video.id).text for video in videos} == {
        "here/0",
        "here/1",
    }
    until(lambda: not door.counts("chat").busy)


def test_a_file_needs_no_model_where_only_one_stage_has_models(door, client):
    with pytest.raises(openai.NotFoundError, match="give one of these as `model`"):
        client.files.create(file=b"x", purpose="user_data")
    door.serve(door.chat)
    file = client.files.create(file=b"x", purpose="user_data")
    asked = [{"role": "user", "content": [{"type": "input_file", "file_id": file.id}]}]
    slots = {client.responses.create(model="lab/chat", input=asked).slot for _ in range(3)}
    assert slots == {file.slot}


def test_the_service_gets_its_own_name_for_the_model(door, client):
    door.serve(replace(door.chat, served_model="/weights/é 7B"))
    assert client.responses.create(model="lab/chat", input="é" * 10**5).model == "/weights/é 7B"
    video = client.videos.create(model="lab/chat", prompt="x", input_reference=b"picture" * 1000)
    assert video.model == "/weights/é 7B" and client.videos.download_content(video.id)
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    video = door.client.echo("/v1/videos", "POST", "prompt=a+b&model=lab%2Fchat", form)
    assert video["model"] == "/weights/é 7B" and client.videos.download_content(video["id"])


def test_the_list_says_which_models_are_loaded(client):
    assert {model.id: model.loaded for model in client.models.list()} == {
        "lab/chat": True,
        "lab/other": False,
    }


def test_no_client_can_put_an_instance_to_sleep(door):
    door.serve(replace(door.chat, route="/chat", private_paths=("/sleep",)))
    for path in ("/chat/sleep?level=1", "/chat/%73leep/", "/sleep?level=1&model=lab/chat"):
        assert door.client.text(path, "POST")[0] == 403


@pytest.mark.parametrize(
    ("reply", "is_finished"),
    [
        ({"state": "SUCCESS"}, True),
        ({"done": True}, True),
        ({"status": "running"}, False),
        ({}, False),
    ],
)
def test_a_job_is_awaited_unless_a_reply_says_that_it_is_finished(door, stays, reply, is_finished):
    backend, name = door.service(), f"jobs-{len(door.services)}"
    door.serve(DoorStage(name, "/", job_id="task", backends=(backend,), quiet_s=0.2))
    body = json.dumps({"task": "a", **reply})
    raw = f"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n{body}"
    door.client.echo("/raw/" + "".join(f"%{byte:02x}" for byte in raw.encode()))
    if is_finished:
        until(lambda: door.counts(name).arrived == 0 and not door.counts(name).busy)
    else:
        until(lambda: door.counts(name).busy == {backend.id: 0})
        stays(lambda: door.counts(name).busy, 0.6)


def test_a_websocket_that_carries_only_pings_stops_counting_until_it_is_used(door):
    door.serve(DoorStage("ws", "/ws", backends=(door.service("-c", SOCKETS),), quiet_s=1))

    async def has_requests(count):
        while door.counts("ws").requests != count:
            await asyncio.sleep(0.02)

    async def talk():
        url = f"http://127.0.0.1:{door.port}/ws"
        async with aiohttp.ClientSession() as session, session.ws_connect(url) as line:
            answer = asyncio.ensure_future(line.receive_str())  # It answers the pings.
            await has_requests(1)
            await has_requests(0)
            await line.send_str("still here")
            await has_requests(1)
            return await answer

    assert asyncio.run(talk()) == "STILL HERE"


@pytest.mark.libraries
def test_a_gradio_session_keeps_its_state_beside_another_instance(door):
    from gradio_client import Client

    env = {**envvars.of_route("/demo"), "GRADIO_ANALYTICS_ENABLED": "False"}
    backends = tuple(door.service("-c", COUNTER, **env) for _ in range(2))
    door.serve(DoorStage("demo", "/demo", backends=backends, quiet_s=0.2))
    with contextlib.closing(Client(f"http://127.0.0.1:{door.port}/demo", verbose=False)) as client:
        assert [client.predict(api_name="/count") for _ in range(5)] == [1, 2, 3, 4, 5]
        until(lambda: not door.counts("demo").busy)
