"""The network interface on which `torch.distributed` meets its peers."""

from __future__ import annotations

import importlib
import ipaddress
import os


def default_to_interface_of(node_ip: str) -> None:
    """In `ray start`. Gloo would tell its peers the address that the host's name resolves to,
    which Debian and Ubuntu make 127.0.1.1. NCCL chooses by interface, and so needs nothing."""
    if ipaddress.ip_address(node_ip).is_loopback:
        return
    psutil = importlib.import_module("psutil")  # Ray brings its own.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == node_ip for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
