"""The libraries and servers that people run, in a preload."""

import contextlib
import json
import urllib.request

import pytest

from testbed.preloads import Preloads
from testbed.system import accepts, free_port, until

pytestmark = pytest.mark.libraries
WORKS = """
    import os, numpy, torch
    LOADED_BY = os.getpid()
    product = torch.ones(600, 600) @ torch.ones(600, 600), numpy.ones((600, 600)) @ numpy.ones(600)
    by_chance, by_choice = numpy.random.default_rng(), numpy.random.default_rng(2**127)
    has_gpu = torch.cuda.is_available()
"""
DRAWS = """
    import numpy, random, torch, works
    assert (torch.ones(600, 600) @ torch.ones(600, 600)).sum() == 600**3
    threads = torch.get_num_threads(), len(os.listdir("/proc/self/task")) > 1
    common = [torch.rand(1).item(), numpy.random.rand(), random.random()]
    own = works.by_chance.random(), works.by_choice.random()
    result([works.LOADED_BY != os.getpid(), threads, common, *own])
"""
APP = """
    import os
    import fastapi, fsspec, gradio, transformers
    LOADED_BY, app = os.getpid(), fastapi.FastAPI()
    @app.get("/")
    def look(): return [LOADED_BY != os.getpid(), os.environ["RAY_SLOTS_RANK"]]
"""
SAFETENSORS = """
    import os
    from safetensors.numpy import load_file
    weight = float(load_file(os.path.expanduser("~/w.safetensors"))["w"][0])
"""
ON_ANOTHER_SLOT = {"CUDA_VISIBLE_DEVICES": "5", "RAY_SLOTS_RANK": "5", "OMP_NUM_THREADS": "2"}


@pytest.fixture
def rig(shared_bed):
    python = shared_bed.prefix / "bin/python"
    with contextlib.closing(Preloads(shared_bed.folder, python, with_ray=True)) as rig:
        rig.write("works.py", WORKS)
        yield rig


def load(rig, *modules, **more):
    rig.keep(*modules, **more)
    if "an import makes" in rig.reach("ready").reason:  # A library's cache, in a new home.
        rig.reload()
        until(lambda: rig.status().phase.value == "loading")
    return rig.reach("ready").reason


def test_forks_have_several_threads_and_their_own_chance(rig):
    assert not load(rig, "torch", "works")
    first, second = (rig.run(DRAWS, env=ON_ANOTHER_SLOT) for _ in range(2))
    assert first[:2] == second[:2] == [True, [2, True]]
    assert all(a != b for a, b in zip([*first[2], first[3]], [*second[2], second[3]], strict=True))
    assert first[4] == second[4]


def test_the_seeds_and_the_threads_that_a_module_chose_are_as_without_a_preload(rig):
    chosen = "torch.manual_seed(1); numpy.random.seed(1); random.seed(1); torch.set_num_threads(1)"
    rig.write("chooses.py", f"import numpy, random, torch; {chosen}; torch.nn.Linear(2, 2)")
    assert not load(rig, "works", "chooses")
    script = f"    import works, chooses\n{DRAWS}"
    fork, fresh = (rig.run(script, forked=each, env=ON_ANOTHER_SLOT) for each in (True, False))
    assert (fork[0], fresh[0]) == (True, False)
    assert (fork[1][0], fork[2], fork[4]) == (fresh[1][0], fresh[2], fresh[4])


@pytest.mark.parametrize(
    "draw",
    ["import torch; torch.nn.Linear(2, 2)", "import numpy; numpy.random.default_rng().random()"],
)
def test_values_that_chance_has_given_go_to_one_fork(rig, draw):
    rig.write("model.py", draw)
    assert "without a seed" in load(rig, "model")


def test_replaced_safetensors_are_never_served(rig):
    from numpy import array
    from safetensors.numpy import save_file

    def save(weight):
        save_file({"w": array([weight])}, rig.home / "new")
        (rig.home / "new").replace(rig.home / "w.safetensors")

    save(1.0)
    rig.write("model.py", SAFETENSORS)
    load(rig, "model")
    assert rig.run("import model; result(model.weight)") == 1 and not rig.why_fresh()
    save(2.0)
    assert rig.run("import model; result(model.weight)") == 2


def test_uvicorn_with_transformers_fsspec_and_gradio_is_forked_on_any_slot(rig):
    rig.write("app.py", APP, rig.work)
    assert not load(rig, "app", command="uvicorn app:app --port $RAY_SLOTS_PORT")
    command = ["uvicorn", "app:app", "--port", str(port := free_port())]
    with rig.start(None, command=command, env=ON_ANOTHER_SLOT) as server:
        until(lambda: accepts(port))
        seen = json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}"))
        server.terminate()
    assert seen == [True, "5"], rig.why_fresh()
    helped = rig.start(None, command=["transformers", "serve", "--help"], env=ON_ANOTHER_SLOT)
    assert "--port" in helped.communicate()[0] and not rig.why_fresh()
