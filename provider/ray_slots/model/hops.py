"""The way to a host over SSH."""

from __future__ import annotations

from dataclasses import dataclass

DEFAULT_KEYS = tuple(f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa"))
CONNECT_S = 10.0


@dataclass(frozen=True)
class Hop:
    hostname: str
    port: int
    user: str
    key_name: str  # What `known_hosts` calls it.
    keys: tuple[str, ...] = DEFAULT_KEYS
    certificates: tuple[str, ...] = ()
    only_listed_keys: bool = False
    agent: str = "SSH_AUTH_SOCK"
    known_hosts: tuple[str, ...] = ("~/.ssh/known_hosts",)  # New keys go to the first.
    trusted: tuple[str, ...] = ()  # Lines of the launcher's `known_hosts`, for the head.
    accept_new: bool = True
    proxy_command: str = ""
    connect_s: float = CONNECT_S

    def __str__(self) -> str:
        return f"{self.user}@{self.hostname}:{self.port}"


Hops = tuple[Hop, ...]  # Jump hosts first.
