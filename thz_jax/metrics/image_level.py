"""Image-level detection and false alarm rates. They ignore the class of a box.

A *threat* scan has an object that is not difficult, and a *clean* scan has no annotation. An *empty* scan is a clean
scan of a person who is not known to carry anything. A *hit* is a box that matches an object.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.metrics.bootstrap import Estimate
from thz_jax.metrics.detections import Detections, pairwise_iou
from thz_jax.metrics.voc import MATCH_IOU

DEFAULT_THRESHOLD = 0.5
"""The score threshold that the papers use."""
HEADLINE_PFA = 0.02


class Rates(NamedTuple):
    """The rates at one threshold. Each is NaN if its denominator is 0. The field names are keys of metrics.json."""

    detection_rate: np.ndarray
    """The papers' DR: threat scans with a hit plus clean scans without a box, over all scans."""
    false_alarm_rate: np.ndarray
    """The papers' FAR: scans with a false positive, over all scans."""
    pd: np.ndarray
    """Threat scans with a hit, over the threat scans."""
    pfa: np.ndarray
    """Clean scans with a box, over the clean scans."""


@dataclass(frozen=True)
class Outcomes:
    """The ground truth and the top scores of N scans or people, which determine the rates at any threshold."""

    is_threat: np.ndarray
    """bool [N]."""
    is_clean: np.ndarray
    """bool [N]. A scan whose objects are all difficult is neither a threat nor clean."""
    max_hit_score: np.ndarray
    """float [N], -inf where there is no hit."""
    max_false_score: np.ndarray
    """float [N], -inf where there is no false positive."""

    @property
    def trial_counts(self) -> dict[str, int]:
        """The denominator of each field of `Rates`."""
        threat_count = int(self.is_threat.sum())
        clean_count = int(self.is_clean.sum())
        return {
            "detection_rate": threat_count + clean_count,
            "false_alarm_rate": threat_count + clean_count,
            "pd": threat_count,
            "pfa": clean_count,
        }

    def compute_rates(self, threshold: float = DEFAULT_THRESHOLD, weights: np.ndarray | None = None) -> Rates:
        """Returns the rates at `threshold`: scalars, or arrays [R] if bootstrap `weights` [R, N] are given."""
        scan_weights = np.ones(len(self.is_threat)) if weights is None else weights
        has_hit = self.max_hit_score >= threshold
        has_false_positive = self.max_false_score >= threshold
        is_evaluated = self.is_threat | self.is_clean

        def compute_fraction(condition: np.ndarray, population: np.ndarray) -> np.ndarray:
            total = scan_weights @ population
            return scan_weights @ (condition & population) / np.where(total > 0, total, np.nan)

        return Rates(
            detection_rate=compute_fraction(has_hit | (self.is_clean & ~has_false_positive), is_evaluated),
            false_alarm_rate=compute_fraction(has_false_positive, is_evaluated),
            pd=compute_fraction(has_hit, self.is_threat),
            pfa=compute_fraction(has_false_positive, self.is_clean),
        )

    def estimate_rates(self, threshold: float) -> dict[str, Estimate]:
        """Returns each field of `Rates` at `threshold`, with its binomial interval."""
        return {
            name: Estimate(float(value), resampled=np.empty(0)).with_binomial_interval(self.trial_counts[name])
            for name, value in self.compute_rates(threshold)._asdict().items()
        }

    def get_threshold_at_pfa(self, max_pfa: float, weights: np.ndarray) -> np.ndarray:
        """Returns the score [R] that a threshold must strictly exceed for Pfa ≤ `max_pfa`, for `weights` [R, N]."""
        clean_order = np.flatnonzero(self.is_clean)[np.argsort(-self.max_false_score[self.is_clean], kind="stable")]
        false_alarm_counts = weights[:, clean_order].cumsum(axis=1)
        exceeds_limit = false_alarm_counts > max_pfa * false_alarm_counts[:, -1:] + 1e-9
        first_excess_score = self.max_false_score[clean_order][exceeds_limit.argmax(axis=1)]
        return np.where(exceeds_limit.any(axis=1), first_excess_score, -np.inf)

    def compute_pd_at_pfa(self, max_pfa: float, weights: np.ndarray) -> np.ndarray:
        """Returns the highest Pd [R] of any threshold with Pfa ≤ `max_pfa`, for each row of `weights` [R, N]."""
        if not self.is_clean.any():
            return np.full(len(weights), np.nan)
        threat_counts = weights @ self.is_threat
        is_detected = self.max_hit_score > self.get_threshold_at_pfa(max_pfa, weights)[:, None]
        is_defined = (threat_counts > 0) & (weights @ self.is_clean > 0)
        return (weights * is_detected).sum(axis=1) / np.where(is_defined, threat_counts, np.nan)

    def restrict_to_empty_scans(self, records: Sequence[ScanRecord]) -> "Outcomes":
        """Returns outcomes whose Pfa counts only the kind of scan that `get_pfa_scan_kind` selects.

        An alarm on a carrier's clean scan may be on an unannotated item, so it is not counted as false.
        """
        if get_pfa_scan_kind(records) == "clean":
            return self
        return replace(self, is_clean=np.array([record.is_empty for record in records], bool))

    def subtract_thresholds(self, thresholds: np.ndarray) -> "Outcomes":
        """Subtracts per-scan `thresholds` [N] from the scores, so that 0 is the threshold of every scan."""
        return replace(
            self, max_hit_score=self.max_hit_score - thresholds, max_false_score=self.max_false_score - thresholds
        )

    def compute_roc_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns Pfa and Pd at each distinct score, in order of descending threshold."""
        hit_scores = np.sort(self.max_hit_score[self.is_threat])
        false_scores = np.sort(self.max_false_score[self.is_clean])
        scores = np.concatenate([hit_scores, false_scores])
        thresholds = np.append(np.unique(scores[np.isfinite(scores)]), np.inf)[::-1]

        def compute_alarm_fractions(sorted_scores: np.ndarray) -> np.ndarray:
            return (len(sorted_scores) - np.searchsorted(sorted_scores, thresholds)) / max(len(sorted_scores), 1)

        return compute_alarm_fractions(false_scores), compute_alarm_fractions(hit_scores)

    def merge_groups(self, groups: Sequence[Sequence[int]]) -> "Outcomes":
        """Returns one outcome for each group of scan indices. A box in any scan of a group counts for the group."""
        return Outcomes(
            is_threat=np.array([self.is_threat[list(indices)].any() for indices in groups], bool),
            is_clean=np.array([self.is_clean[list(indices)].all() for indices in groups], bool),
            max_hit_score=np.array([self.max_hit_score[list(indices)].max() for indices in groups], float),
            max_false_score=np.array([self.max_false_score[list(indices)].max() for indices in groups], float),
        )


def get_pfa_scan_kind(records: Sequence[ScanRecord]) -> Literal["empty", "clean"]:
    """Returns which scans are the denominator of Pfa.

    These are the empty scans. If every person carried something, the clean scans are used, which overestimates Pfa.
    """
    has_clean_scan = any(not len(record.labels) for record in records)
    has_empty_scan = any(record.is_empty for record in records)
    return "clean" if has_clean_scan and not has_empty_scan else "empty"


def compute_outcomes(
    records: Sequence[ScanRecord], detections: Sequence[Detections], iou_threshold: float = MATCH_IOU
) -> Outcomes:
    """Finds the top hit and the top false positive of each scan.

    Args:
      records: the scans with their ground truth.
      detections: one entry for each record, after class-agnostic NMS.
      iou_threshold: the minimum IoU of a hit.
    """
    max_hit_score = np.full(len(records), -np.inf)
    max_false_score = np.full(len(records), -np.inf)
    for index, (record, scan_detections) in enumerate(zip(records, detections, strict=True)):
        scores = scan_detections.scores
        if not len(record.labels):
            max_false_score[index] = scores.max(initial=-np.inf)
            continue
        is_match = pairwise_iou(scan_detections.boxes_xyxy, record.boxes_xyxy) >= iou_threshold
        max_hit_score[index] = scores[is_match[:, ~record.difficult].any(axis=1)].max(initial=-np.inf)
        max_false_score[index] = scores[~is_match.any(axis=1)].max(initial=-np.inf)
    return Outcomes(
        is_threat=np.array([not record.difficult.all() for record in records], bool),
        is_clean=np.array([not len(record.labels) for record in records], bool),
        max_hit_score=max_hit_score,
        max_false_score=max_false_score,
    )
