"""Depthwise convolution as a sum of shifted products. XLA's grouped convolution is many times slower on a CPU."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.ops.cpu.memory import pad_spatial, prevent_fusion

_MAX_TILE_SIZE = 10


@jax.custom_vjp
@jax.jit
def depthwise_conv(x: Array, kernel: Array) -> Array:
    """Computes a depthwise convolution with stride 1, padding every side with k // 2 zeros.

    Args:
      x: [B, H, W, C].
      kernel: [k, k, C].

    Returns:
      [B, H, W, C].
    """
    return prevent_fusion(_sum_shifted_products, pad_spatial(x, len(kernel) // 2), kernel)


def _sum_shifted_products(x: Array, kernel: Array) -> Array:
    """Computes the unpadded depthwise convolution of `x` [..., H, W, C] with `kernel` [..., h, w, C]."""
    kernel_height, kernel_width = kernel.shape[-3:-1]
    output_height = x.shape[-3] - kernel_height + 1
    output_width = x.shape[-2] - kernel_width + 1
    first_term, *other_terms = (
        x[..., i : i + output_height, j : j + output_width, :] * kernel[..., i : i + 1, j : j + 1, :]
        for i in range(kernel_height)
        for j in range(kernel_width)
    )
    return sum(other_terms, start=first_term)


def _compute_kernel_gradient(x: Array, grad_output: Array, kernel_size: int) -> Array:
    """Convolves each tile of `x` with the corresponding tile of `grad_output`, and sums over the tiles."""
    input_tiles = _split_into_tiles(x, halo=kernel_size // 2)
    gradient_tiles = _split_into_tiles(grad_output, halo=0)
    return prevent_fusion(_sum_shifted_products, input_tiles, gradient_tiles).sum(axis=(0, 1, 2))


def _split_into_tiles(x: Array, halo: int) -> Array:
    """Splits [B, H, W, C] into tiles [B, rows, columns, h, w, C], each extended by `halo` positions on every side."""
    height, width = x.shape[1:3]
    num_rows = math.ceil(height / _MAX_TILE_SIZE)
    num_columns = math.ceil(width / _MAX_TILE_SIZE)
    tile_height = math.ceil(height / num_rows)
    tile_width = math.ceil(width / num_columns)
    row_padding = (halo, halo + num_rows * tile_height - height)
    column_padding = (halo, halo + num_columns * tile_width - width)
    x = jnp.pad(x, [(0, 0), row_padding, column_padding, (0, 0)])

    def slice_tiles(x: Array, count: int, size: int, axis: int) -> list[Array]:
        return [jax.lax.slice_in_dim(x, i * size, (i + 1) * size + 2 * halo, axis=axis) for i in range(count)]

    x = jnp.stack(slice_tiles(x, num_rows, tile_height, axis=1), axis=1)  # [B, rows, h, padded width, C]
    return jnp.stack(slice_tiles(x, num_columns, tile_width, axis=3), axis=2)


def _depthwise_conv_fwd(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return depthwise_conv(x, kernel), (x, kernel)


def _depthwise_conv_bwd(residuals: tuple[Array, Array], grad_output: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    grad_input = depthwise_conv(grad_output, kernel[::-1, ::-1])
    return grad_input, _compute_kernel_gradient(x, grad_output, kernel_size=len(kernel))


depthwise_conv.defvjp(_depthwise_conv_fwd, _depthwise_conv_bwd)
