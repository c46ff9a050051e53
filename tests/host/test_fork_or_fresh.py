"""One corpus of small modules. Each is run forked and fresh, and must give the same.

A module's `look()` says what it has. Its preload is loaded for `python program.py --size large`.
"""

import contextlib
import json
import os
import subprocess
from collections.abc import Callable
from typing import NamedTuple

import pytest

from testbed.preloads import Preloads
from testbed.system import until

HEADER = """\
import argparse, ctypes, glob, os, pathlib, random, resource, signal, subprocess, sys, tempfile
LOADED_BY = os.getpid()
def look(): return value
"""
COMMAND = "python program.py --size large"


class Case(NamedTuple):
    module: str
    why_fresh: str = ""  # Empty if it has to be forked.
    shell: str = COMMAND
    before_import: str = ""  # The program's own first lines.
    change: Callable = lambda rig: None  # After the preload has loaded.


def shell(text):
    return lambda rig: subprocess.run(text, shell=True, cwd=rig.work, check=True)


SIZE = "p = argparse.ArgumentParser(); p.add_argument('--size'); value = p.parse_args().size"
SETTING = "value = open('setting').read() if os.path.exists('setting') else None"
READ_IN_C = """
libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(9)
libc.read(file := libc.open(b"v1/weights", 0), buffer, 8); libc.close(file)
value = buffer.value.decode()
"""
REPLACE = shell("echo new > new; mv new v1/weights")
UMASK = "def look(): os.umask(mask := os.umask(0)); return mask\n"
LIMIT = "def look(): return resource.getrlimit(resource.RLIMIT_NOFILE)\n"
SET_LIMIT = "resource.setrlimit(resource.RLIMIT_NOFILE, (300, 400))"
RANK = f"RAY_SLOTS_RANK=3 {COMMAND}"
ELSEWHERE = "cd v2; python ../program.py --size large"
CHANGED, AGAIN = "has changed since", "it imported its modules again"
CORPUS = {
    # The command line.
    "arguments": Case(SIZE),
    "other arguments": Case(SIZE, "read the program's arguments", "python program.py --size small"),
    "unread arguments": Case("value = 1", shell="python program.py --port 9"),
    "a flag": Case("value = '-v' in sys.argv", "the program's arguments", f"{COMMAND} -v"),
    "kept argv": Case("from sys import argv as value", shell="python program.py later"),
    "cleared argv": Case("del sys.argv[1:]\ndef look(): return sys.argv"),
    "program's name": Case("value = sys.argv[0]", "the program's name", "python ./program.py"),
    "main's file": Case("import __main__; value = __main__.__file__"),
    "another main": Case(
        "import __main__; value = __main__.__file__", "name", "python v1/../program.py"
    ),
    # The working folder.
    "relative path": Case(SETTING),
    "relative path elsewhere": Case(SETTING, "setting in another working folder", ELSEWHERE),
    "absent in both": Case("value = os.path.exists('nothing')", shell=ELSEWHERE),
    "cwd": Case("value = str(pathlib.Path.cwd())"),
    "another cwd": Case("value = os.path.abspath('x')", "used the working folder", ELSEWHERE),
    "chdir": Case("os.chdir('v1')\ndef look(): return os.getcwd()"),
    # Files.
    "read in C": Case(READ_IN_C),
    "read in C and replaced": Case(READ_IN_C, CHANGED, change=REPLACE),
    "only its size": Case(
        "value = os.path.getsize('setting')", CHANGED, change=shell(": > setting")
    ),
    "a file appears": Case("value = os.path.isfile('late')", CHANGED, change=shell("touch late")),
    "newest": Case("value = max(glob.glob('v*'))", CHANGED, change=shell("mkdir v3")),
    "pathlib": Case(
        "value = len([*pathlib.Path('v1').glob('*')])", CHANGED, change=shell(":>v1/b")
    ),
    "a link moves": Case("value = os.readlink('now')", CHANGED, change=shell("ln -sfn v2 now")),
    "read by a library's program": Case(
        "import platform; platform.architecture('v1/weights'); value = 1", CHANGED, change=REPLACE
    ),
    "unrelated files": Case(SETTING, change=shell("touch output ../library/notes")),
    "a folder that exists": Case("os.makedirs('v1', exist_ok=True); value = 1"),
    "a library's cache": Case("import caches; value = os.path.isdir(caches.FOLDER)"),
    "a passing file": Case("tempfile.NamedTemporaryFile().close(); value = 1"),
    "a log": Case("print(1, file=open('setting', 'a')); value = 1", change=shell("echo >>setting")),
    "an open file": Case(
        "f = open('setting', 'rb', 0); f.read(1)\ndef look(): return str(f.read())"
    ),
    "its input": Case("value = sys.stdin.read()", "standard input", f"echo hello | {COMMAND}"),
    # Variables.
    "rank": Case("value = os.environ.get('RAY_SLOTS_RANK')", "read RAY_SLOTS_RANK", RANK),
    "rank in a copy": Case(
        "value = dict(os.environ).get('RAY_SLOTS_RANK')", "every variable", RANK
    ),
    "rank by its name": Case(
        "value = [k for k in os.environ if 'RANK' in k]", "every variable", RANK
    ),
    "rank in a program": Case(
        "value = subprocess.getoutput('echo $RAY_SLOTS_RANK')", "ran had", RANK
    ),
    "rank in a path": Case("value = os.path.expandvars('$RAY_SLOTS_RANK')", "RAY_SLOTS_RANK", RANK),
    "rank later": Case("def look(): return os.environ['RAY_SLOTS_RANK']", shell=RANK),
    "a library's scan": Case("import scans; value = 1", shell=f"CUDA_VISIBLE_DEVICES=5 {RANK}"),
    "a library's setting": Case(
        "from scans import value", "every variable", f"SCANS_A=1 {COMMAND}"
    ),
    "a library's copy": Case(
        "import copies; value = copies.ENV['CUDA_VISIBLE_DEVICES']",
        "every variable",
        f"CUDA_VISIBLE_DEVICES=5 {COMMAND}",
    ),
    "the copy in wsgiref": Case(
        "from wsgiref.handlers import BaseHandler as B\n"
        "def look(): return B.os_environ['CUDA_VISIBLE_DEVICES']",
        shell=f"CUDA_VISIBLE_DEVICES=5 {COMMAND}",
    ),
    "set as it was": Case(
        "os.environ['GIVEN'] = 'yes'\ndef look(): return os.environ['GIVEN']",
        shell=f"GIVEN=no {COMMAND}",
    ),
    "unset": Case("del os.environ['GIVEN']\ndef look(): return os.getenv('GIVEN')"),
    "vLLM's variable": Case(
        "os.environ.setdefault(NAME := 'PYTORCH_NVML_BASED_CUDA_CHECK', '1')\n"
        "def look(): return subprocess.getoutput(f'echo ${NAME}')"
    ),
    # Settings of the process.
    "umask": Case(f"{UMASK}os.umask(0o077)"),
    "the caller's umask": Case(UMASK, shell=f"umask 027; {COMMAND}"),
    "umask as it was": Case(
        f"{UMASK}os.umask(os.umask(0) * 0 + 0o22)", "umask", f"umask 7; {COMMAND}"
    ),
    "a limit": Case(LIMIT + SET_LIMIT),
    "a limit that was read": Case(
        f"{LIMIT}x = look()", "RLIMIT_NOFILE", f"ulimit -Sn 99; {COMMAND}"
    ),
    "priority": Case("os.nice(2)\ndef look(): return os.nice(0)"),
    "CPUs": Case("value = len(os.sched_getaffinity(0))", "set of CPUs", f"taskset -c 0 {COMMAND}"),
    "the same CPUs": Case("value = len(os.sched_getaffinity(0))"),
    "signal mask": Case(
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])\n"
        "def look(): return [*signal.pthread_sigmask(signal.SIG_BLOCK, [])]"
    ),
    "a handler after the program's": Case(
        "signal.signal(signal.SIGTERM, print)\ndef look(): return str(signal.getsignal(15))",
        before_import="import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)",
    ),
    "a seed": Case(
        "random.seed(1); first = random.random()\ndef look(): return first, random.random()"
    ),
    # What the program does before its import.
    "a variable first": Case(
        "value = os.getenv('A')", AGAIN, before_import="os.environ['A'] = '1'"
    ),
    "chdir first": Case(SETTING, AGAIN, before_import="os.chdir('v2')"),
    "argv first": Case(SIZE, AGAIN, before_import="sys.argv[2] = 'tiny'"),
    "a file first": Case(SETTING, AGAIN, before_import="os.truncate('setting', 1)"),
    "a path first": Case("value = 1", AGAIN, before_import="sys.path.insert(0, 'v2')"),
}


@pytest.fixture
def rig(shared_bed):
    with contextlib.closing(Preloads(shared_bed.folder, shared_bed.prefix / "bin/python")) as rig:
        installed = rig.folder / "site-packages"
        rig.env.update(GIVEN="yes", PYTHONPATH=f"{rig.env['PYTHONPATH']}:{installed}")
        scan = "value = {k: v for k, v in dict(os.environ).items() if k.startswith('SCANS_')}"
        rig.write("scans.py", f"import os; {scan}", installed)
        rig.write(
            "caches.py",
            "import os; os.makedirs(FOLDER := os.getenv('HOME') + '/a/b', 0o700, True)",
            installed,
        )
        rig.write("copies.py", "import os; ENV = os.environ.copy()", installed)
        for name in ("setting", "v1/weights", "v2/setting"):
            rig.write(name, name, rig.work)
        rig.write("v2/model.py", "LOADED_BY = 0\ndef look(): return 'another'", rig.work)
        (rig.work / "now").symlink_to("v1")
        rig.write("program.py", "", rig.work)
        yield rig


def load(rig, module):
    rig.write("model.py", HEADER + module)
    rig.keep("model", command=COMMAND)
    return rig.reach("ready")


@pytest.mark.parametrize("case", CORPUS.values(), ids=CORPUS)
def test_a_fork_has_what_a_fresh_process_has_or_is_not_used(rig, case):
    script = (
        f"{case.before_import}\nimport model as m\nresult([m.look(), m.LOADED_BY, os.getpid()])"
    )
    rig.write_program(script)
    assert not load(rig, case.module).reason
    case.change(rig)
    given = {"command": ["bash", "-c", case.shell]}
    seen, loaded_by, pid = rig.run(None, **given)
    why_fresh = rig.why_fresh()
    assert seen == rig.run(None, forked=False, **given)[0]
    assert case.why_fresh in why_fresh and bool(why_fresh) == bool(case.why_fresh)
    assert (loaded_by in (pid, 0)) == bool(why_fresh)


SCRATCH = (
    "kept = tempfile.TemporaryDirectory()\ndef look(): return os.listdir(kept.name), kept.name"
)
ONE_EACH = {
    "a temporary folder": SCRATCH,
    "a UUID": "import uuid; value = uuid.uuid4().hex",
    "a secret": "import secrets; value = secrets.token_hex()",
    "a draw": "value = random.random()",
    "a draw from its own": "value = random.Random().random()",
    "a pipe": "r, w = os.pipe()\ndef look(): return os.fstat(r).st_ino",
    "a nameless file": "f = tempfile.TemporaryFile(); value = LOADED_BY",
    "shared memory": "import mmap; m = mmap.mmap(-1, 9); value = LOADED_BY",
    "an event loop": "import asyncio; loop = asyncio.new_event_loop(); value = LOADED_BY",
}


@pytest.mark.parametrize("module", ONE_EACH.values(), ids=ONE_EACH)
def test_what_each_process_has_for_itself_goes_to_one_fork(rig, module):
    script = "import model; result([model.look(), model.LOADED_BY != os.getpid()])"
    rig.write_program(script)
    assert "each load serves one start" in load(rig, module).reason
    (first, is_fork), (second, is_fork_too) = rig.run(None), rig.run(None)
    assert first != second and (is_fork, is_fork_too) == (True, False)


def test_a_seed_that_is_taken_back_leaves_each_fork_its_own_chance(rig):
    rig.write_program("import model; result(model.random.random())")
    assert not load(rig, "was = random.getstate(); random.seed(0); random.setstate(was)").reason
    assert rig.run(None) != rig.run(None) and not rig.why_fresh()


def test_a_temporary_folder_lasts_as_long_as_its_own_fork_and_the_preload_comes_back(rig):
    rig.write_program("import model; result(model.look()); input(); result(model.look())")
    load(rig, SCRATCH)
    with rig.start(None, stdin=subprocess.PIPE) as staying:
        _, folder = json.loads(staying.stdout.readline())
        until(lambda: rig.status().phase.value == "loading")
        rig.reach("ready")
        with rig.start(None, stdin=subprocess.PIPE) as leaving:
            _, other = json.loads(leaving.communicate("\n")[0].splitlines()[0])
        assert not rig.why_fresh() and not os.path.exists(other)
        assert json.loads(staying.communicate("\n")[0]) == [[], folder]
    assert not os.path.exists(folder)
