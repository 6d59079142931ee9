"""Learns a run's class names without changing any weight, as a map from the classes of the starting model."""

from collections.abc import Sequence

import numpy as np

from tfds_thz.classes import normalize_name
from tfds_thz.records import ScanRecord
from thz_jax.detectors.interface import DetectorSettings
from thz_jax.metrics.detections import Detections, nms_keep_mask, pairwise_iou
from thz_jax.metrics.voc import MATCH_IOU

_VOTE_EXPONENT = 5
"""Converts a ratio of two scores of `compact`, whose `class_exponent` is 0.2, to a ratio of class probabilities."""
_SAME_NAME_VOTES = 10
_SMOOTHING_VOTES = 0.01


def compute_class_votes(record: ScanRecord, candidates: Detections, source_class_count: int) -> np.ndarray:
    """Returns [objects, source classes]: how strongly the starting model assigns each object to each of its classes.

    The top class of an object has the vote 1. An object that is difficult, or that no candidate matches, has no votes.
    """
    is_match = (pairwise_iou(record.boxes_xyxy, candidates.boxes_xyxy) >= MATCH_IOU) & ~record.difficult[:, None]
    scores_by_class = candidates.scores[:, None] * np.eye(source_class_count)[candidates.labels]
    top_scores = (is_match[..., None] * scores_by_class).max(axis=1, initial=0)
    return np.asarray((top_scores / top_scores.max(axis=1, keepdims=True).clip(1e-12)) ** _VOTE_EXPONENT)


def fit_class_map(
    votes: np.ndarray, labels: np.ndarray, source_classes: Sequence[str], classes: Sequence[str]
) -> np.ndarray:
    """Returns `RelabelledSettings.class_map`, [source classes, classes], from a soft confusion matrix.

    Args:
      votes: [N, source classes], from `compute_class_votes`.
      labels: [N], the annotated class of each object.
      source_classes: the starting model's class names.
      classes: the run's class names. A source class of the same name never maps to another such class.
    """
    is_same_name = np.array(
        [[normalize_name(source) == normalize_name(name) for name in classes] for source in source_classes]
    )
    counts = votes.T @ np.eye(len(classes))[labels] + _SMOOTHING_VOTES
    # The annotations do not overrule the starting model's distinction between two classes that it already has.
    counts[np.ix_(is_same_name.any(axis=1), is_same_name.any(axis=0))] = 0
    counts += _SAME_NAME_VOTES * is_same_name
    return np.asarray(counts / counts.max(axis=1, keepdims=True)).round(4)


def relabel_candidates(candidates: Detections, class_map: np.ndarray, model: DetectorSettings) -> Detections:
    """Returns the detections of a `Relabelled` detector from its source's `candidates`, without running a network.

    Args:
      candidates: one scan's boxes before NMS.
      class_map: [source classes, classes].
      model: the source's settings, which give the score threshold and the NMS parameters.
    """
    scores = candidates.scores[:, None] * class_map[candidates.labels]
    overlaps = pairwise_iou(candidates.boxes_xyxy, candidates.boxes_xyxy) > model.nms_iou
    is_kept = (scores > 0) & (scores >= model.min_score)
    for label, class_scores in enumerate(scores.T):
        order = np.argsort(-class_scores, kind="stable")[: is_kept[:, label].sum()]
        is_kept[order, label] = nms_keep_mask(overlaps[np.ix_(order, order)])
    indices, labels = np.nonzero(is_kept)
    detections = Detections.from_unsorted(candidates.boxes_xyxy[indices], scores[is_kept], labels)
    return detections.take(slice(model.max_detections))
