"""VOC and COCO average precision. An object is (label, *box_xyxy), and a detection is (label, score, *box_xyxy)."""

import math

import numpy as np
import pytest

from tests.support import make_detections, make_random_boxes, make_record, reference_iou
from thz_jax.metrics import voc
from thz_jax.metrics.aggregate import compute_metrics
from thz_jax.metrics.coco import compute_coco_ap

BOX_A = (0, 0, 10, 10)
BOX_B = (20, 0, 30, 10)
DISTANT_BOX = (60, 60, 70, 70)


def test_ap_matches_worked_example():
    records = [make_record((0, *BOX_A), (0, *BOX_B)), make_record((0, *BOX_A), (1, *BOX_B))]
    detections = [
        make_detections((0, 0.9, *BOX_A), (0, 0.8, *BOX_A), (0, 0.6, *BOX_B)),
        make_detections((0, 0.7, *DISTANT_BOX), (2, 0.5, *BOX_B)),
    ]
    metrics = compute_metrics(records, detections, ("a", "b", "c"))
    assert metrics.class_ap["a"].value == pytest.approx((1 + 2 / 4) / 3)
    assert metrics.class_ap["b"].value == 0
    assert math.isnan(metrics.class_ap["c"].value), "a class without objects is excluded"
    assert metrics.estimates["map"].value == pytest.approx(0.25)
    assert metrics.estimates["single_class_ap"].value == pytest.approx((1 + 3 / 4 + 3 / 4) / 4)


def test_iou_of_exactly_one_half_is_a_match():
    assert voc.compute_mean_ap([make_record((0, *BOX_A))], [make_detections((0, 0.9, 0, 0, 10, 5))], 1) == 1


def test_duplicate_detection_does_not_match_second_best_object():
    record = make_record((0, *BOX_A), (0, 1, 0, 11, 10))
    assert voc.compute_mean_ap([record], [make_detections((0, 0.9, *BOX_A), (0, 0.8, *BOX_A))], 1) == 0.5


def test_difficult_objects_are_ignored():
    records = [make_record((0, *BOX_A), (0, *BOX_B), (0, *DISTANT_BOX), difficult=[True, False, True])]
    detections = [make_detections((0, 0.9, *BOX_A), (0, 0.8, *BOX_B))]
    assert voc.compute_mean_ap(records, detections, 1) == 1
    assert compute_coco_ap(records, detections, ["a"])["ap50"] == pytest.approx(1)


def test_metrics_without_any_detection():
    records = [make_record((0, *BOX_A), id="a"), make_record(id="b")]
    detections = [make_detections(), make_detections()]
    values = {name: estimate.value for name, estimate in compute_metrics(records, detections, ("a",)).estimates.items()}
    assert math.isnan(values.pop("caught_at_2pct")), "it requires complete screenings"
    assert values == dict.fromkeys(values, 0) | {"detection_rate": 0.5}
    assert compute_coco_ap(records, detections, ["a"]) == {"ap": 0, "ap50": 0, "ap75": 0}
    assert math.isnan(compute_coco_ap(records[1:], detections[1:], ["a"])["ap"])


def test_coco_ap_averages_over_iou_thresholds():
    result = compute_coco_ap([make_record((1, *BOX_A))], [make_detections((1, 0.9, 0, 0, 10, 7.2))], ["a", "b"])
    assert result == pytest.approx({"ap": 0.5, "ap50": 1, "ap75": 0})


def compute_reference_ap(records, detections):
    """Returns the VOC AP of one class, computed with plain loops."""
    scored_matches = []
    for record, scan_detections in zip(records, detections, strict=True):
        unmatched_indices = set(range(len(record.labels)))
        for box, score in zip(scan_detections.boxes_xyxy, scan_detections.scores, strict=True):
            ious = [(reference_iou(box, true_box), index) for index, true_box in enumerate(record.boxes_xyxy)]
            max_iou, object_index = max(ious, default=(0, 0))
            is_match = max_iou >= 0.5 and object_index in unmatched_indices
            scored_matches.append((score, is_match))
            if is_match:
                unmatched_indices.remove(object_index)
    is_true_positive = [is_match for _, is_match in sorted(scored_matches, reverse=True)]
    ranks = range(len(is_true_positive))
    precision = [sum(is_true_positive[: rank + 1]) / (rank + 1) for rank in ranks]
    object_count = sum(len(record.labels) for record in records)
    return sum(max(precision[rank:]) for rank in ranks if is_true_positive[rank]) / object_count


@pytest.mark.parametrize("seed", range(5))
def test_weighted_ap_matches_reference_on_repeated_scans(seed):
    rng = np.random.default_rng(seed)
    true_boxes = [make_random_boxes(rng, rng.integers(3)) for _ in range(15)]
    records = [make_record(*[(0, *box) for box in boxes]) for boxes in true_boxes]
    pred_boxes = [np.vstack([boxes + rng.uniform(0, 4), boxes, make_random_boxes(rng, 2)]) for boxes in true_boxes]
    detections = [make_detections(*[(0, rng.random(), *box) for box in boxes]) for boxes in pred_boxes]
    resample = rng.integers(15, size=15)
    (ranking,) = voc.rank_detections(records, detections, 1)
    expected = compute_reference_ap([records[index] for index in resample], [detections[index] for index in resample])
    weights = np.bincount(resample, minlength=15)[None]
    assert ranking.compute_average_precisions(weights)[0] == pytest.approx(expected)


def test_intervals_are_binomial_seeded_and_paired():
    def estimate_pd(hit_count):
        detections = [make_detections((0, 0.9, *BOX_A))] * hit_count + [make_detections()] * (100 - hit_count)
        return compute_metrics([make_record((0, *BOX_A))] * 100, detections, ("a",)).estimates["pd"]

    assert estimate_pd(50).interval == pytest.approx((0.4, 0.6), abs=0.011)
    assert (estimate_pd(50) - estimate_pd(50)).interval == (0, 0)
    assert (estimate_pd(55) - estimate_pd(50)).interval == pytest.approx((0.01, 0.1), abs=0.011)
