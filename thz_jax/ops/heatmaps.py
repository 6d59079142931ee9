"""Renders the scores of grid points, anchors or boxes as a heatmap. Pixel i spans the coordinates [i, i + 1)."""

from collections.abc import Mapping, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.ops.anchors import generate_grid_points


def render_grid_scores(scores: Array, points_xy: Array, size_hw: Sequence[int]) -> Array:
    """Interpolates the scores of a grid bilinearly at each pixel center. The outermost scores extend to the border.

    Args:
      scores: [B, h, w].
      points_xy: [h * w, 2] coordinates of the grid points in pixels, in row-major order.
      size_hw: Output height and width.

    Returns:
      [B, *size_hw].
    """

    def compute_weights(coordinates: Array, pixel_count: int) -> Array:
        interpolate = jax.vmap(jnp.interp, in_axes=(None, None, 0))
        return interpolate(jnp.arange(pixel_count) + 0.5, coordinates, jnp.eye(len(coordinates)))

    grid_xy = points_xy.reshape(*scores.shape[1:], 2)
    row_weights = compute_weights(grid_xy[:, 0, 1], size_hw[0])
    column_weights = compute_weights(grid_xy[0, :, 0], size_hw[1])
    return jnp.einsum("bij,iy,jx->byx", scores, row_weights, column_weights, precision="highest")


def render_anchor_scores(scores_by_level: Mapping[int, Array], size_hw: Sequence[int]) -> Array:
    """Interpolates the highest score at each anchor center, and takes the maximum over the levels.

    Args:
      scores_by_level: For each level, whose stride is 2^level, the scores [B, h, w, N] of its anchors.
      size_hw: Output height and width.

    Returns:
      [B, *size_hw].
    """
    heatmaps = []
    for level, scores in scores_by_level.items():
        centers_xy = generate_grid_points(scores.shape[1:3], 2**level, offset_px=2**level / 2)
        heatmaps.append(render_grid_scores(scores.max(axis=-1), centers_xy, size_hw))
    return reduce(jnp.maximum, heatmaps)


def render_box_scores(boxes_xyxy: Array, scores: Array, size_hw: Sequence[int]) -> Array:
    """Assigns to each pixel the highest score among the boxes that contain its center, or 0.

    Args:
      boxes_xyxy: [B, K, 4] in pixels.
      scores: [B, K], non-negative.
      size_hw: Output height and width.

    Returns:
      [B, *size_hw].
    """
    ys = jnp.arange(size_hw[0])[:, None] + 0.5
    xs = jnp.arange(size_hw[1]) + 0.5

    def add_box(index: Array, heatmaps: Array) -> Array:
        left, top, right, bottom = boxes_xyxy[:, index].T[..., None, None]
        is_inside = (left <= xs) & (xs < right) & (top <= ys) & (ys < bottom)
        return jnp.maximum(heatmaps, jnp.where(is_inside, scores[:, index, None, None], 0))

    # A loop, because masks [K, H, W] for all candidates of a scan would take about a gigabyte.
    return jax.lax.fori_loop(0, scores.shape[1], add_box, jnp.zeros((len(scores), *size_hw)))
