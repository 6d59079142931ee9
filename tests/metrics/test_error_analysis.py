"""Body zones, orientations, error types and recall by attribute."""

import numpy as np
import pytest

from tests.support import make_detections, make_record
from thz_jax.metrics.error_analysis import analyze_errors, get_body_zone, get_orientation


@pytest.mark.parametrize(
    ("x", "y", "expected"), [(110, 130, "arms"), (150, 180, "body"), (195, 200, "arms"), (130, 270, "legs")]
)
def test_body_zone_is_relative_to_person_box(x, y, expected):
    assert get_body_zone(np.array([x - 5, y - 5, x + 5, y + 5]), make_record(person=(100, 100, 200, 300))) == expected


@pytest.mark.parametrize(
    ("items", "class_name", "expected"),
    [
        ("GA_F_C_KK_V_LT", "KK", "perpendicular"),
        ("GA_F_C_KK_V_LT", "UN", ""),
        ("GA_F_C_GA_V_LT", "GA", ""),
        ("GA_L_C", "UN", "side"),
    ],
)
def test_orientation_is_empty_unless_scan_name_is_unambiguous(items, class_name, expected):
    assert get_orientation(class_name, make_record((0, 0, 0, 9, 9), id=f"S_P_F1_{items}_back_01")) == expected


def test_error_counts_confusion_and_recall_match_worked_example():
    objects = [(0, 40, 60, 60, 80), (1, 40, 90, 60, 110), (0, 0, 130, 50, 190), (1, 70, 150, 90, 170)]
    detections = make_detections(
        (0, 0.9, *objects[0][1:]),  # true positive
        (0, 0.8, *objects[1][1:]),  # wrong class
        (0, 0.7, 0, 130, 50, 150),  # poorly localized
        (1, 0.6, 0, 0, 9, 9),  # on background
        (1, 0.4, *objects[3][1:]),  # below the threshold
    )
    record = make_record(*objects, id="S_P_F1_GA_F_C_front_01")
    result = analyze_errors([record], [detections], ("GA", "KK"), threshold=0.5)
    assert result.error_counts == {"right": 1, "wrong class": 1, "poor box": 1, "false alarm": 1, "miss": 2}
    assert result.confusion.tolist() == [[1, 0, 1], [1, 0, 1], [1, 1, 0]]
    assert result.recall == {
        "class": {"GA": (1, 2), "KK": (1, 2)},
        "zone": {"body": (2, 2), "legs": (0, 2)},
        "orientation": {"parallel": (1, 2)},
        "size": {"under 900": (2, 3), "2500–3600": (0, 1)},
        "view": {"front": (2, 4)},
        "subject": {"person 1": (2, 4)},
    }
    assert [case.score for case in result.misses] == [0, 0.4]
    assert [case.score for case in result.false_alarms] == [0.6]
