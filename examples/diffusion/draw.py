"""`draw.py PROMPT OUT.png` sends a prompt through the three stages."""

import sys
from pathlib import Path
from urllib.request import urlopen

prompt, path = sys.argv[1:]
data = prompt.encode()
for stage in ("encode", "denoise", "decode"):
    with urlopen(f"http://localhost:8000/{stage}", data) as reply:
        data = reply.read()
Path(path).write_bytes(data)
