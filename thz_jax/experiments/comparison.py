"""Compares detectors on the same scans, each at its own threshold, and tests the differences for significance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from thz_jax.evaluation.predictions import Predictions
from thz_jax.metrics import binomial
from thz_jax.metrics.aggregate import Metrics
from thz_jax.metrics.bootstrap import Estimate, average_estimates
from thz_jax.metrics.operating_point import OperatingPoint


@dataclass(frozen=True)
class ComparedRun:
    """One model or detections file in a comparison."""

    predictions: Predictions
    metrics: Metrics
    operating_point: OperatingPoint

    def compute_correct_masks(self) -> dict[str, np.ndarray]:
        """Returns a mask [scans] of the correct decisions for each of the rates "pd", "pfa" and "caught".

        For "caught", a screening is stored at the index of its first view.
        """
        scan_outcomes = self.metrics.empty_scan_outcomes
        threshold = self.operating_point.threshold
        return {
            "pd": scan_outcomes.max_hit_score >= threshold,
            "pfa": scan_outcomes.is_clean & (scan_outcomes.max_false_score < threshold),
            "caught": self.metrics.person_outcomes.max_hit_score >= threshold,
        }


class DiscordantPairs(NamedTuple):
    """The scans on which exactly one of two detectors is correct."""

    lost: np.ndarray
    """The indices of the scans on which only the baseline is correct."""
    gained: np.ndarray
    """The indices of the scans on which only the challenger is correct."""

    @property
    def is_significantly_worse(self) -> bool:
        return binomial.is_significantly_greater(len(self.lost), len(self.gained))

    @property
    def is_significantly_better(self) -> bool:
        return binomial.is_significantly_greater(len(self.gained), len(self.lost))


class Comparison:
    """A paired comparison of challengers with a baseline.

    Args:
      entries: the runs of each entry by its name, all on the same scans. An entry's runs are averaged. The first entry
        is the baseline.
      classes: the class names in label order.
    """

    def __init__(self, entries: Mapping[str, Sequence[Predictions]], classes: Sequence[str]) -> None:
        # Each run excludes the screenings that it was trained on, so only those common to all can be paired.
        screening_sets = [
            {tuple(view_indices) for view_indices in predictions.screenings}
            for runs in entries.values()
            for predictions in runs
        ]
        common_screenings = sorted(set.intersection(*screening_sets))

        def evaluate_run(predictions: Predictions) -> ComparedRun:
            stored_point = predictions.calibration.select_operating_point(predictions.max_pfa)
            return ComparedRun(
                predictions=predictions,
                metrics=replace(predictions, screenings=common_screenings).compute_metrics(classes),
                operating_point=predictions.operating_point or stored_point,
            )

        self.entries = {name: [evaluate_run(predictions) for predictions in runs] for name, runs in entries.items()}
        self.baseline, *self.challengers = entries
        self.baseline_run = self.entries[self.baseline][0]

    @property
    def can_detect_regression(self) -> bool:
        """Whether there are enough threats or carriers for missing all of them to be significant."""
        metrics = self.baseline_run.metrics
        positive_count = max(metrics.outcomes.trial_counts["pd"], metrics.person_outcomes.trial_counts["pd"])
        return binomial.is_significantly_greater(positive_count, 0)

    def compute_deployed_rates(self, name: str) -> dict[str, Estimate]:
        """Returns `Metrics.estimate_rates` of the entry `name`, averaged over its runs, each at its own threshold."""
        per_run_rates = [run.metrics.estimate_rates(run.operating_point.threshold) for run in self.entries[name]]
        return {key: average_estimates([rates[key] for rates in per_run_rates]) for key in per_run_rates[0]}

    def find_discordant_pairs(self, name: str) -> dict[str, DiscordantPairs]:
        """Compares the entry `name` with the baseline, for each key of `ComparedRun.compute_correct_masks`.

        With several runs, a scan is lost if the fraction of correct runs is lower than the baseline's.
        """
        baseline_fractions = self._compute_correct_fractions(self.baseline)
        discordant_pairs = {}
        for key, fractions in self._compute_correct_fractions(name).items():
            difference = fractions - baseline_fractions[key]
            discordant_pairs[key] = DiscordantPairs(
                lost=np.flatnonzero(difference < 0), gained=np.flatnonzero(difference > 0)
            )
        return discordant_pairs

    def has_failed_validation(self, name: str) -> bool:
        """Returns True if a run of the entry `name` has negligible recall on val, and therefore clears no scan."""
        return any(run.predictions.has_failed_validation for run in self.entries[name])

    def count_unsuitable_scans(self, name: str) -> int:
        """Returns the largest number of scans that fail input validation in any run of the entry `name`."""
        return max(run.predictions.unsuitable_scan_count or 0 for run in self.entries[name])

    def has_more_unsuitable_scans(self, name: str) -> bool:
        """Returns True if the entry `name` rejects significantly more scans than the baseline.

        Scans that both reject are counted for both, which makes the test conservative.
        """
        return binomial.is_significantly_greater(
            self.count_unsuitable_scans(name), self.count_unsuitable_scans(self.baseline)
        )

    def find_regressions(self) -> list[str]:
        """Returns the names of the challengers that must not replace the baseline."""
        return [
            name
            for name in self.challengers
            if self.has_failed_validation(name)
            or self.has_more_unsuitable_scans(name)
            or any(pairs.is_significantly_worse for pairs in self.find_discordant_pairs(name).values())
        ]

    def _compute_correct_fractions(self, name: str) -> dict[str, np.ndarray]:
        per_run_masks = [run.compute_correct_masks() for run in self.entries[name]]
        return {key: np.mean([masks[key] for masks in per_run_masks], axis=0) for key in per_run_masks[0]}
