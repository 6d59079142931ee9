"""Convolutions and related operators that dispatch to the fastest implementation for the device.

The optimized implementations in `ops/cpu` apply to float32 inputs on a CPU. Every other input, and every call with
`optimized=False`, runs the reference implementation, which is XLA's own.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter

import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.ops.cpu.conv import convolve_by_matmul, is_bfloat16_eligible, pointwise_conv
from thz_jax.ops.cpu.depthwise import depthwise_conv
from thz_jax.ops.cpu.memory import add_residual_in_tiles, prevent_fusion

_DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")


def conv2d(
    x: Array,
    kernel: Array,
    *,
    stride: int = 1,
    padded: bool = True,
    optimized: bool = True,
    bfloat16_matmul: bool = False,
) -> Array:
    """Computes a 2D convolution with a square kernel.

    Args:
      x: [B, H, W, C].
      kernel: [k, k, C, K].
      stride: Stride on both spatial axes.
      padded: Whether to pad every side with k // 2 zeros.
      optimized: Whether the CPU implementations may be used.
      bfloat16_matmul: Whether a CPU may round the matmul operands of a wide layer to bfloat16. The input, the
        accumulation and the result remain float32.

    Returns:
      [B, H', W', K]. If `padded`, H' is ceil(H / stride) and W' is ceil(W / stride).
    """
    padding = len(kernel) // 2 if padded else 0
    if optimized and _is_float32_on_cpu(x):
        y = convolve_by_matmul(x, kernel, stride, padding, bfloat16_matmul)
        if y is not None:
            return y
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(stride, stride),
        padding=[(padding, padding), (padding, padding)],
        dimension_numbers=_DIMENSION_NUMBERS,
    )


def linear(x: Array, weights: Array, *, optimized: bool = True, bfloat16_matmul: bool = False) -> Array:
    """Computes `x @ weights`, which is a 1 × 1 convolution.

    Args:
      x: [B, H, W, C].
      weights: [C, K].
      optimized: Whether the CPU implementation may be used.
      bfloat16_matmul: As in `conv2d`.

    Returns:
      [B, H, W, K].
    """
    if optimized and _is_float32_on_cpu(x):
        return pointwise_conv(x, weights, bfloat16_matmul)
    return x @ weights


def depthwise_conv2d(x: Array, kernel: Array, *, optimized: bool = True) -> Array:
    """Computes a depthwise convolution with stride 1, padding every side with k // 2 zeros.

    Args:
      x: [B, H, W, C].
      kernel: [k, k, 1, C].
      optimized: Whether the CPU implementation may be used.

    Returns:
      [B, H, W, C].
    """
    if optimized and _is_float32_on_cpu(x):
        return depthwise_conv(x, kernel[:, :, 0])
    padding = len(kernel) // 2
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(1, 1),
        padding=[(padding, padding), (padding, padding)],
        dimension_numbers=_DIMENSION_NUMBERS,
        feature_group_count=x.shape[-1],
    )


def add_pointwise_residual(
    shortcut: Array, branch: Callable[[Array], Array], branch_input: Array, *, max_channels: int, optimized: bool = True
) -> Array:
    """Computes `shortcut + branch(branch_input)`, on a CPU in tiles that fit in the cache.

    Args:
      shortcut: [B, H, W, C].
      branch: Function that processes each spatial position independently.
      branch_input: [B, H, W, C].
      max_channels: Channel count of the widest intermediate value in `branch`, which determines the tile size.
      optimized: Whether the CPU implementation may be used.

    Returns:
      [B, H, W, C].
    """
    if optimized and _is_float32_on_cpu(shortcut):
        return add_residual_in_tiles(shortcut, branch, branch_input, max_channels)
    return shortcut + branch(branch_input)


def materialize(x: Array, *, optimized: bool = True) -> Array:
    """Returns `x` unchanged, and forces XLA on a CPU to write it to memory.

    XLA would otherwise fuse a reshape or concatenation with an adjacent expensive operation, and not vectorize that.

    Args:
      x: Array of any shape.
      optimized: If False, this is the identity on every device.
    """
    if optimized and _is_float32_on_cpu(x):
        return prevent_fusion(lambda value: value, x)
    return x


def cast_kernel_to_bfloat16(kernel: Array) -> Array:
    """Casts a kernel [k, k, C, K] to bfloat16 if `bfloat16_matmul` would, so that a CPU does not cast it in every call.

    Narrow kernels and arrays of another rank are returned unchanged.
    """
    if kernel.ndim == 4 and is_bfloat16_eligible(kernel):
        return kernel.astype(jnp.bfloat16)
    return kernel


def map_batches[InputT, OutputT](
    network: Callable[[InputT], OutputT], batches: Sequence[InputT], *, optimized: bool = True
) -> list[OutputT]:
    """Applies `network` to each batch, compiling it only once.

    A CPU processes the batches sequentially, so that the feature maps fit in the cache. An accelerator processes their
    concatenation.

    Args:
      network: Function between pytrees whose leaves have a leading batch axis.
      batches: Pytrees with identical structure and shapes.
      optimized: If False, a CPU also processes the concatenation.

    Returns:
      The output for each batch.
    """
    num_batches = len(batches)
    if num_batches == 1:
        return [network(batches[0])]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *batches)
    if optimized and jax.default_backend() == "cpu":
        outputs = jax.lax.map(network, stacked)
    else:
        flat_outputs = network(jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), stacked))
        outputs = jax.tree.map(lambda leaf: leaf.reshape(num_batches, -1, *leaf.shape[1:]), flat_outputs)
    return [jax.tree.map(itemgetter(index), outputs) for index in range(num_batches)]


def _is_float32_on_cpu(x: Array) -> bool:
    return jax.default_backend() == "cpu" and x.dtype == jnp.float32
