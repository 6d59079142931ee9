"""Normalizes the values of a scan to the 8-bit range that a model takes.

A model needs the normalization that it was trained with, so each rule has a number, which is stored with the model,
and never changes.

1. The range of the dtype maps to 0..255. See `tfds_thz.migrations.intensity_rules`.
2. The scan's peak, excluding hot pixels, maps to 255 for any dtype. Zero maps to zero, so a flat frame stays flat.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from PIL import Image

from tfds_thz.errors import InputError
from tfds_thz.migrations.intensity_rules import DTYPE_RANGE_RULE, scale_by_dtype_range, scale_by_dtype_range_in_graph

IntensityRule = Literal[1, 2]
LATEST_INTENSITY_RULE: IntensityRule = 2

_HOT_PIXEL_RATIO = 1.2
"""Pixels that exceed all others by this factor are hot. The largest such ratio in the public scans is 1.15."""
_MAX_HOT_PIXEL_FRACTION = 0.005
"""A larger fraction of bright pixels is image content. A stuck column of a public scan is 0.3%."""
_MIN_OBJECT_SIDE_PX = 4
"""Pixels that fill a square of this side are an object, however few and bright they are."""
_MIN_INTEGER_PEAK = 8
"""An integer scan with a lower peak is the noise of a black frame, and is not amplified."""
_MAX_NEGATIVE_FRACTION = 0.25
"""Relative to the peak. Background subtraction or resampling leaves smaller negative values, which are clipped to 0."""
_LUMA_WEIGHTS = np.array([299, 587, 114])


def normalize_intensity(array: np.ndarray, rule: IntensityRule) -> np.ndarray:
    """Converts raw values to 8-bit greyscale.

    Args:
      array: [H, W] or [H, W, 3|4] integers or floats.
      rule: the intensity rule.

    Returns:
      uint8 [H, W]. This is `array` itself if the rule leaves it unchanged.

    Raises:
      InputError: if the dtype or the values are invalid under `rule`.
    """
    if rule == DTYPE_RANGE_RULE:
        return _convert_to_greyscale(scale_by_dtype_range(array))
    if array.dtype.kind not in "uif":
        remedy = "; save the amplitude, np.abs(array)" if array.dtype.kind == "c" else ""
        raise InputError(f"pixels must be integers or floats, not {array.dtype}{remedy}")
    return _scale_by_peak(_convert_to_greyscale(array))


def normalize_intensity_in_graph(scan: Any, rule: IntensityRule, top_k: Callable[[Any, int], Any]) -> tuple[Any, Any]:
    """Traceable form of `normalize_intensity` for exported models, which cannot raise exceptions.

    Args:
      scan: [H, W] array that supports the array API standard.
      rule: the intensity rule.
      top_k: `top_k(values, k)` returns the `k` largest values of a 1-D array in ascending order.

    Returns:
      float32 [H, W] levels in 0..255, and a scalar bool that is False if the values are invalid under `rule`.
    """
    if rule == DTYPE_RANGE_RULE:
        return scale_by_dtype_range_in_graph(scan)
    xp = scan.__array_namespace__()
    values = scan.astype(np.float32)
    is_finite = xp.abs(values) <= np.finfo(np.float32).max
    values = xp.where(is_finite, values, 0)
    if scan.size > 1:
        peak = _estimate_peak(values, top_k(values.ravel(), _get_max_hot_pixel_count(scan) + 1))
    else:
        peak = values.max()
    return _rescale_to_8_bits(values, peak, scan.dtype), is_finite.all() & _is_amplitude_image(values, peak)


def _convert_to_greyscale(array: np.ndarray) -> np.ndarray:
    if array.ndim == 2:
        return array
    if array.dtype == np.uint8:
        return np.asarray(Image.fromarray(array).convert("L"))
    weighted_sum = array[..., :3] @ _LUMA_WEIGHTS
    if array.dtype.kind == "f":
        return weighted_sum / _LUMA_WEIGHTS.sum()
    return weighted_sum // _LUMA_WEIGHTS.sum()


def _scale_by_peak(values: np.ndarray) -> np.ndarray:
    """Applies rule 2 to greyscale `values` of shape [H, W]."""
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        rows, columns = np.nonzero(~np.isfinite(values))
        raise InputError(
            f"pixels must be finite, but {len(rows)} in rows {rows.min()} to {rows.max()} and columns {columns.min()} "
            f"to {columns.max()} are NaN or infinite; scan again, since filling them in could hide an object"
        )
    top_levels = _find_top_levels(values, _get_max_hot_pixel_count(values) + 1).astype(np.float64)
    may_have_hot_pixels = (top_levels[1:] > _HOT_PIXEL_RATIO * top_levels[:-1]).any()
    peak = _estimate_peak(values, top_levels) if may_have_hot_pixels else top_levels[-1]
    if values.dtype.kind != "u" and not _is_amplitude_image(values, peak):
        raise InputError(
            f"pixels must be non-negative amplitudes, but the values are in {values.min():g}..{values.max():g}; "
            "convert decibels or signed fields to amplitudes"
        )
    if values.dtype == np.uint8 and peak == 255:
        return values
    return np.asarray(_rescale_to_8_bits(values.astype(np.float64), peak, values.dtype), np.uint8)


def _get_max_hot_pixel_count(values: Any) -> int:
    return max(1, int(values.size * _MAX_HOT_PIXEL_FRACTION))


def _estimate_peak(values: Any, top_levels: Any) -> Any:
    """Returns the maximum of `values`, [H, W], excluding hot pixels. `top_levels` are its largest values, ascending."""
    xp = values.__array_namespace__()
    lower_levels = top_levels[:-1]
    is_below_gap = top_levels[1:] > _HOT_PIXEL_RATIO * lower_levels
    if min(values.shape) >= _MIN_OBJECT_SIDE_PX:
        eroded = values
        for _ in range(_MIN_OBJECT_SIDE_PX - 1):
            eroded = xp.minimum(eroded[1:], eroded[:-1])
            eroded = xp.minimum(eroded[:, 1:], eroded[:, :-1])
        is_below_gap &= lower_levels >= eroded.max()  # the highest level that a full square of pixels reaches
    return xp.where(is_below_gap, lower_levels, top_levels[-1]).min()


def _is_amplitude_image(values: Any, peak: Any) -> Any:
    return values.min() >= -_MAX_NEGATIVE_FRACTION * peak


def _rescale_to_8_bits(values: Any, peak: Any, source_dtype: np.dtype) -> Any:
    """Maps 0..`peak` to rounded floats in 0..255. The values of a black frame are not scaled."""
    xp = values.__array_namespace__()
    has_signal = peak > 0 if source_dtype.kind == "f" else peak >= _MIN_INTEGER_PEAK
    peak = xp.where(has_signal, peak, 255)
    return xp.round(values.clip(0, peak) * 255 / peak)


def _find_top_levels(values: np.ndarray, pixel_count: int) -> np.ndarray:
    """Returns the distinct values of the `pixel_count` brightest pixels, ascending."""
    bright_values = values[values > values.max() // 2]  # a cheap prefilter
    candidates = bright_values if bright_values.size >= pixel_count else values.ravel()
    if values.dtype == np.uint8:  # a histogram is several times faster than partitioning
        histogram = np.bincount(candidates)
        brighter_counts = candidates.size - histogram.cumsum()
        return np.flatnonzero((histogram > 0) & (brighter_counts < pixel_count))
    start = max(0, candidates.size - pixel_count)
    return np.unique(np.partition(candidates, start)[start:])
