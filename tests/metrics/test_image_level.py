"""Image-level rates, the selection of the operating point, and the threshold grid."""

import math

import numpy as np
import pytest

from tests.support import make_detections, make_record
from thz_jax.metrics.image_level import Outcomes, compute_outcomes
from thz_jax.metrics.operating_point import Calibration
from thz_jax.metrics.threshold_grid import GridPoint, ThresholdGrid, compute_threshold_grid

OBJECT_BOX = (0, 0, 10, 10)
BACKGROUND_BOX = (60, 60, 70, 70)
RECORDS = [make_record((0, *OBJECT_BOX))] * 3 + [make_record()] * 2
DETECTIONS = [
    make_detections((5, 0.9, *OBJECT_BOX)),
    make_detections((0, 0.5, *OBJECT_BOX), (0, 0.8, *BACKGROUND_BOX)),
    make_detections((0, 0.3, *OBJECT_BOX)),
    make_detections((0, 0.6, *BACKGROUND_BOX)),
    make_detections((0, 0.1, *BACKGROUND_BOX)),
]
OUTCOMES = compute_outcomes(RECORDS, DETECTIONS)


def test_rates_match_worked_example():
    expected = {"detection_rate": 3 / 5, "false_alarm_rate": 2 / 5, "pd": 2 / 3, "pfa": 1 / 2}
    assert OUTCOMES.compute_rates()._asdict() == expected
    assert [OUTCOMES.compute_pd_at_pfa(max_pfa, np.ones((1, 5)))[0] for max_pfa in (0.02, 0.5)] == [1 / 3, 1]


def test_pfa_is_undefined_without_clean_scans():
    outcomes = compute_outcomes(RECORDS[:3], DETECTIONS[:3])
    assert outcomes.compute_rates().pd == 2 / 3
    assert math.isnan(outcomes.compute_rates().pfa)
    assert math.isnan(outcomes.compute_pd_at_pfa(0.02, np.ones((1, 3)))[0])
    operating_point = Calibration.from_outcomes(outcomes).select_operating_point(0.02)
    assert (operating_point.threshold, operating_point.max_pfa, operating_point.overridden) == (0.5, None, False)


def test_scan_with_only_difficult_objects_is_neither_threat_nor_clean():
    outcomes = compute_outcomes(
        [*RECORDS, make_record((0, *OBJECT_BOX), difficult=[True])],
        [*DETECTIONS, make_detections((0, 0.9, *OBJECT_BOX))],
    )
    assert outcomes.compute_rates() == OUTCOMES.compute_rates()


def test_threshold_is_midpoint_between_adjacent_scores():
    calibration = Calibration.from_outcomes(OUTCOMES)
    thresholds = [calibration.select_operating_point(max_pfa).threshold for max_pfa in (0.02, 0.5, 1)]
    assert thresholds == pytest.approx([0.75, 0.2, 0.2])


def test_error_rates_include_misses_and_false_alarms():
    message = Calibration.from_outcomes(OUTCOMES).format_error_rates(0.55)
    assert "missed 2 of 3 threats on val (66.7%, 95% CI 9.4% to 99.2%)" in message
    assert "alarmed on 1 of 2 " in message
    assert Calibration().format_error_rates(0.5) == ""


@pytest.mark.parametrize("seed", range(10))
def test_operating_point_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    is_threat = rng.random(80) < 0.4
    max_pfa = rng.choice([0, 0.02, 0.1, 0.5])
    hit_scores = rng.integers(5, 30, 80) / 30
    false_scores = rng.integers(1, 20, 80) / 30
    outcomes = Outcomes(
        is_threat=is_threat,
        is_clean=~is_threat,
        max_hit_score=np.where(is_threat, hit_scores, -np.inf),
        max_false_score=np.where(rng.random(80) < 0.7, false_scores, -np.inf),
    )
    all_rates = [outcomes.compute_rates(threshold) for threshold in np.arange(32) / 30]
    expected_pd = max(rates.pd for rates in all_rates if rates.pfa <= max_pfa)

    operating_point = Calibration.from_outcomes(outcomes).select_operating_point(max_pfa)
    selected_rates = outcomes.compute_rates(operating_point.threshold)
    assert selected_rates.pd == expected_pd
    assert selected_rates.pfa <= max_pfa
    assert outcomes.compute_pd_at_pfa(max_pfa, np.ones((1, 80)))[0] == expected_pd
    pfa, pd = outcomes.compute_roc_curve()
    assert pd[pfa <= max_pfa].max() == expected_pd


def test_threshold_grid_reruns_nms_on_candidates():
    candidates = [make_detections((0, 0.9, *OBJECT_BOX), (0, 0.8, 0, 0, 10, 25))]
    grid = compute_threshold_grid(RECORDS[:1], candidates, before_nms=True)
    assert [point.false_alarm_rate for point in grid.filter_points(iou=0.5, score=0.5)] == [0, 0, 1, 1, 1]
    assert [point.false_alarm_rate for point in grid.filter_points(nms=0.5, score=0.5)] == [0] * 4 + [1] * 5
    grid_after_nms = compute_threshold_grid(RECORDS[:1], candidates, before_nms=False)
    assert {point.nms for point in grid_after_nms.points} == {0.5}


def test_paper_rule_selects_nms_then_iou_then_score():
    expected = GridPoint(0.1, 0.2, 0.5, 0.9, 0.14)
    grid = ThresholdGrid(
        points=[
            (0.1, 0.1, 0.5, 0.95, 0.05),
            expected,
            (0.1, 0.2, 0.7, 0.8, 0.1),
            (0.1, 0.3, 0.5, 0.9, 0.2),
            (0.5, 0.4, 0.5, 0.99, 0.06),
        ]
    )
    assert grid.select_by_paper_rule(max_far=0.15) == expected
    assert grid.select_by_paper_rule(max_far=0.01) is None
