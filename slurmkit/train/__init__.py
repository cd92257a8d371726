"""What runs inside the training script, and the only importer of torch. Private."""
