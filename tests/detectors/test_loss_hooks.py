"""A worked example of RetinaNet's loss, and the loss overrides that docs/extending.md shows."""

import math
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import logit

from tests.support import make_random_variables
from thz_jax.detectors import compact, retinanet
from thz_jax.detectors.interface import compute_eval_losses, make_dummy_batch
from thz_jax.structures.batch import PADDING, Targets

OBJECT_XYXY = [0, 0, 10, 10]
# Their IoUs with the object are 1, 0.5, 0.45 and 0.
ANCHORS_XYXY = np.float32([[0, 0, 10, 10], [0, 0, 10, 20], [0, 0, 10, 4.5], [50, 50, 60, 60]])
LOGITS = logit(np.float32([[0.1, 0.8], [0.5, 0.4], [0.9, 0.9], [0.2, 0.1]]))
OFFSETS = np.float32([[0.1, 0, 0, 0], [0, 0, 0, -1.5], [9, 9, 9, 9], [9, 9, 9, 9]])


def compute_retinanet_loss(box_xyxy, label, detector_class=retinanet.RetinaNet, **settings_fields):
    settings = retinanet.RetinaNetSettings(**settings_fields)

    @jax.jit
    def compute_loss_terms(targets):
        match = retinanet.assign_anchors(settings, ANCHORS_XYXY, (60, 60), targets)
        return detector_class(settings, 2).compute_image_loss(ANCHORS_XYXY, LOGITS, OFFSETS, targets, match)

    loss_terms = compute_loss_terms(Targets(boxes_xyxy=np.float32([box_xyxy]), labels=np.array([label])))
    return {name: float(term) for name, term in loss_terms.items()}


def sum_positive_focal_losses(*probabilities):
    return sum(-((1 - p) ** 2) * math.log(p) for p in probabilities)


def sum_negative_focal_losses(*probabilities):
    return sum(-0.25 * p**2 * math.log(1 - p) for p in probabilities)


def test_retinanet_loss_matches_worked_example():
    """The first two anchors are positive, the third is ignored, and the fourth is negative."""
    class_loss = sum_positive_focal_losses(0.8, 0.4) + sum_negative_focal_losses(0.1, 0.5, 0.2, 0.1)
    # The target offset of the second anchor's y2 is −10 px, or −10 / (20 × 0.2) = −2.5. With σ = 3, the error of 0.1
    # is below 1/9 and has the loss (3 × 0.1)² / 2, and the error of 1 has the loss 1 − 1/18.
    box_loss = 0.045 + 17 / 18
    expected = {"class": class_loss / 2, "box": box_loss / 2}
    assert compute_retinanet_loss(OBJECT_XYXY, label=1) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("settings_fields", "background_weight"),
    [({"loss": "cross_entropy"}, 1), ({"gamma": 0}, 0.25)],
    ids=["plain", "balanced"],
)
def test_retinanet_cross_entropy_matches_worked_example(settings_fields, background_weight):
    expected = -np.log([0.8, 0.4]).sum() - background_weight * np.log([0.9, 0.5, 0.8, 0.9]).sum()
    actual = compute_retinanet_loss(OBJECT_XYXY, label=1, **settings_fields)["class"]
    assert actual == pytest.approx(expected / 2, rel=1e-5)


def test_retinanet_loss_without_matching_anchor_depends_on_force_best_anchor():
    clean_scan_loss = compute_retinanet_loss([0, 0, 1, 1], label=PADDING)
    background_loss = sum_negative_focal_losses(0.1, 0.8, 0.5, 0.4, 0.9, 0.9, 0.2, 0.1)
    expected_background = pytest.approx({"class": background_loss, "box": 0}, rel=1e-5)
    assert clean_scan_loss == expected_background

    thin_xyxy = [50, 50, 52, 60]  # its IoU with the last anchor is 0.2
    assert compute_retinanet_loss(thin_xyxy, label=0, force_best_anchor=False) == expected_background
    forced_loss = sum_positive_focal_losses(0.2) + sum_negative_focal_losses(0.1, 0.8, 0.5, 0.4, 0.9, 0.9, 0.1)
    assert compute_retinanet_loss(thin_xyxy, label=0)["class"] == pytest.approx(forced_loss, rel=1e-5)


@pytest.fixture(scope="module")
def example_namespace():
    """The globals of the documented example that defines `GiouRetinaNet` and `FocalCompactSettings`."""
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class GiouRetinaNet" in code)
    namespace = {"__name__": "losses"}
    exec(example, namespace)
    return namespace


def test_retinanet_box_loss_can_be_overridden(example_namespace):
    default_losses = compute_retinanet_loss(OBJECT_XYXY, label=1)
    giou_losses = compute_retinanet_loss(OBJECT_XYXY, label=1, detector_class=example_namespace["GiouRetinaNet"])
    # The decoded boxes are (0.2, 0, 10, 10) and (0, 0, 10, 14).
    assert giou_losses == pytest.approx({"class": default_losses["class"], "box": (0.02 + 4 / 14) / 2}, rel=1e-4)


def test_compact_class_loss_can_be_overridden(example_namespace):
    fields = {"pretrained": "", "blocks": (1, 1, 1), "width": 4, "head_width": 4, "head_depth": 1}
    default_detector = compact.CompactSettings(**fields).build(2)
    focal_detector = example_namespace["FocalCompactSettings"](**fields).build(2)
    variables = make_random_variables(default_detector)
    # Both classes get the probability 0.5.
    variables["params"]["out"]["kernel"][..., 5:] = 0
    variables["params"]["out"]["bias"][5:] = 0
    batch = make_dummy_batch((32, 32))._replace(targets=Targets(np.float32([[[4, 4, 20, 20]]]), np.array([[1]])))

    @jax.jit
    def compute_both_losses(variables):
        return [compute_eval_losses(detector, variables, batch) for detector in (default_detector, focal_detector)]

    default_losses, focal_losses = compute_both_losses(variables)
    assert default_losses["class"] == pytest.approx(9 / 6 * math.log(2))
    assert focal_losses["class"] == pytest.approx(default_losses["class"] / 4)
    assert focal_losses["box"] == default_losses["box"]
    assert focal_losses["object"] == default_losses["object"]
