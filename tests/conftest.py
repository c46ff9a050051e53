import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from testbed import snoop, stored_code
from testbed.cluster import Cluster
from testbed.gpus import Gpus
from testbed.relay import Relay
from testbed.sshd import QUIET_RAY, Sshd, keygen, make_home
from testbed.system import (
    PLAIN,
    Unavailable,
    find,
    kill,
    need_root,
    private_network,
    processes,
    until,
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A test that needs something which this machine lacks skips, and says what. CI allows none."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(Unavailable) and not os.environ.get("NO_SKIPS"):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1], f"Skipped: {call.excinfo.value}")
    elif report.skipped and os.environ.get("NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.hookimpl(tryfirst=True)  # Before `-m` picks its tests.
def pytest_collection_modifyitems(items):
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if marks & {"cluster", "libraries"} and "capability" not in marks:
            item.add_marker("long")
    # The files with real clusters come first, so that the workers end at about the same time.
    items.sort(key=lambda item: not item.get_closest_marker("cluster"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Tell `need_root`, so that a test cannot come to need it unnoticed where all run as root."""
    os.environ.pop("TESTBED_SHORT", None)
    if not item.get_closest_marker("long"):
        os.environ["TESTBED_SHORT"] = "1"


class Bed:
    """Makes servers, GPUs, providers and clusters in one folder, and ends them all afterwards."""

    def __init__(self, stack, isolated, has_libraries):
        # Ray imports Serve, Arrow and others in each of its processes if it can, which is slow.
        self.prefix = Path(sys.prefix) if has_libraries else PLAIN
        self._isolated = isolated
        self.hosts_have_code = True  # Set it to False to see a host's first visit.
        self.folder = Path(tempfile.mkdtemp(prefix="slots-"))
        self._stack = stack
        self._numbers = itertools.count()
        self._key = None
        stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        stack.callback(self._remove_node_folders)
        stack.callback(until, self._kill_everything, 30, self.processes)
        self.home = make_home(self.folder / "launcher", self.prefix / "bin/python")
        self.callback = stack.callback

    def _kill_everything(self):
        """True once nothing is left. All are stopped first, so that none starts to clean up."""
        left = self.processes()
        kill(left, signal.SIGSTOP)
        kill(left)
        return not left

    def _remove_node_folders(self):
        """Those of nodes that a test cut off, as by a VM's power-off, and no host saw again."""
        for record in find(self.folder, "record.json"):
            for path in re.findall(r'"(/tmp/ray-slots-\d+/[\w/]+)"', record.read_text("latin-1")):
                shutil.rmtree(path, ignore_errors=True)

    def processes(self, **variables):
        return processes(HOME=f"{self.folder}/", **variables)

    @property
    def key(self):
        self._key = self._key or keygen(self.folder / "key")
        return self._key

    def sshd(self, *options, start=True, **more):
        folder = self.folder / f"host-{next(self._numbers)}"
        more.update(python=self.prefix / "bin/python", has_code=self.hosts_have_code)
        server = Sshd(folder, self.key, *options, **more)
        self.callback(server.stop)
        return server.start() if start else server

    def relayed(self, server, *slots):
        relay = Relay(server.port)
        self.callback(relay.close)
        return relay, {**server.host(*slots), "address": f"{server.user}@127.0.0.1:{relay.port}"}

    def compute(self):
        from testbed.compute import Compute

        return self._server(Compute)

    def engine(self, kind, **more):
        return self._server(kind, self.folder / f"{kind.__name__}-{next(self._numbers)}", **more)

    def _server(self, kind, *given, **more):
        need_root()
        if not self._isolated:
            raise Unavailable("needs the program ip, and the right to make a network namespace")
        server = kind(*given, **more)
        self.callback(server.close)
        return server

    def gpus(self, count, **more):
        return Gpus(self.folder / f"gpus-{next(self._numbers)}", count, **more)

    def named_process(self, name):
        """The PID of an idle program with this name."""
        path = self.folder / f"program-{next(self._numbers)}" / name
        path.parent.mkdir()
        path.symlink_to(shutil.which("sleep"))
        process = subprocess.Popen([path, "3000"], env={})
        self.callback(process.wait)
        self.callback(process.kill)
        return process.pid

    def block(self, *slots, hosts=None, gpus=None, **more):
        return {
            "hosts": hosts or {"localhost": {"slots": list(slots)}},
            "state_dir": str(self.folder / "state"),
            "reuse_cooldown_s": 0,
            "terminate_grace_s": 1,
            "check_gpus": gpus is not None,
            **({"env": gpus.env} if gpus else {}),
            **({"_auth": {"ssh_private_key": str(self._key)}} if self._key else {}),
            **more,
        }

    def use(self, prefix):
        """Another environment, for the hosts and clusters that are made from now on."""
        self.prefix = prefix
        shutil.rmtree(self.home)
        make_home(self.home, prefix / "bin/python")

    def _store_code(self, hosts):
        if self.hosts_have_code and "localhost" in hosts:
            stored_code.put_in(self.folder / "state")

    def provider(self, *slots, cluster="test", tidy=True, **more):
        from testbed.direct import Direct

        self._store_code(more.get("hosts", ["localhost"]))
        provider = Direct(self.block(*slots, **more), cluster)
        self.callback(provider.end_everything if tidy else provider.close)
        return provider

    def cluster(self, hosts, top=(), **provider):
        auth = {"auth": {"ssh_private_key": str(self._key)}} if self._key else {}
        provider.setdefault("binaries", self.prefix / "bin")
        self._store_code(hosts)
        return Cluster(self.folder, hosts, {**auth, **dict(top)}, **provider)


@contextlib.contextmanager
def _bed(request):
    with contextlib.ExitStack() as stack:
        isolated = False
        with contextlib.suppress(Unavailable):
            stack.enter_context(private_network())
            isolated = True
        bed = Bed(stack, isolated, bool(request.node.get_closest_marker("libraries")))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in {"HOME": str(bed.home), **QUIET_RAY}.items():
            patch.setenv(name, value)
        patch.delenv("SSH_AUTH_SOCK", raising=False)
        yield bed


@pytest.fixture
def bed(request):
    with _bed(request) as bed:
        yield bed


@pytest.fixture(scope="module")
def shared_bed(request):
    with _bed(request) as bed:
        yield bed


@pytest.fixture
def secret():
    """For `env`. The test fails if it, or any that is added to `others`, is on a command line."""

    class Secret(str):
        others = []

    made = Secret(f"hf_{os.urandom(12).hex()}")
    with snoop.command_lines() as lines:
        yield made
    assert any("--login" in line for line in lines) and any("raylet" in line for line in lines)
    assert [line for line in lines for each in (made, *made.others) if each in line] == []


@pytest.fixture
def stays():
    """Assert that something which must not happen has not, across a few rounds of the hosts."""

    def check(condition, seconds=3):
        with pytest.raises(AssertionError, match="still false"):
            until(lambda: not condition(), seconds)

    return check
