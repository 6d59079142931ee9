"""Confidence intervals and sample sizes for binomial proportions, such as Pd and Pfa."""

import math

import numpy as np

CONFIDENCE = 0.95
_BISECTION_STEPS = 50


def compute_interval(count: int, trial_count: int) -> tuple[float, float]:
    """Returns the 95% Clopper-Pearson interval of `count / trial_count`, or NaNs if `trial_count` is 0.

    Unlike a normal approximation, it has a nonzero width at proportions of 0 and 1.
    """
    if not trial_count:
        return math.nan, math.nan
    return _compute_lower_bound(count, trial_count), 1 - _compute_lower_bound(trial_count - count, trial_count)


def _compute_lower_bound(count: int, trial_count: int) -> float:
    """Returns the proportion at which `count` or more successes have a probability of 2.5%.

    SciPy's `betaincinv` computes this too, but loading any model needs it, and importing SciPy would delay that.
    """
    if not count:
        return 0.0
    successes = np.arange(1, trial_count + 1)
    log_coefficients = np.log((trial_count + 1 - successes) / successes).cumsum()[count - 1 :]
    successes = successes[count - 1 :]
    low, high = 0.0, count / trial_count
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        log_terms = log_coefficients + successes * math.log(middle) + (trial_count - successes) * math.log1p(-middle)
        if np.exp(log_terms).sum() < (1 - CONFIDENCE) / 2:
            low = middle
        else:
            high = middle
    return low


def is_significantly_greater(count: int, other_count: int) -> bool:
    """Applies McNemar's exact test (two-sided, p < 0.05) to the two counts of discordant pairs.

    Under the null hypothesis, each discordant pair favours either side with probability 0.5.
    """
    lower_bound, _ = compute_interval(count, count + other_count)
    return lower_bound > 0.5


def format_interval(low: float, high: float) -> str:
    """Returns a phrase such as "95% CI 0.4% to 5.7%"."""
    return f"{CONFIDENCE:.0%} CI {low:.1%} to {high:.1%}"


def format_sample_size_warning(scan_count: int, max_pfa: float | None, scan_kind: str = "empty val") -> str:
    """Returns a warning if `scan_count` scans cannot demonstrate Pfa ≤ `max_pfa` even with zero false alarms.

    Args:
      scan_count: the number of negative scans on which the threshold was chosen.
      max_pfa: the Pfa limit, or None if the threshold was not chosen for one.
      scan_kind: describes the scans in the message.

    Returns:
      The warning, or "" if there are enough scans, no scans or no limit.
    """
    significance = 1 - CONFIDENCE
    if max_pfa is None or not scan_count or (1 - max_pfa) ** scan_count <= significance:
        return ""
    if max_pfa:
        requirement = f"that takes {math.ceil(math.log(significance) / math.log1p(-max_pfa))}"
    else:
        requirement = "no number of scans can"
    noun = "scans" if scan_count > 1 else "scan"
    pfa_upper_bound = 1 - significance ** (1 / scan_count)
    return (
        f"The threshold is based on {scan_count} {scan_kind} {noun}, too few to support Pfa ≤ {100 * max_pfa:g}% "
        f"({requirement}). Even with no alarm among them, the true Pfa may be as high as {pfa_upper_bound:.1%}."
    )
