"""Fast R-CNN's RoI max pooling, implemented as range-maximum queries on a sparse table."""

import math

import jax.numpy as jnp
from jax import Array


def _build_sparse_table(x: Array, axis: int, max_length: int) -> Array:
    """Returns `x` with a new leading axis, whose entry k is the maximum over the next 2^k elements along `axis`."""
    levels = [x]
    while 2 ** len(levels) <= max_length:
        shift = 2 ** (len(levels) - 1)
        levels.append(jnp.maximum(levels[-1], jnp.roll(levels[-1], -shift, axis)))
    return jnp.stack(levels)


def _compute_bin_ranges(low: Array, high: Array, axis_length: int, num_bins: int) -> tuple[Array, tuple[Array, Array]]:
    """Divides intervals into bins, and covers each bin with two possibly overlapping ranges of length 2^k.

    Args:
      low: [N] interval starts, in feature map coordinates.
      high: [N] interval ends, inclusive.
      axis_length: Size of the feature map along this axis.
      num_bins: Number of bins per interval.

    Returns:
      k, and the starts of the two ranges. Each is [N, num_bins].
    """

    def round_to_index(coordinates: Array) -> Array:
        return jnp.clip(jnp.floor(coordinates + 0.5), 0, axis_length - 1).astype(jnp.int32)[:, None]

    first = round_to_index(low)
    last = round_to_index(high)
    length = jnp.maximum(last - first + 1, 1)
    bin_indices = jnp.arange(num_bins)
    start = first + bin_indices * length // num_bins
    stop = first + ((bin_indices + 1) * length + num_bins - 1) // num_bins
    # A lookup table, because ONNX cannot shift signed integers.
    powers_of_two = jnp.array([2**exponent for exponent in range(axis_length.bit_length())])
    log2_length = ((stop - start)[..., None] >= powers_of_two).sum(axis=-1) - 1
    return log2_length, (start, stop - powers_of_two[log2_length])


def roi_pool(features: Array, boxes_xyxy: Array, stride_px: int, output_size: int) -> Array:
    """Max-pools each region of interest of one image to a fixed size. Box corners are rounded to feature map indices.

    Every bin is the union of four rectangles whose sides are powers of two, so it costs four lookups at any size.

    Args:
      features: [H, W, C].
      boxes_xyxy: [N, 4], in image pixels.
      stride_px: Stride of `features`.
      output_size: Number of bins along each axis.

    Returns:
      [N, output_size, output_size, C].
    """
    height, width, channels = features.shape
    tables = _build_sparse_table(features, axis=-2, max_length=min(width, math.ceil(width / output_size) + 1))
    tables = _build_sparse_table(tables, axis=-3, max_length=min(height, math.ceil(height / output_size) + 1))
    x1, y1, x2, y2 = boxes_xyxy.T / stride_px
    row_level, row_starts = _compute_bin_ranges(y1, y2, height, output_size)
    column_level, column_starts = _compute_bin_ranges(x1, x2, width, output_size)
    table_index = row_level[:, :, None] * tables.shape[1] + column_level[:, None]
    top_left, top_right, bottom_left, bottom_right = (
        tables.reshape(-1, channels)[(table_index * height + row[:, :, None]) * width + column[:, None]]
        for row in row_starts
        for column in column_starts
    )
    return jnp.maximum(jnp.maximum(top_left, top_right), jnp.maximum(bottom_left, bottom_right))
