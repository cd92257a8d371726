#!/bin/bash
# Build the environment that jobs use. Run it on a login node; running it again is safe.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
env_dir=${SLURMKIT_ENV:-$root/.venv}
[[ -x $env_dir/bin/python ]] || "${PYTHON:-python3}" -m venv "$env_dir"
cd "$root"
"$env_dir/bin/python" -m pip install --quiet --constraint constraints.txt --editable '.[deepspeed,transformers]'
echo "Ready. To enter it: source envsetup/activate.sh"
