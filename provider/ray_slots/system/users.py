"""Who is running this program."""

from __future__ import annotations

import getpass
import os
import pwd
import socket
import sys


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def signature() -> str:
    return f"{user_name()}@{socket.gethostname()}"


def caller() -> str:
    """Who is acting, and with what command, for the history."""
    program = [os.path.basename(sys.argv[0]), *filter(str.isalpha, sys.argv[1:2])]
    return f"{signature()} with `{' '.join(program)}`"
