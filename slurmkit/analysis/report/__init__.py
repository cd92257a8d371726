"""From a run's events, or from plain logs, to what was achieved and where the time went."""
