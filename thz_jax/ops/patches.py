"""Patch extraction (im2col), which turns a convolution into a matmul."""

import jax
import jax.numpy as jnp
from jax import Array


def extract_patches3x3(x: Array, stride: int) -> Array:
    """Returns the unpadded 3 × 3 patches of `x` [B, H, W, C] at `stride`, as [B, H', W', 9 * C]."""
    for axis in (2, 1):
        # Stacks and then flattens, because XLA does not fuse a concatenation along the last axis.
        shifted = [jax.lax.slice_in_dim(x, shift, x.shape[axis] - 2 + shift, stride, axis) for shift in range(3)]
        x = jax.lax.collapse(jnp.stack(shifted, axis=3), 3)
    return x
