"""A desktop machine with an ordinary user, who exists only inside its namespaces."""

import contextlib
import subprocess
from pathlib import Path

from testbed.namespaces import Machine
from testbed.other_users import opening_programs
from testbed.system import program

USER, UID = "ml", 61000


def users_processes():
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"\nUid:\t{UID}\t" in (entry / "status").read_text():
                found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ")
    return found


class Workstation(Machine):
    """It has its own /tmp and /var/tmp, and shares this checkout and `folder`."""

    def __init__(self, folder, home, shm="2g"):
        super().__init__("--pid", "--mount")
        self.ip, self.home = self.take_address(1), home
        self.as_user = [*self.enter, program("setpriv"), f"--reuid={UID}", f"--regid={UID}"]
        self.as_user.append("--clear-groups")
        passwd = folder / f"passwd-{self.number}"
        passwd.write_text(
            f"{Path('/etc/passwd').read_text()}{USER}:*:{UID}:{UID}::{home}:/bin/bash\n"
        )
        self.run(
            f"mount --bind {passwd} /etc/passwd; mount --bind /dev/null /etc/resolv.conf",
            f"mount -t tmpfs -o size={shm} shm /dev/shm",
            *opening_programs(shared=[folder], own=["/tmp", "/var/tmp"]),
        )

    def run(self, *lines):
        command = [*self.enter, "sh", "-ec", "\n".join(lines)]
        return subprocess.check_output(command, text=True, env={"PATH": "/usr/bin:/bin"})

    def start_program(self, name):
        """An idle process of root's with this name. Its PID is as this machine sees it."""
        return int(self.run(f"ln -s /bin/sleep /tmp/{name}; /tmp/{name} 3000 >/dev/null & echo $!"))
