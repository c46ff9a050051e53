"""What passes through the front door, straight and through a relay. There is no Ray here."""

import contextlib
import hashlib
import http.client
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import quote

import pytest

from ray_slots.model.door import Backend, DoorStage
from ray_slots.policy.dispatch import MOST_HELD
from testbed.door import Client, Door
from testbed.system import PATIENCE_S, free_port, program, until

TOKEN = "s3cret"
AUTH = f"Host: x\r\nAuthorization: Bearer {TOKEN}\r\n"


@pytest.fixture(scope="module", params=["straight", "relayed"])
def running(request, shared_bed):
    with contextlib.closing(Door(shared_bed.folder, TOKEN)) as door:
        door.backends = [door.service(relayed=request.param == "relayed") for _ in range(2)]
        door.steady = DoorStage("steady", "/steady", backends=tuple(door.backends[:1]))
        yield door


@pytest.fixture
def door(running):
    running.serve(running.steady, DoorStage("two", "/steady/two"))
    until(lambda: not any(each.requests for each in running.report.lanes.values()))
    (running.folder / "notes").write_text("")
    return running


@pytest.fixture
def client(door):
    return door.client


def exchange(door, text):
    """All that comes back, until the door closes."""
    with socket.create_connection(door.client.address, PATIENCE_S) as line:
        line.sendall(text.encode("latin-1"))
        return line.makefile("rb").read().decode("latin-1")


def await_metric(door, line):
    until(lambda: line in door.text("private/stage-metrics.txt"))


@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "WAKE"])
def test_a_request_arrives_as_it_was_sent(client, method):
    target, body = "/a%2Fb//../c%20d?x=%26+1&x=&%ff", bytes(range(256)) * 999
    headers = {"X-Long": "a" * 20000, "Content-Encoding": "gzip", "Cookie": "c=caf\xe9"}
    own = {"Connection": "close, X-Hop", "X-Hop": "1", "TE": "gzip", "X-Forwarded-Prefix": "/no"}
    seen = client.echo(f"/steady{target}", method, body, {**headers, **own})
    assert (seen["method"], seen["path"]) == (method, target)
    assert seen["body"] == hashlib.sha256(body).hexdigest()
    assert dict(seen["headers"]) == {
        **headers,
        "Host": f"127.0.0.1:{client.address[1]}",
        "Accept-Encoding": "identity",
        "Content-Length": str(len(body)),
        "Connection": "close",
        "Via": "1.1 ray-slots",
        "X-Forwarded-For": "127.0.0.1",
        "X-Forwarded-Prefix": "/steady",
    }


@pytest.mark.parametrize("status", [201, 302, 404, 500, 503])
def test_a_reply_arrives_as_it_was_sent_but_redirects_under_its_route(client, status):
    with client.open(f"/steady/status/{status}") as reply:
        assert (reply.status, reply.headers["Location"]) == (status, "/steady/other")
        assert reply.headers.get_all("Set-Cookie") == ["a=1", "b=2"]


def test_head_has_a_length_and_no_body(client):
    with client.open("/steady", "HEAD") as reply:
        assert int(reply.headers["Content-Length"]) > 0 and reply.read() == b""


def test_a_route_ends_at_a_slash(client):
    assert client.echo("/steady?x")["path"] == "/?x"
    assert client.echo("/steady/twofold")["path"] == "/twofold"
    status, text = client.text("/steadyx")
    assert status == 404 and "/steady, /steady/two" in text


@pytest.mark.parametrize("token", [None, "wrong", "s3cret2", "é"])
def test_nothing_is_said_or_started_without_the_token(door, token):
    for path in ("/steady/two", "/nowhere"):
        status, text = Client(door.port, token).text(path)
        assert status == 401 and "steady" not in text


def test_x_api_key_may_carry_the_token_and_the_service_keeps_its_own(door):
    given = {"x-api-key": TOKEN, "Authorization": "Bearer its-own"}
    seen = dict(Client(door.port).echo("/steady", headers=given)["headers"])
    assert "x-api-key" not in seen and seen["Authorization"] == "Bearer its-own"


def test_a_preflight_needs_no_token_and_wakes_nothing(door):
    asks = {"Origin": "https://page.example", "Access-Control-Request-Method": "POST"}
    assert Client(door.port).echo("/steady", "OPTIONS", headers=asks)["method"] == "OPTIONS"
    with Client(door.port).open("/steady/two", "OPTIONS", headers=asks) as reply:
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (204, asks["Origin"])
    assert Client(door.port).text("/steady", "OPTIONS", b"a body", asks)[0] == 401


POST = f"POST /steady HTTP/1.1\r\n{AUTH}"


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (f"{POST}Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (f"{POST}Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (f"{POST}Content-Length: +1\r\n\r\n", 400),
        (f"{POST}Transfer-Encoding: chunked, gzip\r\n\r\n", 400),
        (f"{POST}Transfer-Encoding: gzip, chunked\r\n\r\n", 501),
        (f"{POST}Transfer-Encoding: chunked\r\n\r\n0x1\r\na\r\n", 400),
        (f"{POST}Transfer-Encoding: chunked\r\n\r\n1\r\nab\r\n", 400),
        (f"{POST}Name : value\r\n\r\n", 400),
        (f"{POST}Name: folded\r\n over\r\n\r\n", 400),
        (f"{POST}Name: a\rb\r\n\r\n", 400),
        (f"{POST}Host: another\r\n\r\n", 400),
        ("GET /steady HTTP/1.1\r\n\r\n", 400),
        (f"GET /steady HTTP/2.0\r\n{AUTH}\r\n", 505),
        (f"CONNECT example.invalid:80 HTTP/1.1\r\n{AUTH}Connection: close\r\n\r\n", 400),
        pytest.param(f"GET /{'a' * 2**17} HTTP/1.1\r\n", 414, id="a long target"),
        pytest.param(f"{POST}Name: {'a' * 2**17}", 431, id="a long header"),
        (f"OPTIONS * HTTP/1.1\r\n{AUTH}Connection: close\r\n\r\n", 204),
        (f"\r\nGET http://x/steady/status/201 HTTP/1.0\r\n{AUTH}\r\n", 201),
        pytest.param(POST + f"Name: {'a' * 1020}\r\n" * 128, 431, id="many headers"),
        (f"GET /steady HTTP/1.1\n{AUTH}\n", 400),
    ],
)
def test_the_rules_of_http_for_a_proxys_requests(door, text, status):
    assert exchange(door, text)[9:12] == str(status)


CHUNKS = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nab\r\n0\r\nSum: 1\r\n\r\n"


@pytest.mark.parametrize(
    ("reply", "version", "beginning", "end"),
    [
        (CHUNKS, "1.1", "HTTP/1.1 200", "ab\r\n0\r\nSum: 1\r\n\r\n"),
        (CHUNKS, "1.0", "HTTP/1.0 200", "GMT\r\n\r\nab"),
        (f"HTTP/1.1 103 Hints\r\nLink: x\r\n\r\n{CHUNKS}", "1.1", "HTTP/1.1 103", "\r\n\r\n"),
        (f"HTTP/1.1 103 Hints\r\n\r\n{CHUNKS}", "1.0", "HTTP/1.0 200", "ab"),
        ("HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n", "1.1", "HTTP/1.1 304", "close\r\n\r\n"),
        ("HTTP/1.1 200 OK\r\nContent-Length: 1, 2\r\n\r\nab", "1.1", "HTTP/1.1 502", "th'\n"),
        ("HTTP/1.1 101 Other\r\n\r\n", "1.1", "HTTP/1.1 502", "unasked\n"),
        ("SSH-2.0\r\n\r\n", "1.1", "HTTP/1.1 502", "'SSH-2.0'\n"),
    ],
)
def test_the_rules_of_http_for_a_proxys_replies(door, reply, version, beginning, end):
    line = f"GET /steady/raw/{quote(reply)} HTTP/{version}"
    text = exchange(door, f"{line}\r\n{AUTH}Connection: close\r\n\r\n")
    assert text.startswith(beginning) and text.endswith(end) and "\r\nDate: " in text, text


def test_a_reply_keeps_each_byte_of_its_headers_and_gains_only_a_date(door):
    head = "HTTP/1.1 200 Fine\r\nName: caf\xe9\r\nContent-Length: 2\r\n"
    line = "GET /steady/raw/" + quote(f"{head}\r\nab", encoding="latin-1") + " HTTP/1.1"
    text = exchange(door, f"{line}\r\n{AUTH}Connection: close\r\n\r\n")
    assert re.fullmatch(f"{head}Date: .*\r\nConnection: close\r\n\r\nab", text)


CHUNKED = f"{AUTH}Transfer-Encoding: chunked\r\nConnection: close\r\n\r\n"


def test_a_requests_trailers_arrive(door):
    body = "2\r\nab\r\n0\r\nSum: 1\r\nAuthorization: late\r\n\r\n"
    text = exchange(door, f"POST /steady HTTP/1.1\r\n{CHUNKED}{body}")
    assert json.loads(text.partition("\r\n\r\n")[2])["trailers"] == ["Sum: 1"]


def test_a_malformed_chunk_in_the_middle_of_an_upload_is_refused(door):
    with socket.create_connection(door.client.address, PATIENCE_S) as line:
        line.sendall(f"POST /steady/upload HTTP/1.1\r\n{CHUNKED}1\r\na\r\n".encode())
        until(lambda: "upload began" in door.text("notes"))
        line.sendall(b"no size\r\n")
        assert line.makefile("rb").read().startswith(b"HTTP/1.1 400")


def test_an_upload_goes_on_after_a_chunk_that_has_filled_the_doors_buffer(door):
    door.serve(DoorStage("late", "/late"))
    with socket.create_connection(door.client.address, PATIENCE_S) as line:
        line.sendall(f"POST /late/upload HTTP/1.1\r\n{CHUNKED}".encode())
        line.sendall(b"%x\r\n%s\r\n" % (2**17 + 1, bytes(2**17 + 1)))
        until(lambda: door.counts("late").held)
        door.serve(DoorStage("late", "/late", backends=door.steady.backends))
        until(lambda: "upload began" in door.text("notes"))
        line.sendall(b"1\r\na\r\n0\r\n\r\n")
        assert b"%d" % (2**17 + 2) in line.makefile("rb").read()


def test_a_connection_is_kept_and_its_requests_are_answered_in_order(door):
    first, last = (f"GET /steady/status/{each} HTTP/1.1\r\n{AUTH}" for each in (201, 202))
    text = exchange(door, f"{first}\r\n{last}Connection: close\r\n\r\n")
    assert 0 == text.index("HTTP/1.1 201") < text.index("HTTP/1.1 202")


def test_an_upload_reaches_the_service_before_it_is_complete(door, client):
    def body():
        yield b"a"
        until(lambda: "upload began" in door.text("notes"))
        yield from [bytes(2**20)] * 64

    assert client.text("/steady/upload", "POST", body()) == (200, str(2**26 + 1))


@pytest.mark.parametrize("status", [413, 429])
def test_an_early_answer_to_a_large_upload_arrives(client, status):
    assert client.text(f"/steady/early/{status}", "POST", bytes(2**25)) == (status, "no")


def test_a_client_that_waits_for_leave_to_send_gets_it(client):
    head = f"PUT /steady/upload HTTP/1.1\r\n{AUTH}Content-Length: 2\r\nExpect: 100-continue\r\n\r\n"
    with socket.create_connection(client.address, 120) as line, line.makefile("rb") as reply:
        line.sendall(head.encode())
        assert b" 100 " in reply.readline() + reply.readline()
        line.sendall(b"ab")
        assert b" 200 " in reply.readline()


def test_a_slow_reader_holds_the_service_back(door, client, stays):
    with client.open("/steady/flood/128") as reply:
        stays(lambda: "flood sent" not in door.text("notes"), 1)
        assert sum(map(len, iter(lambda: reply.read(2**20), b""))) == 2**27


def test_a_reply_is_streamed_and_a_disconnect_passed_on(door, client):
    with client.open("/steady/hold/a") as kept, client.open("/steady/hold/b") as left:
        assert kept.readline() == left.readline() == b"here/0\n"
        until(lambda: door.counts("steady").busy == {"here/0": 2})
        left.close()
        until(lambda: "b left" in door.text("notes"))
        (door.folder / "a").touch()
        assert kept.read() == b"done\n"
    await_metric(door, 'ray_slots_stage_requests_total{code="499",stage="steady"}')


@pytest.mark.parametrize("method", ["GET", "PUT", "POST"])
def test_a_request_that_may_have_been_acted_on_is_not_sent_again(door, client, method):
    status, text = client.text("/steady/drop", method)
    assert status == 502 and "may have acted" in text
    assert door.text("notes") == f"{method} dropped\n"


def test_half_a_reply_is_neither_passed_off_nor_counted_as_a_whole_one(door, client):
    door.serve(replace(door.steady, name="half"))
    with pytest.raises(http.client.IncompleteRead):
        client.text("/steady/half")
    with pytest.raises(ConnectionResetError):
        exchange(door, f"GET /steady/half HTTP/1.0\r\n{AUTH}\r\n")
    await_metric(door, 'ray_slots_stage_requests_total{code="502",stage="half"} 2')


def test_an_instance_that_takes_no_connection_costs_no_request(door, client):
    dead = Backend("dead", "here/9", f"127.0.0.1:{free_port()}")
    door.serve(replace(door.steady, backends=(dead, *door.steady.backends)))
    assert {client.echo("/steady", "POST", b"x")["slot"] for _ in range(4)} == {"here/0"}


def test_the_less_busy_instance_is_used_and_max_requests_is_never_passed(door, client):
    door.serve(replace(door.steady, backends=tuple(door.backends), max_requests=1))
    with ThreadPoolExecutor() as pool, client.open("/steady/hold/c") as first:
        busy = first.readline().decode().strip()
        assert busy not in {client.echo("/steady")["slot"] for _ in range(4)}
        with client.open("/steady/hold/c"):
            third = pool.submit(client.echo, "/steady")
            until(lambda: door.counts("steady").held == 1)
        assert third.result()["slot"] != busy


@pytest.mark.parametrize(
    "poll",
    [("/steady/tasks/{}/status",), ("/steady?id={}",), ("/steady", "POST", '{{"task_id": "{}"}}')],
)
def test_a_job_is_polled_at_its_own_instance_even_once_that_is_closed(door, client, poll):
    stage = replace(door.steady, name="jobs", backends=tuple(door.backends), job_id="task_id")
    door.serve(stage)
    job = client.echo("/steady/job", "POST")["task_id"]
    own, asked = f"here/{job[-1]}", [each.format(job) for each in poll]
    backends = tuple(replace(each, is_open=each.id != own) for each in door.backends)
    door.serve(replace(stage, backends=backends))
    assert {client.echo(*asked)["slot"] for _ in range(3)} == {own}
    assert client.echo("/steady")["slot"] != own and own in door.counts("jobs").busy


def test_held_requests_have_a_bound_and_are_told_why_they_fail(door, client):
    with contextlib.ExitStack() as stack:
        lines = [socket.create_connection(client.address, 200) for _ in range(MOST_HELD)]
        for line in lines:
            stack.enter_context(line).sendall(f"GET /steady/two HTTP/1.0\r\n{AUTH}\r\n".encode())
        await_metric(door, f'ray_slots_stage_queue{{stage="two"}} {MOST_HELD}')
        with client.open("/steady/two") as reply:
            assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
            assert b"1000 requests are already waiting" in reply.read()
        door.serve(DoorStage("two", "/steady/two", backends=door.steady.backends, queue_above=8))
        assert {line.recv(12) for line in lines} == {b"HTTP/1.0 200"}
    await_metric(door, 'ray_slots_stage_cold_start_seconds_count{stage="two"} 1')
    door.serve(DoorStage("two", "/two", refusal="here/0: is cordoned"))
    assert client.text("/two") == (503, "ray-slots: two is unavailable: here/0: is cordoned\n")


def test_at_the_limit_of_open_files_it_sheds_load_and_says_so_once(shared_bed):
    limit = [program("prlimit"), "--nofile=40:40"]
    with contextlib.closing(Door(shared_bed.folder, prefix=limit)) as door:
        door.serve(DoorStage("a", "/", backends=(door.service(),)))
        with contextlib.ExitStack() as stack:
            lines = [
                stack.enter_context(socket.create_connection(door.client.address, 60))
                for _ in range(60)
            ]
            assert lines[-1].recv(12) == b"HTTP/1.1 503"
            lines[0].sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert lines[0].recv(12) == b"HTTP/1.0 503"
        until(lambda: door.client.text("/")[0] == 200)
        assert door.text("log").count("\n") == 1 and "ulimit -n" in door.text("log")


def test_without_a_token_a_web_page_from_elsewhere_is_refused(shared_bed):
    with contextlib.closing(Door(shared_bed.folder)) as door:
        door.serve(DoorStage("a", "/", backends=(door.service(),)))
        assert door.client.text("/", headers={"Origin": "https://page.example"})[0] == 403
        seen = json.loads(door.client.text("/", headers={"Authorization": "mine"})[1])
        assert dict(seen["headers"])["Authorization"] == "mine"
