"""The package as a host keeps it after a first visit, so that not every test compiles it again."""

import base64
import compileall
import fcntl
import functools
import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

from ray_slots.transport import bundle


@functools.cache
def _compiled():
    folder = Path(sys.prefix, "stored-code", bundle.version())
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(folder.parent, ignore_errors=True)
            staging = folder.with_suffix(".part")
            files = json.loads(zlib.decompress(base64.b64decode(bundle.archive())))
            for name, text in files.items():
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).write_text(text, encoding="utf-8")
            compileall.compile_dir(staging, quiet=2)
            staging.rename(folder)
    return folder


def put_in(state_dir):
    """Unless a test has made that folder itself."""
    if not os.path.exists(state_dir):
        os.mkdir(state_dir, 0o700)
        os.mkdir(code := f"{state_dir}/code", 0o700)
        subprocess.run(["cp", "-a", _compiled(), code], check=True)
