import jax
import numpy as np
import pytest

from tests.support import make_random_variables
from thz_jax.detectors.compact import CompactSettings
from thz_jax.detectors.interface import compute_eval_losses, make_dummy_batch
from thz_jax.ops.intensity import apply_gamma

INTENSITIES = np.float32([-0.5, 0, 1e-30, *np.arange(1, 256) / 255])


@pytest.mark.parametrize("gamma", [0.01, 0.6, 1.5])
def test_apply_gamma_equals_power_and_has_finite_gradient(gamma):
    intensities = np.append(INTENSITIES, np.float32("nan"))
    expected = jax.jit(lambda x: x.clip(0) ** gamma)(intensities)
    np.testing.assert_array_equal(jax.jit(lambda x: apply_gamma(x, gamma))(intensities), expected)

    gradient = jax.jit(jax.grad(lambda x: apply_gamma(x, gamma).sum()))(INTENSITIES)
    assert gradient[:2].tolist() == [0, 0]
    np.testing.assert_allclose(gradient[2:], gamma * INTENSITIES[2:].astype(float) ** (gamma - 1), rtol=1e-4)


def test_loss_gradient_is_finite_at_black_input_pixels():
    settings = CompactSettings(
        pretrained="", input_gamma=0.6, zoom=0.75, blocks=(1, 1, 1), width=4, head_width=4, head_depth=1
    )
    detector = settings.build(2)
    variables = make_random_variables(detector)
    batch = make_dummy_batch((32, 32))
    pixels = np.random.default_rng(0).uniform(0, 255, (1, 32, 32)).astype(np.float32)
    pixels[:, :16] = 0

    def compute_total_loss(pixels):
        losses = compute_eval_losses(detector, variables, batch._replace(images=batch.images._replace(pixels=pixels)))
        return sum(losses.values()).sum()

    gradient = jax.jit(jax.grad(compute_total_loss))(pixels)
    assert np.isfinite(gradient).all()
    assert gradient[:, 16:].any()
