"""Writes down what a rank was given, without torch. An argument start:ACTION is a fault (see faults.py)."""

import json
import os
import sys
from pathlib import Path

from faults import strike

name = f"seen-{os.environ.get('SLURM_JOB_ID', 'local')}-{os.environ.get('RANK', os.environ['NODE_RANK'])}"
seen = {"argv": sys.argv[1:], "env": dict(os.environ), "name": __name__, "path": sys.path[0]}
Path(f".{name}").write_text(json.dumps(seen))
Path(f".{name}").rename(f"{name}.json")
print("hello from", name)
strike([word for word in sys.argv if word.startswith("start:")], "start")
