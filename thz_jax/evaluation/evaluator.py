"""Computes every metric of one detector's predictions, and serializes them for `metrics.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tfds_thz.splits.assignment import describe_split
from thz_jax.evaluation.predictions import Predictions
from thz_jax.metrics.aggregate import Metrics
from thz_jax.metrics.bootstrap import Estimate
from thz_jax.metrics.coco import compute_coco_ap
from thz_jax.metrics.error_analysis import ErrorAnalysis, analyze_errors
from thz_jax.metrics.image_level import Rates, get_pfa_scan_kind
from thz_jax.metrics.operating_point import OperatingPoint
from thz_jax.metrics.person_level import (
    CaughtCounts,
    MultiViewRates,
    compute_multi_view_rates,
    count_caught_by_item_and_region,
)
from thz_jax.metrics.threshold_grid import DEFAULT_MAX_FAR, GridPoint, ThresholdGrid

FORMAT_VERSION = 3
NO_NMS_GRID_NOTE = "A detections file has boxes after NMS, so the NMS threshold cannot be varied; score and IoU can."


@dataclass(frozen=True)
class EvaluationResult:
    """Everything that the report and `metrics.json` show for one detector on one split."""

    predictions: Predictions
    classes: tuple[str, ...]
    split_kind: str
    """As `Dataset.split_kind`."""
    metrics: Metrics
    coco_ap: dict[str, float]
    operating_point: OperatingPoint
    operating_point_rates: dict[str, Estimate]
    """From `Metrics.estimate_rates`."""
    error_analysis: ErrorAnalysis
    multi_view_rates: MultiViewRates
    caught_counts: dict[str, dict[str, CaughtCounts]]
    """From `count_caught_by_item_and_region`."""
    threshold_grid: ThresholdGrid
    max_far: float
    paper_rule_point: GridPoint | None
    """The thresholds that `ThresholdGrid.select_by_paper_rule` selects, with their rates on this split."""
    paper_rule_split: str
    """The split on which those thresholds were selected."""

    @property
    def object_count(self) -> int:
        """The number of ground-truth objects that are not difficult."""
        return self.metrics.object_count

    @property
    def sample_size_note(self) -> str:
        """A note if the threshold was chosen on too few scans for its Pfa limit, and otherwise ""."""
        return self.predictions.calibration.format_sample_size_note(self.operating_point.max_pfa)

    def to_json(self) -> dict[str, Any]:
        """Returns the content of `metrics.json`. Undefined metrics are None."""
        predictions = self.predictions
        metrics = self.metrics
        estimates = metrics.estimates

        def serialize_metrics(*names: str) -> dict[str, Any]:
            return serialize_estimates({name: estimates[name] for name in names if name in estimates})

        scan_rates = dict(self.operating_point_rates)
        person_rates = {name: scan_rates.pop(name) for name in ("caught", "stopped")}
        document = {
            "format_version": FORMAT_VERSION,
            "split": {
                "name": predictions.split,
                "kind": self.split_kind,
                "note": describe_split(self.split_kind, predictions.split),
                "scans": len(predictions.records),
                "objects": self.object_count,
                "scans_seen_in_training": predictions.seen_scan_count,
                "unsuitable_scans": predictions.unsuitable_scan_count,
            },
            "precision": predictions.precision,
            "notes": list(predictions.notes),
            "carriers": {
                "carriers": metrics.person_outcomes.trial_counts["pd"],
                "empty_people": metrics.person_outcomes.trial_counts["pfa"],
                "people_seen_in_training": predictions.seen_subject_count,
                **serialize_metrics("caught_at_2pct"),
                **serialize_estimates(person_rates),
                **serialize_caught_counts(self.caught_counts),
            },
            "empty_scans": {
                "scans": metrics.empty_scan_outcomes.trial_counts["pfa"],
                "counted": get_pfa_scan_kind(predictions.records),
                **serialize_metrics("pd_at_2pct_empty"),
            },
            "voc": {
                **serialize_metrics("map", "map_without_md", "single_class_ap"),
                "ap": {name: ap.value for name, ap in metrics.class_ap.items() if not math.isnan(ap.value)},
            },
            "coco": self.coco_ap,
            "image_level": serialize_metrics(*Rates._fields, "pd_at_2pct_pfa"),
            "operating_point": {
                **self.operating_point.model_dump(exclude={"calibration_rates"}),  # the rates here are of this split
                "chosen_on": predictions.calibration.counted,
                "clean_val_scans": predictions.calibration.clean_scans,
                "note": self.sample_size_note or None,
                **serialize_estimates(scan_rates),
            },
            "person_level": {
                "pairs": self.multi_view_rates.screening_count,
                **serialize_estimates(self.multi_view_rates.estimates),
            },
            "recall": {
                attribute: {group: recall._asdict() for group, recall in recall_by_group.items()}
                for attribute, recall_by_group in self.error_analysis.recall.items()
            },
            "errors": self.error_analysis.error_counts,
            "sweeps": {
                "note": NO_NMS_GRID_NOTE if predictions.candidates is None else None,
                "max_far": self.max_far,
                "papers_rule": self.paper_rule_point._asdict() if self.paper_rule_point else None,
                "papers_rule_chosen_on": self.paper_rule_split,
            },
        }
        return replace_nan_with_none(document)


def evaluate_predictions(
    predictions: Predictions,
    classes: tuple[str, ...],
    split_kind: str,
    max_pfa: float | None = None,
    max_far: float = DEFAULT_MAX_FAR,
    operating_point: OperatingPoint | None = None,
) -> EvaluationResult:
    """Computes all metrics of `predictions`.

    Args:
      predictions: a detector's boxes on one split.
      classes: the class names in label order.
      split_kind: the dataset's, which the report states.
      max_pfa: the limit for which the threshold is selected from `predictions.calibration`. By default it is
        `predictions.max_pfa`.
      max_far: the FAR limit of the paper's rule for selecting thresholds.
      operating_point: if given, it is used and `max_pfa` is ignored.
    """
    records = predictions.records
    calibration = predictions.calibration
    metrics = predictions.compute_metrics(classes)
    if operating_point is None:
        operating_point = calibration.select_operating_point(predictions.max_pfa if max_pfa is None else max_pfa)
    threshold = operating_point.threshold

    # The paper's rule selects on val's grid if the calibration has one. Its rates are always reported on this split.
    threshold_grid = predictions.compute_threshold_grid()
    paper_rule_point = None
    if selected := (calibration.sweep or threshold_grid).select_by_paper_rule(max_far):
        matching_points = threshold_grid.filter_points(nms=selected.nms, iou=selected.iou, score=selected.score)
        paper_rule_point = matching_points[0] if matching_points else None

    return EvaluationResult(
        predictions=predictions,
        classes=classes,
        split_kind=split_kind,
        metrics=metrics,
        coco_ap=compute_coco_ap(records, predictions.detections, classes),
        operating_point=operating_point,
        operating_point_rates=metrics.estimate_rates(threshold),
        error_analysis=analyze_errors(records, metrics.merged_detections, classes, threshold),
        multi_view_rates=compute_multi_view_rates(metrics.empty_scan_outcomes, predictions.screenings, threshold),
        caught_counts=count_caught_by_item_and_region(records, metrics.person_outcomes, threshold),
        threshold_grid=threshold_grid,
        max_far=max_far,
        paper_rule_point=paper_rule_point,
        paper_rule_split="val" if calibration.sweep else predictions.split,
    )


def serialize_estimates(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    """Returns each estimate's value under its name, and its interval as [low, high] under "<name>_ci95"."""
    fields: dict[str, Any] = {}
    for name, estimate in estimates.items():
        fields[name] = estimate.value
        fields[f"{name}_ci95"] = list(estimate.interval)
    return fields


def serialize_caught_counts(caught_counts: Mapping[str, Mapping[str, CaughtCounts]]) -> dict[str, Any]:
    """Converts the result of `count_caught_by_item_and_region` to the JSON fields "by_item" and "by_place"."""
    return {
        f"by_{attribute}": {group: counts._asdict() for group, counts in counts_by_group.items()}
        for attribute, counts_by_group in caught_counts.items()
    }


def replace_nan_with_none(value: Any) -> Any:
    """Replaces each NaN in nested dicts and lists with None, because JSON has no NaN."""
    if isinstance(value, dict):
        return {key: replace_nan_with_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_nan_with_none(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
