import jax
import numpy as np
import pytest

from tests.support import make_random_boxes, make_random_variables, reference_nms
from thz_jax.detectors import faster_rcnn
from thz_jax.detectors.interface import compute_eval_losses
from thz_jax.ops import boxes
from thz_jax.structures.batch import IGNORED, PADDING, Batch, Images, Targets


def make_random_rois(rng, num_rois):
    return faster_rcnn.LabeledRois(
        boxes_xyxy=make_random_boxes(rng, num_rois, 12) * 5,
        valid=rng.random(num_rois) < 0.9,
        labels=rng.integers(0, 2, num_rois),
        target_deltas=None,
    )


@pytest.mark.parametrize("num_samples", [16, 200])
def test_sample_hard_rois_matches_reference(num_samples):
    rng = np.random.default_rng(num_samples)
    rois = make_random_rois(rng, 150)
    rois.boxes_xyxy[75:] = rois.boxes_xyxy[:75] + 0.3
    losses = rng.exponential(size=150).astype(np.float32)
    valid_indices = np.flatnonzero(rois.valid)
    expected = valid_indices[
        reference_nms(rois.boxes_xyxy[rois.valid], losses[rois.valid], rois.labels[rois.valid], 0.7)
    ]
    indices, valid = jax.jit(faster_rcnn.sample_hard_rois, static_argnums=2)(rois, losses, num_samples)
    assert len(expected) < len(valid_indices)
    assert indices[valid].tolist() == expected[:num_samples].tolist()


def test_sample_random_rois_selects_one_quarter_foreground():
    rng = np.random.default_rng(0)
    rois = make_random_rois(rng, 150)
    indices, valid = jax.jit(faster_rcnn.sample_random_rois, static_argnums=2)(rois, rng.random(150), 16)
    assert valid.all()
    assert rois.valid[indices].all()
    assert len(set(indices.tolist())) == 16
    assert rois.labels[indices].sum() == 4


def test_label_rois_assigns_labels_and_target_deltas():
    targets = Targets(np.float32([[10, 10, 50, 50], [80, 80, 99, 99], [0, 0, 1, 1]]), np.array([4, IGNORED, PADDING]))
    proposals_xyxy = np.float32([[12, 8, 55, 50], [10, 10, 28, 50], [81, 80, 99, 99], [10, 10, 50, 50]])
    rois = jax.jit(faster_rcnn.label_rois)(proposals_xyxy, np.array([True, True, True, False]), targets)
    assert np.where(rois.valid, rois.labels, -1).tolist() == [5, 0, -1, -1, 5, -1, -1]
    decoded_xyxy = boxes.decode_box_deltas(rois.target_deltas[0] * np.array([0.1, 0.1, 0.2, 0.2]), proposals_xyxy[0])
    np.testing.assert_allclose(decoded_xyxy, [10, 10, 50, 50], atol=1e-4)


def test_ohem_gives_higher_roi_loss_than_random_sampling():
    settings = faster_rcnn.FasterRcnnSettings(blocks=(1,) * 5, width=2, head_width=8, proposals=40, regions=4)
    images = Images(pixels=np.random.default_rng(0).integers(0, 255, (1, 96, 96), np.uint8), to_scan=None)
    batch = Batch(images, Targets(np.float32([[[20, 20, 60, 70]]]), np.array([[0]])))
    variables = make_random_variables(settings.build(2))

    def compute_roi_loss(ohem):
        detector = settings.model_copy(update={"ohem": ohem}).build(2)
        return jax.jit(compute_eval_losses, static_argnums=0)(detector, variables, batch)["region"]

    assert 0 < compute_roi_loss(ohem=False) < compute_roi_loss(ohem=True) < np.inf
