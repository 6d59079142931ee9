"""Synthetic scans of 192 x 96 pixels, and transforms that must or must not pass input validation."""

import io

import numpy as np
from PIL import Image, ImageFilter

from tests.support import convert_to_pixels
from tfds_thz import synthetic


def make_scans(count, seed):
    """Returns uint8 scans that contain 0, 1 and 2 objects in turn."""
    rng = np.random.default_rng(seed)
    objects = [("GA", "C"), ("KK", "LT")]
    return [convert_to_pixels(synthetic.draw_scan(rng, objects[: index % 3])[0]) for index in range(count)]


def resize_scan(scan, height, width):
    return np.asarray(Image.fromarray(scan).resize((width, height), Image.Resampling.BICUBIC))


def fill_region(scan, region, level):
    filled = scan.copy()
    filled[region] = level
    return filled


def round_trip_jpeg(scan):
    buffer = io.BytesIO()
    Image.fromarray(scan).save(buffer, "JPEG", quality=85)
    return np.asarray(Image.open(buffer))


SUITABLE_VARIANTS = {
    "unchanged": lambda scan: scan,
    "mirrored": lambda scan: scan[:, ::-1],
    "jpeg": round_trip_jpeg,
    "upscaled": lambda scan: resize_scan(scan, 384, 192),
}
UNSUITABLE_VARIANTS = {
    "rotated": np.rot90,
    "rotated_and_stretched": lambda scan: resize_scan(np.rot90(scan), 192, 96),
    "flipped_vertically": lambda scan: scan[::-1],
    "two_views": lambda scan: np.hstack([scan, scan]),
    "two_views_resized": lambda scan: resize_scan(np.hstack([scan, scan]), 192, 96),
    "truncated": lambda scan: scan[:160],
    "truncated_black_fill": lambda scan: fill_region(scan, np.s_[150:], 0),
    "truncated_grey_fill": lambda scan: fill_region(scan, np.s_[170:], 128),
    "truncated_last_row_repeated": lambda scan: fill_region(scan, np.s_[150:], scan[150]),
    "truncated_with_border": lambda scan: np.pad(scan[:140], 60),
    "upper_half_stretched": lambda scan: resize_scan(scan[:96], 192, 96),
    "dropped_rows": lambda scan: fill_region(scan, np.s_[80:100], 0),
    "half_blank": lambda scan: fill_region(scan, np.s_[:, :48], 0),
    "occluded_chest": lambda scan: fill_region(scan, np.s_[60:110, 30:66], 200),
    "wrapped_around": lambda scan: np.roll(scan, 40, axis=1),
    "inverted": lambda scan: 255 - scan,
    "blurred": lambda scan: np.asarray(Image.fromarray(scan).filter(ImageFilter.GaussianBlur(4))),
    "thumbnail": lambda scan: resize_scan(scan, 48, 24),
    "black": np.zeros_like,
    "white": lambda scan: np.full_like(scan, 255),
    "noise": lambda scan: np.random.default_rng(0).integers(0, 256, scan.shape, np.uint8),
    "background_only": lambda scan: convert_to_pixels(np.tile(scan[100:148, :12], (4, 8))),
}
