#!/bin/bash
# PyTorch DDP on any number of nodes. slurmkit uses srun to start one torchrun on each.
#
#   sbatch sbatch/run_torchrun.sh --max-steps 200
#   sbatch --nodes=4 --gpus-per-node=8 sbatch/run_torchrun.sh
#
# Submit from the top of the checkout. Options before this file's name override the lines below, and
# arguments after it go to the training script. Add your site's --partition and --account.
#
#SBATCH --job-name=torchrun
#SBATCH --nodes=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=01:00:00
#
# Warn 120 s before the time limit, so that the run saves and requeues. Keep the log when it does.
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail
trap '' USR1 # An early warning would kill the shell. slurmkit takes the signal over.

activate=envsetup/activate.sh
[[ -f $activate ]] || { echo "No $activate in $PWD: submit from the top of the checkout." >&2; exit 2; }
# shellcheck source=envsetup/activate.sh
source "$activate"

exec slurmkit run --launcher torchrun examples/train_ddp.py "$@"
