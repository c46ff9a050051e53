"""How to reach a host: what OpenSSH would do, given the cluster file's settings on top."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from ray_slots.config.reading import values
from ray_slots.errors import SlotsError
from ray_slots.model.hops import CONNECT_S, DEFAULT_KEYS, Hop, Hops
from ray_slots.model.spec import Login
from ray_slots.system.users import user_name
from ray_slots.transport import ssh_config

TRY_OPENSSH = "set `ssh: {client: openssh}` on the host to use the system's `ssh`"
_MOST_HOPS = 8
# sshd starts to drop connections once ten are unauthenticated, and a jump host sees all of ours.
_HANDSHAKES = 6

_NOT_IN_PARAMIKO = ("KnownHostsCommand", "RevokedHostKeys", "ProxyUseFdpass")


@dataclass
class _Server:
    turns: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_HANDSHAKES))
    answered_at: float = 0
    timed_out_at: float = 0


_servers: dict[tuple[str, int], _Server] = {}


def handshake_turn(hop: Hop) -> threading.Semaphore:
    return _servers.setdefault((hop.hostname, hop.port), _Server()).turns


@contextlib.contextmanager
def handshake(hop: Hop) -> Iterator[None]:
    """A turn to log in to just this hop. If it is silent, all who wait for it time out together."""
    server, came_at = _servers.setdefault((hop.hostname, hop.port), _Server()), time.monotonic()
    with server.turns:
        if server.answered_at < came_at < server.timed_out_at - hop.connect_s / 2:
            raise TimeoutError("timed out")
        began = time.monotonic()
        try:
            yield
        except Exception as error:
            if isinstance(error, SlotsError) or time.monotonic() - began < hop.connect_s:
                raise
            server.timed_out_at = time.monotonic()
            raise TimeoutError(str(error) or "timed out") from error
        server.answered_at = time.monotonic()


def resolve(login: Login, key_name: str = "", depth: int = 0) -> Hops:
    if depth > _MOST_HOPS:
        raise SlotsError(f"ProxyJump for {login.address} goes round in a circle; fix ~/.ssh/config")
    options = ssh_config.options(login)

    def one(key: str, default: str = "") -> str:
        value = options.get(key, [default])[0]
        return default if value == "none" else value

    for key in _NOT_IN_PARAMIKO if login.client == "paramiko" else ():
        if one(key.lower()) not in ("", "no"):
            raise SlotsError(
                f"paramiko does not support {key}, which the SSH configuration sets for"
                f" {login.address}; {TRY_OPENSSH}"
            )
    hostname, port = one("hostname", login.address), int(one("port", str(login.port or 22)))
    user = one("user", login.user or user_name())
    tokens = {"%": "%", "h": hostname, "p": str(port), "r": user, "n": login.address, "d": "~"}
    tokens.update(u=user_name(), i=str(os.getuid()), l=socket.gethostname())

    def expand(text: str) -> str:
        return re.sub("%(.)", lambda match: tokens.get(match[1], match[0]), text)

    def paths(key: str) -> tuple[str, ...]:
        return tuple(_homeless(expand(os.path.expandvars(value))) for value in options.get(key, ()))

    files = f"{one('userknownhostsfile', '~/.ssh/known_hosts')} {one('globalknownhostsfile')}"
    jumps = login.jump or ("" if login.proxy_command else one("proxyjump"))
    hop = Hop(
        hostname,
        port,
        user,
        key_name or one("hostkeyalias") or (hostname if port == 22 else f"[{hostname}]:{port}"),
        keys=(*filter(None, [login.key]), *(paths("identityfile") or DEFAULT_KEYS)),
        certificates=paths("certificatefile"),
        only_listed_keys=one("identitiesonly") == "yes",
        agent=expand(options.get("identityagent", ["SSH_AUTH_SOCK"])[0]),
        known_hosts=_known_hosts(files),
        accept_new=one("stricthostkeychecking") not in ("true", "yes"),
        proxy_command="" if jumps else expand(login.proxy_command or one("proxycommand")),
        connect_s=max(CONNECT_S, float(one("connecttimeout", "0"))),
    )
    if not jumps:
        return (hop,)
    earlier, _, last = expand(jumps).rpartition(",")
    jump_user, address, jump_port = values.address(last)
    through = Login(
        address, jump_user or "", jump_port or 0, login.key, earlier, client=login.client
    )
    return (*resolve(through, depth=depth + 1), hop)


def _known_hosts(files: str) -> tuple[str, ...]:
    """Host keys are checked even where the configuration says to forget them."""
    paths = tuple(map(_homeless, files.split()))
    return ("~/.ssh/known_hosts", *paths[1:]) if paths[0] == os.devnull else paths


def _homeless(path: str) -> str:
    """With `~` for the home folder, so that the path means the same on the head."""
    for home in (os.path.expanduser("~"), ssh_config.account_home()):
        if path.startswith(f"{home}/"):
            return "~" + path.removeprefix(home)
    return path
