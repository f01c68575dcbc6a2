"""The training loop and the training methods."""
