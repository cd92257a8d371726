"""A script that knows nothing of slurmkit, and saves its own state on a signal, as Megatron-LM does."""

import os
import signal
import sys
import time
from pathlib import Path

signalled = []
signal.signal(signal.Signals[sys.argv[1]], lambda *_: signalled.append(True))
state = Path(f"state-{os.environ.get('RANK', 0)}")
if state.exists():
    print("resumed from", state.read_text())
    sys.exit(0)
Path(f"ready-{os.environ.get('RANK', 0)}").touch()
while not signalled:
    time.sleep(0.02)
state.write_text("my own checkpoint")
