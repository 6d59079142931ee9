"""The hard example mining paper's grid of DR and FAR over NMS, IoU and score thresholds, and its selection rule."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.metrics.detections import MERGE_IOU, Detections, nms_keep_mask, pairwise_iou
from thz_jax.metrics.image_level import compute_outcomes
from thz_jax.structures.schema import Schema

NMS_IOUS = (0.1, 0.3, 0.5, 0.7, 0.9)
GRID_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
"""The grid values of both the match IoU threshold and the score threshold."""
DEFAULT_MAX_FAR = 0.15


class GridPoint(NamedTuple):
    """Three thresholds and their rates. Model files store the fields in this order, and metrics.json by name."""

    nms: float
    iou: float
    score: float
    detection_rate: float
    false_alarm_rate: float


class ThresholdGrid(Schema):
    """DR and FAR at each combination of thresholds."""

    points: tuple[GridPoint, ...]

    def filter_points(self, **thresholds: float) -> list[GridPoint]:
        """Returns the points that have the given values of `nms`, `iou` or `score`."""
        return [
            point for point in self.points if all(getattr(point, name) == value for name, value in thresholds.items())
        ]

    def select_min_far_per_nms(self) -> list[GridPoint]:
        """Returns the point with the lowest FAR for each NMS threshold. Ties go to the highest DR."""
        nms_ious = sorted({point.nms for point in self.points})
        return [min(self.filter_points(nms=nms_iou), key=_get_far_sort_key) for nms_iou in nms_ious]

    def select_by_paper_rule(self, max_far: float) -> GridPoint | None:
        """Selects thresholds as the paper does, or returns None if no candidate has FAR ≤ `max_far`.

        It takes the NMS threshold that reaches the lowest FAR, then the highest IoU threshold that can meet
        `max_far`, and then the score threshold with the highest DR.
        """
        if not self.points:
            return None
        nms_iou = min(self.select_min_far_per_nms(), key=_get_far_sort_key).nms
        feasible_points = [point for point in self.filter_points(nms=nms_iou) if point.false_alarm_rate <= max_far]
        return max(
            feasible_points,
            key=lambda point: (point.iou, point.detection_rate, -point.false_alarm_rate, point.score),
            default=None,
        )


def _get_far_sort_key(point: GridPoint) -> tuple[float, float]:
    return point.false_alarm_rate, -point.detection_rate


def compute_threshold_grid(
    records: Sequence[ScanRecord], detections: Sequence[Detections], before_nms: bool
) -> ThresholdGrid:
    """Computes DR and FAR at each grid point.

    Args:
      records: the scans with their ground truth.
      detections: one entry for each record.
      before_nms: whether `detections` are the candidates before NMS. If not, the NMS threshold cannot be varied, and
        the grid has only `MERGE_IOU`.
    """
    nms_ious = NMS_IOUS if before_nms else (MERGE_IOU,)
    detections_by_nms: dict[float, list[Detections]] = {nms_iou: [] for nms_iou in nms_ious}
    for scan_detections in detections:
        candidates = scan_detections.take(scan_detections.scores >= GRID_THRESHOLDS[0])
        ious = pairwise_iou(candidates.boxes_xyxy, candidates.boxes_xyxy)
        is_same_class = candidates.labels[:, None] == candidates.labels
        for nms_iou in nms_ious:
            # Per-class NMS and then class-agnostic NMS, as for the headline metrics.
            if before_nms:
                indices = np.flatnonzero(nms_keep_mask((ious > nms_iou) & is_same_class))
            else:
                indices = np.arange(len(candidates))
            keep_mask = nms_keep_mask(ious[np.ix_(indices, indices)] > nms_iou)
            detections_by_nms[nms_iou].append(candidates.take(indices[keep_mask]))

    points = []
    for nms_iou, match_iou in itertools.product(nms_ious, GRID_THRESHOLDS):
        outcomes = compute_outcomes(records, detections_by_nms[nms_iou], match_iou)
        for score_threshold in GRID_THRESHOLDS:
            rates = outcomes.compute_rates(score_threshold)
            if np.isnan(rates.detection_rate):
                continue
            points.append(
                GridPoint(
                    nms=nms_iou,
                    iou=match_iou,
                    score=score_threshold,
                    detection_rate=round(float(rates.detection_rate), 6),
                    false_alarm_rate=round(float(rates.false_alarm_rate), 6),
                )
            )
    return ThresholdGrid(points=tuple(points))
