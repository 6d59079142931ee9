"""Geometric augmentations, which move pixels together with their boxes: a random affine warp, and mosaic."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.data.transforms.interface import Example, Transform
from thz_jax.ops import boxes
from thz_jax.structures.batch import IGNORED, PADDING, Targets

MIN_VISIBLE_FRACTION = 0.6
"""A box with a smaller fraction of its area in the image gets the label `IGNORED`."""
MOSAIC_TILE_COUNT = 4
_MOSAIC_CENTER_RANGE = (0.2, 0.8)


class Warp(Transform):
    """A random flip, scaling, rotation and centre crop in one bilinear resampling. See `AugmentSettings`."""

    kind: Literal["warp"] = "warp"
    flip: float = 0.0
    vertical_flip: float = 0.0
    scale: float = 0.0
    aspect: float = 0.0
    rotate_deg: float = 0.0
    crop_size: tuple[int, ...] = ()
    """(height, width) of the crop. If empty, the image keeps its size and is warped about the centre of the scan."""

    def compute_window_hw(self) -> tuple[int, int]:
        """Returns the size of an input image that contains every pixel that a crop can sample."""
        crop_height, crop_width = self.crop_size
        max_sine = math.sin(math.radians(self.rotate_deg))
        max_scale = math.exp(self.scale + self.aspect)
        height = math.ceil((crop_height + crop_width * max_sine) * max_scale) + 2
        width = math.ceil((crop_width + crop_height * max_sine) * max_scale) + 2
        return height, width

    def __call__(self, example: Example, key: Array) -> Example:
        height, width = self.crop_size or example.pixels.shape
        output_wh = jnp.array([width, height], jnp.float32)
        if self.crop_size:
            input_center_xy = jnp.array(example.pixels.shape[::-1]) / 2
            output_center_xy = output_wh / 2
        else:
            scan_wh = jnp.round(1 / jnp.diagonal(example.to_scan))  # without the letterbox padding
            input_center_xy = output_center_xy = scan_wh / 2
        linear, inverse_linear = self._sample_linear_map(key)
        input_to_output = _make_affine(linear, input_center_xy, output_center_xy)
        output_to_input = _make_affine(inverse_linear, output_center_xy, input_center_xy)

        pixel_centers_xy = jnp.stack(jnp.meshgrid(jnp.arange(width), jnp.arange(height)), axis=-1) + 0.5
        input_x, input_y = jnp.moveaxis(boxes.transform_points(pixel_centers_xy, output_to_input) - 0.5, -1, 0)
        targets = example.targets
        boxes_xyxy = transform_boxes(targets.boxes_xyxy, input_to_output)
        is_truncated = targets.valid & (_compute_visible_fraction(boxes_xyxy, output_wh) < MIN_VISIBLE_FRACTION)
        homogeneous_matrix = jnp.vstack([output_to_input, jnp.array([0, 0, 1])])
        return Example(
            pixels=jax.scipy.ndimage.map_coordinates(example.pixels, [input_y, input_x], order=1),
            to_scan=jnp.matmul(example.to_scan, homogeneous_matrix, precision="highest"),
            targets=Targets(boxes_xyxy, jnp.where(is_truncated, IGNORED, targets.labels)),
        )

    def _sample_linear_map(self, key: Array) -> tuple[Array, Array]:
        """Returns a random [2, 2] matrix that flips, scales and rotates, and its inverse."""
        draws = jax.random.uniform(key, (6,))
        flip_signs = jnp.where(draws[:2] < jnp.array([self.flip, self.vertical_flip]), -1, 1)
        signed_draws = 2 * draws[2:] - 1
        scale_xy = flip_signs * jnp.exp(signed_draws[0] * self.scale + signed_draws[1:3] * self.aspect)
        angle = signed_draws[3] * math.radians(self.rotate_deg)
        rotation = jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
        return rotation * scale_xy, (rotation / scale_xy).T


def _make_affine(linear: Array, source_xy: Array, target_xy: Array) -> Array:
    """Returns the [2, 3] affine matrix with the linear part `linear` that maps `source_xy` to `target_xy`."""
    return jnp.column_stack([linear, target_xy - (linear * source_xy).sum(axis=1)])


def transform_boxes(boxes_xyxy: Array, affine: Array) -> Array:
    """Maps boxes [M, 4] by a [2, 3] affine matrix, returning the bounding box of each box's inscribed ellipse.

    The bounding box of the rotated corners would be too large, and so would the boxes that the model learns.
    """
    sizes_wh = jnp.sqrt(((boxes.compute_size_wh(boxes_xyxy)[:, None] * affine[:, :2]) ** 2).sum(axis=-1))
    centers_xy = boxes.transform_points(boxes.compute_center_xy(boxes_xyxy), affine)
    return boxes.build_from_centers(centers_xy, sizes_wh)


def _compute_visible_fraction(boxes_xyxy: Array, image_wh: Array) -> Array:
    """Returns [M]: each box's area inside the image, relative to the largest part of the box that could fit.

    With that denominator, an object that is larger than a crop can still be a valid target.
    """
    visible_wh = boxes.compute_size_wh(boxes_xyxy.clip(0, jnp.tile(image_wh, 2)))
    return (visible_wh / jnp.minimum(boxes.compute_size_wh(boxes_xyxy), image_wh)).prod(axis=1)


def apply_mosaic(examples: Example, probability: float, key: Array) -> Example:
    """Applies YOLOv4's mosaic: splits the image at a random point and fills each tile from a different example.

    Args:
      examples: four examples, stacked along the leading axis: pixels [4, H, W] and targets with M rows each.
      probability: that of a mosaic. Otherwise the split point is the bottom right corner, and the first example fills
        the image.
      key: a PRNG key.

    Returns:
      One example with pixels [H, W] and 4 × M target rows.
    """
    height, width = examples.pixels.shape[1:]
    size_wh = jnp.array([width, height])
    draws_key, order_key = jax.random.split(key)
    draws = jax.random.uniform(draws_key, (MOSAIC_TILE_COUNT + 2, 2))
    is_applied = draws[0, 0] < probability
    min_center, max_center = _MOSAIC_CENTER_RANGE
    center_xy = jnp.round((min_center + draws[1] * (max_center - min_center)) * size_wh).astype(int)
    x, y = jnp.where(is_applied, center_xy, size_wh)
    tiles_xyxy = jnp.array([(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)])
    tiles_xyxy = jnp.where(is_applied, jax.random.permutation(order_key, tiles_xyxy), tiles_xyxy)

    def fill_tile(example: Example, tile_xyxy: Array, offset_draws_xy: Array) -> tuple[Array, Targets]:
        """Moves a random window of `example` into the tile. The pixels outside the tile are zero."""
        window_origin_xy = jnp.round(offset_draws_xy * (size_wh - boxes.compute_size_wh(tile_xyxy))).astype(int)
        shift_xy = tile_xyxy[:2] - window_origin_xy
        rows = jnp.arange(height)[:, None]
        columns = jnp.arange(width)
        left, top, right, bottom = tile_xyxy
        tile_mask = (left <= columns) & (columns < right) & (top <= rows) & (rows < bottom)

        shifted_xyxy = example.targets.boxes_xyxy + jnp.tile(shift_xy, 2)
        clipped_xyxy = shifted_xyxy.clip(jnp.tile(tile_xyxy[:2], 2), jnp.tile(tile_xyxy[2:], 2))
        visible_fraction = boxes.compute_area(clipped_xyxy) / boxes.compute_area(shifted_xyxy)
        is_truncated = example.targets.valid & (visible_fraction < MIN_VISIBLE_FRACTION)
        is_visible = visible_fraction > 0
        targets = Targets(
            boxes_xyxy=jnp.where(is_visible[:, None], clipped_xyxy, shifted_xyxy),
            labels=jnp.where(is_visible, jnp.where(is_truncated, IGNORED, example.targets.labels), PADDING),
        )
        return jnp.roll(example.pixels, shift_xy[::-1], (0, 1)) * tile_mask, targets

    tile_pixels, tile_targets = jax.vmap(fill_tile)(examples, tiles_xyxy, draws[2:])
    return Example(
        pixels=tile_pixels.sum(axis=0),
        to_scan=examples.to_scan[0],
        targets=Targets(*(jax.lax.collapse(array, 0, 2) for array in tile_targets)),
    )
