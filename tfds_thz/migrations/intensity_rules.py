"""Intensity rule 1, which models of earlier releases were trained with.

Rule 1 maps the range of the dtype to 0..255: uint8 is unchanged, uint16 is divided by 257, and floats must be in
[0, 1]. It takes the values as Pillow decodes them, so it drops the low bytes of 16-bit images with several channels,
and does not invert white-is-zero TIFFs of more than 8 bits.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from tfds_thz.errors import InputError

if TYPE_CHECKING:
    from tfds_thz.scans.intensity import IntensityRule

DTYPE_RANGE_RULE: "IntensityRule" = 1


def select_legacy_tiff_values(samples: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns the values of a TIFF page that rule 1 takes.

    Args:
      samples: [H, W] or [H, W, 3], as stored.
      values: `samples`, inverted if 0 is white.
    """
    if samples.dtype.itemsize == 1:
        return values.view(np.uint8)
    if samples.ndim == 3 and samples.dtype == np.uint16:
        return (samples >> 8).astype(np.uint8)
    return samples


def scale_by_dtype_range(values: np.ndarray) -> np.ndarray:
    """Converts `values` of any shape to uint8 by rule 1. A uint8 array is returned as is, without a copy."""
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return np.rint(values / 257).astype(np.uint8)
    if values.dtype.kind == "f" and values.min() >= 0 and values.max() <= 1:
        return np.rint(values * 255).astype(np.uint8)
    if values.dtype != np.uint8:
        raise InputError(
            f"pixels must be uint8, uint16 or floats in 0..1, not {values.dtype} in {values.min()}..{values.max()}"
        )
    return values


def scale_by_dtype_range_in_graph(scan: Any) -> tuple[Any, Any]:
    """Traceable form of `scale_by_dtype_range`.

    Args:
      scan: [H, W] array that supports the array API standard.

    Returns:
      float32 [H, W] levels in 0..255, and a scalar bool that is False if any value is out of range.
    """
    xp = scan.__array_namespace__()
    values = scan.astype(np.float32)
    white_level = 1 if scan.dtype.kind == "f" else np.iinfo(scan.dtype).max
    is_in_range = (values >= 0) & (values <= white_level)
    return xp.round(xp.where(is_in_range, values, 0) * 255 / white_level), is_in_range.all()


def get_rule_for_prepared_pixels(prepared_rule: "IntensityRule", requested_rule: "IntensityRule") -> "IntensityRule":
    """Returns the rule to decode the 8-bit PNGs of a prepared dataset with, to obtain pixels of `requested_rule`.

    Normally the PNGs already follow `requested_rule`, and rule 1 leaves 8-bit values unchanged. A dataset has an
    earlier `prepared_rule` only if its source was deleted, so that it cannot be prepared again.
    """
    return requested_rule if prepared_rule < requested_rule else DTYPE_RANGE_RULE
