"""One SSH connection to a host, through any jump hosts or proxy command."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

import paramiko
from paramiko.agent import AgentSSH
from paramiko.pkey import PublicBlob

from ray_slots.errors import SlotsError, TimedOut, TransientError
from ray_slots.model.hops import Hop, Hops
from ray_slots.model.spec import HostSettings
from ray_slots.system.runtime import REAL
from ray_slots.transport import bundle
from ray_slots.transport.channel import SILENCE_S
from ray_slots.transport.hops import TRY_OPENSSH, handshake
from ray_slots.transport.known_hosts import KnownKeys

# Failures reach the user as our own errors; paramiko would add a traceback for each.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
logging.getLogger("paramiko").propagate = False


_PACKET = 2**15 - 64  # The most that paramiko puts in one, for OpenSSH.


class _Transport(paramiko.Transport):
    known: KnownKeys

    @property
    def preferred_ciphers(self) -> tuple[str, ...]:
        """GCM first: it needs no separate MAC, which doubles the speed."""
        return tuple(sorted(super().preferred_ciphers, key=lambda name: "-gcm" not in name))

    @property
    def preferred_keys(self) -> tuple[str, ...]:
        return self.known.algorithms(tuple(super().preferred_keys))


class _Agent(AgentSSH):
    """paramiko's own class can reach only the agent that SSH_AUTH_SOCK names."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connect(connection)  # type: ignore[attr-defined]


class SshChannel:
    def __init__(self, settings: HostSettings, hops: Hops) -> None:
        self._cleanup = contextlib.ExitStack()
        self._errors = b""
        self.key_file = ""  # The key that the host accepted, unless it was the agent's.
        hop, transport = hops[0], None
        try:
            for hop in hops:
                with handshake(hop):
                    transport = self._log_in(hop, self._dial(hop, transport))
            assert transport
            self._channel = transport.open_session(window_size=2**24, timeout=hop.connect_s)
            self._channel.settimeout(SILENCE_S)
            # paramiko waits for the server's answer here without a deadline.
            answered = threading.Event()
            REAL.spawn("timing sshd", self._close_unless, answered, hop.connect_s)
            try:
                # Any login shell can run this; the script that needs bash follows as input.
                self._channel.exec_command("exec bash -s")
            finally:
                answered.set()
            self.send(bundle.remote_script(settings))
        except (OSError, EOFError, paramiko.SSHException) as error:
            self.close()
            cause = str(error) or "the connection closed"
            kind = TimedOut if isinstance(error, TimeoutError) else TransientError
            raise kind(f"cannot reach {hop} over SSH: {cause}") from None
        except BaseException:
            self.close()
            raise

    def _close_unless(self, answered: threading.Event, timeout_s: float) -> None:
        if not answered.wait(timeout_s):
            self.close()

    def _dial(self, hop: Hop, through: paramiko.Transport | None) -> Any:
        target = (hop.hostname, hop.port)
        if through:
            return through.open_channel(
                "direct-tcpip", target, ("127.0.0.1", 0), timeout=hop.connect_s
            )
        if not hop.proxy_command:
            connection = socket.create_connection(target, hop.connect_s)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self._cleanup.enter_context(connection)
        ours, theirs = socket.socketpair()
        with theirs:
            proxy = subprocess.Popen(
                ["/bin/sh", "-c", hop.proxy_command],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._cleanup.callback(_end_proxy, proxy)
        return self._cleanup.enter_context(ours)

    def _log_in(self, hop: Hop, connection: Any) -> paramiko.Transport:
        transport = _Transport(connection)
        self._cleanup.callback(transport.close)
        transport.known = KnownKeys(hop)
        transport.banner_timeout = transport.auth_timeout = hop.connect_s
        transport.start_client(timeout=2 * hop.connect_s)
        transport.known.verify(transport.get_remote_server_key())
        tried: list[str] = []
        with contextlib.closing(_identities(hop, tried)) as identities:  # type: ignore[type-var]
            for key in identities:
                try:
                    still_wanted = transport.auth_publickey(hop.user, key)
                except paramiko.BadAuthenticationType as error:
                    still_wanted = error.allowed_types
                except paramiko.AuthenticationException as error:
                    if "timeout" in str(error).lower():
                        raise
                    if transport.is_active():
                        continue
                    if len(tried) < 2:
                        raise  # The link broke; later on it is sshd's MaxAuthTries.
                    break
                if still_wanted:
                    raise SlotsError(
                        f"{hop} wants {' or '.join(still_wanted)} authentication, which paramiko"
                        f" cannot give; allow logging in with a key alone, or {TRY_OPENSSH}, which"
                        " can use Kerberos or a shared connection"
                    )
                self.key_file = tried[-1] if tried[-1] in hop.keys else ""
                return transport
        raise SlotsError(
            f"{hop} accepts none of the keys ({', '.join(tried) or 'none was found'}); name one"
            " that it accepts in `ssh.key` or `auth.ssh_private_key`, load it into ssh-agent,"
            f" or {TRY_OPENSSH}"
        )

    def send(self, data: bytes) -> None:
        # paramiko would copy all that is left for each packet.
        for start in range(0, len(data), _PACKET):
            self._channel.sendall(data[start : start + _PACKET])

    def receive(self, most: int) -> bytes:
        self.last_words()  # Unread, it would fill the window that standard output shares.
        return self._channel.recv(most)

    def last_words(self) -> str:
        while self._channel.recv_stderr_ready():
            self._errors = (self._errors + self._channel.recv_stderr(2**16))[-4096:]
        return self._errors.decode(errors="replace")

    def close(self) -> None:
        with contextlib.suppress(OSError, EOFError):  # It is broken already.
            self._cleanup.close()


def _end_proxy(proxy: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):  # It has ended.
        os.killpg(proxy.pid, signal.SIGKILL)  # Not yet reaped, so the group is still ours.
    proxy.wait(5)


def _identities(hop: Hop, tried: list[str]) -> Iterator[paramiko.PKey]:
    """Keys from files, each with its certificates first, and then the agent's."""
    listed = set()
    for name in dict.fromkeys(hop.keys):
        path = os.path.expanduser(name)
        with (
            contextlib.suppress(OSError, IndexError),  # The public half is optional.
            open(path.removesuffix(".pub") + ".pub") as f,
        ):
            listed.add(f.read().split()[1])
        if not os.path.exists(path) or path.endswith(".pub"):
            continue
        try:
            key = paramiko.PKey.from_path(path)
        except Exception as error:  # paramiko and cryptography raise many kinds here.
            locked = "password" in str(error).lower()
            tried.append(
                f"{name}: {'it has a passphrase' if locked else 'its kind is unsupported'}"
            )
            continue
        tried.append(name)
        if key.public_blob:
            yield key
        for certificate in hop.certificates:
            with contextlib.suppress(OSError, ValueError):  # It is for another key.
                key.load_certificate(os.path.expanduser(certificate))
                yield key
        key.public_blob = None
        yield key
    variable = hop.agent.removeprefix("$")
    address = os.environ.get(variable, "") if variable.isupper() else os.path.expanduser(hop.agent)
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.settimeout(hop.connect_s)
            connection.connect(address)
            held = _Agent(connection).get_keys()
        except (OSError, paramiko.SSHException):
            return
        for key in sorted(held, key=lambda key: key.get_base64() not in listed):
            if key.get_base64() in listed or not hop.only_listed_keys:
                tried.append(f"the agent's {key.comment or key.get_name()}")
                if "-cert-" in key.name:  # For RSA, paramiko would offer the key without it.
                    key.public_blob = PublicBlob(key.name, key.blob)  # type: ignore[assignment]
                yield key
