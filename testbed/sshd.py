"""A real OpenSSH server on loopback, with a home of its own."""

import getpass
import os
import subprocess
import sys
from pathlib import Path

from testbed import stored_code
from testbed.system import accepts, free_port, program, until

QUIET_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off://"}
# Tests run side by side. At Ray's 15, a busy machine leaves a head's workers no CPU.
# They trust no certificate, which saves each of Ray's processes a tenth of its start.
# Each node's agent would go through all of the machine's processes every five seconds.
_UNDER_TEST = {
    "RAY_worker_niceness": "0",
    "SSL_CERT_FILE": os.devnull,
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "TESTBED_RARE_GC": "1",  # See `site/rare_gc.pth`.
}


def ray_variables():
    return {**QUIET_RAY, **(_UNDER_TEST if "PYTEST_VERSION" in os.environ else {})}


def keygen(path, *options):
    command = [program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", path, *options]
    subprocess.run(command, check=True)
    return Path(path)


def make_home(path, python=sys.executable):
    """A home whose shell finds this Python and a harmless `sudo`, and whose Ray calls nobody."""
    (path / "bin").mkdir(parents=True)
    (path / "bin/sudo").write_text(f'#!/bin/sh\necho "$@" >> {path}/sudo-was-called\n')
    (path / "bin/sudo").chmod(0o755)
    exports = {"PATH": f"{path}/bin:{Path(python).parent}:/usr/bin:/bin", **ray_variables()}
    (path / ".bashrc").write_text("".join(f"export {k}={v}\n" for k, v in exports.items()))
    (path / "ray_bootstrap_config.yaml").write_text("{}\n")
    return path


class Sshd:
    def __init__(
        self,
        folder,
        key,
        *options,
        address="127.0.0.1",
        port=None,
        prefix=(),
        python=sys.executable,
        has_code=False,
    ):
        self._has_code = has_code
        self.folder, self.address, self.port = Path(folder), address, port or free_port()
        self._binary, self.prefix, self._process = program("sshd"), list(prefix), None
        self.home = make_home(self.folder / "home", python)
        self.host_key = keygen(self.folder / "host_key")
        self.user = getpass.getuser()
        self.options = [
            *options,
            f"HostKey {self.host_key}",
            f"AuthorizedKeysFile {key}.pub",
            f"SetEnv HOME={self.home}",
            "PidFile none",
            "StrictModes no",
            "UsePAM no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
        ]

    def start(self):
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        config = self.folder / "sshd_config"
        config.write_text("\n".join([f"ListenAddress {self.address}:{self.port}", *self.options]))
        with (self.folder / "sshd.log").open("a") as log:
            command = [*self.prefix, self._binary, "-D", "-e", "-f", config]
            self._process = subprocess.Popen(command, stderr=log, stdin=subprocess.DEVNULL)
        until(lambda: accepts(self.port, self.address), what=self.log)
        return self

    def log(self):
        return (self.folder / "sshd.log").read_text()

    def stop(self):
        """Stop listening. Sessions that are open go on."""
        if self._process:
            self._process.kill()
            self._process.wait()

    def host(self, *slots, **more):
        """Its entry under `hosts`."""
        if self._has_code and "state_dir" not in more:
            stored_code.put_in(self.folder / "state")
        block = {"address": f"{self.user}@{self.address}:{self.port}", "slots": list(slots)}
        return {**block, "state_dir": str(self.folder / "state"), **more}
