"""Detects calibration scans that would give a bad threshold: unsuitable scans, scanner drift, and outliers."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfds_thz.errors import InputError
from tfds_thz.files.csv_io import escape_control_characters
from thz_jax.data.letterbox import resize_to_fit
from thz_jax.inference.model_file import Mode, ModelCard
from thz_jax.metrics import binomial
from thz_jax.metrics.operating_point import Calibration
from thz_jax.quality.drift_monitor import DRIFT_WINDOW_SIZE

_MAX_UNSUITABLE_FRACTION = 0.1
_MAX_LISTED_SCANS = 5
_OUTLIER_NUM_STDDEVS = 4.0
_STDDEV_PER_MAD = 1.4826  # of a normal distribution; MAD is the median absolute deviation


def check_unsuitable_fraction(unsuitable_count: int, scan_count: int, scan_kind: str, example_cause: str = "") -> None:
    """Raises `InputError` if over 10% of the scans fail the model's input validation."""
    if unsuitable_count > _MAX_UNSUITABLE_FRACTION * scan_count:
        cause_text = f" ({example_cause})" if example_cause else ""
        raise InputError(
            f"{unsuitable_count} of the {scan_count} {scan_kind} are unsuitable for the model{cause_text}, which no "
            "threshold can fix. Check the scanner, or fine-tune the model on its scans."
        )


def compute_drift_statistics(card: ModelCard, pixels: np.ndarray, window_xyxy: Sequence[int]) -> np.ndarray:
    """Returns the drift statistics of the region `window_xyxy` of a scan [H, W]. Empty if `card` has no baseline."""
    if not card.scanner:
        return np.empty(0)
    left, top, right, bottom = window_xyxy
    return card.scanner.compute_statistics(resize_to_fit(pixels[top:bottom, left:right], card.input_hw))


def describe_drift(card: ModelCard, statistics_by_scan: Mapping[str, np.ndarray], scan_kind: str) -> str:
    """Returns a message that names the drifted scans, or "" if `DriftMonitor` would not warn of scanner drift.

    Args:
      card: the model's. If it has no drift baseline, no drift is detected.
      statistics_by_scan: `compute_drift_statistics` by scan name. Fewer scans than the monitor's window form one.
      scan_kind: describes the scans in the message.
    """
    if not card.scanner or not statistics_by_scan:
        return ""
    statistics = np.array(list(statistics_by_scan.values()))
    limits = np.array([statistic.limit for statistic in card.scanner.gauges.values()])
    windows = sliding_window_view(statistics, min(DRIFT_WINDOW_SIZE, len(statistics)), axis=0)
    has_drifted = (np.abs(np.median(windows, axis=-1)) > limits).any(axis=0)
    if not has_drifted.any():
        return ""
    exceeds_limit = (np.abs(statistics) > limits)[:, has_drifted].any(axis=1)
    names = [name for name, is_drifted in zip(statistics_by_scan, exceeds_limit, strict=True) if is_drifted]
    return (
        f"{len(names)} of the {len(statistics)} {scan_kind} show scanner drift: their focus, tone curve or noise "
        f"differs from the training scans': {format_truncated_list(names)}. The model misses more threats on such "
        "scans, which no threshold can fix. Check the scanner, or fine-tune the model on its scans."
    )


def describe_outliers(
    old_card: ModelCard, new_card: ModelCard, scores_by_mode: Mapping[Mode, Mapping[str, float]]
) -> str:
    """Returns a message that names the scans of `find_harmful_outliers` in the first mode that has any, or "".

    Args:
      old_card: the card before calibration.
      new_card: the card after it.
      scores_by_mode: the top score of each negative scan of `new_card` by its name, or -inf if it has no box.
    """
    for mode, score_by_scan in scores_by_mode.items():
        calibration = new_card.calibration[mode]
        old_calibration = old_card.calibration.get(mode, Calibration())
        # Threats that are lost because the user lowers the limit are not lost because of these scans.
        old_threshold = old_calibration.select_operating_point(min(old_card.max_pfa, new_card.max_pfa)).threshold
        names = find_harmful_outliers(calibration, new_card.max_pfa, old_threshold, score_by_scan)
        if not names:
            continue
        new_threshold = calibration.select_operating_point(new_card.max_pfa).threshold
        old_miss_count = calibration.threat_scans - calibration.count_hits(old_threshold)
        new_miss_count = calibration.threat_scans - calibration.count_hits(new_threshold)
        lines = [
            f"{len(names)} of the {len(score_by_scan)} empty scans score far above the others. They raise the "
            f"threshold from {old_threshold:.3f} to {new_threshold:.3f}, and the misses from {old_miss_count} to "
            f"{new_miss_count} of {calibration.threat_scans} threats. If these people carry something, remove them:"
        ]
        lines += [f"  {escape_control_characters(name)} (score {score_by_scan[name]:.3f})" for name in names]
        return "\n".join(lines)
    return ""


def find_harmful_outliers(
    calibration: Calibration, max_pfa: float, old_threshold: float, score_by_scan: Mapping[str, float]
) -> list[str]:
    """Returns the outlying negative scans by descending score, if they lose significantly many threats, and else [].

    A threat counts as lost only if both `old_threshold` and the threshold without the outliers detect it. So a
    threshold may rise by any amount if the bulk of the scores has risen, as it does on unseen subjects.

    Args:
      calibration: the new calibration.
      max_pfa: the limit for which its threshold is selected.
      old_threshold: the model's present threshold. A scan that scores below it is not an outlier.
      score_by_scan: the top score of each negative scan of `calibration` by its name, or -inf if it has no box.
    """
    if not score_by_scan:
        return []
    scores = np.array(list(score_by_scan.values()))
    clipped_scores = scores.clip(0)
    median = np.median(clipped_scores)
    robust_stddev = _STDDEV_PER_MAD * np.median(np.abs(clipped_scores - median))
    is_outlier = (scores > median + _OUTLIER_NUM_STDDEVS * robust_stddev) & (scores >= old_threshold)

    inlier_threshold = calibration.with_empty_scans(scores[~is_outlier]).select_operating_point(max_pfa).threshold
    reference_hit_count = calibration.count_hits(max(old_threshold, inlier_threshold))
    lost_count = max(0, reference_hit_count - calibration.count_detected_threats(max_pfa))
    if not binomial.is_significantly_greater(lost_count, 0):
        return []
    names = [name for name, is_outlying in zip(score_by_scan, is_outlier, strict=True) if is_outlying]
    return sorted(names, key=lambda name: -score_by_scan[name])


def format_truncated_list(names: Sequence[object]) -> str:
    """Joins the first five `names`, and counts the rest."""
    listed = ", ".join(escape_control_characters(str(name)) for name in names[:_MAX_LISTED_SCANS])
    omitted_count = len(names) - _MAX_LISTED_SCANS
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed
