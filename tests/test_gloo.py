"""PyTorch's Gloo between two hosts whose names resolve to loopback, as on Debian and Ubuntu."""

import socket

import pytest

from testbed.cluster import LEAN_HEAD
from testbed.namespaces import GATEWAY, Machine, make_lan
from testbed.system import need_root

pytestmark = [pytest.mark.cluster, pytest.mark.libraries]
ALL_REDUCE = """
    def add_up(rank):
        import datetime, socket, torch, torch.distributed as group
        assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"
        meeting = {"init_method": "tcp://FIRST:19500", "timeout": datetime.timedelta(seconds=120)}
        group.init_process_group("gloo", rank=rank, world_size=2, **meeting)
        group.all_reduce(total := torch.tensor(rank + 1))
        return total.item()
    task = ray.remote(max_retries=0)(add_up)
    totals = ray.get([task.options(**on(kind)).remote(rank) for rank, kind in enumerate("ab")])
    result([totals, ray.get(where.options(**on("own")).remote())["GLOO_SOCKET_IFNAME"]])
"""


def test_gloo_works_across_hosts_and_a_users_own_interface_wins(bed):
    need_root()
    make_lan()
    (names := bed.folder / "hosts").write_text(f"127.0.1.1 {socket.gethostname()}\n")
    as_debian = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount --bind {names} /etc/hosts; exec "$@"',
        "",
    ]
    hosts, addresses = {"localhost": {"node_ip": GATEWAY}}, []
    for name in "ab":
        bed.callback((machine := Machine()).close)
        addresses.append(machine.take_address(1))
        server = bed.sshd(address=addresses[-1], port=22, prefix=[*machine.enter, *as_debian])
        hosts[name] = server.host({"gpus": 0, "types": name})
    hosts["b"]["slots"].append({"gpus": 1, "types": "own", "env": {"GLOO_SOCKET_IFNAME": "ib0"}})
    cluster = bed.cluster(hosts, {"head_start_ray_commands": LEAN_HEAD}, warm_slots_per_host=0)
    cluster.up()
    assert cluster.drive(ALL_REDUCE.replace("FIRST", addresses[0])) == [[3, 3], "ib0"]
