"""What users read when the system refuses something."""

import subprocess

import pytest

from ray_slots.system.errors import describe


def test_a_program_that_cannot_be_run_is_named_with_the_cause_and_the_remedy(tmp_path):
    (python := tmp_path / "python").touch(0o600)
    with pytest.raises(PermissionError) as refused:
        subprocess.run([python])
    assert describe(refused.value) == (
        f"{python}: permission denied; give this user access to it, and to each folder above it"
    )


def test_any_other_error_keeps_its_kind():
    assert describe(KeyError("gpus")) == "KeyError: 'gpus'"
