"""Ranks with no torch that spend their time in one way, for `slurmkit top` to name."""

import multiprocessing
import sys
import threading
import time
from pathlib import Path


def feed(batches):
    while True:
        time.sleep(0.5)
        batches.put(0)


kind = sys.argv[1]
if kind == "data":
    batches = multiprocessing.get_context("fork").Queue()
    multiprocessing.get_context("fork").Process(target=feed, args=(batches,), daemon=True).start()
held = b"x" * (90 * 2**20 if kind == "memory" else 0)
Path("arrived").touch()
while True:
    if kind == "data":
        batches.get(timeout=5)  # As a DataLoader does.
    elif kind != "compute":
        threading.Event().wait(5)  # As a gloo collective does.
