"""Global image statistics for input validation. They are independent of the network.

`compute_image_statistics` accepts NumPy arrays, or JAX tracers inside an export, so it never branches on array values.
"""

import functools
from typing import NamedTuple

import numpy as np

from thz_jax.structures.batch import Array

GRID_ROWS = 16
GRID_COLUMNS = 8
"""The grid of cells is so coarse that a head covers about one cell."""
_SAMPLES_PER_CELL_SIDE = 12
_MAX_UNIFORM_RANGE = 2  # grey levels
_LEG_WINDOW_SAMPLES = 8  # longer than the dark gap at a joint
_BLACK_LEVEL = 8
_FOREGROUND_LEVEL = 32
_BRIGHT_LEVEL = 128
_HIGHLIGHT_LEVEL = 224
_TEXTURE_OFFSETS_PX = (1, 2, 4, 8, 16)


class ImageStatistics(NamedTuple):
    """The statistics of one image. Ratios are stored as logarithms, so that one tolerance suits any scanner.

    Attributes:
      aspect_ratio: [1] height over width.
      resolution: [1] source pixels per network input pixel along the height, capped at 1.
      contrast: [1] standard deviation of the grey levels.
      brightness: [3] maximum grey level, mean grey level, and fraction of bright pixels.
      min_level: [1] minimum grey level.
      sharpness: [2] RMS difference over 3 pixels relative to `contrast`, vertically and horizontally.
      noise: [2] RMS difference over 1 pixel relative to that over 3 pixels, vertically and horizontally.
      uniform_fraction: [1] fraction of the foreground pixels that lie in a region of constant grey level.
      blank_rows: [16] for each grid row, the fraction of pixel rows that are uniform or equal to the next row.
      cell_detail: [128] local variation in each grid cell, normalized to unit RMS.
      highlights: [1] fraction of nearly white pixels relative to the fraction of non-black pixels.
      leg_gap: [1] darkness of the darkest vertical window in the left or right half of the bottom third.
      texture: [4, 2] RMS difference over 1, 2, 4 and 8 pixels relative to that over twice the offset, vertically and
        horizontally.
    """

    aspect_ratio: Array
    resolution: Array
    contrast: Array
    brightness: Array
    min_level: Array
    sharpness: Array
    noise: Array
    uniform_fraction: Array
    blank_rows: Array
    cell_detail: Array
    highlights: Array
    leg_gap: Array
    texture: Array


def compute_image_statistics(pixels: Array, source_hw: Array, lines: tuple[Array, Array]) -> ImageStatistics:
    """Computes the statistics of an image. For speed, it reads only a regular lattice of the pixels.

    Args:
      pixels: [H, W] in 0..255, at the network's input resolution.
      source_hw: [2] the size of the image before it was resized.
      lines: the result of `line_artifacts.sample_lines(pixels)`.
    """
    xp = pixels.__array_namespace__()
    height, width = pixels.shape
    rows_by_offset = {
        offset_y: xp.take(pixels, _get_lattice_indices(height, GRID_ROWS, offset_y), axis=-2) for offset_y in (0, 1, 3)
    }

    def sample_lattice(offset_y: int, offset_x: int) -> Array:
        column_indices = _get_lattice_indices(width, GRID_COLUMNS, offset_x)
        return xp.take(rows_by_offset[offset_y], column_indices, axis=-1).astype(xp.float32).reshape(-1)

    def compute_mean(values: Array) -> Array:
        return xp.asarray(values, dtype=xp.float32).mean(axis=-1, keepdims=True)

    def group_by_grid_row(values: Array) -> Array:
        return values.reshape(GRID_ROWS, _SAMPLES_PER_CELL_SIDE, -1)

    def compute_cell_means(values: Array) -> Array:
        return group_by_grid_row(values).mean(axis=-2).reshape(-1, _SAMPLES_PER_CELL_SIDE).mean(axis=-1)

    samples = sample_lattice(0, 0)
    mean_level = compute_mean(samples)
    max_level = samples.max(axis=-1, keepdims=True)
    stddev = xp.sqrt(compute_mean(xp.square(samples - mean_level)))
    is_foreground = samples > _FOREGROUND_LEVEL
    bright_fraction = compute_mean(samples > _BRIGHT_LEVEL)
    highlight_fraction = compute_mean(samples > _HIGHLIGHT_LEVEL)
    non_black_fraction = compute_mean(samples > _BLACK_LEVEL)

    squared_diffs = [xp.square(sample_lattice(*offset_yx) - samples) for offset_yx in ((1, 0), (0, 1), (3, 0), (0, 3))]
    squared_dy1, _, squared_dy3, squared_dx3 = squared_diffs
    log_rms_diffs = xp.log(xp.concat([compute_mean(diff) for diff in squared_diffs], axis=-1) + 0.01) / 2
    is_uniform_foreground = is_foreground & (squared_dy3 + squared_dx3 == 0)

    sample_rows = group_by_grid_row(samples)
    is_uniform_row = sample_rows.max(axis=-1) - sample_rows.min(axis=-1) <= _MAX_UNIFORM_RANGE
    is_repeated_row = group_by_grid_row(squared_dy1 + squared_dy3).max(axis=-1) == 0

    # Uses variance and not brightness, because the clutter behind a weakly reflecting person is bright but uniform.
    cell_variance = xp.maximum(compute_cell_means(xp.square(samples)) - xp.square(compute_cell_means(samples)), 0)
    cell_detail = (cell_variance + 0.01) ** (1 / 3)

    log_source_hw = xp.log(xp.asarray(source_hw, dtype=xp.float32))
    line_diffs = [_compute_mean_squared_diffs(sampled[::3].astype(xp.float32)) for sampled in lines]
    log_rms_line_diffs = xp.log(xp.stack(line_diffs, axis=-1) + 0.01) / 2
    return ImageStatistics(
        aspect_ratio=log_source_hw[:1] - log_source_hw[1:],
        resolution=xp.minimum(log_source_hw[:1] - float(np.log(height)), 0),
        contrast=stddev,
        brightness=xp.log(xp.concat([max_level + 1, mean_level + 1, bright_fraction + 0.002], axis=-1)),
        min_level=samples.min(axis=-1, keepdims=True),
        sharpness=log_rms_diffs[2:] - xp.log(stddev + 0.1),
        noise=log_rms_diffs[:2] - log_rms_diffs[2:],
        uniform_fraction=compute_mean(is_uniform_foreground) / (compute_mean(is_foreground) + 0.002),
        blank_rows=compute_mean(is_uniform_row | is_repeated_row)[..., 0],
        cell_detail=cell_detail / xp.sqrt(compute_mean(xp.square(cell_detail))),
        highlights=xp.log((highlight_fraction + 0.0005) / (non_black_fraction + 0.0005)),
        leg_gap=_compute_leg_gap(sample_rows),
        texture=log_rms_line_diffs[:-1] - log_rms_line_diffs[1:],
    )


def _compute_leg_gap(sample_rows: Array) -> Array:
    """Returns `ImageStatistics.leg_gap` from lattice samples of shape [grid rows, rows per cell, columns]."""
    xp = sample_rows.__array_namespace__()
    half_width = GRID_COLUMNS * _SAMPLES_PER_CELL_SIDE // 2
    half_row_max = sample_rows[-(GRID_ROWS // 3) :].reshape(-1, 2, half_width).max(axis=-1)
    window_count = len(half_row_max) - _LEG_WINDOW_SAMPLES + 1
    window_max = xp.stack([half_row_max[start:][:window_count] for start in range(_LEG_WINDOW_SAMPLES)]).max(axis=0)
    return -xp.log(window_max.min()[None] + 1)


def _compute_mean_squared_diffs(lines: Array) -> Array:
    """Returns the mean squared difference between lines at each of `_TEXTURE_OFFSETS_PX`."""
    xp = lines.__array_namespace__()
    return xp.stack([xp.square(lines[:, offset:] - lines[:, :-offset]).mean() for offset in _TEXTURE_OFFSETS_PX])


@functools.lru_cache
def _get_lattice_indices(length_px: int, cell_count: int, offset_px: int) -> np.ndarray:
    """Returns evenly spaced pixel indices along one axis, shifted by `offset_px` and clipped to the image."""
    indices = np.linspace(0, max(length_px - 4, 0), cell_count * _SAMPLES_PER_CELL_SIDE).astype(np.int32)
    return np.minimum(indices + offset_px, length_px - 1)
