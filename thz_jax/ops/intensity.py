"""Pointwise transforms of pixel intensities."""

import jax.numpy as jnp
from jax import Array


def apply_gamma(intensities: Array, gamma: Array | float) -> Array:
    """Computes max(intensities, 0) ** gamma, with a finite gradient. NaN propagates.

    For gamma < 1 the derivative of the power is infinite at 0. Here it is 0 at and below 0, like that of ReLU.

    Args:
      intensities: [...] floats.
      gamma: Positive exponent.

    Returns:
      [...] corrected intensities.
    """
    is_black = intensities <= 0
    # The inner `where` is required: the backward pass of the outer one multiplies the power's derivative by 0.
    return jnp.where(is_black, 0, jnp.where(is_black, 1, intensities) ** gamma)
