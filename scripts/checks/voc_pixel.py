"""Measures how AP changes under Pascal VOC's convention of inclusive pixel coordinates.

VOC's evaluator counts a box from x1 to x2 as x2 - x1 + 1 pixels wide. We count x2 - x1, as COCO does. Extending the
right and bottom edges of every annotation and detection by one pixel makes our IoU equal to VOC's.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.cli.arguments import run_command
from thz_jax.cli.flags import add_data_flags, get_data_overrides
from thz_jax.cli.runtime import set_up_output
from thz_jax.evaluation.eval_dataset import load_eval_dataset
from thz_jax.evaluation.predictions import load_predictions
from thz_jax.metrics import voc
from thz_jax.metrics.detections import Detections
from thz_jax.report.page import Table


def extend_boxes[T: (ScanRecord, Detections)](items: Sequence[T], margin_px: int) -> list[T]:
    """Returns copies of `items` whose boxes extend `margin_px` further to the right and to the bottom."""
    offset_xyxy = np.array([0, 0, margin_px, margin_px])
    return [dataclasses.replace(item, boxes_xyxy=item.boxes_xyxy + offset_xyxy) for item in items]


def compare_conventions(
    records: Sequence[ScanRecord], detections: Sequence[Detections], class_count: int | None
) -> list[str]:
    """Returns our mAP, VOC's and their difference, in percent. A `class_count` of None ignores the classes."""
    exclusive_ap, inclusive_ap = (
        voc.compute_mean_ap(extend_boxes(records, margin_px), extend_boxes(detections, margin_px), class_count)
        for margin_px in (0, 1)
    )
    return [f"{100 * exclusive_ap:.2f}", f"{100 * inclusive_ap:.2f}", f"{100 * (inclusive_ap - exclusive_ap):+.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detections", type=Path, help="a detections file, such as a run's eval/test/detections.json")
    add_data_flags(parser)
    parser.set_defaults(split="test")
    args = parser.parse_args()
    set_up_output()
    dataset = load_eval_dataset([], get_data_overrides(args))
    predictions = load_predictions(args.detections, dataset, args.split)
    # NMS belongs to the detector and not to the evaluator, so it runs before the boxes are extended.
    merged_detections = [detections.class_agnostic_nms() for detections in predictions.detections]
    rows = [
        ["mAP", *compare_conventions(predictions.records, predictions.detections, len(dataset.classes))],
        ["single-class AP", *compare_conventions(predictions.records, merged_detections, class_count=None)],
    ]
    print(Table("", (f"on {args.split}", "ours", "with VOC's extra pixel", "difference"), rows).to_text())


if __name__ == "__main__":
    run_command(main)
