"""Confidence intervals at the extremes, and warnings about the sample size."""

import pytest

from tests.support import make_detections, make_record
from thz_jax.metrics.aggregate import compute_metrics
from thz_jax.metrics.binomial import format_sample_size_warning
from thz_jax.metrics.bootstrap import average_estimates
from thz_jax.metrics.operating_point import Calibration

BOX = (0, 0, 10, 10)
PERFECT_METRICS = compute_metrics(
    records=[make_record((0, *BOX))] * 10 + [make_record()] * 20,
    detections=[make_detections((0, 0.9, *BOX))] * 10 + [make_detections()] * 20,
    classes=("a",),
)


def test_rate_of_zero_has_binomial_interval():
    expected = pytest.approx((0, 1 - 0.025 ** (1 / 20)))
    assert PERFECT_METRICS.estimates["pfa"].interval == expected
    assert PERFECT_METRICS.outcomes.estimate_rates(0.5)["pfa"].interval == expected
    assert average_estimates([PERFECT_METRICS.estimates["pfa"]] * 2).interval == expected


def test_metric_of_one_has_binomial_interval():
    estimates = [PERFECT_METRICS.estimates[name] for name in ("pd", "pd_at_2pct_pfa", "map", "single_class_ap")]
    for estimate in (*estimates, PERFECT_METRICS.class_ap["a"]):
        assert (estimate.value, *estimate.interval) == pytest.approx((1, 0.025 ** (1 / 10), 1))


def test_calibration_warns_only_if_sample_size_is_well_below_requirement():
    assert Calibration(clean_scans=131).format_sample_size_note(0.02)
    assert not Calibration(clean_scans=131).format_sample_size_warning(0.02)
    assert "takes 149" in Calibration(clean_scans=118).format_sample_size_warning(0.02)


def test_pfa_limit_of_two_percent_requires_149_scans():
    assert format_sample_size_warning(148, 0.02)
    assert not format_sample_size_warning(149, 0.02)
    assert "takes 149" in format_sample_size_warning(20, 0.02)
    assert "13.9%" in format_sample_size_warning(20, 0.02)


def test_sample_size_warning_at_extreme_limits():
    assert not format_sample_size_warning(0, None)
    assert "no number" in format_sample_size_warning(10**4, 0)
    assert not format_sample_size_warning(1, 1)
