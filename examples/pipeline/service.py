"""One stage as an HTTP service. It knows nothing of Ray: it reads its port and its type.

POST / runs the stage on a JSON body, one request at a time, as a GPU would.
GET /metrics gives the number of requests that it holds. SIGTERM lets those finish.
"""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from model import STAGES

stage = STAGES[os.environ["RAY_SLOTS_TYPE"]]
device = threading.Lock()
held = set()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        value = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        held.add(self)
        with device:
            result = stage(value)
        held.remove(self)
        self.reply(json.dumps(result))

    def do_GET(self):
        self.reply(f"queue_depth {len(held)}\n")

    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    daemon_threads = False  # Closing the server waits for the requests in flight.
    request_queue_size = 128


address = os.environ["RAY_SLOTS_NODE_IP"], int(os.environ["RAY_SLOTS_PORT"])
with Server(address, Handler) as server:
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
    server.serve_forever()
