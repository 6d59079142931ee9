import jax
import numpy as np
import pytest

from tests.support import make_random_boxes, reference_iou
from thz_jax.ops import matching
from thz_jax.structures.batch import IGNORED, PADDING, Targets

match_anchors = jax.jit(matching.match_anchors)
match_points = jax.jit(matching.match_points)


@pytest.mark.parametrize("seed", range(6))
def test_match_anchors_matches_reference(seed):
    rng = np.random.default_rng(seed)
    anchors_xyxy = make_random_boxes(rng, 400, 30)
    targets = Targets(boxes_xyxy=make_random_boxes(rng, 5, 30), labels=np.array([0, 3, 1, IGNORED, PADDING]))
    valid_objects = range(3)
    valid_or_ignored_objects = range(4)
    ious = [[reference_iou(anchor, box) for anchor in anchors_xyxy] for box in targets.boxes_xyxy]
    forced_object_by_anchor = {}
    for object_index in valid_objects:
        unassigned_anchors = [index for index in range(400) if index not in forced_object_by_anchor]
        best_anchor = max(unassigned_anchors, key=ious[object_index].__getitem__)
        forced_object_by_anchor[best_anchor] = object_index

    match = jax.device_get(match_anchors(anchors_xyxy, targets, positive_iou=0.5, negative_iou=0.4))
    for anchor_index in range(400):
        anchor_ious = [row[anchor_index] for row in ious]
        best_object = max(valid_objects, key=anchor_ious.__getitem__)
        expected = forced_object_by_anchor.get(anchor_index, best_object if anchor_ious[best_object] >= 0.5 else None)
        actual = match.object_index[anchor_index] if match.positive[anchor_index] else None
        assert actual == expected
        is_background = all(anchor_ious[index] < 0.4 for index in valid_or_ignored_objects)
        assert match.negative[anchor_index] == (expected is None and is_background)


def test_objects_with_same_best_anchor_get_distinct_anchors():
    anchors_xyxy = np.array([[0.0, 0, 16, 16], [0, 0, 32, 32], [50, 50, 66, 66]])
    thin_objects = Targets(boxes_xyxy=np.array([[2.0, 2, 3, 9], [5, 2, 6, 9]]), labels=np.zeros(2, int))
    match = match_anchors(anchors_xyxy, thin_objects, positive_iou=0.5, negative_iou=0.4)
    assert match.positive.tolist() == [True, True, False]
    assert match.object_index[:2].tolist() == [0, 1]


def test_match_points_assigns_center_region():
    points_xy = np.array([[50.0, 50], [30, 30], [5, 5], [150, 150], [210, 210]])
    boxes_xyxy = np.array([[40.0, 40, 60, 60], [0, 0, 100, 100], [140, 140, 190, 190]])
    match = match_points(points_xy, Targets(boxes_xyxy, labels=np.array([0, 0, IGNORED])), min_radius_px=8)
    assert match.object_index[:2].tolist() == [0, 1]
    assert match.positive.tolist() == [True, True, False, False, False]
    assert match.negative.tolist() == [False, False, True, False, True]
