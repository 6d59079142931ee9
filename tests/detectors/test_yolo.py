from functools import partial

import jax
import numpy as np
import pytest

from tests.support import make_random_boxes
from thz_jax.detectors import yolo
from thz_jax.detectors.interface import init_variables
from thz_jax.nets.darknet import drop_block, mish
from thz_jax.nets.yolo_necks import spatial_pyramid_pool
from thz_jax.ops import matching
from thz_jax.structures.batch import IGNORED, PADDING, Targets

IMAGE_AREA_PX = 128**2
SHAPE_HW_BY_LEVEL = {3: (16, 16), 4: (8, 8), 5: (4, 4)}
V3_SETTINGS = yolo.YoloSettings()
V4_SETTINGS = yolo.YoloSettings(kind="yolov4", anchors=yolo.V4_ANCHORS)
V3_GRID = yolo.make_anchor_grid(V3_SETTINGS, SHAPE_HW_BY_LEVEL)


@jax.jit
def match_to_grid(grid, boxes_xyxy, positive_iou):
    targets = Targets(boxes_xyxy, labels=np.zeros(len(boxes_xyxy), int))
    return matching.match_shapes(grid.center_xy, grid.size_wh, grid.stride_px, targets, positive_iou)


def list_positive_anchors(boxes_xyxy, positive_iou=None):
    """Returns a sorted row [object index, width, height, center x, center y] for each positive anchor."""
    match = match_to_grid(V3_GRID, np.float32(boxes_xyxy), positive_iou)
    table = np.column_stack([match.object_index, V3_GRID.size_wh, V3_GRID.center_xy])
    return sorted(table[np.asarray(match.positive)].tolist())


def make_zero_predictions(grid, num_classes):
    num_anchors = len(grid.center_xy)
    return yolo.YoloPredictions(
        center_logits=np.zeros((num_anchors, 2)),
        log_scale_wh=np.zeros((num_anchors, 2)),
        objectness_logits=np.zeros(num_anchors),
        class_logits=np.zeros((num_anchors, num_classes)),
    )


def test_object_matches_anchor_with_highest_shape_iou_in_its_grid_cell():
    assert list_positive_anchors([[20, 10, 50, 70]]) == [[0, 30, 61, 40, 40]]
    positive_anchors = list_positive_anchors([[20, 10, 50, 70]], positive_iou=0.3)
    assert [row[1:3] for row in positive_anchors] == [[30, 61], [33, 23], [62, 45]]


def test_objects_in_same_grid_cell_or_outside_image_get_an_anchor():
    assert [row[:3] for row in list_positive_anchors([[20, 10, 50, 70]] * 2)] == [[0, 30, 61], [1, 62, 45]]
    assert len(list_positive_anchors([[120, 10, 140, 40]])) == 1


def test_anchor_is_not_background_above_ignore_iou_or_inside_ignored_box():
    is_selected = (np.hstack([V3_GRID.center_xy, V3_GRID.size_wh]) == (56, 40, 30, 61)).all(axis=1)
    anchor_index = int(np.flatnonzero(is_selected)[0])

    @jax.jit
    @jax.grad
    def compute_object_loss_gradient(predictions, targets):
        return yolo.yolo_loss(V3_SETTINGS, V3_GRID, IMAGE_AREA_PX, predictions, targets)["object"]

    def is_trained_as_background(center_x_logit, label):
        predictions = make_zero_predictions(V3_GRID, num_classes=1)
        predictions.center_logits[anchor_index, 0] = center_x_logit
        targets = Targets(np.float32([[32, 10, 62, 70]]), np.array([label]))
        return compute_object_loss_gradient(predictions, targets).objectness_logits[anchor_index] > 0

    assert is_trained_as_background(center_x_logit=0, label=0)
    assert is_trained_as_background(center_x_logit=-9, label=PADDING)
    assert not is_trained_as_background(center_x_logit=-9, label=0)
    assert not is_trained_as_background(center_x_logit=0, label=IGNORED)


@pytest.mark.parametrize("settings", [V3_SETTINGS, V4_SETTINGS], ids=["v3", "v4"])
def test_box_encoding_round_trips(settings):
    grid = yolo.make_anchor_grid(settings, SHAPE_HW_BY_LEVEL)
    boxes_xyxy = make_random_boxes(np.random.default_rng(0), 12, 80)
    match = match_to_grid(grid, boxes_xyxy, positive_iou=0.2)
    target_boxes_xyxy = boxes_xyxy[match.object_index]
    relative_xy, log_scale_wh = jax.jit(grid.encode_boxes)(target_boxes_xyxy)
    assert (np.abs(relative_xy[match.positive] - 0.5) <= 0.5).all()
    np.testing.assert_allclose(jax.jit(grid.decode_boxes)(relative_xy, log_scale_wh), target_boxes_xyxy, atol=1e-3)


def test_v4_loss_matches_worked_example():
    """The target is one 40 × 30 box, and all network outputs are 0."""
    settings = V4_SETTINGS.model_copy(
        update={"anchors": (40, 30, 20, 30, 8, 8, 40, 60, *[300] * 10), "ignore_iou": 1.0}
    )
    grid = yolo.make_anchor_grid(settings, SHAPE_HW_BY_LEVEL)
    targets = Targets(np.float32([[24, 21, 64, 51]]), np.array([1]))
    compute_loss = jax.jit(partial(yolo.yolo_loss, settings, grid, IMAGE_AREA_PX))
    losses = compute_loss(make_zero_predictions(grid, num_classes=3), targets)

    def compute_aspect_term(iou, width, height):
        v = 4 / np.pi**2 * (np.arctan(40 / 30) - np.arctan(width / height)) ** 2
        return v**2 / (1 - iou + v)

    # Three anchors have a shape IoU above 0.213. Two are centered on the box center (44, 36), the third on (40, 40).
    third_iou = 36 * 30 / (40 * 30 + 40 * 60 - 36 * 30)
    ciou_losses = [
        0,
        0.5 + compute_aspect_term(0.5, 20, 30),
        1 - third_iou + 32 / (44**2 + 60**2) + compute_aspect_term(third_iou, 40, 60),
    ]
    assert losses["box"] == pytest.approx((2 - 40 * 30 / IMAGE_AREA_PX) * sum(ciou_losses), rel=1e-4)
    assert losses["object"] == pytest.approx(len(grid.center_xy) * np.log(2), rel=1e-4)
    assert losses["class"] == pytest.approx(3 * 3 * np.log(2), rel=1e-4)


def test_empty_anchors_are_fitted_by_k_means():
    centroids_wh = np.array([(4 * 1.6**index, 6 * 1.6**index) for index in range(9)])
    sizes_wh = centroids_wh.repeat(30, axis=0) * np.random.default_rng(0).uniform(0.95, 1.05, (270, 2))
    unfitted = yolo.YoloSettings(anchors=())
    np.testing.assert_allclose(unfitted.fitted_to(sizes_wh).anchors, centroids_wh.ravel(), rtol=0.03)
    assert unfitted.fitted_to(np.array([[5, 7]])).anchors == (5, 7) * 9
    assert V3_SETTINGS.fitted_to(sizes_wh) == V3_SETTINGS


@pytest.mark.parametrize(("kind", "num_convs", "num_stacks"), [("yolov3", 5, 3), ("yolov4", 9, 6)])
def test_neck_uses_stored_weight_keys(kind, num_convs, num_stacks):
    detector = yolo.YoloSettings(kind=kind, blocks=(1,) * 5, width=2, neck_depth=1).build(1)
    neck = jax.eval_shape(partial(init_variables, detector), jax.random.key(0))["params"]["neck"]
    conv_keys = {f"Unit_{index}" for index in range(num_convs)}
    stack_keys = {f"Alternating_{index}" for index in range(num_stacks)}
    assert set(neck) == conv_keys | stack_keys
    assert set(neck["Alternating_0"]) == {"Unit_0"}


def test_mish_matches_formula():
    x = np.float32([-30, -2, 0, 0.5, 3, 90])
    np.testing.assert_allclose(mish(x), x * np.tanh(np.logaddexp(x, 0)), rtol=1e-5, atol=1e-7)


def test_spatial_pyramid_pool_has_windows_of_13_9_and_5():
    impulse = np.zeros((1, 21, 21, 1), np.float32)
    impulse[0, 10, 10] = 1
    assert spatial_pyramid_pool(impulse).sum(axis=(0, 1, 2)).tolist() == [13**2, 9**2, 5**2, 1]


def test_drop_block_zeroes_contiguous_regions_and_preserves_mean():
    ones = np.ones((2, 60, 60, 16), np.float32)
    output = np.asarray(jax.jit(drop_block, static_argnums=1)(ones, 0.1, jax.random.key(0)))
    is_dropped = output == 0
    assert is_dropped.mean() == pytest.approx(0.1, abs=0.025)
    assert output.mean() == pytest.approx(1, abs=1e-3)
    assert is_dropped[:, 1:][is_dropped[:, :-1]].mean() > 0.8, "the value below a dropped one is usually dropped too"
