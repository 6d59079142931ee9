"""Winograd convolution F(4 × 4, 3 × 3): 36 multiplications per tile of 16 outputs, instead of 144.

It is used for wide layers on a CPU, where XLA has only the direct algorithm. The relative rounding error is about 1e-5.
The operands are never rounded to bfloat16, because the transforms would amplify that error many times.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from thz_jax.ops.cpu.memory import add_data_dependency

_OUTPUT_TILE_SIZE = 4
_INPUT_TILE_SIZE = 6
_INPUT_TILE_AREA = _INPUT_TILE_SIZE**2


def _make_2d_transform(matrix: list[list[float]]) -> np.ndarray:
    """Returns the matrix that applies the 1D transform `matrix` to both axes of a flattened tile."""
    return np.kron(matrix, matrix).astype(np.float32)


# The transforms interpolate a polynomial at these points and at infinity.
_INTERPOLATION_POINTS = (0, 1, -1, 2, -2)
_KERNEL_DIVISORS = (4, -6, -6, 24, 24)
_INPUT_TRANSFORM = _make_2d_transform(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL_TRANSFORM = _make_2d_transform(
    [
        [point**power / divisor for power in range(3)]
        for point, divisor in zip(_INTERPOLATION_POINTS, _KERNEL_DIVISORS, strict=True)
    ]
    + [[0, 0, 1]]
)
_OUTPUT_TRANSFORM = _make_2d_transform(
    [
        [point**power for point in _INTERPOLATION_POINTS] + [1 if power == _OUTPUT_TILE_SIZE - 1 else 0]
        for power in range(_OUTPUT_TILE_SIZE)
    ]
)


def _matmul(lhs: Array | np.ndarray, rhs: Array) -> Array:
    return jnp.matmul(lhs, rhs, precision="highest")


def _extract_tiles(x: Array, tile_size: int) -> Array:
    """Extracts a tile of side `tile_size` around each output tile of `x` [B, H, W, C], as [tile_size², tiles * C]."""
    batch_size, height, width, channels = x.shape
    stride = _OUTPUT_TILE_SIZE
    num_rows = math.ceil(height / stride)
    num_columns = math.ceil(width / stride)
    halo = (tile_size - stride) // 2
    row_padding = (halo, stride * (num_rows + halo) - halo - height)
    column_padding = (halo, stride * (num_columns + halo) - halo - width)
    x = jnp.pad(x, [(0, 0), row_padding, column_padding, (0, 0)])
    x = x.reshape(batch_size, num_rows + halo, stride, num_columns + halo, stride, channels)
    offsets = [divmod(index, stride) for index in range(tile_size)]
    slices = [
        x[:, tile_row : tile_row + num_rows, row, tile_column : tile_column + num_columns, column]
        for tile_row, row in offsets
        for tile_column, column in offsets
    ]
    return jnp.stack(slices).reshape(tile_size**2, -1)


def _transform_input(x: Array) -> Array:
    """Transforms `x` [B, H, W, C] to the Winograd domain, [36, tiles, C]."""
    return _matmul(_INPUT_TRANSFORM, _extract_tiles(x, _INPUT_TILE_SIZE)).reshape(_INPUT_TILE_AREA, -1, x.shape[-1])


@jax.custom_vjp
def winograd_conv3x3(x: Array, kernel: Array) -> Array:
    """Computes a 3 × 3 convolution with stride 1 and padding 1.

    Args:
      x: [B, H, W, C] float32.
      kernel: [3, 3, C, K].

    Returns:
      [B, H, W, K] float32.
    """
    batch_size, height, width, channels = x.shape
    tile_size = _OUTPUT_TILE_SIZE
    num_rows = math.ceil(height / tile_size)
    num_columns = math.ceil(width / tile_size)
    flat_kernel = add_data_dependency(kernel.reshape(9, -1), dependency=x)
    transformed_kernel = _matmul(_KERNEL_TRANSFORM, flat_kernel).reshape(_INPUT_TILE_AREA, channels, -1)
    transformed_output = _matmul(_transform_input(x), transformed_kernel).reshape(_INPUT_TILE_AREA, -1)
    y = _matmul(_OUTPUT_TRANSFORM, transformed_output)
    y = y.reshape(tile_size, tile_size, batch_size, num_rows, num_columns, -1).transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(batch_size, num_rows * tile_size, num_columns * tile_size, -1)[:, :height, :width]


def _winograd_conv3x3_fwd(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return winograd_conv3x3(x, kernel), (x, kernel)


def _winograd_conv3x3_bwd(residuals: tuple[Array, Array], grad_output: Array) -> tuple[Array, Array]:
    # The barrier forces XLA to transform `x` again. Reusing the forward transform would take 2.25 times the memory.
    (x, kernel), grad_output = jax.lax.optimization_barrier((residuals, grad_output))
    transformed_grad = _matmul(_OUTPUT_TRANSFORM.T, _extract_tiles(grad_output, _OUTPUT_TILE_SIZE))
    transformed_grad = transformed_grad.reshape(_INPUT_TILE_AREA, -1, grad_output.shape[-1])
    grad_transformed_kernel = _matmul(_transform_input(x).swapaxes(1, 2), transformed_grad)
    grad_transformed_kernel = grad_transformed_kernel.reshape(_INPUT_TILE_AREA, -1)
    grad_input = winograd_conv3x3(grad_output, kernel[::-1, ::-1].swapaxes(2, 3))
    grad_kernel = _matmul(_KERNEL_TRANSFORM.T, grad_transformed_kernel).reshape(kernel.shape)
    return grad_input, grad_kernel


winograd_conv3x3.defvjp(_winograd_conv3x3_fwd, _winograd_conv3x3_bwd)
