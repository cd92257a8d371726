"""What every side shares: formats, units, errors and the Slurm client. Private."""
