"""A stage's service, which takes its cues from files in its folder.

It has no SIGTERM handler, so any request that it still has when it is stopped is lost.
"""

import hashlib
import json
import os
import select
import sys
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SLOT = os.environ["RAY_SLOTS_SLOT"]
MOUNTED = Path.home() / "mounted.txt"
VERSION = [*sys.argv[1:], os.environ.get("EDITION"), MOUNTED.exists() and MOUNTED.read_text()]
device = threading.Lock()


def note(word):
    with open("notes", "a") as file:
        print(word, file=file)


class Handler(BaseHTTPRequestHandler):
    trailers = ()

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        _, verb, self.word, *_ = *self.path.split("/"), ""
        return getattr(self, f"on_{verb}", self.echo) if verb.isalpha() else self.echo

    def log_message(self, *given):
        if "ACCESS_LOG" in os.environ:
            super().log_message(*given)

    def begin(self, status=200, *headers):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()

    def chunks(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            yield self.rfile.read(int(self.headers["Content-Length"] or 0))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size + 2)[:-2]
        self.trailers = list(iter(lambda: self.rfile.readline().decode().strip(), ""))

    def echo(self, status=200):
        body = hashlib.sha256(b"".join(self.chunks())).hexdigest()
        seen = {"method": self.command, "path": self.path, "headers": self.headers.items()}
        seen["trailers"] = self.trailers
        seen["env"] = {k: v for k, v in os.environ.items() if k.startswith(("RAY_SLOTS_", "OMP_"))}
        text = json.dumps({**seen, "body": body, "slot": SLOT, "version": VERSION}).encode()
        cookies = ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")
        self.begin(status, ("Content-Length", len(text)), ("Location", "/other"), *cookies)
        self.wfile.write(b"" if self.command == "HEAD" else text)

    def on_status(self):
        self.echo(int(self.word))

    def on_health(self):
        while Path(f"hang-{os.getpid()}").exists():
            time.sleep(0.1)
        self.begin(503 if Path("loading").exists() else 200)

    def on_work(self):
        """One at a time, as on a GPU."""
        with device:
            time.sleep(float(self.word))
        self.echo()

    def on_upload(self):
        size = 0
        for chunk in self.chunks():
            if not size:
                note("upload began")
            size += len(chunk)
        self.begin()
        self.wfile.write(b"%d" % size)

    def on_step(self):
        """Of a pipeline. A word in its input, such as `b:hold`, tells that stage what to do."""
        body, stage = b"".join(self.chunks()), os.environ["RAY_SLOTS_STAGE"]
        note(f"{stage} began")
        if f"{stage}:fail".encode() in body:
            self.begin(422, ("Content-Length", 9))
            return self.wfile.write(b"too large")
        if f"{stage}:empty".encode() in body:
            return self.begin(204)
        while f"{stage}:hold".encode() in body and not Path(self.word).exists():
            if select.select([self.connection], [], [], 0.05)[0]:
                return note(f"{stage} was left")
        if f"{stage}:drop".encode() not in body:
            body += f" {stage}({SLOT} {self.path} {self.headers['Content-Type']})".encode()
            self.begin(200, ("Content-Type", f"text/{stage}"))
            self.wfile.write(body)

    def on_flood(self):
        self.begin()
        for _ in range(int(self.word)):
            self.wfile.write(bytes(2**20))
        note("flood sent")

    def on_hold(self):
        """Until the file of that name exists, or the client has gone."""
        self.begin()
        self.wfile.write(f"{SLOT}\n".encode())
        while not Path(self.word).exists():
            if select.select([self.connection], [], [], 0.05)[0]:
                return note(f"{self.word} left")
        self.wfile.write(b"done\n")

    def on_early(self):
        self.begin(int(self.word), ("Content-Length", 2))
        self.wfile.write(b"no")

    def on_raw(self):
        self.wfile.write(urllib.parse.unquote_to_bytes(self.path.removeprefix("/raw/")))

    def on_job(self):
        text = json.dumps({"task_id": f"job-of-{SLOT[-1]}"}).encode()
        self.begin(200, ("Content-Type", "application/json"), ("Content-Length", len(text)))
        self.wfile.write(text)

    def on_drop(self):
        note(f"{self.command} dropped")

    def on_half(self):
        self.begin(200, ("Transfer-Encoding", "chunked"))
        self.wfile.write(b"4\r\nhalf\r\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


if __name__ == "__main__":
    if "broken" in VERSION:
        sys.exit("the weights are missing")
    sys.setswitchinterval(1)  # Or a thousand threads that wait for their turn take every core.
    Server(
        (os.environ.get("LISTEN", "127.0.0.1"), int(os.environ["RAY_SLOTS_PORT"])), Handler
    ).serve_forever()
