"""An import never gets to use a GPU, and may ask NVML about them."""

import contextlib

import pytest

from testbed.preloads import Preloads

CUDA = "import ctypes; cuda = ctypes.CDLL('libcuda.so.1')"
AS_THE_RUNTIME_DOES = f"""{CUDA}
found = ctypes.c_void_p()
cuda.cuGetProcAddress(b"cuInit", ctypes.byref(found), 11030, 0)
ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint)(found.value)(0)
"""
IN_A_PROGRAM = "import ctypes.util; ctypes.util.subprocess.run(['sh', '-c', %r])"


@pytest.fixture
def rig(shared_bed):
    with contextlib.closing(Preloads(shared_bed.folder, shared_bed.prefix / "bin/python")) as rig:
        rig.gpus, installed = shared_bed.gpus(2), rig.folder / "site-packages"
        rig.was_used = rig.gpus.add_cuda()
        rig.env.update(rig.gpus.env, PYTHONPATH=f"{rig.env['PYTHONPATH']}:{installed}")
        rig.write("kernels/__init__.py", "import kernels.setup", installed)
        rig.write("kernels/setup.py", f"{CUDA}\ncuda.cuInit(0)", installed)
        rig.write("pipelines.py", "try: import kernels\nexcept ImportError: pass", installed)
        rig.write("jax.py", f"{CUDA}\ndef ones(): cuda.cuInit(0)", installed)
        yield rig


@pytest.mark.parametrize(
    ("module", "said"),
    [
        (f"{CUDA}\ncuda.cuInit(0)", "model.py, line 2) initialises CUDA at import; load weights"),
        (AS_THE_RUNTIME_DOES, "model.py, line 4) initialises CUDA"),
        (
            "import pipelines",
            "setup.py, line 2) initialises CUDA at import; if you do not need kernels",
        ),
        ("import jax\njax.ones()", "model.py, line 2) initialises CUDA at import; JAX does that"),
        (IN_A_PROGRAM % "cat /dev/null; test -e /dev/nvidia-uvm; touch $CUDA_STANDIN", "on a GPU"),
    ],
)
def test_whoever_wants_cuda_is_stopped_first_and_named(rig, module, said):
    rig.write("model.py", module)
    rig.keep("model")
    assert said in rig.reach("failed").reason and not rig.was_used.exists()


def test_the_way_round_works_and_the_fork_can_use_cuda(rig):
    rig.write("model.py", "import sys; sys.modules['kernels'] = None; import pipelines")
    rig.keep("model")
    rig.reach("ready")
    assert not rig.was_used.exists()
    assert rig.run(f"{CUDA}; result([cuda.cuInit(0), cuda.cuDeviceGetCount(None)])") == [0, 0]
    assert not rig.why_fresh() and rig.was_used.exists()


def test_nvml_may_leave_its_thread_and_works_in_the_fork_but_holds_no_gpu_open(rig):
    rig.gpus.set(0, thread=1)
    rig.write("model.py", "import pynvml; pynvml.nvmlInit()")
    rig.keep("model")
    assert not rig.reach("ready").reason and not rig.gpus.is_open(1)
    assert rig.run("import model; result(model.pynvml.nvmlDeviceGetCount())") == 2
    assert not rig.why_fresh()
