"""What runs inside an allocation, around the training script. Private."""
