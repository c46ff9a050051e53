"""Connections to a host that has gone silent."""

import socket
import subprocess
import sys

import pytest

from ray_slots.ray_compat.variables import NEVER_MS
from testbed.namespaces import GATEWAY, Machine, make_lan
from testbed.preloads import Preloads
from testbed.system import PATIENCE_S, PLAIN, need_root, until

TIMEOUT = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT
ASK_LATER = f"""
import socket, sys
sys.stdin.read()
print(socket.socket(fileno=int(sys.argv[1])).getsockopt(*{TIMEOUT}))
"""
CALL_AND_WAIT = f"""
import socket, sys, time
connection = socket.create_connection((sys.argv[1], 22))
connection.setsockopt(*{TIMEOUT}, {NEVER_MS})
print("_FORKED" in open("/proc/%s/environ" % sys.argv[2]).read(), flush=True)
sys.stdin.readline()
connection.sendall(b"ping")
while connection.getsockopt(*{TIMEOUT}) == {NEVER_MS}: time.sleep(0.2)
"""


@pytest.fixture
def peer(bed):
    need_root()
    make_lan()
    bed.callback((machine := Machine()).close)
    ip = machine.take_address(1)
    bed.sshd(address=ip, port=22, prefix=machine.enter)
    return machine, ip


@pytest.mark.long
def test_an_adopter_gives_a_deadline_to_what_a_fork_has_started(bed, peer):
    machine, ip = peer
    bed.callback((own := Preloads(bed.folder, PLAIN / "bin/python")).close)
    own.keep("json")
    own.reach("ready")
    script = f"""
        import subprocess
        subprocess.run([sys.executable, "-c", {CALL_AND_WAIT!r}, {ip!r}, str(os.getpid())])
    """
    with own.start(script, stdin=subprocess.PIPE) as fork:
        assert fork.stdout.readline() == "True\n"
        machine.set_cable(False)
        fork.communicate("\n", timeout=PATIENCE_S)
    assert fork.returncode == 0


@pytest.mark.long
def test_a_supervisor_gives_a_deadline_only_where_ray_has_none(bed, peer):
    machine, ip = peer
    near = socket.create_server((GATEWAY, 0))
    bed.callback(near.close)

    def connect(address, timeout_ms):
        bed.callback((made := socket.create_connection(address)).close)
        made.setsockopt(*TIMEOUT, timeout_ms)
        return made

    users, healthy = connect((ip, 22), 999_000), connect(near.getsockname(), NEVER_MS)
    strangers, rays = connect((ip, 22), NEVER_MS), connect((ip, 22), NEVER_MS)
    machine.set_cable(False)
    for each in (users, healthy, strangers, rays):
        each.sendall(b"ping")
    # Only another cluster's node has this one open.
    kept = [strangers.fileno()]
    stranger = subprocess.Popen(
        [sys.executable, "-c", ASK_LATER, str(*kept)],
        env={"RAY_SLOTS_SCOPE": "another"},
        pass_fds=kept,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    strangers.close()
    bed.provider({"gpus": 0, "types": "t"}, unreachable_timeout_s=10).start("t")
    until(lambda: rays.getsockopt(*TIMEOUT) == 83_000)
    assert (users.getsockopt(*TIMEOUT), healthy.getsockopt(*TIMEOUT)) == (999_000, NEVER_MS)
    assert int(stranger.communicate()[0]) == NEVER_MS
