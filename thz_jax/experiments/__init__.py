"""Workflows of complete runs: one training run, sweeps, cross-validation and model comparisons, with their reports."""
