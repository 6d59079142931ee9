"""Average precision as defined by Pascal VOC 2010, with per-scan weights for bootstrapping."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.metrics.detections import Detections, pairwise_iou

MATCH_IOU = 0.5
"""The minimum IoU at which a detection matches a ground-truth box."""


@dataclass(frozen=True)
class RankedDetections:
    """The detections of one class over all scans, sorted by descending score."""

    scan_indices: np.ndarray  # [N] int
    is_true_positive: np.ndarray  # [N] bool
    object_counts: np.ndarray  # [scans] int: the ground-truth objects of this class in each scan

    def compute_pr_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the recall and the precision envelope at each true positive."""
        true_positive_counts = np.arange(1, self.is_true_positive.sum() + 1)
        precision = true_positive_counts / (np.flatnonzero(self.is_true_positive) + 1)
        recall = true_positive_counts / max(self.object_counts.sum(), 1)
        return recall, np.maximum.accumulate(precision[::-1])[::-1]

    def compute_average_precisions(self, weights: np.ndarray) -> np.ndarray:
        """Computes AP on each resample.

        Args:
          weights: int [R, scans]. Resample r contains scan i `weights[r, i]` times.

        Returns:
          float [R]. NaN where a resample contains no object.
        """
        true_positive_ranks = np.flatnonzero(self.is_true_positive)
        end_rank = true_positive_ranks.max(initial=-1) + 1  # later false positives do not affect AP
        detection_weights = weights[:, self.scan_indices[:end_rank]]
        true_positive_weights = detection_weights[:, true_positive_ranks]
        detection_counts = detection_weights.cumsum(axis=1)[:, true_positive_ranks]
        precision = true_positive_weights.cumsum(axis=1) / np.maximum(detection_counts, 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        object_totals = weights @ self.object_counts
        return (true_positive_weights * envelope).sum(axis=1) / np.where(object_totals > 0, object_totals, np.nan)


def match_detections(record: ScanRecord, detections: Detections, by_class: bool) -> tuple[np.ndarray, np.ndarray]:
    """Greedily matches one scan's detections to its ground truth, in order of descending score.

    Args:
      record: the scan with its ground truth.
      detections: its N detections.
      by_class: whether a match requires equal labels.

    Returns:
      The index of each detection's object, int [N], or -1 if it has none; and a mask, bool [N], that is false for
      the detections on difficult objects, which are ignored.
    """
    matched_indices = np.full(len(detections), -1)
    is_counted = np.ones(len(detections), bool)
    if len(record.labels):
        ious = pairwise_iou(detections.boxes_xyxy, record.boxes_xyxy)
        if by_class:
            ious *= detections.labels[:, None] == record.labels
        for detection_index in np.flatnonzero(ious.max(axis=1) >= MATCH_IOU):
            object_index = ious[detection_index].argmax()
            if record.difficult[object_index]:
                is_counted[detection_index] = False
            elif object_index not in matched_indices:
                matched_indices[detection_index] = object_index
    return matched_indices, is_counted


def rank_detections(
    records: Sequence[ScanRecord], detections: Sequence[Detections], num_classes: int | None
) -> list[RankedDetections]:
    """Matches the detections of all scans, and sorts them by score.

    Args:
      records: the scans with their ground truth.
      detections: one entry for each record.
      num_classes: the number of classes, or None to ignore labels.

    Returns:
      One ranking for each class, or a single class-agnostic one.
    """
    by_class = num_classes is not None
    ranking_count = num_classes or 1

    def get_ranking_indices(labels: np.ndarray) -> np.ndarray:
        return labels if by_class else np.zeros_like(labels)

    matches = [
        match_detections(record, scan_detections, by_class)
        for record, scan_detections in zip(records, detections, strict=True)
    ]
    is_true_positive = np.concatenate([matched_indices >= 0 for matched_indices, _ in matches])
    is_counted = np.concatenate([scan_is_counted for _, scan_is_counted in matches])
    scan_indices = np.repeat(np.arange(len(records)), [len(scan_detections) for scan_detections in detections])
    ranking_indices = get_ranking_indices(np.concatenate([scan_detections.labels for scan_detections in detections]))
    order = np.argsort(-np.concatenate([scan_detections.scores for scan_detections in detections]), kind="stable")
    object_labels = [get_ranking_indices(record.labels[~record.difficult]) for record in records]
    object_counts = np.stack([np.bincount(labels, minlength=ranking_count) for labels in object_labels])

    rankings = []
    for index in range(ranking_count):
        selected = order[(is_counted & (ranking_indices == index))[order]]
        rankings.append(RankedDetections(scan_indices[selected], is_true_positive[selected], object_counts[:, index]))
    return rankings


def compute_class_aps(rankings: Sequence[RankedDetections], weights: np.ndarray) -> np.ndarray:
    """Returns the AP [R, classes] of each ranking on each row of `weights` [R, scans]."""
    return np.stack([ranking.compute_average_precisions(weights) for ranking in rankings], axis=1)


def compute_sample_aps(rankings: Sequence[RankedDetections]) -> np.ndarray:
    """Returns the AP [classes] of each ranking on the scans themselves. It is NaN for a class without objects."""
    return np.array(
        [ranking.compute_average_precisions(np.ones((1, len(ranking.object_counts)), int))[0] for ranking in rankings]
    )


def average_over_classes(class_aps: np.ndarray, sample_aps: np.ndarray) -> np.ndarray:
    """Returns the mAP [R] of each resample, over the classes that have an object in the original sample.

    A class that a resample lacks keeps its AP on the sample. Omitting it would average over other classes than mAP
    does, and inflate the result if the rare classes are the hard ones.

    Args:
      class_aps: [R, classes], from `compute_class_aps`.
      sample_aps: [classes], from `compute_sample_aps`.
    """
    has_objects = ~np.isnan(sample_aps)
    if not has_objects.any():
        return np.full(len(class_aps), np.nan)
    return np.asarray(np.where(np.isnan(class_aps), sample_aps, class_aps)[:, has_objects].mean(axis=1))


def compute_mean_ap(records: Sequence[ScanRecord], detections: Sequence[Detections], num_classes: int | None) -> float:
    """Returns mAP, or the class-agnostic AP if `num_classes` is None. The arguments are as for `rank_detections`."""
    sample_aps = compute_sample_aps(rank_detections(records, detections, num_classes))
    return float(average_over_classes(sample_aps[None], sample_aps)[0])
