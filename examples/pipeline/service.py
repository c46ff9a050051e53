"""One stage as an HTTP service. It knows nothing of Ray: it reads its port and its type.

POST / runs the stage on a JSON body, one request at a time, as a GPU would.
"""

import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer

from model import STAGES

stage = STAGES[os.environ["RAY_SLOTS_TYPE"]]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        result = stage(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(result).encode())


HTTPServer.request_queue_size = 128
address = "127.0.0.1", int(os.environ["RAY_SLOTS_PORT"])
HTTPServer(address, Handler).serve_forever()
