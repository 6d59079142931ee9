"""The COCO result format, and COCO AP computed by pycocotools."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tfds_thz.annotations.coco_export import build_coco_ground_truth
from tfds_thz.files.atomic import format_json
from tfds_thz.records import ScanRecord
from thz_jax.metrics.detections import Detections

_AP_NAMES = ("ap", "ap50", "ap75")


def to_coco_results(image_id: str, detections: Detections) -> list[dict[str, Any]]:
    """Converts one scan's detections to COCO result entries, which have xywh boxes and one-based category ids."""
    top_left = detections.boxes_xyxy[:, :2]
    boxes_xywh = np.hstack([top_left, detections.boxes_xyxy[:, 2:] - top_left])
    rows = zip(boxes_xywh.tolist(), detections.scores.tolist(), detections.labels.tolist(), strict=True)
    return [
        {"image_id": image_id, "category_id": label + 1, "bbox": box_xywh, "score": score}
        for box_xywh, score, label in rows
    ]


def serialize_detections(detections_by_id: Mapping[str, Detections]) -> str:
    """Returns the content of a `detections.json` for the detections of each scan id."""
    entries = []
    for image_id, detections in detections_by_id.items():
        entries += to_coco_results(image_id, detections)
    return format_json(entries, indent=None)


def compute_coco_ap(
    records: Sequence[ScanRecord], detections: Sequence[Detections], classes: Sequence[str]
) -> dict[str, float]:
    """Computes COCO AP.

    Args:
      records: the scans with their ground truth.
      detections: one entry for each record.
      classes: the class names in label order.

    Returns:
      "ap" (averaged over IoU 0.5–0.95), "ap50" and "ap75". All are NaN if there is no object that is not difficult.
    """
    entries = []
    for record, scan_detections in zip(records, detections, strict=True):
        entries += to_coco_results(record.id, scan_detections)
    if all(record.difficult.all() for record in records):
        return dict.fromkeys(_AP_NAMES, np.nan)
    if not entries:  # pycocotools fails on an empty list
        return dict.fromkeys(_AP_NAMES, 0.0)
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        ground_truth = COCO()
        ground_truth.dataset = build_coco_ground_truth(records, classes)
        ground_truth.createIndex()
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(entries), "bbox")
        # The small, medium and large area ranges are not reported, so they are not evaluated.
        evaluator.params.areaRng = evaluator.params.areaRng[:1]
        evaluator.params.areaRngLbl = ["all"]
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return dict(zip(_AP_NAMES, evaluator.stats[:3].tolist(), strict=True))
