"""Host keys, checked as OpenSSH checks them. paramiko's own reader fails on several forms."""

from __future__ import annotations

import base64
import binascii
import contextlib
import fnmatch
import hashlib
import hmac
import os
import threading
import time
from dataclasses import dataclass

import paramiko
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from ray_slots.errors import SlotsError
from ray_slots.model.hops import Hop

_CERTIFICATE = "-cert-v01@openssh.com"
_remembering = threading.Lock()


@dataclass(frozen=True)
class _Line:
    marker: str
    kind: str
    key: str


def _fits(name: str, pattern: str) -> bool:
    """OpenSSH's patterns have `*` and `?`, but no brackets."""
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))


def _matches(patterns: str, name: str) -> bool:
    if patterns.startswith("|1|"):
        with contextlib.suppress(ValueError, binascii.Error):  # A damaged line matches nothing.
            salt, hashed = map(base64.b64decode, patterns[3:].split("|"))
            return hmac.digest(salt, name.encode(), hashlib.sha1) == hashed
        return False
    hits = [pattern for pattern in patterns.lower().split(",") if _fits(name, pattern.lstrip("!"))]
    return bool(hits) and not any(pattern.startswith("!") for pattern in hits)


class KnownKeys:
    def __init__(self, hop: Hop) -> None:
        self._hop = hop
        self._name = hop.key_name.lower()
        lines = list(hop.trusted)
        for path in hop.known_hosts:
            with (
                contextlib.suppress(OSError),  # As with OpenSSH, it may not exist.
                open(os.path.expanduser(path), errors="replace") as file,
            ):
                lines += file.readlines()
        rows = [line.split() for line in lines if not line.lstrip().startswith("#")]
        rows = [row if row[0].startswith("@") else ["", *row] for row in rows if len(row) > 2]

        def about(name: str) -> list[_Line]:
            return [_Line(r[0], r[2], r[3]) for r in rows if len(r) > 3 and _matches(r[1], name)]

        self._lines = about(self._name)
        # With nothing for [host]:port, OpenSSH also trusts what is known for the bare host.
        self._portless = about(hop.hostname.lower()) if self._name.startswith("[") else []

    def _keys(self, marker: str, lines: list[_Line] | None = None) -> set[str]:
        lines = self._lines + self._portless if lines is None else lines
        return {line.key for line in lines if line.marker == marker}

    def lines(self) -> tuple[str, ...]:
        """What is known of this host, for a machine that has never met it."""
        lines = self._lines + [line for line in self._portless if line.marker or not self._lines]
        return tuple(f"{x.marker} {self._name} {x.kind} {x.key}".strip() for x in lines)

    def algorithms(self, supported: tuple[str, ...]) -> tuple[str, ...]:
        """Ask first for a kind of key that can be checked."""
        kinds = {line.kind for line in self._lines or self._portless if not line.marker}
        plain = [algorithm for algorithm in supported if not algorithm.endswith(_CERTIFICATE)]
        plain.sort(
            key=lambda algorithm: (
                ("ssh-rsa" if algorithm.startswith("rsa-") else algorithm) not in kinds
            )
        )
        signed = (
            [algorithm + _CERTIFICATE for algorithm in plain]
            if self._keys("@cert-authority")
            else []
        )
        return (*signed, *plain)

    def verify(self, key: paramiko.PKey) -> None:
        hop, offered = self._hop, key.get_base64()
        authority = self._certified_by(key)
        if {offered, authority} & self._keys("@revoked"):
            raise SlotsError(f"the host key of {hop.key_name} is revoked; give the host a new one")
        own = self._keys("", self._lines)
        if authority in self._keys("@cert-authority") or offered in (own or self._keys("")):
            return
        if own:
            raise SlotsError(
                f"the host key of {hop.key_name} has changed, to {key.fingerprint}; if you expected"
                f" that, run: ssh-keygen -R '{hop.key_name}' -f {hop.known_hosts[0]}"
            )
        if self._keys("@cert-authority") or not hop.accept_new:
            why = "no valid certificate from its authority" if hop.accept_new else "an unknown key"
            raise SlotsError(
                f"{hop.key_name} shows {why} ({key.fingerprint}); trust it once with `ssh`"
            )
        self._remember(f"{self._name} {key.get_name()} {offered}\n")

    def _certified_by(self, key: paramiko.PKey) -> str | None:
        """The authority whose signature on this host's certificate holds."""
        if not key.public_blob:
            return None
        blob = f"{key.public_blob.key_type} ".encode() + base64.b64encode(key.public_blob.key_blob)
        # The caller refuses what is not certified.
        with contextlib.suppress(ValueError, InvalidSignature, UnsupportedAlgorithm):
            signed = serialization.load_ssh_public_identity(blob)
            assert isinstance(signed, serialization.SSHCertificate)
            signed.verify_cert_signature()
            name = self._hop.hostname if self._name.startswith("[") else self._name
            if (
                signed.type is serialization.SSHCertificateType.HOST
                and signed.valid_after <= time.time() < signed.valid_before
                and not signed.critical_options
                and any(
                    _fits(name.lower(), principal.decode()) for principal in signed.valid_principals
                )
            ):
                form = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
                return signed.signature_key().public_bytes(*form).split()[1].decode()
        return None

    def _remember(self, line: str) -> None:
        path = os.path.expanduser(self._hop.known_hosts[0])
        try:
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with _remembering, open(path, "a+") as file:
                file.seek(0)
                present = file.read()
                if line not in present:
                    file.write(line if present[-1:] in ("", "\n") else f"\n{line}")
        except OSError as error:
            raise SlotsError(f"cannot remember a host key in {path}: {error.strerror}") from None
