"""From logs, events, stacks and accounting to the first real cause of a failure."""
