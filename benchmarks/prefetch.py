"""`slurmkit prefetch` beside `hf download` of the same files and `from_pretrained`, each into an empty cache.

    python benchmarks/prefetch.py                      a real model from the hub
    python benchmarks/prefetch.py --loopback-gb 4      made-up shards from a hub on loopback

The contenders take turns, so that a busy machine or network slows them alike. Figures are medians.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

BIN = Path(sys.executable).parent
LOAD = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
"""


def measure(command, home):
    """Seconds, the peak memory of the process itself in MB, and its output."""
    env = os.environ | {"HF_HOME": home, "SLURMKIT_HUB_CACHE": home, "XDG_STATE_HOME": home}
    env |= {"HF_HUB_CACHE": f"{home}/hub", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    started, peak_mb = time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as complaints:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=complaints)
        while process.poll() is None:
            with contextlib.suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_mb = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
            time.sleep(0.01)
        seconds = time.monotonic() - started
        output.seek(0), complaints.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{complaints.read()}")
        return seconds, peak_mb, output.read()


def serve_shards(size_gb, shards=4):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.hub import Hub, safetensors

    hub, size_bytes = Hub(), int(size_gb * 1e9 / shards)
    names = [f"model-{n + 1}-of-{shards}.safetensors" for n in range(shards)]
    hub.publish("bench/model", {name: safetensors(name, size_bytes=size_bytes) for name in names})
    os.environ["HF_ENDPOINT"] = hub.url
    return "bench/model"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--loopback-gb", type=float)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model = serve_shards(options.loopback_gb) if options.loopback_gb else options.model
    prefetch = [BIN / "slurmkit", "prefetch", model, "--json"]
    with tempfile.TemporaryDirectory() as home:  # This also warms any cache on the way.
        (first,) = json.loads(measure(prefetch, home)[2])
    contenders = {"prefetch": prefetch, "hf download": [BIN / "hf", "download", model, *first["files"]]}
    if not options.loopback_gb:
        contenders["from_pretrained"] = [sys.executable, "-c", LOAD, model]

    rows = defaultdict(list)
    for turn in range(options.rounds):
        for name, command in list(contenders.items())[:: -1 if turn % 2 else 1]:
            with tempfile.TemporaryDirectory() as home:
                seconds, peak_mb, output = measure(command, home)
                proof_s = json.loads(output)[0]["proof_s"] if name == "prefetch" else 0
                rows[name].append((seconds - proof_s, peak_mb))
                if name == "prefetch":
                    rows["  its proof"].append((proof_s, None))
                    rows["  again, nothing missing"].append(measure(command, home)[:2])
                    rows["  --check"].append((measure([*command, "--check"], home)[0], None))

    print(f"{model}: {len(first['files'])} files, {first['size_bytes'] / 1e6:.0f} MB")
    print(f"load average {os.getloadavg()[0]:.1f}")
    for name, samples in rows.items():
        times, peaks = zip(*samples, strict=True)
        memory = f"{max(peaks):6.0f} MB at most" if peaks[0] else ""
        print(f"{name:26}{statistics.median(times):6.2f} s  ({min(times):.2f} to {max(times):.2f}) {memory}")
    ratios = [ours[0] / theirs[0] for ours, theirs in zip(rows["prefetch"], rows["hf download"], strict=True)]
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"prefetch / hf download    {statistics.median(ratios):6.2f}    {spread}")


if __name__ == "__main__":
    main()
