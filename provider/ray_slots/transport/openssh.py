"""The link over the system's `ssh`, for every way of logging in that it has and paramiko lacks."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import tempfile

from ray_slots.errors import SlotsError, TimedOut, TransientError
from ray_slots.model.hops import Hop, Hops
from ray_slots.model.spec import HostSpec, Login
from ray_slots.system.procs import readable
from ray_slots.transport import bundle
from ray_slots.transport.channel import ProcessChannel, contained_head
from ray_slots.transport.hops import handshake_turn
from ray_slots.transport.ssh_config import ssh_program

LOG_IN_S = 30.0
_ALWAYS = {
    "BatchMode": "yes",
    "ControlMaster": "no",  # A shared connection is used, but a link that breaks must not be one.
    "ClearAllForwardings": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "RemoteCommand": "none",
    "PermitLocalCommand": "no",
    "NoHostAuthenticationForLocalhost": "no",
    "LogLevel": "ERROR",
}
_REMEDIES = {
    r"Permission denied \(|Too many authentication failures": (
        "nothing can be typed here, so first load a key, run `kinit`, or open the shared connection"
    ),
    r"IDENTIFICATION HAS CHANGED": "if you expected a new host key, run `ssh-keygen -R` on the old",
    r"Host key verification failed": "trust the host, and any jump host, once with `ssh`",
    r"No such file or directory: 'ssh'": "install the OpenSSH client on the head's host",
    r"Bad configuration option|Bad owner or permissions|Unable to negotiate": "fix ~/.ssh/config",
}


def command(
    login: Login, hops: Hops, from_head: bool, trusted_path: str, elsewhere: bool = False
) -> list[str]:
    """The host keeps its name, so that this machine's own configuration for it applies.

    A command that is to run `elsewhere` leaves it to `ssh` to look for the files.
    """
    *jumps, hop = hops
    files = [*(hop.known_hosts if elsewhere else map(os.path.expanduser, hop.known_hosts))]
    files.append(trusted_path)
    options = {
        **_ALWAYS,
        "HostName": hop.hostname.replace("%", "%%"),
        "ConnectTimeout": str(int(hop.connect_s)),
        "StrictHostKeyChecking": "accept-new" if hop.accept_new else "yes",
        "UserKnownHostsFile": " ".join(f'"{path}"' for path in files),
    }
    if hop.key_name not in (hop.hostname, f"[{hop.hostname}]:{hop.port}"):
        options["HostKeyAlias"] = hop.key_name
    # What the launcher's configuration says is repeated only to the head, which cannot read it.
    if jumps and (login.jump or from_head):
        options["ProxyJump"] = login.jump if not from_head else ",".join(map(str, jumps))
    elif hop.proxy_command and (login.proxy_command or from_head):
        options["ProxyCommand"] = hop.proxy_command.replace("%", "%%")
    keys = hop.keys if elsewhere else filter(os.path.exists, map(os.path.expanduser, hop.keys))
    return [
        *(["ssh"] if elsewhere else ssh_program()),
        *("-T", "-l", hop.user, "-p", str(hop.port)),
        *(f'-oIdentityFile="{key.replace("%", "%%")}"' for key in keys),
        *(f"-o{name}={value}" for name, value in options.items()),
        *("--", login.address or hop.hostname, "exec bash -s"),
    ]


class OpenSshChannel(ProcessChannel):
    def __init__(self, host: HostSpec, hops: Hops, from_head: bool) -> None:
        assert host.login
        hop, contained = hops[-1], contained_head(from_head)
        if not (contained or shutil.which("ssh")):
            raise SlotsError("`client: openssh` needs `ssh` here; install the OpenSSH client")
        with contextlib.suppress(OSError):  # `ssh` will say so, if it has a key to remember.
            os.makedirs(os.path.dirname(os.path.expanduser(hop.known_hosts[0])), 0o700, True)
        folder = contained.node.directory if contained else None
        with (
            handshake_turn(hops[0]),
            tempfile.NamedTemporaryFile("w", buffering=1, dir=folder) as trusted,
        ):
            os.chmod(trusted.name, 0o644)
            trusted.write(trusted_text(hop))
            words = command(host.login, hops, from_head, trusted.name, bool(contained))
            env = {**({} if contained else os.environ), "SSH_ASKPASS_REQUIRE": "never"}
            super().__init__(words, env, contained)
            try:
                self._await_shell(bundle.remote_script(host.settings), hops)
            except BaseException:
                self.close()
                raise

    def _await_shell(self, script: bytes, hops: Hops) -> None:
        with contextlib.suppress(ConnectionError):  # `ssh` has exited, and says why below.
            self.send(script)
            if not readable(self._socket.fileno(), sum(h.connect_s for h in hops) + LOG_IN_S):
                raise TimedOut(f"cannot reach {hops[-1]} over SSH: timed out")
            if self._socket.recv(1, socket.MSG_PEEK):
                return
        raise failure(self.last_words(), hops)


def trusted_text(hop: Hop) -> str:
    return "".join(f"{line}\n" for line in hop.trusted)


def failure(said: str, hops: Hops) -> SlotsError:
    """From what `ssh` has written to its standard error."""
    for sign, remedy in _REMEDIES.items():
        if line := re.search(f".*({sign}).*", said):
            cause = line[0].strip("@ \r")
            return SlotsError(f"`ssh` cannot log in to {hops[-1]} ({cause}); {remedy}")
    cause = " ".join(said.strip().splitlines()[-2:]) or "the connection closed"
    kind = TimedOut if "timed out" in said else TransientError  # In the words of `ssh`.
    return kind(f"cannot reach {hops[-1]} over SSH: {cause}")
