"""`make test-gpu`, as far as it goes on the stand-in driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.cluster, pytest.mark.libraries]


def check(gpus, arguments, code):
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", f"ARGS=--stand-in {arguments}"]
    options = {"cwd": Path(__file__).parents[1], "env": {**os.environ, **gpus.env}, "text": True}
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def test_both_parts_pass(bed):
    said = check(bed.gpus(2), "--gpu 1", 0)
    assert "all three agree" in said and "leaves no process" in said
    assert "ok     three steps draw" in said


def test_a_gpu_that_is_in_use_fails_it(bed):
    (gpus := bed.gpus(1)).show(0, compute={bed.named_process("trainer"): 9000})
    assert "FAILED it is healthy and idle: GPU 0 is used by" in check(gpus, "--without-ray", 2)
