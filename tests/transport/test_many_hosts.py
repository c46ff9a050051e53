"""What keeps a large fleet from costing one wait, or one process, for each host."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ray_slots.model.hops import Hop
from ray_slots.model.spec import Login
from ray_slots.transport import hops

PLAIN = """
Host gpu-1? !gpu-13
  Port 2222
Host gpu-2*
  HostName gpu-20
Host GPU-3 gpu-4
  User ops
"""
NAMES = [f"gpu-{number}" for number in range(30)]


@pytest.mark.parametrize(
    ("config", "is_shared"),
    [
        (PLAIN, True),
        (PLAIN + "Match final all\n  ConnectTimeout 20\n", True),
        (PLAIN + "Match host gpu-5\n  Port 5\n", False),
        (PLAIN + "Host *\n  HostName %h.example.com\n", False),
    ],
)
def test_hosts_that_are_resolved_together_get_what_each_would_alone(
    bed, monkeypatch, config, is_shared
):
    (bed.home / ".ssh").mkdir()
    (bed.home / ".ssh/more").write_text(config)
    (bed.home / ".ssh/config").write_text(f"Include {bed.home}/.ssh/more\n")
    logins = [*map(Login, NAMES), Login("gpu-6", user="me"), Login("gpu-7", port=7)] * 4
    alone = {login: hops.resolve(login) for login in set(logins)}
    runs, run = [], subprocess.run

    def counted(command, **options):
        runs.append(command)
        time.sleep(0.05)  # So that the others are waiting by then.
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", counted)
    with ThreadPoolExecutor(len(logins)) as pool:
        assert list(pool.map(hops.resolve, logins)) == [alone[login] for login in logins]
    assert (len(runs) < 100) == is_shared


def test_all_who_wait_for_a_silent_jump_host_time_out_together():
    hop, tries = Hop("silent.example", 22, "ml", "", connect_s=0.5), []
    everyone = threading.Barrier(60)

    def log_in(_):
        everyone.wait()
        with pytest.raises(TimeoutError), hops.handshake(hop):
            tries.append(time.sleep(hop.connect_s))
            raise TimeoutError

    with ThreadPoolExecutor(60) as pool:
        list(pool.map(log_in, range(60)))
    assert len(tries) < 30
