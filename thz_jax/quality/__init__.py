"""Input quality: whether a scan is valid for a model, and whether the scanner drifts."""
