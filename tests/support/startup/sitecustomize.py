"""Runs first in each process that a test starts. Collecting garbage is a quarter of importing torch."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
