"""Simulated corruptions of a scan, from scanner faults or lossy storage. Local ones are centred on an object's box."""

import io
import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageFilter, ImageOps
from scipy import ndimage

BoxXyxy = tuple[int, int, int, int]
Corruption = Callable[[np.ndarray, BoxXyxy], np.ndarray]
"""Maps a uint8 scan [H, W] and an object's box to the corrupted scan."""
Region = tuple[slice, slice]

BAND_WIDTHS_PX = (1, 2, 6, 16, 40)
_FAINT_NOISE_MAX = 16
_MAX_FILTER_RADIUS_PX = 16


def _make_rng(scan: np.ndarray) -> np.random.Generator:
    """Returns a generator seeded by the scan, so that each corruption is reproducible."""
    return np.random.default_rng(scan.sum())


BAND_FAULTS: dict[str, Callable[[np.ndarray, Region], np.ndarray | float]] = {
    "black": lambda scan, region: 0,
    "white": lambda scan, region: 255,
    "grey": lambda scan, region: 40,
    "faint noise": lambda scan, region: _make_rng(scan).uniform(0, _FAINT_NOISE_MAX, scan[region].shape),
    "strong noise": lambda scan, region: _make_rng(scan).uniform(0, 255, scan[region].shape),
    "repeated": lambda scan, region: scan[max(region[0].start - 1, 0), region[1]],
    "shifted by 12": lambda scan, region: np.roll(scan, 12, axis=1)[region],
    "from 100 lines before": lambda scan, region: np.roll(scan, 100, axis=0)[region],
    "half as bright": lambda scan, region: scan[region] / 2,
    "twice as bright": lambda scan, region: scan[region] * 2.0,
}
"""Each returns the values that replace `scan[region]`."""
_PATCH_FAULTS = ("black", "white", "grey", "faint noise", "strong noise", "repeated")


def _to_uint8(values: np.ndarray | float) -> np.ndarray:
    return np.rint(np.clip(values, 0, 255)).astype(np.uint8)


def _apply_fault(scan: np.ndarray, region: Region, fault: str) -> np.ndarray:
    corrupted = scan.copy()
    corrupted[region] = _to_uint8(BAND_FAULTS[fault](scan, region))
    return corrupted


def add_band(scan: np.ndarray, box_xyxy: BoxXyxy, fault: str, orientation: str, width_px: int) -> np.ndarray:
    """Returns `scan` with a band of `fault` through the box's centre. `orientation` is "rows" or "columns"."""
    left, top, right, bottom = box_xyxy
    if orientation == "columns":
        return add_band(scan.T, (top, left, bottom, right), fault, "rows", width_px).T
    start = max(0, (top + bottom - width_px) // 2)
    return _apply_fault(scan, np.s_[start : start + width_px, :], fault)


def _add_patch(scan: np.ndarray, box_xyxy: BoxXyxy, fault: str) -> np.ndarray:
    left, top, right, bottom = box_xyxy
    return _apply_fault(scan, np.s_[top:bottom, left:right], fault)


def _drop_lines(scan: np.ndarray, box_xyxy: BoxXyxy, line_count: int, axis: int, padded: bool) -> np.ndarray:
    """Deletes rows (`axis` 0) or columns at the box's centre. If `padded`, as many black lines are prepended."""
    start = max(0, (box_xyxy[1 - axis] + box_xyxy[3 - axis] - line_count) // 2)
    shortened = np.delete(scan, np.s_[start : start + line_count], axis=axis)
    return np.insert(shortened, [0] * line_count, 0, axis=axis) if padded else shortened


def _filter_patch(scan: np.ndarray, box_xyxy: BoxXyxy, apply_filter: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Replaces the box by its content in the filtered scan. The filter's radius is at most `_MAX_FILTER_RADIUS_PX`."""
    left, top, right, bottom = box_xyxy
    radius_px = _MAX_FILTER_RADIUS_PX
    context = np.pad(scan, radius_px, mode="symmetric")[top : bottom + 2 * radius_px, left : right + 2 * radius_px]
    corrupted = scan.copy()
    corrupted[top:bottom, left:right] = _to_uint8(apply_filter(context))[radius_px:-radius_px, radius_px:-radius_px]
    return corrupted


def _pixelate(scan: np.ndarray, block_px: int) -> np.ndarray:
    blocks = np.asarray(Image.fromarray(scan).reduce(block_px))
    return blocks.repeat(block_px, axis=0).repeat(block_px, axis=1)[: scan.shape[0], : scan.shape[1]]


def _add_ripple(scan: np.ndarray, amplitude_px: int) -> np.ndarray:
    rows, columns = np.indices(scan.shape)
    return ndimage.map_coordinates(scan, (rows, columns + amplitude_px * np.sin(rows / 3)), order=1, mode="nearest")


def _compute_squared_radius(scan: np.ndarray, box_xyxy: BoxXyxy) -> np.ndarray:
    """Returns [H, W] values that are 0 at the box's centre and 1 on its inscribed ellipse."""
    left, top, right, bottom = box_xyxy
    rows, columns = np.ogrid[: scan.shape[0], : scan.shape[1]]
    return ((2 * rows - top - bottom) / (bottom - top)) ** 2 + ((2 * columns - left - right) / (right - left)) ** 2


def _add_black_ellipse(scan: np.ndarray, box_xyxy: BoxXyxy) -> np.ndarray:
    return scan * (_compute_squared_radius(scan, box_xyxy) > 1.5)


def _add_soft_shadow(scan: np.ndarray, box_xyxy: BoxXyxy, min_gain: float) -> np.ndarray:
    return _to_uint8(scan * (1 - (1 - min_gain) / (1 + (_compute_squared_radius(scan, box_xyxy) / 2) ** 3)))


def _append_resize(corruption: Corruption, scale: float) -> Corruption:
    return lambda scan, box_xyxy: resize_scan(corruption(scan, box_xyxy), scale)


def _apply_affine(
    scan: np.ndarray, zoom: float = 1, rotation_deg: float = 0, shift_xy: tuple[int, int] = (0, 0)
) -> np.ndarray:
    image = Image.fromarray(scan).rotate(rotation_deg, Image.Resampling.BILINEAR, translate=shift_xy)
    width, height = image.size
    matrix = 1 / zoom, 0, width / 2 * (1 - 1 / zoom), 0, 1 / zoom, height / 2 * (1 - 1 / zoom)
    return np.asarray(image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR))


def resize_scan(scan: np.ndarray, scale: float) -> np.ndarray:
    """Resizes `scan` bicubically by the factor `scale`."""
    image = Image.fromarray(scan)
    return np.asarray(image.resize((round(image.width * scale), round(image.height * scale))))


def round_trip_jpeg(scan: np.ndarray, quality: int) -> np.ndarray:
    """Encodes `scan` as a JPEG of `quality` and decodes it."""
    buffer = io.BytesIO()
    Image.fromarray(scan).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def _apply_colormap(scan: np.ndarray, name: str, convert_to_grey: bool = False) -> np.ndarray:
    rgb = colormaps[name](np.arange(256), bytes=True)[scan, :3]
    return np.asarray(Image.fromarray(rgb).convert("L")) if convert_to_grey else rgb


def _to_decibels(scan: np.ndarray, range_db: int) -> np.ndarray:
    return _to_uint8(255 * (1 + 20 * np.log10(np.maximum(scan, 0.01) / 255) / range_db))


def _apply_filter(scan: np.ndarray, image_filter: ImageFilter.Filter) -> np.ndarray:
    return np.asarray(Image.fromarray(scan).filter(image_filter))


def _zero_periodic_lines(scan: np.ndarray, period: int, axis: int) -> np.ndarray:
    return scan * (np.indices(scan.shape)[axis] % period > 0)


def _zero_random_pixels(scan: np.ndarray, fraction: float) -> np.ndarray:
    return scan * (_make_rng(scan).random(scan.shape) > fraction)


def _saturate_random_pixels(scan: np.ndarray, fraction: float) -> np.ndarray:
    return _to_uint8(scan + 255.0 * (_make_rng(scan).random(scan.shape) < fraction))


def _add_echo(scan: np.ndarray, offset_px: int) -> np.ndarray:
    return _to_uint8(0.6 * scan + 0.4 * np.roll(scan, offset_px, axis=1))


def _parametrize(name_template: str, transform: Callable[..., np.ndarray], *values: object) -> dict[str, Corruption]:
    """Returns a corruption `transform(scan, value)` for each of `values`, named by formatting `name_template`."""

    def corrupt_scan(scan: np.ndarray, _box_xyxy: BoxXyxy, value: object) -> np.ndarray:
        return transform(scan, value)

    return {name_template.format(value): partial(corrupt_scan, value=value) for value in values}


BAND_CORRUPTIONS: dict[str, Corruption] = {
    f"{width_px} {orientation}, {fault}": partial(add_band, fault=fault, orientation=orientation, width_px=width_px)
    for fault, orientation, width_px in itertools.product(BAND_FAULTS, ("rows", "columns"), BAND_WIDTHS_PX)
}

LOCAL_CORRUPTIONS: dict[str, Corruption] = {
    **{f"a patch, {fault}": partial(_add_patch, fault=fault) for fault in _PATCH_FAULTS},
    **{
        f"a patch, {name}": partial(_filter_patch, apply_filter=apply_filter)
        for name, apply_filter in {
            "horizontal motion blur of 21": partial(ndimage.uniform_filter1d, size=21, axis=1, output=float),
            "vertical motion blur of 21": partial(ndimage.uniform_filter1d, size=21, axis=0, output=float),
            "median filter of 11": partial(_apply_filter, image_filter=ImageFilter.MedianFilter(11)),
        }.items()
    },
    "6 rows dropped, padded": partial(_drop_lines, line_count=6, axis=0, padded=True),
    "40 rows dropped, padded": partial(_drop_lines, line_count=40, axis=0, padded=True),
    "16 columns dropped, padded": partial(_drop_lines, line_count=16, axis=1, padded=True),
    "40 rows dropped, the file shorter": partial(_drop_lines, line_count=40, axis=0, padded=False),
    "16 columns dropped, the file narrower": partial(_drop_lines, line_count=16, axis=1, padded=False),
    "a patch, black, then resized by 0.75": _append_resize(partial(_add_patch, fault="black"), scale=0.75),
    "16 columns, black, then resized by 0.75": _append_resize(BAND_CORRUPTIONS["16 columns, black"], scale=0.75),
}

HELD_OUT_CORRUPTIONS: dict[str, Corruption] = {
    "a patch, pixelated by 8": partial(_filter_patch, apply_filter=partial(_pixelate, block_px=8)),
    "a patch, maximum filter of 7": partial(_filter_patch, apply_filter=partial(ndimage.maximum_filter, size=7)),
    "a patch, rippled by 4": partial(_filter_patch, apply_filter=partial(_add_ripple, amplitude_px=4)),
    "a patch, 4 grey levels": partial(_filter_patch, apply_filter=lambda scan: scan // 64 * 64),
    "a black ellipse": _add_black_ellipse,
    "a soft shadow to 30%": partial(_add_soft_shadow, min_gain=0.3),
}
"""Local damage of kinds that scripts/damage_simulation.py does not generate, so the damage network never saw them."""

GLOBAL_CORRUPTIONS: dict[str, Corruption] = {
    "upside down": lambda scan, _box_xyxy: scan[::-1],
    **_parametrize("one row in {} black", partial(_zero_periodic_lines, axis=0), 2, 16),
    **_parametrize("one column in {} black", partial(_zero_periodic_lines, axis=1), 2, 16),
    **_parametrize("{:.1%} of the pixels dead", _zero_random_pixels, 0.002, 0.05),
    **_parametrize("{:.1%} of the pixels white", _saturate_random_pixels, 0.002),
    **_parametrize("added noise of σ {}", lambda scan, sigma: _to_uint8(_make_rng(scan).normal(scan, sigma)), 3, 10),
    **_parametrize("blur of σ {}", lambda scan, sigma: _apply_filter(scan, ImageFilter.GaussianBlur(sigma)), 1, 2, 4),
    **_parametrize("smeared sideways over {} pixels", partial(ndimage.uniform_filter1d, axis=1), 7),
    **_parametrize("smeared downwards over {} pixels", partial(ndimage.uniform_filter1d, axis=0), 7),
    **_parametrize("an echo {} pixels to the side", _add_echo, 8),
    **_parametrize("a median filter of {}", lambda scan, size: _apply_filter(scan, ImageFilter.MedianFilter(size)), 5),
    **_parametrize(
        "sharpened by {}%", lambda scan, percent: _apply_filter(scan, ImageFilter.UnsharpMask(2, percent)), 150
    ),
    **_parametrize("zoom {}", _apply_affine, 0.8, 1.15, 1.3),
    **_parametrize("turned by {}°", lambda scan, angle: _apply_affine(scan, rotation_deg=angle), 5),
    **_parametrize("moved {} pixels to the side", lambda scan, shift: _apply_affine(scan, shift_xy=(shift, 0)), 30),
    **_parametrize("saved at {} times the size", resize_scan, 0.5, 0.75, 2),
    **_parametrize("JPEG of quality {}", round_trip_jpeg, 90, 75, 30),
    **_parametrize("tone exponent {}", lambda scan, gamma: _to_uint8(255 * (scan / 255) ** gamma), 0.5, 0.7, 1.4, 2),
    **_parametrize("decibels, over {} dB", _to_decibels, 20, 40),
    **_parametrize("overexposed {} times", lambda scan, gain: _to_uint8(scan * gain), 1.5, 3.0),
    **_parametrize("levels below {} cut off", lambda scan, level: _to_uint8(scan - float(level)), 20),
    **_parametrize("{} grey levels", lambda scan, level_count: scan // (256 // level_count), 16, 64),
    **_parametrize("{} bits cut to the lower 8", lambda scan, bit_depth: scan << (bit_depth - 8), 9, 12),
    "equalised": lambda scan, _box_xyxy: np.asarray(ImageOps.equalize(Image.fromarray(scan))),
    **_parametrize("colour map `{}`", _apply_colormap, "hot", "jet", "bone"),
    **_parametrize(
        "`{}`, then made grey",
        partial(_apply_colormap, convert_to_grey=True),
        "hot",
        "jet",
        "viridis",
        "inferno",
        "bone",
    ),
}

CORRUPTION_GROUPS = {
    "local": LOCAL_CORRUPTIONS,
    "held-out": HELD_OUT_CORRUPTIONS,
    "band": BAND_CORRUPTIONS,
    "global": GLOBAL_CORRUPTIONS,
}
"""All corruptions of docs/damage.md, by group and name."""
