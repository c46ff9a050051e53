"""Real models from Hugging Face, for hosts that have no network."""

import os
import subprocess
import sys
from pathlib import Path

from testbed.system import Unavailable

EXAMPLE = Path(__file__).parents[1] / "examples/model"
_HOME = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
MACHINE_ENV = dict(os.environ)
_FETCH = """
import sys, huggingface_hub as hub
hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.safetensors", "*.model"])
"""


def fetch(name):
    """Call this before leaving the machine's own network."""
    command = [sys.executable, "-c", _FETCH, name]
    done = subprocess.run(command, env=MACHINE_ENV, capture_output=True)
    if done.returncode:
        raise Unavailable(f"needs the model {name}: {done.stderr.decode()[-300:]}")


def variables(name):
    """With which the example's `flan` module loads that model from the cache."""
    return {"FLAN_MODEL": name, "HF_HOME": _HOME, "HF_HUB_OFFLINE": "1"}
