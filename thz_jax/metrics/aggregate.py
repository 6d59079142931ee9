"""The AP, image-level and person-level metrics of one detector on one split, with their confidence intervals."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.metrics import bootstrap, image_level, person_level, voc
from thz_jax.metrics.bootstrap import Estimate
from thz_jax.metrics.detections import Detections

HEADLINE_METRICS = ("map", "single_class_ap", "pd_at_2pct_empty", "caught_at_2pct")
"""The keys of `Metrics.estimates` by which detectors are ranked."""
_CLASS_AP_PREFIX = "ap/"
_PSEUDO_MISSES_PER_CLASS = 0.75
"""Chosen by simulation for a coverage near 95% or above, which scripts/checks/map_coverage.py measures."""


@dataclass(frozen=True)
class Metrics:
    """The matched detections of one split. The metrics are bootstrapped on first access, and then cached."""

    rankings: dict[str, voc.RankedDetections]
    """By class name."""
    single_class_ranking: voc.RankedDetections
    merged_detections: list[Detections]
    """Each scan's detections after class-agnostic NMS."""
    outcomes: image_level.Outcomes
    """With every clean scan as a negative, as in the papers."""
    empty_scan_outcomes: image_level.Outcomes
    """With only the empty scans as negatives."""
    person_outcomes: image_level.Outcomes

    @property
    def estimates(self) -> dict[str, Estimate]:
        """`HEADLINE_METRICS`; pd_at_2pct_pfa and the `Rates` on all clean scans; map_without_md if MD is a class."""
        return {name: value for name, value in self._all_estimates.items() if not name.startswith(_CLASS_AP_PREFIX)}

    @property
    def class_ap(self) -> dict[str, Estimate]:
        """The AP by class name."""
        return {name: self._all_estimates[_CLASS_AP_PREFIX + name] for name in self.rankings}

    @property
    def object_count(self) -> int:
        """The number of ground-truth objects that are not difficult."""
        return int(self.single_class_ranking.object_counts.sum())

    def compute_statistics(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Computes every metric on each bootstrap resample.

        Args:
          weights: int [R, scans], the multiplicity of each scan in each resample.

        Returns:
          An array [R] for each key of `estimates`, and for each class's AP under "ap/<class>".
        """
        classes = list(self.rankings)
        class_aps = voc.compute_class_aps(list(self.rankings.values()), weights)
        statistics = {
            "single_class_ap": self.single_class_ranking.compute_average_precisions(weights),
            "caught_at_2pct": person_level.compute_caught_at_2pct(self.person_outcomes, weights),
            "pd_at_2pct_empty": self.empty_scan_outcomes.compute_pd_at_pfa(image_level.HEADLINE_PFA, weights),
            "pd_at_2pct_pfa": self.outcomes.compute_pd_at_pfa(image_level.HEADLINE_PFA, weights),
            **self.outcomes.compute_rates(weights=weights)._asdict(),
        }
        for name, labels in self._labels_by_map_name.items():
            statistics[name] = voc.average_over_classes(class_aps[:, labels], self._sample_aps[labels])
        for label, name in enumerate(classes):
            statistics[_CLASS_AP_PREFIX + name] = class_aps[:, label]
        return statistics

    def widen_interval(self, name: str, estimate: Estimate) -> Estimate:
        """Widens the bootstrap interval of the statistic `name` to a binomial interval, where one applies.

        The bootstrap interval of a metric that equals 0 or 1 has zero width. Rates are always widened, and an AP only
        if it is 0 or 1. An mAP first gets `extend_map_interval`.
        """
        if name in self._labels_by_map_name:
            rankings = list(self.rankings.values())
            estimate = extend_map_interval(estimate, [rankings[label] for label in self._labels_by_map_name[name]])
        threat_count = self.outcomes.trial_counts["pd"]
        trial_counts = self.outcomes.trial_counts | {
            "pd_at_2pct_empty": threat_count,
            "pd_at_2pct_pfa": threat_count,
            "caught_at_2pct": self.person_outcomes.trial_counts["pd"],
        }
        if name in trial_counts:
            return estimate.widen_to_binomial_interval(trial_counts[name])
        if estimate.value not in (0, 1):
            return estimate
        if name.startswith(_CLASS_AP_PREFIX):
            ranking = self.rankings[name.removeprefix(_CLASS_AP_PREFIX)]
            return estimate.widen_to_binomial_interval(int(ranking.object_counts.sum()))
        return estimate.widen_to_binomial_interval(self.object_count)

    def estimate_rates(self, threshold: float) -> dict[str, Estimate]:
        """Returns the rates at `threshold`, with binomial intervals.

        The keys are detection_rate and false_alarm_rate (as in the papers), pd, pfa (on empty scans), pfa_clean (on
        all clean scans), and caught and stopped (on complete screenings).
        """
        scan_rates = self.outcomes.estimate_rates(threshold)
        person_rates = self.person_outcomes.estimate_rates(threshold)
        return scan_rates | {
            "pfa": self.empty_scan_outcomes.estimate_rates(threshold)["pfa"],
            "pfa_clean": scan_rates["pfa"],
            "caught": person_rates["pd"],
            "stopped": person_rates["pfa"],
        }

    @property
    def _labels_by_map_name(self) -> dict[str, list[int]]:
        """The classes that each variant of mAP averages over."""
        labels_by_name = {"map": list(range(len(self.rankings)))}
        if "MD" in self.rankings:  # the papers' test split has a single MD object, which alone moves mAP by 9 points
            labels_by_name["map_without_md"] = [label for label, name in enumerate(self.rankings) if name != "MD"]
        return labels_by_name

    @functools.cached_property
    def _sample_aps(self) -> np.ndarray:
        return voc.compute_sample_aps(list(self.rankings.values()))

    @functools.cached_property
    def _all_estimates(self) -> dict[str, Estimate]:
        trial_counts = self.outcomes.trial_counts
        estimates = {}
        for name, estimate in bootstrap.compute_estimates(self.compute_statistics, len(self.merged_detections)).items():
            if name in trial_counts:
                estimates[name] = estimate.with_binomial_interval(trial_counts[name])
            else:
                estimates[name] = self.widen_interval(name, estimate)
        return estimates


def extend_map_interval(estimate: Estimate, rankings: Sequence[voc.RankedDetections]) -> Estimate:
    """Lowers the lower bound of the bootstrap interval of the mAP of `rankings`, for classes with few objects.

    Such a class's AP is biased upwards, because each hit counts towards its own precision and the envelope takes a
    maximum. The resamples share that bias, so without this step the interval lies above the true mAP in up to a third
    of the samples. The bound moves by the drop in mAP if each class had `_PSEUDO_MISSES_PER_CLASS` more missed objects.
    """
    if math.isnan(estimate.value):
        return estimate
    object_counts = np.array([ranking.object_counts.sum() for ranking in rankings])
    ap_drops = voc.compute_sample_aps(rankings) * _PSEUDO_MISSES_PER_CLASS / (object_counts + _PSEUDO_MISSES_PER_CLASS)
    low, high = estimate.interval
    return replace(estimate, bounds=(max(0.0, low - float(np.nanmean(ap_drops))), high))


def compute_metrics(
    records: Sequence[ScanRecord],
    detections: Sequence[Detections],
    classes: Sequence[str],
    screenings: person_level.Screenings = (),
) -> Metrics:
    """Matches a detector's boxes to the ground truth.

    Args:
      records: the scans with their ground truth.
      detections: one entry for each record, after per-class NMS.
      classes: the class names in label order.
      screenings: from `person_level.find_complete_screenings`. Without them the person-level metrics are NaN.
    """
    class_rankings = voc.rank_detections(records, detections, len(classes))
    merged_detections = [scan_detections.class_agnostic_nms() for scan_detections in detections]
    (single_class_ranking,) = voc.rank_detections(records, merged_detections, num_classes=None)
    outcomes = image_level.compute_outcomes(records, merged_detections)
    return Metrics(
        rankings=dict(zip(classes, class_rankings, strict=True)),
        single_class_ranking=single_class_ranking,
        merged_detections=merged_detections,
        outcomes=outcomes,
        empty_scan_outcomes=outcomes.restrict_to_empty_scans(records),
        person_outcomes=person_level.compute_person_outcomes(records, merged_detections, screenings),
    )
