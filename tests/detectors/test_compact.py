from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import logit

from tests.support import make_random_variables
from thz_jax.detectors.compact import CompactSettings
from thz_jax.detectors.dense_predictions import DensePredictions, merge_tta_predictions
from thz_jax.detectors.interface import detect_objects, make_dummy_batch, prepare_inference_variables
from thz_jax.nets.convnext import ConvNeXtSettings
from thz_jax.training.eval_loop import compute_losses_and_detections


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="tiling and bfloat16_matmul apply only to a CPU")
def test_losses_and_detections_share_one_forward_pass_with_cpu_fast_paths(monkeypatch):
    monkeypatch.setattr("thz_jax.ops.cpu.memory._MAX_TILE_ELEMENTS", 2**13)
    settings = CompactSettings(
        pretrained="", backbone=ConvNeXtSettings(), blocks=(1, 1, 1), width=32, head_width=32, head_depth=1
    )
    detector = settings.build_with_precision("bfloat16", 2)
    variables = make_random_variables(detector)
    inference_variables = prepare_inference_variables(detector, variables)
    batch = make_dummy_batch((52, 52))
    pixels = np.random.default_rng(0).integers(0, 256, (1, 52, 52))
    batch = batch._replace(images=batch.images._replace(pixels=pixels))

    eval_step = jax.jit(partial(compute_losses_and_detections, detector)).lower(inference_variables, batch).compile()
    assert eval_step.as_text().count(" conditional(") == 4, "expected one for the stem and each depthwise convolution"

    detect_with_reference = jax.jit(partial(detect_objects, detector.clone(fast_paths=()), fast=True))
    expected, _ = detect_with_reference(variables, batch.images)
    actual = eval_step(inference_variables, batch)[1]
    assert 0 < abs(actual.scores[0, 0] / expected.scores[0, 0] - 1) < 0.01


def test_input_gamma_brightens_dark_pixels_and_preserves_black_and_white():
    def normalize_row(input_gamma, intensities):
        return CompactSettings(input_gamma=input_gamma).build(1).normalize_pixels(np.float32([[intensities]]))

    expected = normalize_row(1, [0, 0, 127.5, 255])
    np.testing.assert_allclose(normalize_row(0.5, [-3, 0, 63.75, 255]), expected, atol=1e-5)


def make_two_class_predictions(*rows):
    """Each row is (objectness, x1, y1, x2, y2, predicted class). The box of class 1 has a y2 that is larger by 10."""
    table = np.array(rows, np.float32)
    return DensePredictions(
        objectness_logits=logit(table[:, 0]),
        boxes_xyxy=table[:, 1:5],
        class_logits=99 * np.eye(2)[table[:, 5].astype(int)],
        class_boxes_xyxy=table[:, None, 1:5] + np.float32([[0, 0, 0, 0], [0, 0, 0, 10]]),
    )


def test_merge_tta_predictions_averages_boxes_scores_and_classes():
    first_pass = make_two_class_predictions([0.8, 0, 0, 20, 20, 0], [0.6, 50, 50, 70, 70, 1])
    second_pass = make_two_class_predictions([0.4, 1, 0, 21, 20, 1], [0.0, 90, 90, 99, 99, 0])
    boxes_xyxy, scores = jax.jit(merge_tta_predictions)([first_pass, second_pass], class_exponent=0.2)
    np.testing.assert_allclose(boxes_xyxy[:2, 0], [[0.2, 0, 20.2, 20], [50, 50, 70, 70]], atol=1e-4)
    np.testing.assert_allclose(boxes_xyxy[:2, 1, 3], [30, 80], atol=1e-4)
    np.testing.assert_allclose(scores[:2], [[0.6 * 0.8**0.2, 0.6 * 0.2**0.2], [0, 0.3]], atol=1e-5)
    assert not scores[2:].any()
