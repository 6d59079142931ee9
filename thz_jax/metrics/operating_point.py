"""Selects the alarm threshold under a limit on Pfa, from the scores that a model stores.

A limit only selects the threshold. What is reported is the measured rate, with its confidence interval.
"""

import math
from typing import Literal, Self

import numpy as np

from thz_jax.metrics import binomial
from thz_jax.metrics.image_level import DEFAULT_THRESHOLD, Outcomes
from thz_jax.metrics.threshold_grid import ThresholdGrid
from thz_jax.structures.schema import Schema

DEFAULT_MAX_PFA = 0.02
_NEGLIGIBLE_RECALL = 0.1
_CHANCE_LEVEL_AP = 0.1
_PFA_WARNING_TOLERANCE = 1.25

NegativeScanKind = Literal["clean val", "empty val", "new empty"]
"""The scans on which Pfa was measured: val's clean scans, val's empty scans, or those given to `thz calibrate`."""
SubjectOverlap = Literal["all", "some", "none", "unknown"]
"""How many of the people in a set of scans have other scans in the model's training set."""

_SUBJECT_OVERLAP_TEMPLATES: dict[SubjectOverlap, str] = {
    "all": "The model was trained on the people in {scans}, so expect more errors on other people.",
    "some": "The model was trained on some of the people in {scans}, so expect more errors on other people.",
    "none": "The model was not trained on the people in {scans}.",
    "unknown": "It is not known whether the model was trained on the people in {scans}.",
}


def describe_subject_overlap(overlap: SubjectOverlap, scans: str = "these scans") -> str:
    """Returns a sentence that says whether the model was trained on the people in `scans`."""
    return _SUBJECT_OVERLAP_TEMPLATES[overlap].format(scans=scans)


class ErrorRate(Schema):
    """A measured error rate with its 95% confidence interval. The field names are keys in JSON outputs."""

    errors: int
    scans: int
    rate: float
    ci95_low: float
    ci95_high: float
    people_in_training: SubjectOverlap

    @classmethod
    def from_counts(cls, error_count: int, scan_count: int, overlap: SubjectOverlap) -> Self | None:
        """Returns the rate `error_count / scan_count`, or None if `scan_count` is 0."""
        if not scan_count:
            return None
        low, high = binomial.compute_interval(error_count, scan_count)
        return cls(
            errors=error_count,
            scans=scan_count,
            rate=error_count / scan_count,
            ci95_low=round(low, 6),
            ci95_high=round(high, 6),
            people_in_training=overlap,
        )

    def format_counts(self, scan_kind: str) -> str:
        """Returns a text such as "1 of 131 `scan_kind` (0.8%, 95% CI 0.0% to 4.2%)"."""
        interval = binomial.format_interval(self.ci95_low, self.ci95_high)
        return f"{self.errors} of {self.scans} {scan_kind} ({self.rate:.1%}, {interval})"


class CalibrationRates(Schema):
    """The error rates at one threshold on a model's calibration scans. The field names are keys in JSON outputs.

    Both rates are reported because a limit on Pfa does not bound the miss rate.
    """

    misses: ErrorRate | None
    false_alarms: ErrorRate | None
    negative_scans: NegativeScanKind
    note: str = ""
    """As `Calibration.note`."""

    def format_counts(self) -> str:
        """Returns a sentence with both rates and their intervals."""
        clauses = []
        if self.misses:
            clauses.append(f"missed {self.misses.format_counts('threats on val')}")
        if self.false_alarms:
            clauses.append(f"alarmed on {self.false_alarms.format_counts(f'{self.negative_scans} scans')}")
        return f"At that score it {', and '.join(clauses)}."

    def format_caveats(self) -> str:
        """Returns sentences that say whether the model was trained on the people in these scans, and the note."""
        rates = {"the threat scans": self.misses, f"the {self.negative_scans} scans": self.false_alarms}
        overlaps = {scans: rate.people_in_training for scans, rate in rates.items() if rate}
        if len(set(overlaps.values())) == 1:
            overlaps = {"these scans": next(iter(overlaps.values()))}
        sentences = [describe_subject_overlap(overlap, scans) for scans, overlap in overlaps.items()]
        return " ".join([*sentences, self.note]).rstrip()


class OperatingPoint(Schema):
    """The minimum score of an alarm, how it was chosen, and the error rates that were measured at it."""

    threshold: float = DEFAULT_THRESHOLD
    max_pfa: float | None = None
    """The limit by which the threshold was selected on the calibration scans; it does not bound Pfa on other scans.

    None if the threshold is the papers' default of 0.5, or was overridden.
    """
    overridden: bool = False
    """Whether the user specified the threshold."""
    calibration_rates: CalibrationRates | None = None
    """None if the model has no calibration scans, and in the logs of earlier releases."""

    def __str__(self) -> str:
        if self.overridden:
            return f"score ≥ {self.threshold:g}, a given threshold that overrides the model's own"
        if self.max_pfa is None:
            return f"score ≥ {self.threshold:.3f}, a default that was not chosen on any scans"
        rates = self.calibration_rates
        scans = f"{rates.negative_scans} scans" if rates else "calibration scans"
        return f"score ≥ {self.threshold:.3f}, a threshold chosen on {scans}"


class Calibration(Schema):
    """A model's scores on val, from which a threshold for any Pfa limit can be selected without the scans.

    The field names are keys in model files.
    """

    counted: NegativeScanKind = "clean val"
    """The negative scans that `clean_scans` and `alarm_scores` refer to."""
    clean_scans: int = 0
    """The number of negative scans."""
    threat_scans: int = 0
    """The number of threat scans."""
    alarm_scores: tuple[float, ...] = ()
    """The top score of each negative scan that has a box, in descending order."""
    hit_scores: tuple[float, ...] = ()
    """The top hit score of each threat scan that has a hit, in descending order."""
    sweep: ThresholdGrid | None = None
    """The threshold grid on val."""
    single_class_ap: float | None = None
    """None if val has no threat scan, or if it was not measured."""
    threat_subject_overlap: SubjectOverlap = "unknown"
    """Whether the model was trained on the people in the threat scans. Formats up to 5 do not store it."""
    negative_subject_overlap: SubjectOverlap = "unknown"
    """The same for the negative scans."""
    note: str = ""
    """Other measurements at the default threshold, which are stated with the rates. Recalibration discards it."""

    @classmethod
    def from_outcomes(
        cls,
        outcomes: Outcomes,
        threshold_grid: ThresholdGrid | None = None,
        single_class_ap: float | None = None,
        negative_scan_kind: NegativeScanKind = "clean val",
        subject_overlap: SubjectOverlap = "unknown",
    ) -> Self:
        """Builds a calibration from the image-level `outcomes` on val. The other arguments are stored."""
        return cls(
            counted=negative_scan_kind,
            clean_scans=int(outcomes.is_clean.sum()),
            threat_scans=int(outcomes.is_threat.sum()),
            alarm_scores=_sort_finite_scores(outcomes.max_false_score[outcomes.is_clean]),
            hit_scores=_sort_finite_scores(outcomes.max_hit_score[outcomes.is_threat]),
            sweep=threshold_grid,
            single_class_ap=single_class_ap if outcomes.is_threat.any() else None,
            threat_subject_overlap=subject_overlap,
            negative_subject_overlap=subject_overlap,
        )

    def with_empty_scans(self, max_scores: np.ndarray) -> Self:
        """Returns a copy whose negatives are new empty scans. The threat scans remain those of val.

        Args:
          max_scores: float [scans], the top score of each new scan, or -inf if it has no box.
        """
        return self.model_copy(
            update={
                "counted": "new empty",
                "clean_scans": len(max_scores),
                "alarm_scores": _sort_finite_scores(max_scores),
                "negative_subject_overlap": "unknown",
                "note": "",
            }
        )

    def select_operating_point(self, max_pfa: float) -> OperatingPoint:
        """Selects the threshold with the highest Pd subject to Pfa ≤ `max_pfa`, and among those the lowest Pfa.

        The threshold is the midpoint between the lowest accepted hit and the next lower false alarm. Without negative
        scans it is `DEFAULT_THRESHOLD`.
        """
        if not self.clean_scans:
            return OperatingPoint(calibration_rates=self.measure_rates(DEFAULT_THRESHOLD))
        max_false_alarms = math.floor(max_pfa * self.clean_scans + 1e-9)
        score_to_exceed = self.alarm_scores[max_false_alarms] if max_false_alarms < len(self.alarm_scores) else 0.0
        upper_score = min(
            (score for score in self.hit_scores if score > score_to_exceed), default=max(1.0, score_to_exceed + 1e-5)
        )
        lower_score = max((score for score in self.alarm_scores if score < upper_score), default=0.0)
        threshold = (upper_score + lower_score) / 2
        return OperatingPoint(threshold=threshold, max_pfa=max_pfa, calibration_rates=self.measure_rates(threshold))

    def override_threshold(self, threshold: float) -> OperatingPoint:
        """Returns the operating point at a `threshold` that the user specified."""
        return OperatingPoint(threshold=threshold, overridden=True, calibration_rates=self.measure_rates(threshold))

    def count_detected_threats(self, max_pfa: float) -> int:
        """Returns how many threat scans have a hit at the threshold selected for `max_pfa`."""
        return self.count_hits(self.select_operating_point(max_pfa).threshold)

    def count_hits(self, threshold: float) -> int:
        """Returns how many threat scans have a hit at `threshold`."""
        return sum(score >= threshold for score in self.hit_scores)

    def count_false_alarms(self, threshold: float) -> int:
        """Returns how many negative scans have an alarm at `threshold`."""
        return sum(score >= threshold for score in self.alarm_scores)

    def measure_rates(self, threshold: float) -> CalibrationRates | None:
        """Returns the miss rate and the false alarm rate at `threshold`, or None without scans."""
        if not (self.threat_scans or self.clean_scans):
            return None
        miss_count = self.threat_scans - self.count_hits(threshold)
        alarm_count = self.count_false_alarms(threshold)
        return CalibrationRates(
            misses=ErrorRate.from_counts(miss_count, self.threat_scans, self.threat_subject_overlap),
            false_alarms=ErrorRate.from_counts(alarm_count, self.clean_scans, self.negative_subject_overlap),
            negative_scans=self.counted,
            note=self.note,
        )

    def format_error_rates(self, threshold: float) -> str:
        """Returns `measure_rates` as sentences, with their caveats, or "" without scans."""
        rates = self.measure_rates(threshold)
        return f"{rates.format_counts()} {rates.format_caveats()}" if rates else ""

    def format_sample_size_note(self, max_pfa: float | None) -> str:
        """Returns a note if there are too few negative scans to demonstrate Pfa ≤ `max_pfa`, and otherwise ""."""
        return binomial.format_sample_size_warning(self.clean_scans, max_pfa, self.counted)

    def format_sample_size_warning(self, max_pfa: float | None) -> str:
        """Returns `format_sample_size_note`, or "" if the scans support a limit that is at most 25% higher."""
        if max_pfa is None or not self.format_sample_size_note(min(1, _PFA_WARNING_TOLERANCE * max_pfa)):
            return ""
        return self.format_sample_size_note(max_pfa)

    @property
    def has_chance_level_ap(self) -> bool:
        """Whether AP is so low that the hits are accidental. Boxes all over a scan hit most threats too."""
        return self.single_class_ap is not None and self.single_class_ap < _CHANCE_LEVEL_AP

    def has_negligible_recall(self, max_pfa: float) -> bool:
        """Returns True if the model detects at most 10% of val's threats at `max_pfa`, or has a chance-level AP."""
        if self.has_chance_level_ap:
            return True
        return self.count_detected_threats(max_pfa) <= _NEGLIGIBLE_RECALL * self.threat_scans


def _sort_finite_scores(scores: np.ndarray) -> tuple[float, ...]:
    """Returns the finite `scores` in descending order."""
    return tuple(sorted(scores[np.isfinite(scores)].tolist(), reverse=True))
