"""Writes detections files that reproduce the ground truth, for the tests of evaluate, compare and audit."""

from tests.support import write_detections
from thz_jax.metrics.detections import Detections


def write_perfect_detections(path, records, score=0.9):
    """Writes each annotation of `records` as a detection with `score`, and returns `path`."""
    write_detections(path, _convert_annotations(records, score))
    return path


def write_perfect_splits(path, dataset, **score_by_split):
    """Writes each annotation of the given splits as a detection with that split's score, and returns `path`."""
    detections_by_id = {}
    for split, score in score_by_split.items():
        detections_by_id |= _convert_annotations(dataset.get_split(split), score)
    write_detections(path, detections_by_id)
    return path


def _convert_annotations(records, score):
    return {
        record.id: Detections.from_unsorted(record.boxes_xyxy, [score] * len(record.labels), record.labels)
        for record in records
    }
