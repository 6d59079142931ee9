"""Anchor generation on a feature map, and anchor clustering."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from thz_jax.ops import boxes

_KMEANS_ITERATIONS = 100


def generate_grid_points(shape_hw: Sequence[int], stride_px: float, offset_px: float) -> Array:
    """Returns the image coordinates of every spatial position of a feature map.

    Args:
      shape_hw: Height H and width W of the feature map.
      stride_px: Distance between adjacent positions.
      offset_px: Coordinate of the first position, on both axes.

    Returns:
      [H * W, 2] (x, y) in pixels, in row-major order.
    """
    ys, xs = jnp.meshgrid(*(jnp.arange(length, dtype=jnp.float32) for length in shape_hw), indexing="ij")
    return jnp.stack([xs, ys], axis=-1).reshape(-1, 2) * stride_px + offset_px


def generate_anchor_shapes(sizes_px: Sequence[float], aspect_ratios: Sequence[float]) -> np.ndarray:
    """Returns the width and height of an anchor for every combination of aspect ratio and size.

    Args:
      sizes_px: Square roots of the anchor areas.
      aspect_ratios: Height divided by width.

    Returns:
      [len(aspect_ratios) * len(sizes_px), 2] float32. The size varies fastest.
    """
    shapes_wh = [(size / ratio**0.5, size * ratio**0.5) for ratio in aspect_ratios for size in sizes_px]
    return np.array(shapes_wh, np.float32)


def generate_grid_anchors(shape_hw: Sequence[int], stride_px: int, shapes_wh: np.ndarray) -> Array:
    """Centers every anchor shape on every spatial position of a feature map.

    Args:
      shape_hw: Height H and width W of the feature map.
      stride_px: Stride of the feature map.
      shapes_wh: [S, 2] anchor widths and heights in pixels.

    Returns:
      [H * W * S, 4] xyxy anchors, in the order of a flattened [H, W, S] head output.
    """
    centers_xy = generate_grid_points(shape_hw, stride_px, offset_px=stride_px / 2)[:, None]
    return boxes.build_from_centers(centers_xy, jnp.asarray(shapes_wh)).reshape(-1, 4)


def shape_iou[ArrayT: (np.ndarray, Array)](sizes1_wh: ArrayT, sizes2_wh: ArrayT) -> ArrayT:
    """Computes the pairwise IoU of boxes that share a center. Accepts NumPy and JAX arrays.

    Args:
      sizes1_wh: [N, 2] widths and heights.
      sizes2_wh: [M, 2] widths and heights.

    Returns:
      [N, M] IoU.
    """
    intersection = sizes1_wh[:, None].clip(max=sizes2_wh[None]).prod(axis=-1)
    union = sizes1_wh.prod(axis=-1)[:, None] + sizes2_wh.prod(axis=-1) - intersection
    return intersection / union


def cluster_anchor_shapes(sizes_wh: np.ndarray, num_anchors: int) -> np.ndarray:
    """Clusters box sizes by k-means with the IoU distance, initialized at evenly spaced quantiles of the area.

    Args:
      sizes_wh: [N, 2] widths and heights of the training boxes.
      num_anchors: Number of clusters.

    Returns:
      [num_anchors, 2] widths and heights, rounded to 0.1 and sorted by ascending area.
    """
    sorted_wh = sizes_wh[np.argsort(sizes_wh.prod(axis=1), kind="stable")].astype(float)
    initial_indices = ((np.arange(num_anchors) + 0.5) * len(sorted_wh) / num_anchors).astype(int)
    centroids_wh = sorted_wh[initial_indices]
    for _ in range(_KMEANS_ITERATIONS):
        assignments = shape_iou(sorted_wh, centroids_wh).argmax(axis=1)
        for cluster in np.unique(assignments):
            centroids_wh[cluster] = sorted_wh[assignments == cluster].mean(axis=0)
    return centroids_wh[np.argsort(centroids_wh.prod(axis=1), kind="stable")].round(1).clip(0.1)
