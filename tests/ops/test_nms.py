import jax
import numpy as np
import pytest

from tests.support import make_random_boxes, reference_nms
from thz_jax.metrics.detections import Detections
from thz_jax.ops.nms import nms, top_k


@pytest.mark.parametrize("length", [7, 500, 20_011])
def test_top_k_matches_sort(length):
    values = np.random.default_rng(0).normal(size=(2, length)).astype(np.float32)
    values[1, -4:] += 9  # four of the largest values are in the last group, which is padded
    top_values, top_indices = jax.jit(top_k, static_argnums=1)(values, 7)
    np.testing.assert_array_equal(top_indices, np.argsort(-values)[:, :7])
    np.testing.assert_array_equal(top_values, -np.sort(-values)[:, :7])


@pytest.mark.parametrize("seed", range(8))
def test_nms_matches_reference(seed):
    rng = np.random.default_rng(seed)
    boxes_xyxy = make_random_boxes(rng, 60, 20)
    scores = rng.uniform(0.1, 1, 60)
    labels = rng.integers(0, 3, 60)

    expected_indices = reference_nms(boxes_xyxy, scores, labels, 0.2)
    kept_indices, kept_scores = nms(boxes_xyxy, scores, groups=labels, iou_threshold=0.2, max_outputs=70)
    assert len(expected_indices) < 60
    assert kept_indices[kept_scores > 0].tolist() == expected_indices

    class_agnostic_indices = reference_nms(boxes_xyxy, scores, np.zeros_like(labels), 0.5)
    detections = Detections.from_unsorted(boxes_xyxy, scores, labels).class_agnostic_nms()
    assert detections.scores.tolist() == scores[class_agnostic_indices].tolist()
