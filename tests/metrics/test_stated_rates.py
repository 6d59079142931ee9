"""A stated error rate is the measured one, with its interval and with whether the model was trained on those people."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from tests.support import make_detections, make_record
from tfds_thz.names import ScanName
from thz_jax.evaluation.predictions import Predictions
from thz_jax.metrics.binomial import compute_interval
from thz_jax.metrics.operating_point import Calibration, OperatingPoint

CALIBRATION = Calibration(
    counted="empty val",
    clean_scans=150,
    threat_scans=10,
    alarm_scores=(0.9, 0.8, 0.7, 0.4),
    hit_scores=(0.6,) * 8,
    threat_subject_overlap="all",
    negative_subject_overlap="all",
    note="On unseen people it is worse.",
)


@pytest.mark.parametrize(("count", "trial_count"), [(0, 1), (1, 1), (0, 150), (3, 150), (18, 158), (4999, 20000)])
def test_interval_matches_scipy(count, trial_count):
    expected = binomtest(count, trial_count).proportion_ci(0.95, "exact")
    assert compute_interval(count, trial_count) == pytest.approx(tuple(expected), abs=1e-9)


def test_rates_are_stated_with_interval_and_subject_overlap():
    operating_point = CALIBRATION.select_operating_point(0.02)
    assert str(operating_point) == "score ≥ 0.500, a threshold chosen on empty val scans"
    assert CALIBRATION.format_error_rates(operating_point.threshold) == (
        "At that score it missed 2 of 10 threats on val (20.0%, 95% CI 2.5% to 55.6%), and alarmed on 3 of 150 empty "
        "val scans (2.0%, 95% CI 0.4% to 5.7%). The model was trained on the people in these scans, so expect more "
        "errors on other people. On unseen people it is worse."
    )


def test_serialized_operating_point_has_rates_at_its_own_threshold():
    fields = CALIBRATION.override_threshold(0.85).model_dump()
    assert json.loads(json.dumps(fields)) == fields
    assert fields["calibration_rates"]["misses"]["errors"] == 10
    assert fields["calibration_rates"]["false_alarms"] == {
        "errors": 1,
        "scans": 150,
        "rate": 1 / 150,
        "ci95_low": pytest.approx(0.00017, abs=1e-5),
        "ci95_high": pytest.approx(0.03658, abs=1e-5),
        "people_in_training": "all",
    }


def test_operating_point_of_earlier_log_loads_without_rates():
    operating_point = OperatingPoint.model_validate({"threshold": 0.4, "max_pfa": 0.02, "overridden": False})
    assert str(operating_point) == "score ≥ 0.400, a threshold chosen on calibration scans"


def test_new_empty_scans_have_unknown_subjects_and_discard_note():
    text = CALIBRATION.with_empty_scans(np.array([0.1, -np.inf])).format_error_rates(0.5)
    assert "was trained on the people in the threat scans" in text
    assert text.endswith("It is not known whether the model was trained on the people in the new empty scans.")


@pytest.mark.parametrize(
    ("subjects", "seen_subject_count", "expected"),
    [
        (("Ada", "Ben"), 2, "all"),
        (("Ada", "Ben"), 1, "some"),
        (("Ada", "Ben"), 0, "none"),
        (("Ada", "Ben"), None, "unknown"),
        (("Ada", ""), 0, "unknown"),
        (("Ada", ""), 1, "some"),
    ],
)
def test_calibration_stores_subject_overlap(subjects, seen_subject_count, expected):
    predictions = Predictions(
        name="model",
        split="val",
        records=[replace(make_record(), explicit_name=ScanName(subject=subject)) for subject in subjects],
        detections=[make_detections()] * len(subjects),
        candidates=None,
        calibration=Calibration(),
        max_pfa=0.02,
        train_fingerprints=frozenset(),
        seen_scan_count=0,
        seen_subject_count=seen_subject_count,
    )
    calibration = predictions.compute_calibration()
    assert (calibration.threat_subject_overlap, calibration.negative_subject_overlap) == (expected, expected)
