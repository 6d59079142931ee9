"""Convolutions as matmuls. On a CPU, XLA's convolution has slow gradients and no Winograd algorithm."""

import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.ops.cpu import bfloat16
from thz_jax.ops.cpu.memory import pad_spatial
from thz_jax.ops.cpu.winograd import winograd_conv3x3
from thz_jax.ops.patches import extract_patches3x3

# Below these sizes, rearranging the data costs more than it saves.
_MIN_CHANNELS = 32
_MIN_WINOGRAD_BATCH_POSITIONS = 250

# From these sizes on, Winograd (a quarter of the multiplications) is faster than bfloat16 (twice the throughput).
_PREFER_WINOGRAD_MIN_IMAGE_POSITIONS = 4000
_PREFER_WINOGRAD_MIN_CHANNELS = 192


def convolve_by_matmul(x: Array, kernel: Array, stride: int, padding: int, bfloat16_matmul: bool) -> Array | None:
    """Computes a convolution with the fastest matmul-based algorithm for its shape.

    Args:
      x: [B, H, W, C] float32.
      kernel: [k, k, C, K].
      stride: Stride on both spatial axes.
      padding: Number of zeros on every side, either 0 or k // 2.
      bfloat16_matmul: Whether the matmul operands may be rounded to bfloat16.

    Returns:
      [B, H', W', K], or None if no algorithm here is faster than XLA's convolution.
    """
    batch_size, height, width, _ = x.shape
    kernel_size, _, in_channels, out_channels = kernel.shape
    min_channels = min(in_channels, out_channels)
    if kernel_size == 1:
        strided = jax.lax.slice(x, start_indices=(0, 0, 0, 0), limit_indices=x.shape, strides=(1, stride, stride, 1))
        return pointwise_conv(strided, kernel[0, 0], bfloat16_matmul)
    if kernel_size != 3 or min_channels < _MIN_CHANNELS:
        return None
    if stride > 1 and not (bfloat16_matmul and padding):
        patches = extract_patches3x3(pad_spatial(x, padding), stride)
        return pointwise_conv(patches, kernel.reshape(-1, out_channels), bfloat16_matmul)

    prefer_winograd = (
        stride == 1
        and height * width >= _PREFER_WINOGRAD_MIN_IMAGE_POSITIONS
        and min_channels >= _PREFER_WINOGRAD_MIN_CHANNELS
    )
    if bfloat16_matmul and not prefer_winograd:
        y = bfloat16.conv3x3(x, kernel, stride)
    elif batch_size * height * width >= _MIN_WINOGRAD_BATCH_POSITIONS:
        y = winograd_conv3x3(x, kernel)
    else:
        return None
    # Both algorithms always pad by 1.
    return y if padding else y[:, 1:-1, 1:-1]


def is_bfloat16_eligible(kernel: Array) -> bool:
    """Returns True if a layer with this `kernel` [..., C, K] has enough channels to benefit from a bfloat16 matmul."""
    return min(kernel.shape[-2:]) >= _MIN_CHANNELS


def pointwise_conv(x: Array, weights: Array, bfloat16_matmul: bool) -> Array:
    """Returns `x` [B, H, W, C] @ `weights` [C, K], with bfloat16 operands if `bfloat16_matmul` is set and eligible."""
    if bfloat16_matmul and is_bfloat16_eligible(weights):
        return bfloat16.pointwise_conv(x, weights)
    return _float32_matmul(x, weights)


@jax.custom_vjp
def _float32_matmul(x: Array, weights: Array) -> Array:
    return x @ weights


def _float32_matmul_fwd(x: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    return x @ weights, (x, weights)


def _float32_matmul_bwd(residuals: tuple[Array, Array], grad_output: Array) -> tuple[Array, Array]:
    # For a single matmul XLA would transpose one operand, which is slow. A batched matmul reads both in place.
    x, weights = residuals
    first_half, second_half = jnp.einsum("bnc,bnk->bck", _split_rows_in_half(x), _split_rows_in_half(grad_output))
    return grad_output @ weights.T, first_half + second_half


_float32_matmul.defvjp(_float32_matmul_fwd, _float32_matmul_bwd)


def _split_rows_in_half(x: Array) -> Array:
    """Reshapes [..., C] to [2, N, C], appending a row of zeros if the row count is odd."""
    rows = x.reshape(-1, x.shape[-1])
    return jnp.pad(rows, ((0, len(rows) % 2), (0, 0))).reshape(2, -1, x.shape[-1])
