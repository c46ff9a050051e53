"""Ray's `docker` section, and those of the node types, as one container for each type."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from ray_slots.config.reading import values
from ray_slots.model.containers import Container
from ray_slots.model.nodes import HEAD

_OPTION_KEYS = ("run_options", "head_run_options", "worker_run_options")
_IMAGE_KEYS = ("image", "head_image", "worker_image")
_OURS = {
    "--name": "each container gets a name of its own, which begins with `container_name`",
    "--restart": "a container is started when a node needs it",
    "--detach": "containers always run detached",
    "-d": "containers always run detached",
}


def is_asked_for(docker: Mapping[str, Any]) -> bool:
    """Ray's examples turn containers off with an empty name and an empty image."""
    return any(docker.get(key) for key in ("container_name", *_IMAGE_KEYS))


def read(
    docker: Mapping[str, Any],
    by_type: Mapping[str, Mapping[str, Any]],
    types: list[str],
    mistakes: list[str],
) -> dict[str, Container]:
    """Ray's schema has been applied to `docker`, and to each type's own block in `by_type`."""
    if not is_asked_for(docker):
        mistakes += [
            f"available_node_types.{name}.docker: only adds to a top-level `docker`; write one,"
            " with `image` and `container_name`"
            for name in by_type
        ]
        return {}
    mistakes += [f"docker.{problem}" for problem in (*_lacks(docker), *_problems(docker))]
    for name, block in by_type.items():
        path = f"available_node_types.{name}.docker"
        mistakes += [f"{path}.{problem}" for problem in _problems(block)]
        if name not in types:
            mistakes.append(f"{path}: is for workers; use `head_image` and `head_run_options`")
    workers = {name: _container({**docker, **by_type.get(name, {})}, "worker") for name in types}
    return {HEAD: _container(docker, "head"), **workers}


def _container(block: Mapping[str, Any], role: str) -> Container:
    options = [*block.get("run_options", ()), *block.get(f"{role}_run_options", ())]
    return Container(
        (block.get(f"{role}_image") or block.get("image", "")).strip(),
        block.get("container_name", "").strip(),
        " ".join(str(option).strip() for option in options),
        "podman" if block.get("use_podman") else "docker",
        block.get("pull_before_run", True),
        not block.get("disable_automatic_runtime_detection"),
        not block.get("disable_shm_size_detection"),
    )


def _lacks(docker: Mapping[str, Any]) -> Iterator[str]:
    try:
        values.name(docker.get("container_name") or None)
    except ValueError as error:
        yield f"container_name: {error}"
    if not all(docker.get(key, docker.get("image")) for key in _IMAGE_KEYS[1:]):
        yield "image: is missing or empty; give it, or both `head_image` and `worker_image`"


def _problems(block: Mapping[str, Any]) -> Iterator[str]:
    for key in _IMAGE_KEYS:
        if not re.fullmatch(r"(\w[\w./:@+-]*)?", block.get(key, "").strip(), re.ASCII):
            yield f"{key}: {values.shown(block[key])} is not an image; write NAME or NAME:TAG"
    for key in _OPTION_KEYS:
        if problem := _option_problem(block.get(key, [])):
            yield f"{key}: {problem}"


def _option_problem(options: list[Any]) -> str | None:
    try:
        words = shlex.split(" ".join(map(values.text, options)))
    except ValueError as error:
        return f"{error}; write each option as text, as you would type it after `docker run`"
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, _, value = word.partition("=")
        if flag in _OURS:
            return f"{flag} cannot be used, as {_OURS[flag]}; remove it"
        if flag in ("--net", "--network") and (value or following) != "host":
            return f"{flag} cannot be used, as nodes need the host's network; remove it"
    return None
