"""The explanations in an evaluation report."""

import functools

import lxml.html

from tests.support import make_detections, make_record
from tfds_thz.classes import CLASSES
from thz_jax.evaluation.evaluator import evaluate_predictions
from thz_jax.evaluation.predictions import Predictions
from thz_jax.metrics.operating_point import Calibration
from thz_jax.report.carriers import format_region_key
from thz_jax.report.history import RunHistory
from thz_jax.report.sections import build_report_page

BOX = (0, 0, 10, 10)


@functools.cache
def render_example_report():
    """Returns the HTML of a report with 100 of 100 GA, 5 of 20 KK and 0 of 1 MD detected."""
    labels = [0] * 100 + [1] * 20 + [3]
    records = [
        make_record((label, *BOX), id=f"S_P_F1_{CLASSES[label]}_F_{'LA' if label else 'N'}_front_{index}")
        for index, label in enumerate(labels)
    ]
    predictions = Predictions(
        name="model",
        split="val",
        records=records,
        detections=[make_detections((label, 0.9, *BOX)) for label in labels[:105]] + [make_detections()] * 16,
        candidates=None,
        calibration=Calibration(),
        max_pfa=0.02,
        train_fingerprints=frozenset(),
        seen_scan_count=None,
        screenings=[[index] for index in range(len(records))],
    )
    return build_report_page(evaluate_predictions(predictions, CLASSES, "lists"), RunHistory([])).render_html()


def test_summary_explains_passed_over_group_and_unknown_subjects():
    summary = " ".join(lxml.html.fromstring(render_example_report()).xpath("//*[@class='summary']/p/text()"))
    assert "Lowest recall by class: kitchen knife (KK), with 5 of 20 detected." in summary
    assert (
        "too few objects to count as weaker, although their recall is lower: class metal dagger (MD), 0 of 1."
        in summary
    )
    assert "It is not known whether the model was trained on the people in these scans." in summary


def test_only_public_region_codes_get_key():
    assert "Key to the body regions: LA left arm, N buttocks." in render_example_report()
    assert not format_region_key(["C", "pocket"])
    assert not format_region_key([])
