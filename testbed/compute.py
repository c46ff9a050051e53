"""A stand-in for the Compute API and the metadata server. Its VMs are real SSH servers, each in
a network namespace. Make it only inside a network namespace of its own.

Every request and reply is checked against the discovery document that Google's client bundles.
"""

import collections
import functools
import json
import re
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from google.auth import jwt
from googleapiclient.discovery_cache import get_static_doc

from testbed.namespaces import GATEWAY, Machine, make_lan
from testbed.system import kill, processes

CREDENTIALS = {"type": "credentials_token", "credentials": "not-a-real-token"}
_JSON_TYPES = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}


@functools.cache
def _document(version="v1"):
    return json.loads(get_static_doc("compute", version))


def conform(value, schema):
    schema = _document()["schemas"][schema["$ref"]] if "$ref" in schema else schema
    assert isinstance(value, _JSON_TYPES[schema["type"]]), (value, schema["type"])
    assert value in schema.get("enum", [value]), value
    for item in value if schema["type"] == "array" else ():
        conform(item, schema["items"])
    for key, item in value.items() if schema["type"] == "object" else ():
        conform(item, schema.get("additionalProperties") or schema["properties"][key])


def _match(verb, path):
    document = _document(path.split("/")[2])
    for resource in ("instances", "zoneOperations"):
        for name, method in document["resources"][resource]["methods"].items():
            pattern = re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", method["path"])
            found = re.fullmatch(f"/{document['servicePath']}{pattern}", path)
            if found and method["httpMethod"] == verb:
                return name if resource == "instances" else "operation", method, found.groupdict()
    raise AssertionError(f"the API has no {verb} {path}")


class Vm:
    def __init__(self, sshd):
        self.sshd, self.status, self.labels = sshd, "TERMINATED", {"team": "video"}
        self.machine = Machine()
        sshd.prefix = self.machine.enter
        self.starts, self.stops, self.local_ssd = 0, 0, False
        self.has_external_address = True
        self.may_boot = threading.Event()
        self.may_boot.set()
        self.more = {}  # Further fields of its resource.

    def start(self):
        self.starts += 1
        self.sshd.address = self.machine.take_address(self.starts)  # A new address each time.
        if self.may_boot.is_set():
            self.sshd.start()
        else:  # The API says that it runs long before its SSH server does.
            threading.Thread(
                target=lambda: (self.may_boot.wait(), self.sshd.start()), daemon=True
            ).start()
        self.status = "RUNNING"

    def stop(self):
        self.status = "STOPPING"
        self.sshd.stop()
        kill(processes(HOME=str(self.sshd.home)))
        self.stops += 1
        self.status = "TERMINATED"

    def resource(self):
        outward = [{"natIP": self.sshd.address}] if self.status == "RUNNING" else [{}]
        outward *= self.has_external_address
        return {
            "status": self.status,
            "labels": self.labels,
            "labelFingerprint": str(hash(str(self.labels))),
            "lastStopTimestamp": f"2026-01-01T00:00:{self.stops:02}Z",
            "networkInterfaces": [{"networkIP": self.sshd.address, "accessConfigs": outward}],
            "disks": [{"type": "SCRATCH" if self.local_ssd else "PERSISTENT"}],
            **self.more,
        }


class Compute:
    def __init__(self):
        self.vms, self.calls, self.violations, self.preempted = {}, [], [], False
        self.maintenance = "NONE"
        # By method: an HTTP status, "scope", "hang up" (after acting), or an operation's error.
        self.faults = collections.defaultdict(list)
        self.token_scopes, self._operations = [], {}
        make_lan()
        self._server = ThreadingHTTPServer(("", 0), _handler(self))
        self.address = f"{GATEWAY}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def provider(self, **gce):
        gce = {"api_endpoint": f"http://{self.address}", **gce}
        env = {"GCE_METADATA_HOST": self.address}
        return {"gce": gce, "gcp_credentials": CREDENTIALS, "env": env}

    def service_account(self):
        """Credentials whose tokens come from this server."""
        key = rsa.generate_private_key(65537, 2048)
        pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        account = {
            "client_email": "test@project-1.invalid",
            "token_uri": f"http://{self.address}/token",
            "private_key": pem.decode(),
        }
        return {"type": "service_account", "credentials": json.dumps(account)}

    def host(self, name, sshd, gpus="0-1", types="t"):
        self.vms[name] = Vm(sshd)
        return {
            "gce": {"project": "project-1", "zone": "zone-1", "instance": name},
            "ssh": {"port": sshd.port},
            "state_dir": str(sshd.folder / "state"),
            "slots": [{"gpus": gpus, "types": types, "cpus": 1, "memory": "1GiB"}],
        }

    def requests(self, method):
        return [query for name, query in self.calls if name == method]

    def answer(self, verb, url, body):
        url = urllib.parse.urlsplit(url)
        name, method, where = _match(verb, url.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        assert set(query) <= {*method["parameters"], *_document()["parameters"]}, query
        if body:
            conform(body, method["request"])
        self.calls.append((name, query))
        fault = self.faults[name].pop(0) if self.faults[name] else None
        vm = self.vms.get(where.get("instance"))
        if fault == "scope":
            message = "Request had insufficient authentication scopes."
            return 403, {"error": {"code": 403, "message": message}}
        if query.get("discardLocalSsd") == "false" and "/beta/" not in url.path:
            return 400, {"error": {"code": 400, "message": "only the beta API keeps Local SSD"}}
        if isinstance(fault, int) or not (vm or name == "operation"):
            return fault or 404, {"error": {"code": fault or 404, "message": "refused"}}
        if name == "stop" and vm.local_ssd and "discardLocalSsd" not in query:
            return 400, {"error": {"code": 400, "message": "discardLocalSsd is required"}}
        if name == "get":
            reply = vm.resource()
        elif name == "operation":
            reply = dict(self._operations[where["operation"]])
        else:
            reply = self._operate(name, vm, query["requestId"], body, fault)
        conform(reply, method["response"])
        return None if fault == "hang up" else 200, reply

    def _operate(self, name, vm, request_id, body, fault):
        key = f"operation-{request_id}"
        if key in self._operations:
            return dict(self._operations[key])
        operation = self._operations[key] = {"name": key, "status": "RUNNING"}

        def work():
            time.sleep(0.3)
            if fault not in (None, "hang up"):
                operation["error"] = {"errors": [{"code": fault, "message": "try another zone"}]}
                vm.status = "TERMINATED"
            else:
                getattr(vm, name)()
            operation["status"] = "DONE"

        if name == "setLabels":
            assert body["labelFingerprint"] == vm.resource()["labelFingerprint"]
            vm.labels, operation["status"] = body["labels"], "DONE"
        else:
            assert vm.status == {"start": "TERMINATED", "stop": "RUNNING"}[name], vm.status
            vm.status = {"start": "STAGING", "stop": "STOPPING"}[name]
            threading.Thread(target=work, daemon=True).start()
        return dict(operation)

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for vm in self.vms.values():
            vm.stop()
            vm.machine.close()


def _handler(compute):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                if self.path == "/computeMetadata/v1/instance/preempted":
                    assert self.headers["Metadata-Flavor"] == "Google"
                    status, text = 200, str(compute.preempted).upper()
                elif self.path == "/computeMetadata/v1/instance/maintenance-event":
                    assert self.headers["Metadata-Flavor"] == "Google"
                    status, text = 200, compute.maintenance
                elif self.path == "/token":
                    assertion = dict(urllib.parse.parse_qsl(body.decode()))["assertion"]
                    compute.token_scopes.append(jwt.decode(assertion, verify=False)["scope"])
                    token = {"access_token": CREDENTIALS["credentials"], "expires_in": 3600}
                    status, text = 200, json.dumps(token)
                else:
                    assert self.headers["Authorization"] == f"Bearer {CREDENTIALS['credentials']}"
                    status, reply = compute.answer(
                        self.command, self.path, json.loads(body or "{}")
                    )
                    text = json.dumps(reply)
            except (AssertionError, KeyError) as error:
                compute.violations.append(f"{self.command} {self.path}: {error!r}")
                status, text = 400, "{}"
            if status:
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(text)))
                self.end_headers()
                self.wfile.write(text.encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    return Handler
