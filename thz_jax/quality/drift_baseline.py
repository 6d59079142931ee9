"""The scanner's characteristics at training time, against which scanner drift is measured.

Brightness and clutter vary far more between people than through drift, so the drift statistics are fitted. Each type of
drift (defocus, a changed tone curve, more noise) is simulated on training scans. Its statistic is the linear
combination of texture features that responds most to the simulated drift relative to its variance between scans
(Fisher's linear discriminant). The baseline contains no pixels.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Literal, Self

import numpy as np

from tfds_thz.scans.intensity import normalize_intensity
from thz_jax.structures.schema import Schema

DriftType = Literal["focus", "darker", "lighter", "noise"]
_OFFSETS_PX = (1, 2, 4, 8)
_BIN_EDGES = (0, 1, 8, 20, 40, 70, 110, 150, 190, 225)  # the lowest grey level of each histogram bin
_BIN_INDEX_BY_LEVEL = np.searchsorted(_BIN_EDGES, np.arange(256), "right") - 1
_FOREGROUND_LEVEL = 96
_MIN_SCANS = 20
_SIMULATED_SCAN_COUNT = 48
_LIMIT_NUM_STDDEVS = 4.0
_MIN_EFFECT_FRACTION = 0.25  # of the simulated drift; a smaller change does not justify a warning


def compute_texture_features(pixels: np.ndarray) -> np.ndarray:
    """Returns the log texture features of a uint8 scan [H, W], as a float32 vector.

    They are the grey-level histogram, followed for rows and for columns by the mean absolute second difference at each
    scale and the mean absolute gradient in each histogram bin.
    """
    bin_count = len(_BIN_EDGES)
    max_offset = max(_OFFSETS_PX)
    rows = pixels[::4]
    columns = pixels[:, ::4].T
    features = [np.bincount(_BIN_INDEX_BY_LEVEL[rows].ravel(), minlength=bin_count) / rows.size]
    for lines in (rows, columns):
        centre = lines.astype(np.int16)
        is_foreground = centre > _FOREGROUND_LEVEL
        padded = np.pad(centre, ((0, 0), (max_offset, max_offset)), "edge")
        length = lines.shape[1]
        neighbours = [
            (padded[:, max_offset - offset :][:, :length], padded[:, max_offset + offset :][:, :length])
            for offset in _OFFSETS_PX
        ]
        second_diff_sums = [np.abs(left + right - 2 * centre)[is_foreground].sum() for left, right in neighbours]
        features.append(np.array(second_diff_sums) / (is_foreground.sum() + 1))

        left, right = neighbours[0]
        bin_indices = _BIN_INDEX_BY_LEVEL[(left + centre + right + 2) // 3].ravel()
        gradient_sums = np.bincount(bin_indices, weights=np.abs(left - right).ravel(), minlength=bin_count)
        pixel_counts = np.bincount(bin_indices, minlength=bin_count)
        features.append((gradient_sums / (pixel_counts + 1))[1:])
    return np.log(np.concatenate(features) + 1e-4).astype(np.float32)


def _apply_gaussian_blur(pixels: np.ndarray, sigma_px: float) -> np.ndarray:
    from scipy.ndimage import gaussian_filter  # imported lazily, because prediction does not need SciPy

    return np.asarray(gaussian_filter(pixels, sigma_px))


def dequantize_levels(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Dithers the nonzero 8-bit levels of `pixels`, so that applying a tone curve leaves no gaps in the histogram."""
    return np.asarray(pixels + (pixels > 0) * rng.uniform(-0.5, 0.5, pixels.shape))


def estimate_noise_stddev(pixels: np.ndarray) -> float:
    """Returns the standard deviation of the white noise that explains the foreground's roughness, at least 1.

    Args:
      pixels: float [H, W] in 0..255.
    """
    second_diffs = np.abs(np.diff(pixels, 2))[pixels[:, 1:-1] > _FOREGROUND_LEVEL / 3]
    if not second_diffs.size:
        return 1.0
    # The median of |N(0, 1)| is 0.6745, and a second difference has 6 times the variance of the noise.
    return max(1.0, float(np.median(second_diffs)) / 0.6745 / 6**0.5)


_DRIFT_SIMULATORS: dict[DriftType, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    # Preserves the finest texture.
    "focus": lambda pixels, _: _apply_gaussian_blur(pixels, 2) + pixels - _apply_gaussian_blur(pixels, 0.7),
    "darker": lambda pixels, rng: dequantize_levels(pixels, rng) ** 1.4,
    "lighter": lambda pixels, rng: dequantize_levels(pixels, rng) ** 0.7,
    # Doubles the standard deviation of the noise.
    "noise": lambda pixels, rng: pixels + rng.normal(0, 3**0.5 * estimate_noise_stddev(pixels), pixels.shape),
}


class DriftStatistic(Schema):
    """A linear function of the texture features that is 0 on the median training scan.

    Its unit is about one standard deviation of the training scans, so the values of all statistics are comparable.

    Attributes:
      weights: the coefficient of each feature.
      zero: the offset that is subtracted.
      limit: the absolute value above which the scanner has drifted.
    """

    weights: tuple[float, ...]
    zero: float
    limit: float


class DriftBaseline(Schema):
    """One `DriftStatistic` per type of drift. It is stored as `ModelCard.scanner`."""

    gauges: dict[DriftType, DriftStatistic]

    @classmethod
    def from_scans(cls, scans: Iterable[np.ndarray]) -> Self | None:
        """Fits the baseline, or returns None if there are too few scans.

        Args:
          scans: the training scans in shuffled order, each uint8 [H, W] at the network's input resolution.
        """
        rng = np.random.default_rng(0)
        scans = iter(scans)
        simulation_scans = list(itertools.islice(scans, _SIMULATED_SCAN_COUNT))
        all_scans = itertools.chain(simulation_scans, scans)
        features = np.array([compute_texture_features(pixels) for pixels in all_scans], float)
        if len(features) < _MIN_SCANS:
            return None
        scan_count, feature_count = features.shape
        drifted_features = [
            [
                compute_texture_features(normalize_intensity(simulate_drift(pixels.astype(float), rng).clip(0), 2))
                for pixels in simulation_scans
            ]
            for simulate_drift in _DRIFT_SIMULATORS.values()
        ]
        effects = np.median(np.array(drifted_features) - features[: len(simulation_scans)], axis=1)
        covariance = np.cov(features.T)
        # Few scans give a poor estimate of the correlations, so the covariance is shrunk towards its diagonal.
        covariance += np.diag(np.diag(covariance) * (0.01 + (feature_count / scan_count) ** 2) + 1e-6)

        statistics = {}
        for drift_type, effect in zip(_DRIFT_SIMULATORS, effects, strict=True):
            direction = np.linalg.solve(covariance, effect)
            effect_size = max(direction @ effect, 1e-12) ** 0.5
            weights = (direction / effect_size).round(5)
            projections = features @ weights
            statistics[drift_type] = DriftStatistic(
                weights=weights.tolist(),
                zero=np.median(projections),
                limit=max(_MIN_EFFECT_FRACTION * effect_size, _LIMIT_NUM_STDDEVS * projections.std()),
            )
        return cls(gauges=statistics)

    def compute_statistics(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the value of each statistic for one scan, uint8 [H, W] at the network's input resolution."""
        return self.project_features(compute_texture_features(pixels))

    def project_features(self, features: np.ndarray) -> np.ndarray:
        """Returns the value of each statistic, [..., statistic], for texture features [..., feature]."""
        statistics = self.gauges.values()
        weights = np.array([statistic.weights for statistic in statistics])
        return features @ weights.T - np.array([statistic.zero for statistic in statistics])
