"""Person-level rates, and the distinction between clean scans and empty scans."""

import json
import math
from dataclasses import replace

import lxml.html
import numpy as np
import pytest

from tests.support import make_detections, make_record
from tfds_thz.records import propagate_session_boxes
from thz_jax.evaluation.evaluator import evaluate_predictions
from thz_jax.evaluation.predictions import Predictions
from thz_jax.experiments.crossval import CrossValidationResult, FoldResult
from thz_jax.metrics import person_level
from thz_jax.metrics.aggregate import compute_metrics
from thz_jax.metrics.image_level import compute_outcomes
from thz_jax.metrics.operating_point import Calibration, OperatingPoint
from thz_jax.metrics.person_level import (
    CaughtCounts,
    compute_multi_view_rates,
    count_caught_by_item_and_region,
    find_complete_screenings,
)
from thz_jax.report.history import RunHistory
from thz_jax.report.sections import build_report_page

OBJECT_BOX = (0, 0, 10, 10)
BACKGROUND_BOX = (60, 60, 70, 70)
EXAMPLE_SCANS = {  # scan id: (whether it is annotated, the detector's score and box)
    "S_P_F1_GA_F_W_front_1": (True, (0.7, OBJECT_BOX)),
    "S_P_F1_GA_F_W_back_1": (False, None),
    "S_P_F1_CK_F_W_front_2": (False, None),
    "S_P_F1_CK_F_W_back_2": (False, (0.9, BACKGROUND_BOX)),  # an unannotated item
    "S_P_F1_CK_F_LL_front_3": (True, (0.2, OBJECT_BOX)),
    "S_P_F1_CK_F_LL_back_3": (False, None),
    "D_P_F1_CK_F_LL_GA_F_W_front_4": (True, (0.6, OBJECT_BOX)),
    "D_P_F1_CK_F_LL_GA_F_W_back_4": (False, None),
    "S_N_F1_GA_F_W_front_5": (False, (0.1, BACKGROUND_BOX)),
    "S_N_F1_GA_F_W_back_5": (False, (0.4, BACKGROUND_BOX)),
}


def make_example_predictions(subject="F1", score_offset=0.0):
    records = []
    detections = []
    for scan_id, (is_annotated, detection) in EXAMPLE_SCANS.items():
        objects = [(0, *OBJECT_BOX)] if is_annotated else []
        records.append(make_record(*objects, id=scan_id.replace("F1", subject)))
        if detection:
            score, box = detection
            detections.append(make_detections((0, score + score_offset, *box)))
        else:
            detections.append(make_detections())
    return Predictions(
        name="example",
        split="val",
        records=records,
        detections=detections,
        candidates=None,
        calibration=Calibration(),
        max_pfa=0.02,
        train_fingerprints=frozenset(),
        seen_scan_count=None,
        screenings=find_complete_screenings(records, records),
    )


@pytest.fixture
def allow_one_empty_person(monkeypatch):
    monkeypatch.setattr(person_level, "MIN_EMPTY_PEOPLE", 1)


def test_alarm_on_carrier_is_not_a_false_alarm(allow_one_empty_person):
    metrics = make_example_predictions().compute_metrics(["a"])
    values = {name: estimate.value for name, estimate in (metrics.estimates | metrics.estimate_rates(0.3)).items()}
    assert (values["pd_at_2pct_empty"], values["pd_at_2pct_pfa"], values["caught_at_2pct"]) == (2 / 3, 0, 3 / 4)
    assert [values[name] for name in ("pfa", "pfa_clean", "caught", "stopped")] == [1 / 2, 2 / 7, 3 / 4, 1]
    assert (values["detection_rate"], values["false_alarm_rate"]) == (7 / 10, 2 / 10), "as defined by the papers"


def test_threshold_is_selected_on_empty_scans():
    calibration = make_example_predictions().compute_calibration()
    assert (calibration.counted, calibration.clean_scans) == ("empty val", 2)
    assert calibration.select_operating_point(0.02).threshold == 0.5


def test_stored_calibration_keeps_its_threshold_and_identifies_its_scans():
    predictions = make_example_predictions()
    stored = Calibration(clean_scans=7, threat_scans=3, alarm_scores=(0.9, 0.4, 0.1), hit_scores=(0.7, 0.6, 0.2))
    assert stored.counted == "clean val"
    assert stored.select_operating_point(0.3).threshold == pytest.approx(0.15)
    for calibration, expected in (
        (stored, True),
        (predictions.compute_calibration(), True),
        (make_example_predictions(score_offset=0.1).compute_calibration(), False),
        (predictions.compute_calibration().with_empty_scans(np.array([0.4, 0.1])), False),
    ):
        assert replace(predictions, calibration=calibration).is_calibration_set == expected


def test_calibration_falls_back_to_clean_scans_without_empty_scans():
    predictions = make_example_predictions()
    carriers = replace(
        predictions, records=predictions.records[:8], detections=predictions.detections[:8], screenings=()
    )
    calibration = carriers.compute_calibration()
    assert (calibration.counted, calibration.alarm_scores) == ("clean val", (0.9,))


@pytest.mark.parametrize(("min_empty_people", "threshold"), [(1, 0.99), (2, 0.5)])
def test_caught_counts_use_threshold_only_with_too_few_empty_people(monkeypatch, min_empty_people, threshold):
    monkeypatch.setattr(person_level, "MIN_EMPTY_PEOPLE", min_empty_people)
    predictions = make_example_predictions()
    metrics = predictions.compute_metrics(["a"])
    assert math.isnan(metrics.estimates["caught_at_2pct"].value) == (min_empty_people > 1)
    assert count_caught_by_item_and_region(predictions.records, metrics.person_outcomes, threshold) == {
        "item": {"CK": CaughtCounts(3, 2, 2, 1), "GA": CaughtCounts(2, 2, 1, 1)},
        "place": {"LL": CaughtCounts(2, 1, 1, 0), "W": CaughtCounts(3, 3, 2, 2)},
    }


def test_only_complete_screenings_are_counted():
    unannotated_ids = ["a_back", "b_front", "b_back", "seen_front", "seen_back", "one_front", "nameless", "cut_front"]
    records = propagate_session_boxes(
        [make_record((0, *OBJECT_BOX), id="a_front"), *(make_record(id=scan_id) for scan_id in unannotated_ids)]
    )
    train_fingerprints = {make_record(id="seen_back").fingerprint}
    screenings = find_complete_screenings(records, [*records, make_record(id="cut_back")], train_fingerprints)
    assert screenings == [[0, 1], [2, 3], [6], [7]]

    detections = [make_detections((0, 0.9, *OBJECT_BOX)), make_detections()] * 2 + [make_detections()] * 5
    outcomes = compute_outcomes(records, detections).restrict_to_empty_scans(records)
    rates = compute_multi_view_rates(outcomes, screenings, threshold=0.5)
    assert (rates.screening_count, rates.threat_count, rates.empty_count) == (2, 1, 1)
    values = {name: estimate.value for name, estimate in rates.estimates.items()}
    assert values == {"person_pd": 1, "person_pfa": 1, "view_pd": 1, "view_pfa": 0.5}
    assert math.isnan(compute_metrics(records, detections, ["a"]).estimates["caught_at_2pct"].value)


@pytest.mark.parametrize("seed", range(3))
def test_caught_at_2pct_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    is_carrier = rng.random(150) < 0.4
    scores = (rng.random((150, 2)) + 0.3 * is_carrier[:, None]).round(2)  # [people, views]
    scan_ids = [
        f"S_{'P' if carries else 'N'}_F1_GA_F_W_{view}_{number}"
        for number, carries in enumerate(is_carrier)
        for view in ("front", "back")
    ]
    order = rng.permutation(300)
    records = [make_record(id=scan_ids[index]) for index in order]
    detections = [make_detections((0, scores.flat[index], *OBJECT_BOX)) for index in order]
    metrics = compute_metrics(records, detections, ["a"], find_complete_screenings(records, records))

    alarm_masks = [(scores >= threshold).any(axis=1) for threshold in scores.flat]
    expected = max(mask[is_carrier].mean() for mask in alarm_masks if mask[~is_carrier].mean() <= 0.02)
    assert metrics.compute_statistics(np.ones((1, 300), int))["caught_at_2pct"] == pytest.approx(expected)


def test_report_and_json_include_person_level_rates(allow_one_empty_person):
    operating_point = OperatingPoint(threshold=0.65)
    result = evaluate_predictions(make_example_predictions(), ("a",), "lists", operating_point=operating_point)
    document = json.loads(json.dumps(result.to_json(), allow_nan=False))
    expected = {"carriers": 4, "empty_people": 1, "caught_at_2pct": 0.75, "caught": 0.5, "stopped": 0}
    assert {key: document["carriers"][key] for key in expected} == expected
    assert (document["operating_point"]["pfa"], document["operating_point"]["pfa_clean"]) == (0, 1 / 7)
    assert (document["empty_scans"]["scans"], document["image_level"]["pfa"]) == (2, 1 / 7)

    page = lxml.html.fromstring(build_report_page(result, RunHistory([])).render_html())
    first_paragraph = page.xpath("//*[@class='summary']/p/text()")[0]
    assert "catches 3 of the 4 carriers" in first_paragraph
    assert "own threshold it catches 2 of the 4" in first_paragraph
    assert "ceramic knife (CK)" in page.xpath("//td/text()")


def test_cross_validation_counts_carriers_at_each_folds_threshold(allow_one_empty_person):
    folds = [
        FoldResult(make_example_predictions("F1"), OperatingPoint(threshold=0.5)),
        FoldResult(make_example_predictions("M1", score_offset=-0.05), OperatingPoint(threshold=0.1)),
    ]
    result = CrossValidationResult({0: folds}, ("a",))
    assert [result.metrics[name].value for name in ("caught_at_2pct", "caught", "stopped")] == [6 / 8, 7 / 8, 1 / 2]
    assert [rates["caught"].value for rates in result.metrics_by_subject.values()] == [3 / 4, 1]
    assert result.to_json()["carriers"]["by_item"]["CK"]["carriers"] == 6
