"""RetinaNet's anchor assignment, and the sparse evaluation of its box head."""

from functools import partial

import jax
import numpy as np
import pytest

from tests.support import make_random_boxes, make_random_variables
from thz_jax.config import load_config, resolve_settings
from thz_jax.detectors import retinanet
from thz_jax.detectors.ensemble import EnsembleSettings, merge_member_variables
from thz_jax.detectors.interface import compute_eval_losses, detect_objects
from thz_jax.ops import anchors, boxes
from thz_jax.ops.matching import match_anchors
from thz_jax.structures.batch import PADDING, Batch, Images, Targets

SETTINGS = retinanet.RetinaNetSettings(depth=10, width=4, min_level=2, max_level=3, head_width=8, head_depth=2)
IMAGES = Images(
    pixels=np.random.default_rng(0).integers(0, 255, (2, 260, 190), np.uint8),
    to_scan=np.tile(np.eye(2, 3) / 260, (2, 1, 1)),
)
VARIABLES = make_random_variables(SETTINGS.build(2))


def detect_candidates(detector, variables, images):
    _, before_nms = detect_objects(detector, variables, images, fast=True)
    return before_nms


@pytest.fixture(scope="module")
def candidate_scores():
    return np.asarray(jax.jit(partial(detect_candidates, SETTINGS.build(2)))(VARIABLES, IMAGES).scores)


def run_sparse_and_dense(function, settings, *args):
    """Returns `function(detector, *args)` with the fast paths and without them."""
    detector = settings.build(2)
    sparse = jax.jit(partial(function, detector)).lower(*args)
    dense = jax.jit(partial(function, detector.clone(fast_paths=()))).lower(*args)
    sparse_hlo = sparse.as_text()
    dense_hlo = dense.as_text()
    assert sparse_hlo.count("stablehlo.convolution") != dense_hlo.count("stablehlo.convolution")
    assert sparse_hlo.count("stablehlo.gather") > dense_hlo.count("stablehlo.gather"), "expected window extraction"
    return sparse.compile()(*args), dense.compile()(*args)


def test_sparse_box_head_matches_dense_loss_and_gradient():
    # In a corner, overlapping the first, long and thin, and in the opposite corner.
    boxes_xyxy = [
        [[0, 0, 20, 24], [6, 4, 30, 40], [90, 5, 92, 250]],
        [[170, 235, 190, 260], [0, 0, 1, 1], [0, 0, 1, 1]],
    ]
    batch = Batch(IMAGES, Targets(np.float32(boxes_xyxy), np.array([[0, 1, 0], [1, PADDING, PADDING]])))

    def compute_total_loss(detector, params):
        return sum(compute_eval_losses(detector, {**VARIABLES, "params": params}, batch).values()).sum()

    compute_loss_and_gradient = jax.value_and_grad(compute_total_loss, argnums=1)
    sparse, dense = run_sparse_and_dense(compute_loss_and_gradient, SETTINGS, VARIABLES["params"])
    for actual, expected in zip(jax.tree.leaves(sparse), jax.tree.leaves(dense), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def stack_candidate_fields(candidates):
    """Returns [B, K, 6]: the box, 10 times the score, and the label."""
    return np.concatenate([candidates.boxes_xyxy, 10 * candidates.scores[..., None], candidates.labels[..., None]], -1)


@pytest.mark.parametrize("num_candidates", [6, 600], ids=["few tiles", "dense fallback"])
def test_sparse_box_head_matches_dense_detections(candidate_scores, num_candidates):
    settings = SETTINGS.model_copy(update={"min_score": float(candidate_scores[:, num_candidates].max())})
    sparse, dense = run_sparse_and_dense(detect_candidates, settings, VARIABLES, IMAGES)
    valid = dense.scores > 0
    assert valid.any()
    np.testing.assert_allclose(sparse.scores[valid], dense.scores[valid], atol=1e-6)
    # Candidates with nearly equal scores may be in either order, so the rows are compared as sets.
    sparse_rows = stack_candidate_fields(sparse)
    dense_rows = stack_candidate_fields(dense)
    for image_index, image_valid in enumerate(valid):
        differences = sparse_rows[image_index, image_valid][:, None] - dense_rows[image_index, image_valid]
        is_equal = np.abs(differences).max(axis=-1) < 1e-5
        assert is_equal.any(axis=0).all()
        assert is_equal.any(axis=1).all()


def test_candidates_below_min_score_are_padding(candidate_scores):
    min_score = float(candidate_scores[0, 5:7].mean())
    detector = SETTINGS.model_copy(update={"min_score": min_score}).build(2)
    candidates = jax.jit(partial(detector.apply, fast=True, method="candidates"))(VARIABLES, IMAGES)
    assert (candidates.scores[0, :6] >= min_score).all()
    assert not candidates.scores[0, 6:].any()


def test_ensemble_fuses_computed_boxes_below_min_score_of_member(candidate_scores):
    """Two copies of one network fuse to its own detections, including those that the tiles would not cover."""
    member = SETTINGS.model_copy(update={"min_score": float(candidate_scores[:, 2].max())})
    ensemble = EnsembleSettings(members=(member, member), weights=(1, 1)).build(2)
    fused = jax.jit(partial(detect_candidates, ensemble))(merge_member_variables([VARIABLES] * 2), IMAGES)
    dense = jax.jit(partial(detect_candidates, SETTINGS.build(2).clone(fast_paths=())))(VARIABLES, IMAGES)

    for scores, fused_rows, dense_rows in zip(
        fused.scores, stack_candidate_fields(fused), stack_candidate_fields(dense), strict=True
    ):
        assert ((scores > 0) & (scores < member.min_score)).sum() > 50
        differences = np.abs(fused_rows[scores > 0][:, None] - dense_rows).max(axis=-1)
        assert differences.min(axis=1).max() < 1e-4


def test_hem_keras_ignores_anchors_centered_outside_image():
    # At stride 8 the last column is centered on x = 20, which is the border, and the last row on y = 28, inside it.
    image_hw = (29, 20)
    anchors_xyxy = anchors.generate_grid_anchors((4, 3), 8, retinanet.compute_anchor_shapes(SETTINGS, level=3))
    is_outside = np.broadcast_to(np.array([False, False, True])[:, None], (4, 3, 9)).ravel()
    targets = Targets(np.float32([[4, 4, 36, 36]]), np.array([0]))  # equal to an anchor of the last column

    def assign_with_config(name, **overrides):
        fields = {f"model.{field}": value for field, value in overrides.items()}
        settings = resolve_settings(load_config(name), fields).model
        return jax.device_get(jax.jit(partial(retinanet.assign_anchors, settings, anchors_xyxy, image_hw))(targets))

    default_match = assign_with_config("hem")
    assert default_match.positive[is_outside].any()
    assert default_match.negative[is_outside].any()
    keras_match = assign_with_config("hem_keras")
    np.testing.assert_array_equal(keras_match.positive, default_match.positive & ~is_outside)
    np.testing.assert_array_equal(keras_match.negative, default_match.negative & ~is_outside)
    forced_match = assign_with_config("hem_keras", force_best_anchor=True, positive_iou=0.99)
    assert forced_match.positive.sum() == forced_match.positive[~is_outside].sum() == 1


@pytest.mark.parametrize("positive_iou", [0.4, 0.5, 0.7])
def test_positive_anchors_of_each_object_fit_in_one_window(positive_iou):
    settings = SETTINGS.model_copy(update={"positive_iou": positive_iou})
    stride_px = 4
    anchors_xyxy = anchors.generate_grid_anchors(
        (40, 40), stride_px, retinanet.compute_anchor_shapes(settings, level=2)
    )
    boxes_xyxy = make_random_boxes(np.random.default_rng(0), 300, 120).reshape(100, 3, 4)
    match_image = partial(match_anchors, anchors_xyxy, positive_iou=positive_iou, negative_iou=0.4)
    match = jax.jit(jax.vmap(match_image))(Targets(boxes_xyxy, labels=np.zeros((100, 3), int)))

    positions_xy = np.asarray(boxes.compute_center_xy(anchors_xyxy)) / stride_px
    extents = [
        np.ptp(positions_xy[assignment == object_index], axis=0).max() + 1
        for assignment in np.where(match.positive, match.object_index, -1)
        for object_index in range(3)
    ]
    assert max(extents) <= retinanet.compute_positive_window_size(settings)
