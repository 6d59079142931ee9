"""Times evaluation on 316 and 3160 scans: metrics, confidence intervals, threshold grid and report, not inference."""

import tempfile
import time
from pathlib import Path

import numpy as np

from tfds_thz import CLASSES
from tfds_thz.files.output import open_output_directory
from tfds_thz.records import ScanRecord
from thz_jax.evaluation.evaluator import evaluate_predictions
from thz_jax.evaluation.predictions import Predictions
from thz_jax.metrics.detections import Detections
from thz_jax.metrics.operating_point import Calibration
from thz_jax.report.history import RunHistory
from thz_jax.report.sections import build_report_page

# RetinaNet's limits per scan, before and after NMS.
_CANDIDATE_COUNT = 1000
_DETECTION_COUNT = 100
_CLUSTER_COUNT = 20


def generate_predictions(scan_count: int) -> Predictions:
    """Returns random predictions with the maximum number of boxes per scan. Two in five scans have an object."""
    rng = np.random.default_rng(0)
    records = []
    candidates = []
    for index in range(scan_count):
        corners_xy = rng.uniform(0, (280, 800), (_CLUSTER_COUNT, 2))
        cluster_boxes_xyxy = np.hstack([corners_xy, corners_xy + np.array([41, 71])])
        object_count = 1 if index % 5 < 2 else 0
        labels = rng.integers(len(CLASSES), size=_CANDIDATE_COUNT)
        scan_id = f"{index // 2}_{'back' if index % 2 else 'front'}"
        record = ScanRecord(
            id=scan_id,
            size_hw=(880, 335),
            fingerprint=scan_id,
            boxes_xyxy=cluster_boxes_xyxy[:object_count],
            labels=labels[:object_count],
            difficult=np.zeros(object_count, bool),
        )
        records.append(record)
        jitter = rng.uniform(-9, 9, (_CANDIDATE_COUNT, 4))
        boxes_xyxy = cluster_boxes_xyxy[np.arange(_CANDIDATE_COUNT) % _CLUSTER_COUNT] + jitter
        scores = 0.05 + 0.95 * rng.random(_CANDIDATE_COUNT) ** 8
        candidates.append(Detections.from_unsorted(boxes_xyxy, scores, labels))
    return Predictions(
        name="synthetic",
        split="test",
        records=records,
        detections=[scan_candidates.take(slice(_DETECTION_COUNT)) for scan_candidates in candidates],
        candidates=candidates,
        calibration=Calibration(),
        max_pfa=0.02,
        train_fingerprints=frozenset(),
        seen_scan_count=0,
    )


def main() -> None:
    for scan_count in (316, 3160):
        predictions = generate_predictions(scan_count)
        start_s = time.perf_counter()
        with tempfile.TemporaryDirectory() as directory, open_output_directory(Path(directory), "evaluate") as output:
            result = evaluate_predictions(predictions, CLASSES, "lists")
            build_report_page(result, RunHistory()).save(output, "report.html")
        print(f"{scan_count} scans: {time.perf_counter() - start_s:.1f} s")


if __name__ == "__main__":
    main()
