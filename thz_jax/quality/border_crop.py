"""Locates the scan within an image that has a blank border.

Except for `find_exact_window`, the functions accept NumPy arrays, or JAX tracers inside an export, so they never branch
on array values.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from thz_jax.structures.batch import Array
from thz_jax.structures.schema import Schema

_BLANK_TOLERANCE = 8  # grey levels; lossy compression makes a uniform border vary by this much
_MIN_CONTENT_FRACTION = 0.8
_MIN_EDGE_STEP = 2  # grey levels, between the medians of adjacent lines
_MIN_RINGING_EDGE_STEP = 48  # a smaller step causes no visible ringing, and occurs inside scans
_MAX_RINGING_PX = 7  # JPEG spreads an edge over its 8 x 8 block


class FrameMeasurement(NamedTuple):
    """The frame geometry of one scan. `centre_x` and `bottom_y` are fractions of the width and of the height."""

    height: int
    width: int
    centre_x: float
    bottom_y: float


class FrameGeometry(Schema):
    """The median size of the training scans, and the median position of the person in them.

    Attributes:
      size_hw: the scanner's native resolution.
      middle: the horizontal centroid of the brightness, as a fraction of the width.
      floor: the bottom of the content, as a fraction of the height.
      has_fixed_size: whether all training scans had the size `size_hw`.
    """

    size_hw: tuple[int, int]
    middle: float
    floor: float
    has_fixed_size: bool = False

    @classmethod
    def from_measurements(cls, measurements: Sequence[FrameMeasurement]) -> Self:
        """Takes the median of each field of `measurements`."""
        height, width, centre_x, bottom_y = np.quantile(measurements, 0.5, axis=0, method="nearest").tolist()
        return cls(
            size_hw=(round(height), round(width)),
            middle=round(centre_x, 3),
            floor=round(bottom_y, 3),
            has_fixed_size=len({(frame.height, frame.width) for frame in measurements}) == 1,
        )

    def find_crop_window(self, pixels: Array) -> tuple[Array, Array]:
        """Finds a crop that contains all content of `pixels` [H, W] and frames it as the training scans do.

        Returns:
          The top left corner (y, x) and the size (height, width) of the crop, each float32 [2].
        """
        xp = pixels.__array_namespace__()
        image_hw = np.array(pixels.shape, np.float32)
        native_hw = np.array(self.size_hw, np.float32)
        border_level = _estimate_border_level(pixels)
        start_yx, end_yx = _find_content_bounds(pixels, border_level)

        # A black border merges with the scan's own background, so the content may be smaller than the scan was.
        # In that case the scan most likely kept its size, or else was padded along one axis only.
        content_scale = ((end_yx - start_yx) / native_hw).max()
        max_scale = (image_hw / native_hw).min()
        likely_scale = xp.where(content_scale <= 1, min(max_scale, np.float32(1)), max_scale)
        is_merged = (border_level <= _BLANK_TOLERANCE) & (content_scale >= _MIN_CONTENT_FRACTION * likely_scale)
        scale = xp.where(is_merged, xp.maximum(likely_scale, content_scale), content_scale)
        if (image_hw == native_hw).any():  # not rescaled, so a smaller crop would only hide a truncation
            scale = xp.maximum(scale, 1)
        crop_hw = xp.maximum(xp.minimum(xp.round(native_hw * scale), image_hw), end_yx - start_yx)
        return self._position_window(pixels, start_yx, end_yx, crop_hw), crop_hw

    def find_exact_window(self, pixels: np.ndarray, scan_hw: tuple[int, int]) -> np.ndarray | None:
        """Locates a scan of exactly the size `scan_hw` inside the blank border of `pixels`, uint8 [H, W].

        If the border differs from the scan's background, the scan's edges are visible and must be `scan_hw` apart, so
        that the border cannot replace dropped lines. If it merges with the background, the content need only fit.

        Returns:
          The top left corner (y, x) as float32 [2], or None if `pixels` is not such a scan with a blank border.
        """
        if np.less(pixels.shape, scan_hw).any():
            return None
        border_level = _estimate_border_level(pixels)
        start_yx, end_yx = _find_content_bounds(pixels, border_level)
        top, left = start_yx.astype(int)
        bottom, right = end_yx.astype(int)
        for axis, (lines, start, end) in enumerate(
            [(pixels[:, left:right], top, bottom), (pixels[top:bottom].T, left, right)]
        ):
            leading_offset = _find_hard_edge(lines, start, border_level)
            trailing_offset = _find_hard_edge(lines[::-1], len(lines) - end, border_level)
            start_yx[axis] += leading_offset or 0
            end_yx[axis] -= trailing_offset or 0
            length_px = end_yx[axis] - start_yx[axis]
            has_both_edges = leading_offset is not None and trailing_offset is not None
            if length_px > scan_hw[axis] or (has_both_edges and length_px < scan_hw[axis]):
                return None
        corner_yx = np.asarray(self._position_window(pixels, start_yx, end_yx, np.array(scan_hw, np.float32)))
        return corner_yx if _is_uniform_outside(pixels, corner_yx, scan_hw) else None

    def _position_window(self, pixels: Array, start_yx: Array, end_yx: Array, crop_hw: Array) -> Array:
        """Returns the corner (y, x) of the best-framed crop that lies in `pixels` and covers `start_yx` to `end_yx`."""
        xp = pixels.__array_namespace__()
        target_top = end_yx[0] - self.floor * crop_hw[0]
        target_left = _compute_centroid_x(pixels) - self.middle * crop_hw[1]
        target_corner_yx = xp.round(xp.stack([target_top, target_left]))
        min_corner_yx = xp.maximum(end_yx - crop_hw, 0)
        max_corner_yx = xp.minimum(start_yx, np.array(pixels.shape, np.float32) - crop_hw)
        return xp.minimum(xp.maximum(target_corner_yx, min_corner_yx), max_corner_yx)


def measure_frame(pixels: np.ndarray) -> FrameMeasurement:
    """Measures the size of a training scan, uint8 [H, W], and the position of the person in it."""
    height, width = pixels.shape
    _, end_yx = _find_content_bounds(pixels, np.float32(0))
    return FrameMeasurement(height, width, centre_x=_compute_centroid_x(pixels) / width, bottom_y=end_yx[0] / height)


def _estimate_border_level(pixels: Array) -> Array:
    """Returns the grey level of the brightest uniform image edge, since an edge of the scan itself may be black."""
    xp = pixels.__array_namespace__()
    edges = [edge.astype(xp.float32) for edge in (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1])]
    return xp.stack([xp.where(edge.max() - edge.min() <= _BLANK_TOLERANCE, edge.mean(), 0) for edge in edges]).max()


def _find_content_bounds(pixels: Array, border_level: Array) -> tuple[Array, Array]:
    """Returns the start (y, x) and the exclusive end of the pixels that differ from `border_level`.

    For a blank image the bounds cover the whole image.
    """
    xp = pixels.__array_namespace__()
    start_yx = []
    end_yx = []
    for axis in (1, 0):
        deviation = xp.maximum(pixels.max(axis=axis) - border_level, border_level - pixels.min(axis=axis))
        has_content = (deviation > _BLANK_TOLERANCE).astype(xp.float32)
        start_yx.append(xp.argmax(has_content))
        end_yx.append(len(has_content) - xp.argmax(xp.flip(has_content, axis=0)))
    return xp.stack(start_yx).astype(xp.float32), xp.stack(end_yx).astype(xp.float32)


def _find_hard_edge(lines: np.ndarray, start: int, border_level: Array) -> int | None:
    """Returns how many lines after `start` the border ends abruptly, or None if it merges with the content.

    Args:
      lines: uint8 [lines, samples].
      start: the index of the first line with content. That line and the next few may only be JPEG ringing.
      border_level: the grey level of the border.
    """
    edge_lines = lines[max(start - 1, 0) : start + _MAX_RINGING_PX + 1]
    deviations = np.median(np.abs(edge_lines - np.float32(border_level)), axis=1)
    steps = np.diff(deviations) if start else np.diff(deviations, prepend=0)
    if steps.max() >= _MIN_RINGING_EDGE_STEP:
        return int(steps.argmax())
    return 0 if steps[0] > _MIN_EDGE_STEP else None


def _is_uniform_outside(pixels: np.ndarray, corner_yx: np.ndarray, window_hw: tuple[int, int]) -> bool:
    """Returns whether most pixels outside a window have one grey level, which a scan's faint speckle does not."""
    top, left = corner_yx.astype(int)
    is_outside = np.ones(pixels.shape, bool)
    is_outside[top : top + window_hw[0], left : left + window_hw[1]] = False
    level_counts = np.bincount(pixels[is_outside], minlength=1)
    return bool(2 * level_counts.max() >= level_counts.sum())


def _compute_centroid_x(pixels: Array) -> Array:
    """Returns the horizontal centroid of the brightness, in pixels."""
    column_sums = pixels.sum(axis=0, dtype=np.float32) + 1e-3
    return (column_sums * (np.arange(len(column_sums), dtype=np.float32) + 0.5)).sum() / column_sums.sum()
