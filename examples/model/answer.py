"""The model as an HTTP service. POST a question, and get its answer."""

import os
from http.server import BaseHTTPRequestHandler, HTTPServer

import flan  # With `preload`, it is there already.

answerer = flan.Answerer()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        answer = answerer.answer(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{answer}\n".encode())


HTTPServer.request_queue_size = 128
address = "127.0.0.1", int(os.environ["RAY_SLOTS_PORT"])
HTTPServer(address, Handler).serve_forever()
