"""Random valid and damaged crops for train_damage_network.py.

The faults are independent of the fixed corruptions in checks/corruptions.py, which measure the trained network. Do not
add a fault that resembles one of its `HELD_OUT_CORRUPTIONS`.
"""

import io
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy import ndimage

CROP_SIZE_PX = 70
_WINDOW_SIZE_PX = 80  # damaged and re-encoded, then cropped at a random offset from the JPEG block grid
_MAX_OFFSET_PX = 48  # the furthest that a fault reads from the pixel that it replaces
_CONTEXT_RADIUS_PX = _WINDOW_SIZE_PX // 2 + _MAX_OFFSET_PX
_MAX_JITTER_PX = 10
_PADDING_PX = _CONTEXT_RADIUS_PX + _MAX_JITTER_PX

_MIN_CHANGED_PIXELS_BY_LEVEL = {12: 20, 4: 80}
"""A fault is visible if it changes enough pixels by one of these grey levels: a few by much, or many by little."""
_MIN_VISIBLE_LEVEL = min(_MIN_CHANGED_PIXELS_BY_LEVEL)
_BODY_ANCHORS_PER_SCAN = 200
_UNIFORM_ANCHORS_PER_SCAN = 10
_ANCHORS_PER_OBJECT = 120
_OBJECT_MARGIN_PX = 6

_AUGMENTATION_GROUP_COUNT = 4
_RESIZE_FILTERS = (Image.Resampling.BICUBIC, Image.Resampling.BILINEAR, Image.Resampling.LANCZOS, Image.Resampling.BOX)


class Region(NamedTuple):
    """A rectangle of `context`, a uint8 image that extends at least `_MAX_OFFSET_PX` beyond it on every side."""

    context: np.ndarray
    top: int
    left: int
    bottom: int
    right: int

    def get_pixels(self, offset_y: int = 0, offset_x: int = 0, margin_px: int = 0) -> np.ndarray:
        """Returns a view of the rectangle, moved by the offsets and grown by `margin_px` on every side."""
        rows = slice(self.top + offset_y - margin_px, self.bottom + offset_y + margin_px)
        columns = slice(self.left + offset_x - margin_px, self.right + offset_x + margin_px)
        return self.context[rows, columns]


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _fill_black(region: Region, rng: np.random.Generator) -> float:
    return 0


def _fill_constant(region: Region, rng: np.random.Generator) -> float:
    return _sample_log_uniform(rng, 8, 300)


def _fill_noise(region: Region, rng: np.random.Generator) -> np.ndarray:
    return rng.random(region.get_pixels().shape) * _sample_log_uniform(rng, 10, 255)


def _add_noise(region: Region, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(region.get_pixels(), _sample_log_uniform(rng, 15, 60))


def _change_gain(region: Region, rng: np.random.Generator) -> np.ndarray:
    return region.get_pixels() * (rng.uniform(0.25, 0.6) if rng.random() < 0.75 else rng.uniform(1.7, 2.5))


def _shift_along_rows(region: Region, rng: np.random.Generator) -> np.ndarray:
    return region.get_pixels(offset_x=int(rng.integers(5, 25)) * (1 if rng.random() < 0.5 else -1))


def _copy_from_elsewhere(region: Region, rng: np.random.Generator) -> np.ndarray:
    return region.get_pixels(*rng.integers(-_MAX_OFFSET_PX, _MAX_OFFSET_PX + 1, size=2))


def _repeat_row(region: Region, rng: np.random.Generator) -> np.ndarray:
    return region.get_pixels(offset_y=-1)[:1]


def _drop_rows(region: Region, rng: np.random.Generator) -> np.ndarray:
    return region.get_pixels(offset_y=int(rng.integers(5, _MAX_OFFSET_PX + 1)))


def _apply_motion_blur(region: Region, rng: np.random.Generator) -> np.ndarray:
    angle = 0 if rng.random() < 0.7 else rng.uniform(0, math.pi)
    radius_px = rng.integers(4, 16)
    offsets_yx = np.outer(np.arange(-radius_px, radius_px + 1), (math.sin(angle), math.cos(angle))).round().astype(int)
    shifted = np.array([region.get_pixels(*offset_yx) for offset_yx in offsets_yx.tolist()])
    return shifted.sum(axis=0, dtype=np.uint16) / len(shifted)


def _apply_gaussian_blur(region: Region, rng: np.random.Generator) -> np.ndarray:
    sigma = _sample_log_uniform(rng, 2, 6)
    radius_px = round(2.5 * sigma)
    blurred = ndimage.gaussian_filter(region.get_pixels(margin_px=radius_px), sigma, radius=radius_px, output="float32")
    return blurred[radius_px:-radius_px, radius_px:-radius_px]


def _apply_median_filter(region: Region, rng: np.random.Generator) -> np.ndarray:
    radius_px = int(rng.integers(3, 6))
    size = 2 * radius_px + 1
    # NumPy's vectorized sort of int32 is several times faster than SciPy's median filter.
    windows = sliding_window_view(region.get_pixels(margin_px=radius_px).astype(np.int32, order="C"), (size, size))
    return np.sort(windows.reshape(*windows.shape[:2], -1))[..., size**2 // 2]


class Fault(NamedTuple):
    """One kind of damage. Each is also applied transposed and flipped.

    Attributes:
      compute_values: returns the values that replace a region.
      weight: its relative frequency.
      band_probability: how often the region is a band across the whole scan, and not a patch.
      band_height_range_px: the limits of a band's log-uniform height.
      is_filter: whether it is visible throughout the region. Other faults may show only at the region's edge.
    """

    compute_values: Callable[[Region, np.random.Generator], np.ndarray | float]
    weight: float
    band_probability: float
    band_height_range_px: tuple[int, int] = (1, 64)
    is_filter: bool = False


FAULTS = (
    Fault(_fill_black, weight=30, band_probability=0.25),
    Fault(_fill_constant, weight=3, band_probability=0.4),
    Fault(_fill_noise, weight=3, band_probability=0.4),
    Fault(_add_noise, weight=1, band_probability=0.4),
    Fault(_change_gain, weight=17, band_probability=0.8, band_height_range_px=(2, 64)),
    Fault(_shift_along_rows, weight=5, band_probability=0.9),
    Fault(_copy_from_elsewhere, weight=5, band_probability=0.5),
    Fault(_repeat_row, weight=4, band_probability=0.6, band_height_range_px=(3, 64)),
    Fault(_drop_rows, weight=17, band_probability=1, band_height_range_px=(_WINDOW_SIZE_PX, _WINDOW_SIZE_PX)),
    Fault(_apply_motion_blur, weight=9, band_probability=0.1, band_height_range_px=(16, 64), is_filter=True),
    Fault(_apply_gaussian_blur, weight=3, band_probability=0.1, band_height_range_px=(16, 64), is_filter=True),
    Fault(_apply_median_filter, weight=9, band_probability=0, is_filter=True),
)
_FAULT_PROBABILITIES = np.array([fault.weight for fault in FAULTS]) / sum(fault.weight for fault in FAULTS)


def apply_fault(context: np.ndarray, fault: Fault, rng: np.random.Generator) -> np.ndarray | None:
    """Returns the central window of `context` with `fault` at its centre pixel, or None if that leaves no trace.

    Args:
      context: uint8 [S, S], with S = 2 * `_PADDING_PX`.
      fault: the kind of damage.
      rng: selects the region, the fault's strength, and the window's offset from the centre.
    """
    is_transposed = rng.random() < 0.5
    row_step = 1 if rng.random() < 0.5 else -1
    context = (context.T if is_transposed else context)[::row_step]
    centre = _PADDING_PX
    if rng.random() < fault.band_probability:
        height, width, left = round(_sample_log_uniform(rng, *fault.band_height_range_px)), len(context), 0
    else:
        height, width = (round(_sample_log_uniform(rng, 16, 100)) for _ in range(2))
        left = centre - int(rng.integers(width))
    top = centre - int(rng.integers(height)) if fault.is_filter and rng.random() < 0.6 else centre

    window_top, window_left = (_MAX_OFFSET_PX + rng.integers(2 * _MAX_JITTER_PX + 1, size=2)).tolist()
    window_bottom, window_right = window_top + _WINDOW_SIZE_PX, window_left + _WINDOW_SIZE_PX
    region = Region(
        context,
        top=max(top, window_top),
        left=max(left, window_left),
        bottom=min(top + height, window_bottom),
        right=min(left + width, window_right),
    )
    original = context[window_top:window_bottom, window_left:window_right]
    window = original.copy()
    rows = slice(region.top - window_top, region.bottom - window_top)
    columns = slice(region.left - window_left, region.right - window_left)
    window[rows, columns] = np.minimum(np.maximum(fault.compute_values(region, rng), 0.0) + 0.5, 255)

    y, x = centre - window_top, centre - window_left
    neighbourhood = np.s_[y - 16 : y + 16, x - 16 : x + 16]
    changes = np.abs(np.subtract(window[neighbourhood], original[neighbourhood], dtype=np.int16))
    edge_level = window[y - 1 : y + 1, x - 8 : x + 8].max()
    if not any(
        edge_level >= level and np.count_nonzero(changes >= level) >= min_pixel_count
        for level, min_pixel_count in _MIN_CHANGED_PIXELS_BY_LEVEL.items()
    ):
        return None
    return window[::row_step].T if is_transposed else window[::row_step]


def augment_windows(windows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Applies the same random tone curve, mirroring, resampling and JPEG compression to all `windows`, and crops them.

    None of these is damage. The windows are stacked into one image, because each call to Pillow has a large overhead.

    Args:
      windows: uint8 [B, `_WINDOW_SIZE_PX`, `_WINDOW_SIZE_PX`].
      rng: selects the changes.

    Returns:
      uint8 [B, `CROP_SIZE_PX`, `CROP_SIZE_PX`].
    """
    image = Image.fromarray(windows.reshape(-1, _WINDOW_SIZE_PX))
    original_size = image.size
    if rng.random() < 0.5:
        gain, gamma = _sample_log_uniform(rng, 0.8, 1.2), _sample_log_uniform(rng, 0.75, 1.33)
        image = image.point(np.minimum(255 * gain * np.linspace(0, 1, 256) ** gamma, 255).round().astype(int).tolist())
    if rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if rng.random() < 0.45:
        side_px = round(_WINDOW_SIZE_PX * (rng.uniform(0.68, 1) if rng.random() < 0.85 else rng.uniform(1, 2)))
        image = image.resize((side_px, side_px * len(windows)), _RESIZE_FILTERS[rng.integers(len(_RESIZE_FILTERS))])
    if rng.random() < 0.45:
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=int(rng.integers(60, 93)))
        image = Image.open(buffer, formats=["JPEG"])
    image = image.resize(original_size, Image.Resampling.BILINEAR)  # as preprocessing does
    top, left = rng.integers(3, 8, size=2)
    return np.asarray(image).reshape(windows.shape)[:, top : top + CROP_SIZE_PX, left : left + CROP_SIZE_PX]


def _sample_anchors_yx(pixels: np.ndarray, boxes_xyxy: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns [N, 2] positions in a scan: most on the body, more densely on objects, and a few anywhere."""
    visible_yx = np.argwhere(pixels >= _MIN_VISIBLE_LEVEL)
    anchors_yx = [rng.integers(pixels.shape, size=(_UNIFORM_ANCHORS_PER_SCAN, 2))]
    if len(visible_yx):
        anchors_yx.append(rng.choice(visible_yx, _BODY_ANCHORS_PER_SCAN))
    for left, top, right, bottom in boxes_xyxy:
        start_yx, end_yx = np.array([top, left]) - _OBJECT_MARGIN_PX, np.array([bottom, right]) + _OBJECT_MARGIN_PX
        object_yx = visible_yx[((start_yx <= visible_yx) & (visible_yx < end_yx)).all(axis=1)]
        if len(object_yx):
            anchors_yx.append(rng.choice(object_yx, _ANCHORS_PER_OBJECT))
    return np.concatenate(anchors_yx)


class CropSampler:
    """Holds valid scans in memory and draws crops from them. An anchor is a row (scan index, y, x).

    Args:
      scans: the uint8 pixels [H, W] and the object boxes [N, 4] of each scan.
      rng: selects the anchors.
    """

    def __init__(self, scans: Iterable[tuple[np.ndarray, np.ndarray]], rng: np.random.Generator) -> None:
        self._padded_scans = []
        anchors = []
        for scan_index, (pixels, boxes_xyxy) in enumerate(scans):
            self._padded_scans.append(np.pad(pixels, _PADDING_PX, mode="symmetric"))  # as `compute_logits` pads
            anchors.append(np.insert(_sample_anchors_yx(pixels, boxes_xyxy, rng), 0, scan_index, axis=1))
        self._anchors = np.concatenate(anchors)

    def sample_anchors(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Returns [count, 3] random anchors."""
        return self._anchors[rng.integers(len(self._anchors), size=count)]

    def sample_crops(self, damaged_count: int, valid_anchors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns uint8 crops [B, H, W]: `damaged_count` with a random fault, then a valid one at each anchor."""
        windows: list[np.ndarray] = []
        while len(windows) < damaged_count:
            missing_count = damaged_count - len(windows)
            fault_indices = rng.choice(len(FAULTS), missing_count, p=_FAULT_PROBABILITIES)
            for anchor, fault_index in zip(self.sample_anchors(missing_count, rng), fault_indices, strict=True):
                window = apply_fault(self._get_context(anchor), FAULTS[fault_index], rng)
                if window is not None:
                    windows.append(window)
        centre = slice(_PADDING_PX - _WINDOW_SIZE_PX // 2, _PADDING_PX + _WINDOW_SIZE_PX // 2)
        windows += [self._get_context(anchor)[centre, centre] for anchor in valid_anchors]

        # The groups are interleaved, so that each holds damaged and valid crops.
        crops = np.empty((len(windows), CROP_SIZE_PX, CROP_SIZE_PX), np.uint8)
        for start in range(min(_AUGMENTATION_GROUP_COUNT, len(windows))):
            group = slice(start, None, _AUGMENTATION_GROUP_COUNT)
            crops[group] = augment_windows(np.array(windows[group]), rng)
        return crops

    def _get_context(self, anchor: np.ndarray) -> np.ndarray:
        scan_index, y, x = anchor.tolist()
        return self._padded_scans[scan_index][y : y + 2 * _PADDING_PX, x : x + 2 * _PADDING_PX]
