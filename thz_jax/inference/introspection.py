"""Computes a detector's feature maps and heatmap for one scan, and undoes the preprocessing's crop and letterbox."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from PIL import Image

from tfds_thz.errors import InputError
from thz_jax.detectors.interface import Detector, Variables
from thz_jax.devices.precision import use_matmul_precision
from thz_jax.inference.preprocessing import NetworkInput, PreprocessedImage
from thz_jax.structures.batch import Images, stack_examples


def extract_features(detector: Detector, variables: Variables, image: PreprocessedImage) -> dict[int, np.ndarray]:
    """Returns the float32 feature maps [h, w, C] of `image` by level, without the letterbox padding."""
    _, network_input = _require_readable(image)
    images = network_input.images
    resized_height, resized_width = network_input.resized_hw
    canvas_height, canvas_width = images.pixels.shape
    feature_maps = {}
    for level, features in _apply_method(detector, "extract_features", variables, stack_examples([images])).items():
        row_count = math.ceil(features.shape[1] * resized_height / canvas_height)
        column_count = math.ceil(features.shape[2] * resized_width / canvas_width)
        feature_maps[level] = np.asarray(features)[0, :row_count, :column_count].astype(np.float32)
    return feature_maps


def compute_heatmap(detector: Detector, variables: Variables, image: PreprocessedImage) -> np.ndarray:
    """Returns the float32 heatmap [H, W] in the pixels of `image`. It is 0 in a border that was cropped."""
    pixels, network_input = _require_readable(image)
    canvas_heatmaps = _apply_method(detector, "compute_heatmap", variables, stack_examples([network_input.images]))
    resized_height, resized_width = network_input.resized_hw
    window = Image.fromarray(np.asarray(canvas_heatmaps, np.float32)[0, :resized_height, :resized_width])
    left, top, right, bottom = network_input.window_xyxy.astype(int).tolist()
    heatmap = np.zeros(pixels.shape, np.float32)
    heatmap[top:bottom, left:right] = np.asarray(window.resize((right - left, bottom - top), Image.Resampling.BILINEAR))
    return heatmap.clip(0, 1)  # interpolation may exceed 1 by a rounding error


@partial(jax.jit, static_argnums=(0, 1))
def _apply_method(detector: Detector, method_name: str, variables: Variables, images: Images) -> Any:
    with use_matmul_precision(detector.dtype):
        return detector.apply(variables, images, method=method_name)


def _require_readable(image: PreprocessedImage) -> tuple[np.ndarray, NetworkInput]:
    """Returns the pixels and the network input of `image`. Raises `InputError` if it is unreadable."""
    if image.pixels is None or image.network_input is None:
        raise InputError(f"{image.path}: {image.error}" if image.path else image.error)
    return image.pixels, image.network_input
