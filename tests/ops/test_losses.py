import math

import jax
import numpy as np
import pytest

from thz_jax.ops import losses

LOGITS = np.linspace(-6, 6, 14, dtype=np.float32)
PROBABILITIES = [1 / (1 + math.exp(-logit)) for logit in LOGITS]


@pytest.mark.parametrize(("alpha_object", "alpha_background", "gamma"), [(1, 0.25, 2), (0.25, 0.75, 0.5), (1, 1, 0)])
def test_focal_loss_matches_formula_and_has_finite_gradient(alpha_object, alpha_background, gamma):
    is_object = np.arange(14) % 2 == 0

    def compute_loss(logits):
        return losses.focal_loss(logits, is_object, alpha_object, alpha_background, gamma)

    expected = [
        -alpha_object * (1 - p) ** gamma * math.log(p) if target else -alpha_background * p**gamma * math.log(1 - p)
        for p, target in zip(PROBABILITIES, is_object, strict=True)
    ]
    np.testing.assert_allclose(compute_loss(LOGITS), expected, rtol=1e-4)
    saturated_gradient = jax.grad(lambda logits: compute_loss(logits).sum())(LOGITS * 50)
    assert np.isfinite(saturated_gradient).all()


def test_quality_focal_loss_matches_formula():
    expected = [-((p - 0.7) ** 2) * (0.7 * math.log(p) + 0.3 * math.log(1 - p)) for p in PROBABILITIES]
    np.testing.assert_allclose(losses.quality_focal_loss(LOGITS, np.float32(0.7)), expected, rtol=1e-4)


def test_smooth_l1_matches_formula():
    errors = LOGITS / 20
    expected = [4.5 * error * error if abs(error) < 1 / 9 else abs(error) - 1 / 18 for error in errors]
    np.testing.assert_allclose(losses.smooth_l1(errors, sigma=3), expected, rtol=1e-5)
