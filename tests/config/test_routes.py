"""`route`, `ready_path` and `http`, as people type them."""

import pytest

from ray_slots.config.reading import cluster
from ray_slots.errors import ConfigError, SlotsError
from ray_slots.launcher import tokens
from ray_slots.model.spec import Http
from testbed.files import written


def fleet(stage=(), **provider):
    stages = {"t": {"command": "serve", "route": "/a", **dict(stage)}}
    stages["u"] = {"command": "serve", "route": "/b"}
    return cluster.complete(written({"gpus": 0, "types": "t, u"}, stages=stages, **provider)).fleet


@pytest.mark.parametrize(
    ("typed", "route"), [("encode", "/encode"), (" /v1//Encode/ ", "/v1/Encode"), ("/", "/")]
)
def test_a_route_scales_from_zero(typed, route):
    assert fleet({"route": typed, "scale": {"max": 2}}).stages["t"].policy.min == 0
    found = fleet({"route": typed, "ready_path": "health?deep=1"})
    stage = found.stages["t"]
    assert (stage.route, stage.ready_path, stage.policy.min) == (route, "/health?deep=1", 0)
    assert found.http == Http("127.0.0.1", 8000)


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        (9000, ("127.0.0.1", 9000)),
        ("http://LocalHost:9000/", ("127.0.0.1", 9000)),
        ("[::1]:80", ("::1", 80)),
        (" 0.0.0.0:8000", ("0.0.0.0", 8000)),
    ],
)
def test_an_address(typed, address):
    assert fleet(http={"listen": typed, "auth": "None"}).http == Http(*address, is_open=True)


@pytest.mark.parametrize(
    ("stage", "http", "message"),
    [
        ({"route": "/a/*"}, {}, r"stages\.t\.route: .* is not a route"),
        ({"route": "/a/../b"}, {}, "is not a route"),
        ({"route": "/b/"}, {}, "also the route of t"),
        ({"ready_path": "http://localhost/health"}, {}, "with no host"),
        ({"ready_path": "/a\r\nHost: b"}, {}, "is not a path"),
        ({"route": None, "scale": {"target_requests": 2}}, {}, "give the stage one"),
        ({"scale": {"target_requests": 0}}, {}, "target_requests"),
        ({"route": None, "job_id": "id"}, {}, "job_id: only requests to a `route`"),
        ({"served_model": "x"}, {}, "give the stage `models` too"),
        ({"sleep_path": "/sleep?level=1"}, {}, "goes together with `wake_path`"),
        ({"env": {"CUDA_VISIBLE_DEVICES": 0}}, {}, "set for each instance from its slot"),
        ({"slot_type": "tt"}, {}, "slot_type: no slot has the type `tt`; did you mean `t`"),
        ({"slot_type": "u"}, {}, "`t` is another type than its `slot_type`"),
        ({"gpu_share": 25}, {}, "'25' is no part of a slot"),
        ({"gpu_share": "0,25"}, {}, "write a fraction, as 0.25"),
        ({"models": [7]}, {}, "put it in quotes"),
        ({"gpu_share": 0}, {}, "'0' is no part of a slot"),
        ({"gpu_share": "10G"}, {}, "is ambiguous"),
        ({}, {"listen": "0.0.0.0:8000"}, "add `token_file`, or `auth: none`"),
        ({}, {"listen": "[::]:8000"}, "add `token_file`"),
        ({}, {"listen": ":8000"}, "is ambiguous"),
        ({}, {"listen": "gpu-a.example.com:80"}, "is not IP:PORT"),
        ({}, {"listen": 70000}, "is not IP:PORT"),
        ({}, {"listen": 20001}, "within `ports`"),
        ({"base_port": 8000}, {}, "8000 is a port of slot a/0"),
        ({}, {"auth": "token"}, "token_file: missing"),
        ({}, {"auth": "none", "token_file": "t"}, "contradicts"),
        ({}, {"token": "t"}, "token_file"),
    ],
)
def test_a_mistake_is_named(stage, http, message):
    with pytest.raises(ConfigError, match=message):
        fleet(stage, http=http)


@pytest.mark.parametrize("content", [None, b"", b" \n", b"two words", "a".encode("utf-16")])
def test_a_token_file_must_hold_a_token(tmp_path, content):
    if content is not None:
        (tmp_path / "token").write_bytes(content)
    with pytest.raises(SlotsError, match=r"token_file: .*openssl rand"):
        tokens.for_door(fleet(http={"token_file": str(tmp_path / "token")}))


@pytest.mark.parametrize(
    ("typed", "share"),
    [
        (0.25, (0.25, 0)),
        ("25 %", (0.25, 0)),
        ("1/4", (0.25, 0)),
        (1, (1, 0)),
        ("2 GiB", (1, 2**31)),
    ],
)
def test_a_share_as_people_write_it(typed, share):
    stage = fleet({"gpu_share": typed}).stages["t"]
    assert (stage.gpu_share, stage.gpu_bytes) == share


def shared(**stages):
    stages = {name: {"slot_type": "T", "command": "x", **each} for name, each in stages.items()}
    given = written({"gpus": 0, "types": "t"}, stages=stages, preload={"chat": "wave"})
    return cluster.complete(given).fleet


def test_stages_share_a_type_and_have_preloads_of_their_own():
    found = shared(chat={"models": "lab/chat, lab/Chat-2"}, embed={"models": ["lab/embed"]})
    assert found.stages["chat"].models == ("lab/chat", "lab/Chat-2") and found.has_door
    assert found.stages["embed"].slot_type == found.preload_type("chat") == "t"


@pytest.mark.parametrize(
    ("both", "message"),
    [
        ({"models": "m"}, "models: m is also a model of chat"),
        ({"scale": {"min": 1}, "gpu_share": 0.75}, "embed.scale.min: the type has only 1 slots"),
    ],
)
def test_stages_that_cannot_both_be_so_are_refused(both, message):
    with pytest.raises(ConfigError, match=message):
        shared(chat=both, embed=both)


def test_a_step_needs_no_route_and_scales_from_zero():
    found = fleet({"route": None}, pipelines={"p": {"steps": "T, u", "route": "p"}})
    assert found.pipelines["p"].steps == ("t", "u") and found.stages["t"].policy.min == 0


@pytest.mark.parametrize(
    ("pipelines", "message"),
    [
        ({"p": {"steps": ["t", "uu"], "route": "p"}}, r"p\.steps: there is no stage `uu`; did you"),
        ({"p": {"steps": [], "route": "p"}}, r"p\.steps"),
        ({"p": {"route": "p"}}, r"p\.steps: missing"),
        ({"p": ["t", "u"]}, "must be `key: value` pairs"),
        ({"p": {"steps": "t"}}, "give it a `route` or `models`"),
        ({"p": {"steps": "t", "route": "b"}}, "also the route of u"),
        ({"t": {"steps": "t", "route": "p"}}, "a stage has that name too"),
        ({"p": {"steps": "t", "route": "p", "api": "Images"}}, "go by `models`"),
    ],
)
def test_a_pipelines_mistake_is_named(pipelines, message):
    with pytest.raises(ConfigError, match=message):
        fleet(pipelines=pipelines)
