"""Raise the GC threshold in every test process. By default, collection takes a third of the time to import torch."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)  # skips the collection at exit
