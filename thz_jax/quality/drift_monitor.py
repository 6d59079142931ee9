"""Detects scanner drift that is too small to show in one scan, from the median over a sliding window of scans."""

import threading
from collections import deque
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from thz_jax.data.letterbox import resize_to_fit
from thz_jax.metrics.operating_point import Calibration
from thz_jax.quality.drift_baseline import DriftBaseline, DriftType, compute_texture_features
from thz_jax.structures.schema import Schema

DRIFT_WINDOW_SIZE = 50
_HYSTERESIS_FACTOR = 0.7  # a warning ends below this fraction of its limit, so that it does not flap near the limit
_SCORE_RANGE_QUANTILES = (0.05, 0.95)
_MIN_CALIBRATION_SCANS = 50
_DRIFT_DESCRIPTIONS: dict[DriftType, str] = {
    "focus": "a change of focus",
    "darker": "a change of the tone curve",
    "lighter": "a change of the tone curve",
    "noise": "a change of the noise level",
}
_SCANNER_WARNING = (
    "Recent scans differ from those that the model was trained on, most likely through {description}. "
    "Threats may be missed: have the scanner checked."
)
_SCORE_WARNING = (
    "Recent scans without an alarm score far {direction} than those on which the threshold was chosen. "
    "Have the scanner checked, and then recalibrate the threshold (thz calibrate)."
)


class MonitoredCard[ModeT](Protocol):
    """The fields of `inference.model_file.ModelCard` that the monitor reads."""

    @property
    def input_hw(self) -> tuple[int, int]: ...
    @property
    def scanner(self) -> DriftBaseline | None: ...
    @property
    def calibration(self) -> Mapping[ModeT, Calibration]: ...


class MonitoredResult(Protocol):
    """The fields of `inference.result.ScanResult` that the monitor reads."""

    @property
    def pixels(self) -> np.ndarray | None: ...
    @property
    def window_xyxy(self) -> tuple[int, int, int, int]: ...
    @property
    def scores(self) -> np.ndarray: ...
    @property
    def has_alarm(self) -> bool: ...


class DriftState(Schema):
    """The window of a `DriftMonitor`, which another monitor can continue. It contains no pixels."""

    input_hw: tuple[int, int]
    """The resolution at which `features` were computed."""
    features: tuple[tuple[float, ...], ...]
    """The texture features of each recent scan. They do not depend on a baseline."""
    scorer: str
    """Identifies the weights and the mode that produced `scores`."""
    scores: tuple[float, ...]
    warning_kinds: tuple[str, ...]


class DriftMonitor:
    """Monitors the results of one model for drift of the images and of the scores.

    One thread adds the results, in order. Any thread may read `warnings` and call `get_state`.

    Args:
      card: the model's card.
      mode: the model's mode, which selects the calibration that the scores are compared with.
      weights_crc32: identifies the model's weights.
      state: the window of an earlier monitor. Its scans count if `input_hw` is the same, and its scores if the weights
        and the mode are. Both are compared with `card`, so a model that fits the changed scanner has no warning.

    Attributes:
      warnings: the active warnings by kind, "scanner" or "scores". The dict is replaced and never mutated.
    """

    def __init__[ModeT](
        self, card: MonitoredCard[ModeT], mode: ModeT, weights_crc32: int = 0, state: DriftState | None = None
    ) -> None:
        self.warnings: dict[str, str] = {}
        self._baseline = card.scanner
        self._input_hw = card.input_hw
        self._expected_score_range = _compute_expected_score_range(card.calibration.get(mode))
        self._scorer = f"{weights_crc32:08x} {mode}"
        self._recent_features: deque[np.ndarray] = deque(maxlen=DRIFT_WINDOW_SIZE)
        self._recent_scores: deque[float] = deque(maxlen=DRIFT_WINDOW_SIZE)
        self._lock = threading.Lock()
        if state:
            self._restore_state(state)

    def add_result(self, result: MonitoredResult) -> list[str]:
        """Adds a result to the window and returns the warnings that it activates. One without pixels is ignored."""
        if result.pixels is None:
            return []
        with self._lock:
            if self._baseline:
                left, top, right, bottom = result.window_xyxy
                resized = resize_to_fit(result.pixels[top:bottom, left:right], self._input_hw)
                self._recent_features.append(compute_texture_features(resized))
            if not result.has_alarm:  # the prevalence of threats is independent of the scanner
                self._recent_scores.append(float(result.scores.max(initial=0)))
            return self._update_warnings()

    def get_state(self) -> DriftState:
        """Returns the current window."""
        with self._lock:
            return DriftState(
                input_hw=self._input_hw,
                features=tuple(features.tolist() for features in self._recent_features),
                scorer=self._scorer,
                scores=tuple(self._recent_scores),
                warning_kinds=tuple(self.warnings),
            )

    def _restore_state(self, state: DriftState) -> None:
        if self._baseline and state.input_hw == self._input_hw:
            self._recent_features.extend(np.array(state.features, np.float32))
        if state.scorer == self._scorer:
            self._recent_scores.extend(state.scores)
        self.warnings = dict.fromkeys(state.warning_kinds, "")  # so that the hysteresis continues
        self._update_warnings()

    def _update_warnings(self) -> list[str]:
        """Recomputes `warnings`, and returns those that were not active before."""
        messages = {"scanner": self._check_scanner_drift(), "scores": self._check_score_drift()}
        active_warnings = {kind: message for kind, message in messages.items() if message}
        new_warnings = [message for kind, message in active_warnings.items() if kind not in self.warnings]
        self.warnings = active_warnings
        return new_warnings

    def _get_limit_factor(self, kind: str) -> float:
        return _HYSTERESIS_FACTOR if kind in self.warnings else 1.0

    def _check_scanner_drift(self) -> str:
        """Returns a warning if the median of any drift statistic exceeds its limit, and otherwise ""."""
        if not self._baseline or len(self._recent_features) < DRIFT_WINDOW_SIZE:
            return ""
        values = self._baseline.project_features(np.array(self._recent_features))
        limits = np.array([statistic.limit for statistic in self._baseline.gauges.values()])
        if (np.abs(np.median(values, axis=0)) <= self._get_limit_factor("scanner") * limits).all():
            return ""
        # When a warning starts, only the newer half of the window shows the drift.
        newer_medians = np.median(values[DRIFT_WINDOW_SIZE // 2 :], axis=0)
        strongest_index = np.abs(newer_medians).argmax()
        drift_type = list(self._baseline.gauges)[strongest_index]
        # The focus statistic is fitted on blur that keeps the speckle. Plain blur also removes that, as less noise.
        if drift_type == "noise" and newer_medians[strongest_index] < 0:
            drift_type = "focus"
        return _SCANNER_WARNING.format(description=_DRIFT_DESCRIPTIONS[drift_type])

    def _check_score_drift(self) -> str:
        """Returns a warning if most scores lie on one side of their expected range, and otherwise ""."""
        if not self._expected_score_range or len(self._recent_scores) < DRIFT_WINDOW_SIZE:
            return ""
        scores = np.array(self._recent_scores)
        low, high = self._expected_score_range
        max_fraction = self._get_limit_factor("scores") / 2
        if np.mean(scores < low) > max_fraction:
            return _SCORE_WARNING.format(direction="lower")
        if np.mean(scores > high) > max_fraction:
            return _SCORE_WARNING.format(direction="higher")
        return ""


def _compute_expected_score_range(calibration: Calibration | None) -> tuple[float, float] | None:
    """Returns the range of the top score on negative scans, or None if the calibration has too few of them."""
    if calibration is None or calibration.clean_scans < _MIN_CALIBRATION_SCANS:
        return None
    boxless_scan_count = calibration.clean_scans - len(calibration.alarm_scores)
    top_scores = [*calibration.alarm_scores, *[0.0] * boxless_scan_count]
    low, high = np.quantile(top_scores, _SCORE_RANGE_QUANTILES)
    return float(low), float(high)
