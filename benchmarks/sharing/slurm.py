"""Debian's Slurm on one node, with files for GPUs. Only for use in the benchmarks' namespaces."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from testbed.namespaces import FOLDER
from testbed.system import until

_PACKAGES = "slurmctld slurmd slurm-client slurmdbd mariadb-server"
_COMMON = "AuthType=auth/none\nSlurmUser=root\n"
_CONFIG = """
ClusterName=bench
SlurmctldHost={host}(127.0.0.1)
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
GresTypes=gpu
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/d.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs={gpus} Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
# A minute is the shortest period that Slurm takes.
_FAIR_SHARE = """
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
PriorityType=priority/multifactor
PriorityWeightFairshare=100000
PriorityCalcPeriod=1
"""
_DATABASE = """
DbdHost={host}
DbdAddr=127.0.0.1
PidFile={folder}/dbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""


class Slurm:
    def __init__(self, gpus, accounts=()):
        if not shutil.which("slurmdbd", path="/usr/sbin"):
            sys.exit(f"This section needs Slurm: apt-get install {_PACKAGES}")
        self._folder = folder = Path(tempfile.mkdtemp(dir=FOLDER))
        self.env = {
            **os.environ,
            "SLURM_CONF": f"{folder}/slurm.conf",
            "PATH": "/usr/sbin:/usr/bin",
        }
        self._daemons, self._accounts = [], accounts
        given = {"host": socket.gethostname().partition(".")[0], "folder": folder, "gpus": gpus}
        for number in range(gpus):
            (folder / f"gpu{number}").touch()
        files = {
            "slurm.conf": _COMMON + _CONFIG + (_FAIR_SHARE if accounts else ""),
            "slurmdbd.conf": _COMMON + _DATABASE,
            "gres.conf": f"Name=gpu File={folder}/gpu[0-{gpus - 1}]\n",
            "cgroup.conf": "CgroupPlugin=cgroup/v1\n",
            "spans": "",
        }
        for name, text in files.items():
            (folder / name).write_text(text.format(**given))
            (folder / name).chmod(0o600)

    def _run(self, *command):
        return subprocess.run(command, env=self.env, capture_output=True, text=True)

    def _start(self, *command):
        with open(self._folder / "log", "a") as log:
            self._daemons.append(subprocess.Popen(command, env=self.env, stdout=log, stderr=log))

    def _await(self, *command, says=""):
        def works():
            return (done := self._run(*command)).returncode == 0 and says in done.stdout

        until(works, 60, (self._folder / "log").read_text)

    def __enter__(self):
        if self._accounts:
            data = "--no-defaults", f"--datadir={self._folder}/db"
            self._run("mariadb-install-db", *data)
            socket_file = f"--socket={self._folder}/db.sock"
            self._start("mariadbd", *data, socket_file, "--user=root", "--skip-grant-tables")
            self._await("mariadb-admin", socket_file, "ping")
            self._start("slurmdbd", "-D")
            self._await("sacctmgr", "-i", "add", "cluster", "bench")
            for name in self._accounts:
                self._await("sacctmgr", "-i", "add", "account", name)
                self._await("sacctmgr", "-i", "add", "user", "root", f"account={name}")
        self._start("slurmctld", "-D")
        self._start("slurmd", "-D")
        self._await("sinfo", says="idle")
        return self

    def __exit__(self, *_):
        self._run("scancel", "--user=root")
        until(lambda: not self._run("squeue", "--noheader").stdout, 60)
        for each in reversed(self._daemons):
            each.terminate()
            each.wait()

    def submit(self, gpus, seconds, account="", count=1):
        now = "$(date +%s.%N)"
        script = f"a={now}; sleep {seconds}; echo {account or '-'} $a {now} >> {self._folder}/spans"
        options = [f"--gres=gpu:{gpus}", "--time=1", "--output=/dev/null", f"--array=1-{count}"]
        done = self._run(
            "sbatch", *options, *([f"-A{account}"] if account else []), "--wrap", script
        )
        assert done.returncode == 0, done.stderr

    def spans(self, at_least):
        """The account, the start and the end of each job that has ended."""
        path = self._folder / "spans"
        until(lambda: path.read_text().count("\n") >= at_least, 600)
        rows = map(str.split, path.read_text().splitlines())
        return [(account, float(began), float(ended)) for account, began, ended in rows]
