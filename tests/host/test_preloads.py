"""Preloads and their forks, without a cluster. The forks here are `python FILE` programs."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from ray_slots.system import envvars, procs
from testbed.direct import ESCAPE
from testbed.preloads import Preloads
from testbed.system import EXIT_S, Unavailable, alive, kill, need_root, parent, processes, until

WEIGHTS = """
    import logging, os, random
    LOADED_BY, SIZE = os.getpid(), os.environ.get("SIZE")
    os.environ.setdefault("SET_BY_IMPORT", "yes")
    with open(os.path.join(os.path.dirname(__file__), "weights.bin")) as file:
        DATA = file.read()
    kept_open = open(__file__, "rb", buffering=0)
    by_chance, by_choice = random.Random(), random.Random(1)
    try:
        import optional
    except ImportError:
        optional = None
"""
IS_FORK = "import weights; result(weights.LOADED_BY != os.getpid())"


def made(bed):
    rig = Preloads(bed.folder, bed.prefix / "bin/python")
    rig.write("weights.py", WEIGHTS)
    rig.write("weights.bin", "v1")
    return rig


@pytest.fixture
def own(shared_bed):
    with contextlib.closing(made(shared_bed)) as rig:
        yield rig


@pytest.fixture
def control_groups():
    """A new group below this process's own, in the kernel's second hierarchy."""
    need_root()
    mounts = re.findall(r"(?m)^\S+ (\S+) cgroup2 rw", Path("/proc/mounts").read_text())
    if not mounts:
        raise Unavailable("needs control groups of version 2 that can be written to")
    ours = re.search(r"(?m)^0::/(.*)", Path("/proc/self/cgroup").read_text())[1]
    top = Path(tempfile.mkdtemp(dir=Path(mounts[0], ours)))
    yield top
    for folder, _, _ in os.walk(top, topdown=False):
        until(lambda folder=folder: not Path(folder, "cgroup.procs").read_text(), EXIT_S)
        os.rmdir(folder)


@pytest.fixture(scope="module")
def ready(shared_bed):
    with contextlib.closing(made(shared_bed)) as rig:
        rig.keep("weights")
        rig.reach("ready")
        yield rig


PORTRAIT = """
    import atexit, resource, weights
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    main = sys.modules["__main__"]
    seen = {
        "env": dict(os.environ),
        "path": sys.path,
        "main": [__name__, __file__, main.__spec__ and main.__spec__.name, vars(main) is globals()],
        "argv": sys.argv,
        "title": open("/proc/self/cmdline").read().strip("\\0").split("\\0")[1:],
        "cwd": os.getcwd(),
        "input": sys.stdin.read(),
        "writes through": sys.stdout.write_through,
        "limits": [resource.getrlimit(resource.RLIMIT_NOFILE), os.nice(0)],
        "status": [status[key] for key in ("SigBlk", "SigIgn", "Umask", "Cpus_allowed")],
        "weights": [weights.DATA, weights.kept_open.read(9).decode(), weights.by_choice.random()],
    }
    atexit.register(result, [weights.LOADED_BY != os.getpid(), seen])
"""


@pytest.mark.parametrize("how", ["program.py", "-u -m program"])
def test_a_fork_cannot_be_told_from_a_fresh_python(ready, how):
    cpu = min(os.sched_getaffinity(0))
    shell = "umask 027; ulimit -Sn 99; trap '' HUP; echo hello |"
    command = ["bash", "-c", f"{shell} nice -n 3 taskset -c {cpu} python {how} 'a b' -x"]
    given = {"command": command, "env": {"MINE": "1", "CUDA_VISIBLE_DEVICES": "5"}}
    was_forked, fork = ready.run(PORTRAIT, **given)
    not_forked, fresh = ready.run(PORTRAIT, forked=False, **given)
    assert was_forked and not not_forked, ready.slot_log()
    assert fork == fresh


def test_forks_share_no_random_state(ready):
    script = "import random, weights; result([random.random(), weights.by_chance.random()])"
    first, second = ready.run(script), ready.run(script)
    assert first[0] != second[0] and first[1] != second[1] and not ready.status().started_fresh


def shadowing(rig):
    rig.write("weights.py", "import os; LOADED_BY = os.getpid()", rig.folder / "job")
    return {"env": {"PYTHONPATH": f"{rig.folder}/job:{rig.env['PYTHONPATH']}"}}


def providing(rig):
    rig.write("optional/__init__.py", "", rig.folder / "more")
    return {"env": {"PYTHONPATH": f"{rig.env['PYTHONPATH']}:{rig.folder}/more"}}


def another_python(rig):
    (rig.folder / "bin").mkdir()
    (rig.folder / "bin/python").symlink_to(os.path.realpath(rig.python))
    return {"env": {"PATH": f"{rig.folder}/bin"}}


@pytest.mark.parametrize(
    ("circumstances", "reason"),
    [
        (lambda _: {"env": {"SIZE": "big"}}, "weights read SIZE at import, and it now differs"),
        (lambda _: {"env": {"PYTHONHASHSEED": "1"}}, "PYTHONHASHSEED differs"),
        (lambda _: {"command": ["bash", "-c", "python program.py 5</dev/null"]}, "more files"),
        (shadowing, "/job/weights.py shadows the preloaded"),
        (providing, "/more/optional/__init__.py shadows a module that the preload lacked"),
        (another_python, "/bin/python, and the preload runs"),
    ],
)
def test_it_starts_fresh_and_says_why_when_a_fork_could_differ(ready, circumstances, reason):
    assert ready.run(IS_FORK, **circumstances(ready)) is False
    assert reason in ready.status().started_fresh and reason in ready.slot_log().splitlines()[-1]
    assert ready.run(IS_FORK) and not ready.status().started_fresh


def test_a_variable_that_the_imports_set_may_be_inherited(ready):
    assert ready.run(IS_FORK, env={"SET_BY_IMPORT": "yes"})
    assert not ready.run(IS_FORK, env={"SET_BY_IMPORT": "no"})


def test_a_folder_of_data_shadows_nothing(ready):
    (ready.work / "json").mkdir()
    assert ready.run(IS_FORK)


@pytest.mark.parametrize(
    ("ending", "code"), [("sys.exit(3)", 3), ("1 / 0", 1), ("os.kill(os.getpid(), 9)", -9)]
)
def test_the_stand_in_ends_as_its_fork_did(ready, ending, code):
    with ready.start(f"{IS_FORK}; {ending}", stderr=subprocess.STDOUT) as process:
        output = process.stdout.read()
    assert (process.returncode, output[:4]) == (code, "true")
    assert ("ZeroDivisionError" in output) == (code == 1)


WAITS = f"""
    import signal, subprocess, time, weights
    signal.signal(signal.SIGTERM, lambda *_: os.write(1, b'"asked"\\n'))  # It may be printing.
    escaped = int(subprocess.check_output({ESCAPE!r}, shell=True))
    result([os.getpid(), escaped, weights.LOADED_BY])
    while True: time.sleep(9)
"""


def started(process):
    return json.loads(process.stdout.readline())


def end_node(rig, grace_s=0):
    return procs.end(lambda: procs.Tree().marked(envvars.SCOPE, rig.scope, rig.scope), grace_s)


def test_signals_reach_the_fork_and_its_orphans_stay_the_nodes(ready):
    with ready.start(WAITS) as process:
        fork, escaped, _ = started(process)
        process.terminate()
        assert started(process) == "asked"
        process.kill()
    until(lambda: not alive(fork))
    assert escaped in {each.pid for each in procs.Tree().of_node(0x7FFFFFFF, ready.scope)}
    assert not end_node(ready) and not alive(escaped)


def test_an_ending_node_asks_its_fork_once_and_spares_the_preload(ready):
    with ready.start(WAITS) as process:
        fork, escaped, loaded = started(process)
        assert not end_node(ready, grace_s=1)
        assert process.stdout.read() == '"asked"\n'
    assert (alive(fork), alive(escaped), alive(loaded)) == (False, False, True)


def test_killing_the_preload_harms_no_fork_and_it_comes_back(own):
    own.keep("weights")
    own.reach("ready")
    with own.start(WAITS) as process:
        fork, escaped, loaded = started(process)
        kill([loaded])
        until(lambda: own.run(IS_FORK) and own.run("import weights as w; result(w.LOADED_BY)"))
        assert "its process has ended" in own.log() and alive(escaped)
        kill([parent(fork)])
        own.close()
        assert alive(fork) and process.poll() is None
        kill([fork])


def test_a_changed_file_a_new_package_and_a_new_version_are_each_loaded_anew(own):
    script = "import weights as w; result([w.LOADED_BY != os.getpid(), w.DATA, bool(w.optional)])"
    own.keep("weights")
    own.reach("ready")
    own.write("weights.bin", "v2")
    assert own.run(script) == [False, "v2", False]
    assert "weights.bin has changed since it was preloaded" in own.slot_log()
    until(lambda: own.run(script) == [True, "v2", False])
    own.write("optional.py", "")
    assert own.run(script) == [False, "v2", True]
    own.keep("weights", "wave", version="2")
    until(lambda: own.run("result('wave' in sys.modules)"))
    # The keeper, the load, and a waiting fork with its adopter. The last start's takes a moment.
    until(lambda: len(processes(RAY_SLOTS_SCOPE="preload/", PYTHONPATH=own.library)) == 4, EXIT_S)


def test_a_module_from_the_working_folder_is_there_only_for_those_who_could_import_it(own):
    own.write("local.py", "import os; LOADED_BY = os.getpid()", own.work)
    own.keep("local")
    own.reach("ready")
    assert own.run("import local; result(local.LOADED_BY != os.getpid())")
    script = "import importlib.util as u; print(int(bool(u.find_spec('local'))))"
    elsewhere = own.write("a.py", script, own.folder)
    assert own.run("", command=["python", elsewhere]) == 0 and not own.status().started_fresh


UNFIT = {
    "raises": ("raise ValueError('no weights')", "raised ValueError: no weights"),
    "absent": (None, "put its folder on PYTHONPATH"),
    "threads": (
        "import threading as t; t.Thread(target=t.Event().wait, name='feeder').start()",
        "leaves threads running (feeder); do that in the actor",
    ),
    "connects": ("import socket; s = socket.socket()", "leaves a socket open"),
    "spawns": ("import subprocess; subprocess.Popen(['sleep', '600'])", "running (sleep 600)"),
    "with_ray": ("import ray", "imports Ray, which takes the speed-up `preload-ray`"),
    "rings": ("import signal; signal.alarm(9999)", "sets an alarm"),
    "locks": ("import fcntl; fcntl.flock(f := open(__file__), fcntl.LOCK_EX)", "keeps a lock on"),
}


@pytest.mark.parametrize("name", UNFIT)
def test_a_module_that_cannot_be_forked_is_named_with_the_fix_and_costs_only_speed(own, name):
    text, reason = UNFIT[name]
    if text:
        own.write(f"{name}.py", text)
    own.keep("wave", name)
    assert own.reach("failed", reason=reason).reason.startswith(f"{name} ")
    assert own.run(IS_FORK) is False
    assert name != "raises" or 'raises.py", line 1, in <module>' in own.log()


@pytest.mark.long
def test_a_module_that_hangs_shows_where_and_ends_with_the_head(own):
    own.write("hangs.py", "import time\ntime.sleep(3600)")
    own.keep("hangs", patience_s=1)
    own.reach("loading", reason="hangs is still being imported after 1 s")
    until(lambda: 'hangs.py", line' in own.log(), what=own.log)
    assert own.run(IS_FORK) is False and own.status().started_fresh == "the preload is not ready"
    own.head.close()
    until(lambda: not processes(PYTHONPATH=own.library))


def test_a_reload_is_never_served_by_the_old_preload(own):
    loaded_by = "import weights; result([weights.LOADED_BY, os.getpid()])"
    own.keep("weights")
    own.reach("ready")
    old, _ = own.run(loaded_by)
    own.reload()
    assert own.run(loaded_by)[0] != old
    until(lambda: len(set(own.run(loaded_by)) - {old}) == 2)


def test_a_service_that_its_command_hides_is_learned_from_its_first_start(own):
    needs = "parser = argparse.ArgumentParser(); parser.add_argument('size'); parser.parse_args()"
    own.write("model.py", f"import argparse, os; {needs}; AT = os.getpid(), os.environ['MODE']")
    own.write("run.sh", "export MODE=fast; cd ..; exec python work/program.py large", own.work)
    own.keep("model", command="sh run.sh")
    own.reach("failed")
    script = "import model; result([model.AT[0] != os.getpid(), model.AT[1]])"
    given = {"command": ["sh", "run.sh"], "env": {envvars.INSTANCE: "1"}}
    assert own.run(script, **given) == [False, "fast"]
    own.reach("ready")
    assert own.run(script, **given) == [True, "fast"], own.why_fresh()


def test_an_unused_preload_removes_its_temporary_folder_as_it_ends(own):
    own.write("scratch.py", "import tempfile; kept = tempfile.TemporaryDirectory(dir='.')")
    own.keep("scratch")
    own.reach("ready", reason="each load serves one start")
    assert list(own.work.glob("tmp*"))
    own.close()
    assert not list(own.work.glob("tmp*"))


def test_an_import_that_overwrites_a_file_is_not_tried_for_ever(own):
    own.write("pid", "", own.work)
    own.write("writes.py", "import os; print(os.getpid(), file=open('pid', 'w'))")
    own.keep("writes")
    own.reach("failed", reason=f"an import changes {own.work}/pid")


def test_mapped_weights_are_brought_in_and_counted(own):
    with (own.work / "weights").open("wb") as file:
        file.write(bytes(64 * 2**20))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    own.write("maps.py", "import mmap; m = mmap.mmap((f := open('weights')).fileno(), 0, prot=1)")
    own.keep("maps", name="roomy")
    assert own.reach("ready", "roomy").size > 64 * 2**20
    own.keep("maps", name="tight", allowance=60 * 2**20)
    own.reach("dropped", "tight", "it needs more than `preload_memory`")


def test_the_least_recently_used_is_dropped_and_returns_when_used(own):
    own.write("big.py", "data = b'x' * 200 * 2**20")
    own.write("vast.py", "import time; data = b'x' * 600 * 2**20; time.sleep(3600)")
    allowance, is_fork = 400 * 2**20, "result('_FORKED' in open('/proc/self/environ').read())"
    own.keep("big", name="a", allowance=allowance)
    assert 200 * 2**20 < own.reach("ready", "a").size < allowance
    own.keep("big", name="b", allowance=allowance)
    own.keep("vast", name="c", allowance=allowance)
    own.reach("dropped", "b", "it returns when used")
    assert own.run(is_fork, name="a") and not own.run(is_fork, name="b")
    own.reach("ready", "b")
    own.reach("dropped", "a")
    own.run(is_fork, name="c")
    own.reach("dropped", "c", "it needs more than `preload_memory` (0.4 GiB); raise that")
    own.reach("ready", "b")


@pytest.mark.long
def test_a_later_login_gets_forks_and_another_control_group_does_not(control_groups, own):
    def join(group, pid=0):
        (path := control_groups / group).mkdir(parents=True, exist_ok=True)
        (path / "cgroup.procs").write_text(str(pid))

    own.keep("weights")
    own.reach("ready")
    moved = set()
    while others := processes(HOME=str(own.home)).keys() - moved:  # It forks once it is ready.
        for pid in others:
            join("user-1000.slice/session-4.scope", pid)
        moved |= others
    assert own.run(IS_FORK, preexec_fn=lambda: join("user-1000.slice/session-c7.scope"))
    assert not own.run(IS_FORK, preexec_fn=lambda: join("user-1000.slice/job-7"))
    assert "control group" in own.why_fresh()
