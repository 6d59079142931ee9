"""The part of a run's report that compares a fine-tuned model with its starting model."""

import math
from dataclasses import dataclass
from typing import Any

from thz_jax.evaluation.evaluator import EvaluationResult, replace_nan_with_none, serialize_estimates
from thz_jax.metrics.aggregate import Metrics
from thz_jax.metrics.bootstrap import Estimate
from thz_jax.report.glossary import METRIC_COLUMN, METRIC_TITLES, OPERATING_POINT_TITLES
from thz_jax.report.page import Difference, Section, Table, format_cell

_AP_METRICS = ("single_class_ap", "map")


@dataclass(frozen=True)
class StartComparison:
    """A run's evaluation, and the starting model's metrics on the same scans."""

    result: EvaluationResult
    start_name: str
    start_metrics: Metrics
    """With the starting model's classes mapped to the run's."""
    start_threshold: float
    interpolation: float
    """The weight of the tuned network in the run's model. It is 0 if the starting model was kept."""
    selection_note: str
    """Which model and threshold the run selected and why, in sentences."""

    @property
    def is_significantly_worse(self) -> bool:
        """Whether the 95% interval of the paired difference in single-class AP lies below 0."""
        return self._compute_difference("single_class_ap").interval[1] < 0

    def build_table(self) -> Table:
        """Returns both models' APs with their paired difference, and their rates at their own thresholds."""
        start_estimates = self._get_start_estimates()
        rows: list[list[object]] = []
        for name in _AP_METRICS:
            estimates = [start_estimates[name], self.result.metrics.estimates[name], self._compute_difference(name)]
            rows.append([METRIC_TITLES[name], *estimates])
        for name, title in OPERATING_POINT_TITLES.items():
            if not math.isnan(start_estimates[name].value):
                rows.append([title, start_estimates[name], self.result.operating_point_rates[name], ""])
        return Table("starting_model", [METRIC_COLUMN, "starting model", "this model", "difference"], rows)

    def build_section(self) -> Section:
        paragraph = (
            "Both models ran on the same scans. The rates are at each model's own threshold: "
            f"{self.start_threshold:.3f} for the starting model, and {self.result.operating_point.threshold:.3f} for "
            "this one. For mAP, the starting model's classes are mapped to this run's."
        )
        return Section("Comparison with the starting model", [paragraph], [self.build_table()])

    def describe_outcome(self) -> str:
        """Returns `selection_note`, and a sentence that compares the single-class AP of the two models."""
        start_ap = self.start_metrics.estimates["single_class_ap"].value
        if math.isnan(start_ap):
            return self.selection_note
        tuned_ap = self.result.metrics.estimates["single_class_ap"].value
        warning = " This model is significantly worse at finding objects." if self.is_significantly_worse else ""
        return (
            f"{self.selection_note} On these scans single-class AP is {format_cell(tuned_ap)}, against "
            f"{format_cell(start_ap)} for the starting model: a difference of "
            f"{format_cell(self._compute_difference('single_class_ap'))}.{warning}"
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the entry "starting_model" of `metrics.json`."""
        fields = {"name": self.start_name, "threshold": self.start_threshold, "interpolation": self.interpolation}
        return dict(replace_nan_with_none(fields | serialize_estimates(self._get_start_estimates())))

    def _get_start_estimates(self) -> dict[str, Estimate]:
        estimates = self.start_metrics.estimates | self.start_metrics.estimate_rates(self.start_threshold)
        return {name: estimates[name] for name in (*_AP_METRICS, *OPERATING_POINT_TITLES)}

    def _compute_difference(self, name: str) -> Difference:
        difference = self.result.metrics.estimates[name] - self.start_metrics.estimates[name]
        return Difference(difference.value, difference.resampled)
