"""Further Python environments, which cost no installation."""

import shlex
import subprocess
import sys


def borrowed(like, path, *left_out):
    """The `bin` of one with the libraries of `like`, but for those that have one of these words."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)
    (site,) = path.glob("lib/*/site-packages")
    for entry in like.glob("lib/*/site-packages/*"):
        if not any(word in entry.name for word in left_out):
            (site / entry.name).symlink_to(entry)
    for tool in like.glob("bin/uv"):
        (path / "bin/uv").symlink_to(tool)
    python, script = (shlex.quote(str(file)) for file in (path / "bin/python", like / "bin/ray"))
    (path / "bin/ray").write_text(f'#!/bin/sh\nexec {python} {script} "$@"\n')
    (path / "bin/ray").chmod(0o755)
    return path / "bin"
