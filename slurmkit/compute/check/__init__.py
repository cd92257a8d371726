"""Node checks: the probes that run on each node, and the rounds that send them out."""
