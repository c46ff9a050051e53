"""Halves the start-up cost of the Pythons that tests start. Benchmarks and the demo go without."""

import atexit
import gc
import sys

# Every `ray` command would import Serve for its subcommands, which no test runs.
sys.modules["ray.serve.scripts"] = None
gc.set_threshold(200_000)
atexit.register(gc.freeze)
