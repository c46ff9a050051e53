"""Hosts that are network, PID and mount namespaces, on a bridge with no route out."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from testbed.sshd import Sshd
from testbed.system import need_root, program, until

GATEWAY = "10.77.0.1"
_INSIDE = "TESTBED_ISOLATED"
_NAMESPACES = ["--net", "--pid", "--mount", "--fork", "--mount-proc", "--kill-child"]
# Not /tmp: each host has a /tmp of its own, and all must see these files.
FOLDER = Path("/run/ray-slots-testbed")


def is_isolated():
    return bool(os.environ.get(_INSIDE))


def isolate():
    """Run this program again inside namespaces, where all that it starts ends with it."""
    if not is_isolated():
        need_root()
        os.environ[_INSIDE] = "1"
        reaper = ["bash", "-c", '"$@"; exit $?', "bash"]
        os.execv(program("unshare"), ["unshare", *_NAMESPACES, *reaper, *sys.orig_argv])
    _shell(f"mount -t tmpfs -o mode=755 run /run; mkdir {FOLDER}; ip link set lo up")
    make_lan()


def make_lan():
    """Call this only inside a network namespace."""
    _shell(f"ip link add lan type bridge; ip addr add {GATEWAY}/16 dev lan; ip link set lan up")


def _shell(script, *prefix):
    env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    subprocess.run([*prefix, "sh", "-ec", script], check=True, env=env)


class Machine:
    """A network namespace on the bridge, and any other namespaces that are asked for."""

    count = 0

    def __init__(self, *kinds):
        Machine.count += 1
        self.number = Machine.count
        own = [*kinds, "--mount-proc"] if kinds else []
        command = ["unshare", "--net", "--fork", "--kill-child", *own]
        # As PID 1, bash reaps orphans while it waits.
        idle = ["bash", "-c", "sleep infinity & wait" if kinds else "read"]
        self._outer = subprocess.Popen(
            [*command, *idle], stdin=subprocess.PIPE, env={"PATH": os.defpath}
        )
        children = Path(f"/proc/{self._outer.pid}/task/{self._outer.pid}/children")
        init = until(lambda: children.read_text().strip())
        until(lambda: Path(f"/proc/{init}/comm").read_text() == "bash\n")
        self.enter = [program("nsenter"), "-t", init, "--net", *kinds]
        link = f"host{self.number}"
        _shell(
            f"ip link add {link} type veth peer name eth0 netns {init};"
            f" ip link set {link} master lan up"
        )

    def take_address(self, last):
        ip = f"10.77.{self.number}.{last}"
        # Ray finds its own address by the default route, which here leads nowhere.
        _shell(
            f"ip link set lo up; ip addr flush eth0; ip addr add {ip}/16 dev eth0;"
            f" ip link set eth0 up; ip route replace default via {GATEWAY}",
            *self.enter,
        )
        return ip

    def set_cable(self, is_in):
        """Out, packets are lost both ways, and neither end's own interface changes."""
        _shell(f"ip link set host{self.number} {'master lan' if is_in else 'nomaster'}")

    def lose_packets_to(self, ip, are_lost):
        """In that direction alone, by sending them to a card that nobody has."""
        change = "replace lladdr 02:00:00:00:00:01" if are_lost else "del"
        _shell(f"ip neigh {change} to {ip} dev eth0", *self.enter)

    @contextlib.contextmanager
    def cut_off(self):
        self.set_cable(False)
        try:
            yield
        finally:
            self.set_cable(True)

    def close(self):
        self._outer.kill()
        self._outer.communicate()


class Host(Machine):
    """With its own processes, its own /tmp, and an SSH server on port 22."""

    def __init__(self, key):
        super().__init__("--pid", "--mount")
        self.ip = self.take_address(1)
        _shell("mount -t tmpfs tmp /tmp; mount --bind /dev/null /etc/resolv.conf", *self.enter)
        folder = FOLDER / f"host{self.number}"
        self.sshd = Sshd(folder, key, address=self.ip, port=22, prefix=self.enter).start()
