"""Letterboxing: resizes and pads a scan to the model's fixed input size (the canvas), in training and in inference."""

import numpy as np
from PIL import Image

from thz_jax.structures.batch import Images


def compute_resized_hw(scan_hw: tuple[int, ...], canvas_hw: tuple[int, int]) -> tuple[int, int]:
    """Returns the largest (height, width) with the aspect ratio of `scan_hw` that fits in `canvas_hw`."""
    scale = min(canvas_hw[0] / scan_hw[0], canvas_hw[1] / scan_hw[1])
    return max(1, round(scan_hw[0] * scale)), max(1, round(scan_hw[1] * scale))


def resize_to_fit(pixels: np.ndarray, canvas_hw: tuple[int, int]) -> np.ndarray:
    """Resizes a [H, W] uint8 scan bilinearly to `compute_resized_hw(pixels.shape, canvas_hw)`."""
    height, width = compute_resized_hw(pixels.shape, canvas_hw)
    if (height, width) == pixels.shape:
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))


def pad_to_canvas(resized_pixels: np.ndarray, canvas_hw: tuple[int, int]) -> Images:
    """Zero-pads a resized [H, W] scan at the bottom and right. The result has no batch axis."""
    to_scan = make_to_scan_matrix(resized_pixels.shape)
    if resized_pixels.shape == canvas_hw:
        return Images(resized_pixels, to_scan)
    height, width = resized_pixels.shape
    canvas = np.zeros(canvas_hw, resized_pixels.dtype)
    canvas[:height, :width] = resized_pixels
    return Images(canvas, to_scan)


def make_to_scan_matrix(resized_hw: tuple[int, ...]) -> np.ndarray:
    """Returns `Images.to_scan`, [2, 3] float32, for a scan of size `resized_hw` at the canvas's top left corner."""
    return np.array([[1 / resized_hw[1], 0, 0], [0, 1 / resized_hw[0], 0]], np.float32)
