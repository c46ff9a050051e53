"""Containers, as the cluster file asks for them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Container:
    """What Ray's `docker` keys come to, for the head or for one type."""

    image: str
    name: str
    options: str = ""  # Shell text, as in Ray.
    engine: str = "docker"
    pulls: bool = True
    finds_runtime: bool = True
    sizes_shm: bool = True


@dataclass(frozen=True)
class ContainerOrder:
    """All that a host needs to provide a node's container."""

    container: Container
    edition: str = ""  # New at each `ray up`. A host pulls an image once for each.
    wanted: tuple[Container, ...] = ()  # All of the file's. Any other goes when it has no node.
    files: tuple[str, ...] = ()  # The paths to copy in.
