"""Determines the subject and the split of each scan."""
