"""What runs on a login node. Private."""
