"""Detects straight discontinuities in an image. A scanner's optics produce none, but faulty rows or columns do.

A line is a row or a column, and each measure compares a line with the next one. The measures are ratios, in which a
constant in the denominator suppresses the response to low-level noise.

The functions accept NumPy arrays, or JAX tracers inside an export, so they never branch on array values.
"""

import functools
from typing import NamedTuple

import numpy as np

from thz_jax.structures.batch import Array

_SAMPLE_STRIDE_PX = 3  # along a line
_SEGMENT_SAMPLES = 3  # a segment is the sum of this many consecutive samples of a line
_SEGMENT_PX = _SEGMENT_SAMPLES * _SAMPLE_STRIDE_PX
_CELL_PX = 2 * _SEGMENT_PX
_SKIPPED_EDGE_LINES = 4  # at either end of the image, because they have too few neighbours
_MIN_HOLE_DEPTH_PX = 13
_MIN_SIDE_PX = 96  # smaller images are padded
_MAX_BLANK_GRADIENT = 0.5  # grey levels per sample


class LineArtifact(NamedTuple):
    """The response map of one kind of discontinuity.

    Attributes:
      strength: [rows, columns], the response in each cell of a grid that is centred on the image.
      cell_hw: the size of a cell in pixels. A measure of whole lines has a single cell, of size 0, along the lines.
    """

    strength: Array
    cell_hw: tuple[int, int]

    def transpose(self) -> "LineArtifact":
        return LineArtifact(self.strength.T, self.cell_hw[::-1])

    def locate_peak_yx(self, image_hw: tuple[int, ...]) -> list[float | None]:
        """Returns the position of the strongest response as fractions of `image_hw`. Requires NumPy arrays.

        The coordinate along the lines is None for a measure of whole lines.
        """
        peak_indices = np.unravel_index(self.strength.argmax(), self.strength.shape)
        position_yx: list[float | None] = []
        for index, cell_count, cell_px, side_px in zip(
            peak_indices, self.strength.shape, self.cell_hw, image_hw, strict=True
        ):
            if cell_px:
                grid_centre = 0.5 * max(1, _MIN_SIDE_PX / side_px)
                position_yx.append(min(1, grid_centre + (index - (cell_count - 1) / 2) * cell_px / side_px))
            else:
                position_yx.append(None)
        return position_yx


def sample_lines(pixels: Array) -> tuple[Array, Array]:
    """Returns the subsampled rows and columns of an image [H, W], each as [samples along a line, lines]."""
    xp = pixels.__array_namespace__()
    if min(pixels.shape) < _MIN_SIDE_PX:
        pixels = xp.pad(pixels, [(0, max(0, _MIN_SIDE_PX - side_px)) for side_px in pixels.shape])
    # Both dtypes represent every sum exactly. NumPy is fastest with int16, for which ONNX is missing operators.
    pixels = pixels.astype(np.int16 if xp is np else np.float32)
    rows = pixels[:, ::_SAMPLE_STRIDE_PX].T
    columns = pixels[::_SAMPLE_STRIDE_PX]
    # Flattening makes a contiguous copy, on which all later operations are several times faster.
    return rows.reshape(-1).reshape(rows.shape), columns.reshape(-1).reshape(columns.shape)


def find_line_artifacts(rows: Array, columns: Array, may_have_border: bool) -> dict[str, LineArtifact]:
    """Computes the response map of each kind of artifact.

    Args:
      rows: [samples, H], from `sample_lines`.
      columns: [samples, W], from `sample_lines`.
      may_have_border: whether the image may have a blank border, whose inner edge then does not count as an artifact.

    Returns:
      The maps by name: "KIND_rows" and "KIND_columns" for each kind in `checks.LINE_ARTIFACT_CHECKS`, and "hole".
    """
    row_artifacts, row_segment_levels = _compare_adjacent_lines(rows, may_have_border)
    column_artifacts, column_segment_levels = _compare_adjacent_lines(columns, may_have_border)
    return {
        **{f"{kind}_rows": artifact.transpose() for kind, artifact in row_artifacts.items()},
        **{f"{kind}_columns": artifact for kind, artifact in column_artifacts.items()},
        "hole": _find_holes(row_segment_levels, column_segment_levels),
    }


def _compare_adjacent_lines(lines: Array, may_have_border: bool) -> tuple[dict[str, LineArtifact], Array]:
    """Measures the discontinuities between adjacent lines, given as [samples, lines].

    Returns:
      The response maps by kind, and the summed grey level of each segment as [segments, lines].
    """
    xp = lines.__array_namespace__()
    lines = lines[: (len(lines) - 1) // _SEGMENT_SAMPLES * _SEGMENT_SAMPLES + 1]

    def sum_segments(samples: Array) -> Array:
        return _sum_pool(samples, _SEGMENT_SAMPLES, _SEGMENT_SAMPLES)

    def average_along_line(segments: Array) -> Array:
        return segments.astype(np.float32).mean(axis=0) / _SEGMENT_SAMPLES

    # For each segment: the grey level, the step to the next line, the gradient along the line, and how much the next
    # line's gradient differs from it.
    signed_gradient = lines[1:] - lines[:-1]
    level = sum_segments(lines[1:])
    step = sum_segments(xp.abs(lines[1:, 1:] - lines[1:, :-1]))
    gradient = sum_segments(xp.abs(signed_gradient))
    gradient_diff = sum_segments(xp.abs(signed_gradient[:, 1:] - signed_gradient[:, :-1]))
    line_level = average_along_line(level)
    line_step = average_along_line(step)
    line_gradient = average_along_line(gradient)
    line_gradient_diff = average_along_line(gradient_diff)

    line_count = lines.shape[1] - 2 * _SKIPPED_EDGE_LINES - 1
    if may_have_border:
        non_blank_count = xp.cumsum((line_gradient > _MAX_BLANK_GRADIENT).astype(np.float32))
        has_content_before = non_blank_count[_SKIPPED_EDGE_LINES - 2 :][:line_count] > 0
        has_content_after = non_blank_count[_SKIPPED_EDGE_LINES + 2 :][:line_count] < non_blank_count[-1]
        is_inside_border = has_content_before & has_content_after

    def shift_lines(values: Array, *offsets: int) -> Array:
        """Returns `values` at an offset from each measured line, or their maximum over several offsets."""
        starts = [_SKIPPED_EDGE_LINES + offset for offset in offsets]
        return functools.reduce(xp.maximum, (values[..., start : start + line_count] for start in starts))

    def compute_ratio(numerator: Array, denominator: Array, noise_floor: float) -> Array:
        if may_have_border:
            numerator = xp.where(is_inside_border, numerator, 0)
        return numerator / (denominator + np.float32(noise_floor))

    def compare_with_smoother_side(steps: Array, noise_floor: float) -> Array:
        smoother_side = xp.minimum(shift_lines(steps, -3, -2, -1), shift_lines(steps, 1, 2, 3))
        return compute_ratio(shift_lines(steps, 0), smoother_side, noise_floor)

    def average_with_second_peak(response: Array) -> Array:
        """Favours a band, which has two edges, over the single edge that a body or an object produces by chance."""
        return (response + xp.where(response < response.max(), response, 0).max()) / 2

    # Only pixels that are bright in both lines reveal a gain, and a slope that the neighbours share is the body's.
    current_level = level[:, :-1].astype(np.float32)
    next_level = level[:, 1:].astype(np.float32)
    slope = ((next_level - current_level) * xp.minimum(current_level, next_level)).mean(axis=0)
    excess_slope = shift_lines(slope, 0) - sum(shift_lines(slope, offset) for offset in (-2, -1, 1, 2)) / 4
    level_product = shift_lines((current_level * next_level).mean(axis=0), 0)
    gain = compute_ratio(excess_slope, level_product, 400 * _SEGMENT_SAMPLES**2)

    pair_line_gradient = shift_lines(line_gradient, 0) + shift_lines(line_gradient, 1)
    dissimilarity = compute_ratio(shift_lines(line_gradient_diff, 0), pair_line_gradient, 1.5)
    jump = compare_with_smoother_side(line_step, 6)
    step_and_levels = shift_lines(line_step, 0) + shift_lines(line_level, 0) + shift_lines(line_level, 1)
    whole_line_responses = {
        "dead": compute_ratio(2 * shift_lines(line_step, 0), step_and_levels, 2),
        "unlike": average_with_second_peak(dissimilarity),
        "gain": xp.sqrt(xp.maximum(gain, 0) * xp.maximum(-gain.min(), 0)),
        "jump": average_with_second_peak(jump),
        "cut": dissimilarity + jump / 5,  # dropped lines leave a single edge, which takes both measures to detect
        "repeat": compute_ratio(shift_lines(line_level, 0), shift_lines(line_step, 0, 1, 2), 0.1),
    }
    artifacts = {kind: LineArtifact(response[None], (0, 1)) for kind, response in whole_line_responses.items()}

    # The local measures use cells of two segments.
    cell_step = _sum_pool(step, 2, 1)
    cell_gradient = _sum_pool(gradient[:, 1:] + gradient[:, :-1], 2, 1)
    cell_gradient_diff = _sum_pool(gradient_diff, 2, 1)

    def sum_blocks(cells: Array) -> Array:
        """Sums blocks of one cell by 16 lines, at a stride of 8 lines."""
        return _sum_pool(_sum_pool(cells[::2].T, 8, 8).astype(np.float32), 2, 1).T

    edge = compare_with_smoother_side(_sum_pool(cell_step[::2], 2, 1), 6 * 4 * _SEGMENT_SAMPLES)
    streak = compute_ratio(shift_lines(cell_step, 0), shift_lines(cell_gradient, 0), 0.3 * 2 * _SEGMENT_SAMPLES)
    roughness = sum_blocks(cell_gradient_diff) / (sum_blocks(cell_gradient) + 4 * 16 * 2 * _SEGMENT_SAMPLES)
    artifacts["edge"] = LineArtifact(edge, (_CELL_PX, 1))
    artifacts["streak"] = LineArtifact(streak, (_SEGMENT_PX, 1))
    artifacts["rough"] = LineArtifact(roughness, (_CELL_PX, 8))
    return artifacts, level


def _find_holes(row_segment_levels: Array, column_segment_levels: Array) -> LineArtifact:
    """Detects black regions with hard edges on several sides, which a gap between two body parts does not have."""
    xp = row_segment_levels.__array_namespace__()
    horizontal_edges = xp.swapaxes(_find_black_edges(row_segment_levels, segment_count=3), 1, 2)
    # Vertical edges must be longer, because the outline of a person is mostly vertical.
    vertical_edges = _find_black_edges(column_segment_levels, segment_count=5)
    height = min(horizontal_edges.shape[1], vertical_edges.shape[1])
    width = min(horizontal_edges.shape[2], vertical_edges.shape[2])
    edges = xp.concat([horizontal_edges[:, :height, :width], vertical_edges[:, :height, :width]])
    for axis in (1, 2):
        edges = xp.swapaxes(_max_pool(xp.swapaxes(edges, 0, axis), 4), 0, axis)
    return LineArtifact(edges.sum(axis=0), (_CELL_PX, _CELL_PX))


def _find_black_edges(segment_levels: Array, segment_count: int) -> Array:
    """Detects where `segment_count` non-black segments of a line border on pure black lines, without a transition.

    Returns:
      [2, cells along the lines, cells across them]: the responses for black after the line and for black before it.
    """
    xp = segment_levels.__array_namespace__()
    cell_count = segment_levels.shape[1] // _CELL_PX - 2

    def shift_lines(values: Array, offset: int) -> Array:
        return values[:, _CELL_PX + offset :][:, : cell_count * _CELL_PX]

    # The maximum over windows of `segment_count` segments by `_MIN_HOLE_DEPTH_PX` lines, by repeated doubling.
    window_max = _max_pool(segment_levels, segment_count)
    for offset in (1, 2, 4, _MIN_HOLE_DEPTH_PX - 8):
        window_max = xp.maximum(window_max[:, offset:], window_max[:, :-offset])
    nonzero_levels = segment_levels.astype(np.float32) + _SEGMENT_SAMPLES
    # The contrast is capped, so that a long edge in the background speckle outweighs a short bright one.
    contrast = xp.sqrt(xp.minimum(shift_lines(nonzero_levels, 0) - _SEGMENT_SAMPLES, 16 * _SEGMENT_SAMPLES))
    responses = []
    for foreground_offset, black_offset in ((-2, 1), (2, -_MIN_HOLE_DEPTH_PX)):
        hardness = xp.minimum(shift_lines(nonzero_levels, 0) / shift_lines(nonzero_levels, foreground_offset), 1)
        response = _sum_pool(contrast * hardness, segment_count, 1) * (shift_lines(window_max, black_offset) == 0)
        response = _max_pool(response, 2, 2).T
        for factor in (2, _SEGMENT_SAMPLES, _SAMPLE_STRIDE_PX):  # their product is `_CELL_PX`
            response = _max_pool(response, factor, factor)
        responses.append(response.T)
    return xp.pad(xp.stack(responses), ((0, 0), (1, 0), (1, 1))) / (segment_count * _SEGMENT_SAMPLES**0.5)


def _slice_windows(array: Array, window_size: int, stride: int) -> list[Array]:
    """Returns, for each offset within a sliding window along axis 0, the elements of all windows at that offset."""
    return [array[offset : len(array) - window_size + 1 + offset : stride] for offset in range(window_size)]


def _sum_pool(array: Array, window_size: int, stride: int) -> Array:
    first_slice, *other_slices = _slice_windows(array, window_size, stride)
    return sum(other_slices, first_slice)


def _max_pool(array: Array, window_size: int, stride: int = 1) -> Array:
    return functools.reduce(array.__array_namespace__().maximum, _slice_windows(array, window_size, stride))
