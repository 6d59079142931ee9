"""Point estimates with 95% intervals: a percentile bootstrap, or a binomial interval for a rate.

The resamples depend only on the seed and the number of scans, so two detectors evaluated on one split are paired.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from thz_jax.metrics import binomial

NUM_RESAMPLES = 2000
_RESAMPLES_PER_CHUNK = 100

StatisticsFn = Callable[[np.ndarray], Mapping[str, np.ndarray]]
"""Maps the multiplicity of each scan in each resample, int [R, scans], to metrics by name, each float [R]."""


@dataclass(frozen=True)
class Estimate:
    """The value of a metric with its uncertainty."""

    value: float
    """NaN where the metric is undefined."""
    resampled: np.ndarray
    """The metric on each bootstrap resample, float [R]. Empty if it was not bootstrapped."""
    bounds: tuple[float, float] | None = None
    """Overrides the percentile interval. `resampled` is then used only for paired differences."""

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval."""
        return self.bounds or compute_percentile_interval(self.resampled)

    def with_binomial_interval(self, trial_count: int) -> "Estimate":
        """Returns a copy with the exact interval of a proportion of `trial_count` trials."""
        count = 0 if math.isnan(self.value) else round(self.value * trial_count)
        return dataclasses.replace(self, bounds=binomial.compute_interval(count, trial_count))

    def widen_to_binomial_interval(self, trial_count: int) -> "Estimate":
        """Returns a copy whose interval also contains the binomial interval for `trial_count` trials.

        Use it for a metric that has further sources of variance, and so cannot be more precise than a proportion.
        """
        if math.isnan(self.value):
            return self
        endpoints = (*self.interval, *self.with_binomial_interval(trial_count).interval)
        return dataclasses.replace(self, bounds=(min(endpoints), max(endpoints)))

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Returns the paired difference of two estimates that were bootstrapped on the same scans."""
        return Estimate(self.value - other.value, self.resampled - other.resampled)


def estimate_rate(count: int, trial_count: int) -> Estimate:
    """Returns `count / trial_count` with its binomial interval. It has no resamples for paired differences."""
    return Estimate(
        value=count / trial_count if trial_count else math.nan,
        resampled=np.empty(0),
        bounds=binomial.compute_interval(count, trial_count),
    )


def compute_percentile_interval(
    resampled: np.ndarray, tail: float = (1 - binomial.CONFIDENCE) / 2
) -> tuple[float, float]:
    """Returns the quantiles `tail` and `1 - tail` of `resampled` [R], ignoring NaN. NaNs if all values are NaN."""
    defined_values = resampled[~np.isnan(resampled)]
    if not len(defined_values):
        return np.nan, np.nan
    low, high = np.quantile(defined_values, [tail, 1 - tail]).tolist()
    return low, high


def compute_estimates(statistics_fn: StatisticsFn, unit_count: int, seed: int = 0) -> dict[str, Estimate]:
    """Bootstraps each metric of `statistics_fn`.

    Args:
      statistics_fn: computes the metrics from weights [R, unit_count].
      unit_count: the number of sampling units, which are scans or subjects.
      seed: of the resamples.

    Returns:
      An estimate with `NUM_RESAMPLES` resamples for each metric.
    """
    rng = np.random.default_rng(seed)
    probabilities = np.full(unit_count, 1 / unit_count)
    chunks = [
        statistics_fn(rng.multinomial(unit_count, probabilities, _RESAMPLES_PER_CHUNK).astype(np.int32))
        for _ in range(NUM_RESAMPLES // _RESAMPLES_PER_CHUNK)
    ]
    point_values = statistics_fn(np.ones((1, unit_count), np.int32))
    return {
        name: Estimate(float(value[0]), np.concatenate([chunk[name] for chunk in chunks]))
        for name, value in point_values.items()
    }


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Returns the mean over runs on the same scans. Its interval covers the sampling of scans, but not of seeds."""
    low, high = np.mean([estimate.interval for estimate in estimates], axis=0).tolist()
    has_explicit_bounds = any(estimate.bounds for estimate in estimates)
    return Estimate(
        value=float(np.mean([estimate.value for estimate in estimates])),
        resampled=np.mean([estimate.resampled for estimate in estimates], axis=0),
        bounds=(low, high) if has_explicit_bounds else None,
    )


def bootstrap_subjects_and_seeds(
    statistics_fns: Sequence[StatisticsFn], subject_indices: np.ndarray
) -> dict[str, Estimate]:
    """Returns each metric's mean over seeds, with an interval that covers the sampling of subjects and of seeds.

    One subject's scans are correlated, so this is a cluster bootstrap over subjects. Percentile intervals are too
    narrow for few clusters, so it uses the expanded percentile interval, which moves the quantiles outwards by the
    difference between Student's t and the normal distribution.

    Args:
      statistics_fns: one for each training seed, all over the same scans.
      subject_indices: int [scans], the subject of each scan, numbered from 0.
    """
    from scipy import stats  # slow to import, and prediction imports this module

    subject_count = int(subject_indices.max()) + 1
    seed_count = len(statistics_fns)

    def bootstrap_subjects(statistics_fn: StatisticsFn) -> dict[str, Estimate]:
        return compute_estimates(lambda weights: statistics_fn(weights[:, subject_indices]), subject_count)

    per_seed_estimates = [bootstrap_subjects(statistics_fn) for statistics_fn in statistics_fns]
    seed_weights = np.random.default_rng(1).multinomial(seed_count, np.full(seed_count, 1 / seed_count), NUM_RESAMPLES)
    t_quantile = stats.t.ppf((1 + binomial.CONFIDENCE) / 2, subject_count - 1)
    expanded_tail = float(stats.norm.sf(math.sqrt(subject_count / (subject_count - 1)) * t_quantile))

    def pool_seeds(estimates: list[Estimate]) -> Estimate:
        resampled = np.average([estimate.resampled for estimate in estimates], axis=0, weights=seed_weights.T)
        bounds = compute_percentile_interval(resampled, expanded_tail)
        return dataclasses.replace(average_estimates(estimates), resampled=resampled, bounds=bounds)

    return {name: pool_seeds([estimates[name] for estimates in per_seed_estimates]) for name in per_seed_estimates[0]}
