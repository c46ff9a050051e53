import dataclasses
import json
import socket

import pytest

from ray_slots.model.lifecycle import Event, State
from ray_slots.model.nodes import Launch, Node, Slot, SlotStatus, Snapshot
from ray_slots.protocol import calls, control, copying, questions
from ray_slots.protocol.codec import encode
from ray_slots.protocol.messages import Handlers, Request, name_of, read_reply
from ray_slots.system.errors import HostError

NODE = Node("t-h-0-ab", "t", gpu_keys=("GPU-1",))
EVENT = Event(1.5, "h/0", State.FREE, State.STARTING, "why")


def over_the_wire(value):
    return json.loads(json.dumps(encode(value)))


@pytest.mark.parametrize(
    ("asked", "reply"),
    [
        (calls.Claim(Launch("id", Slot("h/0", "h", ("0",), ("t",)), "t", "ip"), warm=True), None),
        (calls.History(), (EVENT, EVENT)),
        (calls.Fence(True), Snapshot((SlotStatus("h/0", State.RUNNING, node=NODE),))),
        (calls.JobLog("job"), calls.JobOutput("text", "h/0", 2)),
        (calls.JobLog("job"), None),
        (questions.Dial("ip", 1), "refused"),
        (control.Release(NODE), control.Done()),
    ],
)
def test_a_request_and_its_reply_arrive_as_they_were(asked, reply):
    handlers, heard = Handlers(), []
    handlers.add(type(asked), lambda **arguments: heard.append(arguments) or reply)
    answer = handlers.answer(handlers.read(name_of(type(asked)), over_the_wire(asked)))
    assert heard == [vars(asked)]
    assert read_reply(asked, over_the_wire(answer)) == reply


def test_an_unknown_request_is_refused():
    with pytest.raises(HostError, match="does not know the request `dance`"):
        Handlers().read("dance", {})


def requests(*modules):
    found = (each for module in modules for each in vars(module).values())
    return [e for e in found if dataclasses.is_dataclass(e) and issubclass(e, Request)]


def test_the_requests_on_a_link_have_different_names():
    names = list(map(name_of, requests(calls, copying, questions)))
    assert len(names) == len(set(names)) > 30


@pytest.mark.parametrize(
    ("asked", "as_0_1_0_reads_it"),
    [
        (control.Describe(), {"op": "describe"}),
        (control.Stop("why"), {"op": "stop", "cause": "why"}),
        (control.StopRay(force=False), {"op": "stop_ray", "force": False}),
    ],
)
def test_a_released_supervisor_understands_what_it_takes_to_end_its_node(asked, as_0_1_0_reads_it):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        control.post(ours, asked)
        sent = theirs.recv(4096)
    assert int.from_bytes(sent[:4], "big") == len(sent[4:])
    assert json.loads(sent[4:]) == as_0_1_0_reads_it


def test_a_released_supervisors_reply_is_understood():
    node = {"id": "t-h-0-ab", "type": "t", "gpu_keys": ["GPU-1"], "protocol": 2}
    body = json.dumps({"node": node, "warm": False, "ending": True, "drain_s": None}).encode()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(len(body).to_bytes(4, "big") + body)
        reply = read_reply(control.Describe(), control.receive(ours)[0])
    assert reply == control.Description(NODE, False, True, None)
    assert reply.node.release == "0.1.0"
