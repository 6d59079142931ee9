import math

import jax
import numpy as np
import pytest

from tests.support import make_random_boxes, reference_iou
from thz_jax.metrics import detections
from thz_jax.ops import boxes


@pytest.mark.parametrize("seed", range(8))
def test_pairwise_iou_matches_reference(seed):
    rng = np.random.default_rng(seed)
    boxes1 = make_random_boxes(rng, 12)
    boxes2 = make_random_boxes(rng, 9)
    expected = [[reference_iou(box1, box2) for box2 in boxes2] for box1 in boxes1]
    np.testing.assert_allclose(boxes.pairwise_iou(boxes1, boxes2), expected, atol=1e-5)
    np.testing.assert_allclose(detections.pairwise_iou(boxes1, boxes2), expected, atol=1e-5)


def test_generalized_iou_matches_worked_example():
    box = np.array([0.0, 0, 2, 2])
    assert boxes.generalized_iou(box, box + 1) == pytest.approx(1 / 7 - 2 / 9)
    assert boxes.generalized_iou(box, box) == 1


def test_iou_of_empty_boxes_is_zero():
    assert boxes.iou(np.zeros(4), np.zeros(4)) == 0


def reference_complete_iou(a, b):
    diagonal = math.hypot(max(a[2], b[2]) - min(a[0], b[0]), max(a[3], b[3]) - min(a[1], b[1]))
    distance = math.hypot(a[0] + a[2] - b[0] - b[2], a[1] + a[3] - b[1] - b[3]) / 2
    v = 4 / math.pi**2 * (math.atan2(a[2] - a[0], a[3] - a[1]) - math.atan2(b[2] - b[0], b[3] - b[1])) ** 2
    return reference_iou(a, b) - (distance / diagonal) ** 2 - v * v / (1 - reference_iou(a, b) + v)


def test_complete_iou_matches_reference():
    rng = np.random.default_rng(0)
    boxes1 = make_random_boxes(rng, 60, 30)
    boxes2 = make_random_boxes(rng, 60, 30)
    expected = [reference_complete_iou(a, b) for a, b in zip(boxes1.tolist(), boxes2.tolist(), strict=True)]
    np.testing.assert_allclose(boxes.complete_iou(boxes1, boxes2), expected, atol=1e-5)


def test_complete_iou_of_identical_boxes_is_one_with_finite_gradient():
    box = make_random_boxes(np.random.default_rng(0), 60, 30)[0]
    value, gradient = jax.value_and_grad(boxes.complete_iou)(box, box)
    assert value == pytest.approx(1)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("seed", range(8))
def test_corner_offsets_round_trip(seed):
    rng = np.random.default_rng(seed)
    boxes_xyxy = make_random_boxes(rng, 20)
    anchors_xyxy = make_random_boxes(rng, 20)
    offsets = boxes.encode_corner_offsets(boxes_xyxy, anchors_xyxy, std=0.2)
    np.testing.assert_allclose(boxes.decode_corner_offsets(offsets, anchors_xyxy, std=0.2), boxes_xyxy, atol=1e-3)


def test_box_deltas_round_trip():
    rng = np.random.default_rng(0)
    boxes_xyxy = make_random_boxes(rng, 50)
    anchors_xyxy = make_random_boxes(rng, 50)
    deltas = boxes.encode_box_deltas(boxes_xyxy, anchors_xyxy)
    np.testing.assert_allclose(boxes.decode_box_deltas(deltas, anchors_xyxy), boxes_xyxy, atol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_transform_boxes_preserves_iou(seed):
    rng = np.random.default_rng(seed)
    boxes1 = make_random_boxes(rng, 20)
    boxes2 = make_random_boxes(rng, 20)
    scale_xy = rng.uniform(0.5, 2, 2) * rng.choice([-1, 1], 2)
    affine = np.column_stack([np.diag(scale_xy), rng.uniform(-9, 9, 2)])
    actual = boxes.pairwise_iou(boxes.transform_boxes(boxes1, affine), boxes.transform_boxes(boxes2, affine))
    np.testing.assert_allclose(actual, boxes.pairwise_iou(boxes1, boxes2), atol=1e-4)
