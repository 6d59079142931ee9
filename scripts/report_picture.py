"""Renders docs/report.png: the top of an evaluation report on simulated annotations and detections. Needs chromium."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from tfds_thz.records import ScanRecord
from tfds_thz.synthetic import SYNTHETIC_CLASSES
from thz_jax.evaluation.evaluator import evaluate_predictions
from thz_jax.evaluation.predictions import Predictions
from thz_jax.metrics.detections import Detections
from thz_jax.metrics.operating_point import DEFAULT_MAX_PFA, Calibration
from thz_jax.report.history import RunHistory
from thz_jax.report.sections import build_report_page

SCAN_HW = (880, 335)


def simulate_predictions(rng: np.random.Generator, split: str, scan_count: int) -> Predictions:
    """Returns single-view screenings, half of them with an object, and a false box in each."""
    records = []
    detections = []
    for index in range(scan_count):
        object_count = index % 2
        corners_xy = rng.uniform((20, 100), (260, 780), (object_count + 1, 2))
        boxes_xyxy = np.hstack([corners_xy, corners_xy + rng.uniform(25, 70, corners_xy.shape)])
        labels = rng.integers(len(SYNTHETIC_CLASSES), size=object_count + 1)
        scores = [rng.beta(3, 12), *rng.beta(5, 2 + labels[1:])]  # later classes are harder
        scan_id = f"S_{'NP'[object_count]}_F{index % 3}_front_{index}"
        records.append(ScanRecord(scan_id, SCAN_HW, scan_id, boxes_xyxy[1:], labels[1:], np.zeros(object_count, bool)))
        detections.append(Detections.from_unsorted(boxes_xyxy, scores, labels))
    return Predictions(
        name="a simulated detector",
        split=split,
        records=records,
        detections=detections,
        candidates=None,
        calibration=Calibration(),
        max_pfa=DEFAULT_MAX_PFA,
        train_fingerprints=frozenset(),
        seen_scan_count=None,
        screenings=[[index] for index in range(scan_count)],
        seen_subject_count=0,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/report.png")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    calibration = simulate_predictions(rng, "val", 300).compute_calibration()
    predictions = replace(simulate_predictions(rng, "test", 300), calibration=calibration)
    report = build_report_page(evaluate_predictions(predictions, SYNTHETIC_CLASSES, "held-out"), RunHistory([]))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1160, "height": 1200})
        page.set_content(report.render_html())
        page.screenshot(path=args.out)


if __name__ == "__main__":
    main()
