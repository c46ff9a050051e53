"""Connections to a host that has gone silent."""

import socket
import subprocess
import sys

import pytest

from ray_slots.ray_compat.variables import NEVER_MS
from testbed.namespaces import GATEWAY, Machine, make_lan
from testbed.system import need_root, until

TIMEOUT = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT
ASK_LATER = f"""
import socket, sys
sys.stdin.read()
print(socket.socket(fileno=int(sys.argv[1])).getsockopt(*{TIMEOUT}))
"""


@pytest.mark.long
def test_a_supervisor_gives_a_deadline_only_where_ray_has_none(bed):
    need_root()
    make_lan()
    bed.callback((machine := Machine()).close)
    ip = machine.take_address(1)
    bed.sshd(address=ip, port=22, prefix=machine.enter)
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
