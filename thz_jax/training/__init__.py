"""Training: the train step, the training loop, hard example mining, and the run directory."""
