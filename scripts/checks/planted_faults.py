"""Injects errors into the annotations of some val scans, and counts how many are among the audit's top-ranked issues.

It reads stored val detections, such as a run's eval/val/detections.json, so no model runs.
"""

import argparse
import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.cli.arguments import run_command
from thz_jax.cli.runtime import set_up_output
from thz_jax.evaluation.eval_dataset import load_eval_dataset
from thz_jax.evaluation.predictions import Predictions, load_predictions
from thz_jax.metrics.detections import pairwise_iou
from thz_jax.metrics.label_errors import LabelIssue, find_label_issues

ERROR_TYPES = ("removed", "renamed", "moved")
NUM_SCANS = 200
NUM_ERRORS = 15
TOP_K = 40
TARGET_DETECTED_COUNT = 11
MAX_MOVED_IOU = 0.5
MIN_SUGGESTION_IOU = 0.3


class InjectedError(NamedTuple):
    original_record: ScanRecord
    annotation_index: int
    error_type: str


def apply_error(error: InjectedError, class_count: int, rng: np.random.Generator) -> ScanRecord:
    """Returns a copy of the record with the error.

    A renamed annotation gets a random other class. A moved one shifts by 0.5 to 2 times its size in a random direction.
    """
    record, index, error_type = error
    boxes_xyxy = record.boxes_xyxy.copy()
    labels = record.labels.copy()
    keep_mask = np.ones(len(labels), bool)
    if error_type == "removed":
        keep_mask[index] = False
    elif error_type == "renamed":
        labels[index] = (labels[index] + rng.integers(1, class_count)) % class_count
    else:
        original_box = record.boxes_xyxy[index]
        size_wh = original_box[2:] - original_box[:2]
        while pairwise_iou(boxes_xyxy[index, None], original_box[None]).item() >= MAX_MOVED_IOU:
            angle = rng.uniform(0, 2 * np.pi)
            top_left = original_box[:2] + rng.uniform(0.5, 2) * size_wh * (np.cos(angle), np.sin(angle))
            top_left = top_left.clip(0, record.size_hw[::-1] - size_wh)
            boxes_xyxy[index] = (*top_left, *(top_left + size_wh))
    return dataclasses.replace(
        record, boxes_xyxy=boxes_xyxy[keep_mask], labels=labels[keep_mask], difficult=record.difficult[keep_mask]
    )


def matches_error(issue: LabelIssue, error: InjectedError) -> bool:
    """Returns True if `issue` names the corrupted annotation or suggests a box on its object, not just its scan."""
    record, index, error_type = error
    if issue.record.id != record.id:
        return False
    if error_type != "removed" and issue.annotation_index == index:
        return True
    if issue.suggestion is None:
        return False
    return pairwise_iou(issue.suggestion.box_xyxy[None], record.boxes_xyxy[index, None]).item() >= MIN_SUGGESTION_IOU


def run_trial(predictions: Predictions, class_count: int, seed: int) -> list[str]:
    """Injects errors into a random sample of scans, and returns the type of each that the top issues detect."""
    rng = np.random.default_rng(seed)
    sample_indices = rng.permutation(len(predictions.records))[:NUM_SCANS]
    records = [predictions.records[index] for index in sample_indices]
    annotated_indices = [index for index, record in enumerate(records) if len(record.labels)]
    errors = []
    for error_index, scan_index in enumerate(annotated_indices[:NUM_ERRORS]):
        error = InjectedError(
            original_record=records[scan_index],
            annotation_index=int(rng.integers(len(records[scan_index].labels))),
            error_type=ERROR_TYPES[error_index % len(ERROR_TYPES)],
        )
        errors.append(error)
        records[scan_index] = apply_error(error, class_count, rng)
    issues = find_label_issues(records, [predictions.detections[index] for index in sample_indices])
    top_issues = sorted(issues, key=lambda issue: -issue.issue_score)[:TOP_K]
    return [error.error_type for error in errors if any(matches_error(issue, error) for issue in top_issues)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detections", type=Path, help="the detections on the public dataset's val split")
    parser.add_argument("--source", default="", metavar="VOC_DIR")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0, help="the ranking was tuned on the seeds from 1000 up")
    args = parser.parse_args(argv)
    set_up_output()
    dataset = load_eval_dataset([], {"source": args.source})
    predictions = load_predictions(args.detections, dataset, "val")
    seeds = range(args.first_seed, args.first_seed + args.trials)
    trials = [run_trial(predictions, len(dataset.classes), seed) for seed in seeds]

    detected_counts = np.array([len(detected_types) for detected_types in trials])
    print(
        f"Of {NUM_ERRORS} errors in {NUM_SCANS} scans, the top {TOP_K} issues contain {detected_counts.mean():.1f} on "
        f"average ({detected_counts.min()} to {detected_counts.max()}), and at least {TARGET_DETECTED_COUNT} in "
        f"{(detected_counts >= TARGET_DETECTED_COUNT).sum()} of {len(trials)} trials."
    )
    counts_by_type = Counter(error_type for detected_types in trials for error_type in detected_types)
    injected_per_type = NUM_ERRORS * len(trials) / len(ERROR_TYPES)
    print(", ".join(f"{name} {counts_by_type[name] / injected_per_type:.0%}" for name in ERROR_TYPES))


if __name__ == "__main__":
    run_command(main)
