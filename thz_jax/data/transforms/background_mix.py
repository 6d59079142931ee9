"""Augmentations that mix an image with `Example.background`, the same window of a scan without objects."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.data.transforms.interface import Example, Transform
from thz_jax.ops import boxes

_BLEND_WEIGHT_RANGE = (0.1, 0.45)
_GRAFT_MARGIN_RANGE_PX = (2, 24)
_GRAFT_FADE_PX = 16


class Blend(Transform):
    """Mixup with the background at a random weight, with the probability `chance`. The targets are unchanged."""

    kind: Literal["blend"] = "blend"
    chance: float

    def __call__(self, example: Example, key: Array) -> Example:
        if example.background is None:
            return example
        apply_draw, weight_draw = jax.random.uniform(key, (2,))
        weight = (apply_draw < self.chance) * _scale_to_range(weight_draw, _BLEND_WEIGHT_RANGE)
        return _mix_background(example, weight)


class Graft(Transform):
    """Keeps the objects and a random margin, and fades into the background beyond, with the probability `chance`."""

    kind: Literal["graft"] = "graft"
    chance: float

    def __call__(self, example: Example, key: Array) -> Example:
        if example.background is None:
            return example
        height, width = example.pixels.shape
        targets = example.targets
        apply_draw, margin_draw = jax.random.uniform(key, (2,))
        margin_px = _scale_to_range(margin_draw, _GRAFT_MARGIN_RANGE_PX)

        def compute_axis_distances(axis: int, length: int) -> Array:
            """Returns [M, length]: the distance of each pixel centre to each box, along x (0) or y (1)."""
            coordinates = jnp.arange(length) + 0.5
            box_min, box_max = targets.boxes_xyxy[:, axis::2].T[..., None]
            return jnp.maximum(jnp.maximum(box_min - coordinates, coordinates - box_max), 0)

        distances_x = compute_axis_distances(0, width)[:, None]
        distances_y = compute_axis_distances(1, height)[:, :, None]
        distances_px = jnp.hypot(distances_x, distances_y)
        min_distance_px = jnp.where(targets.valid[:, None, None], distances_px, jnp.inf).min(axis=0)

        # An image without an object near its centre, such as a mined false positive, must keep its own background.
        size_wh = jnp.array([width, height])
        is_central = (jnp.abs(boxes.compute_center_xy(targets.boxes_xyxy) - size_wh / 2) < size_wh / 3).all(axis=1)
        is_applied = (apply_draw < self.chance) & (is_central & targets.valid).any()
        weight = is_applied * ((min_distance_px - margin_px) / _GRAFT_FADE_PX).clip(0, 1)
        return _mix_background(example, weight)


def _scale_to_range(draw: Array, value_range: tuple[float, float]) -> Array:
    """Maps a number in [0, 1] linearly to `value_range`."""
    return jnp.interp(draw, jnp.array([0, 1]), jnp.array(value_range))


def _mix_background(example: Example, weight: Array) -> Example:
    """Interpolates from the pixels (weight 0) to the background (weight 1). `weight` is a scalar or [H, W]."""
    return example._replace(pixels=example.pixels + weight * (example.background - example.pixels))
