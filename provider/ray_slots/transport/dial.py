"""Choosing the kind of channel that a host needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ray_slots.errors import SlotsError
from ray_slots.model.hops import Hops
from ray_slots.model.spec import HostSpec
from ray_slots.transport.channel import Channel, DirectChannel, contained_head
from ray_slots.transport.openssh import OpenSshChannel

R = TypeVar("R")


def _ssh_channel(host: HostSpec, hops: Hops, from_head: bool) -> Channel:
    # An image need have neither client, so a head in a container uses its host's `ssh`.
    if contained_head(from_head) or (host.login and host.login.client == "openssh"):
        return OpenSshChannel(host, hops, from_head)
    try:
        from ray_slots.transport.ssh import SshChannel  # A head without remote workers needs none.
    except ImportError:
        raise SlotsError("paramiko is missing here; run: pip install paramiko") from None
    return SshChannel(host.settings, hops)


def dial(host: HostSpec, hops: Hops, from_head: bool) -> Channel:
    """Without hops, the host is this machine."""
    if not hops:
        return DirectChannel(host.settings, from_head)
    if not from_head:
        return _ssh_channel(host, hops, from_head)
    return from_inside(hops, lambda way: _ssh_channel(host, way, from_head))


def from_inside(hops: Hops, attempt: Callable[[Hops], R]) -> R:
    """The way in from the launcher's machine often does not exist inside the fleet."""
    try:
        return attempt(hops)
    except SlotsError as error:
        if not (hops[1:] or hops[0].proxy_command):
            raise
        try:
            return attempt((replace(hops[-1], proxy_command=""),))
        except SlotsError as direct:
            raise type(error)(f"{error.message}; and directly: {direct.message}") from None


Dial = Callable[[HostSpec, Hops, bool], Channel]
