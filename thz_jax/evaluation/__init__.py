"""Turns the predictions of a model or a detections file on a dataset split into metrics."""
