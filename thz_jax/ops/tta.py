"""On-device resizing and flipping of a batch, for test-time augmentation (TTA)."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from thz_jax.structures.batch import Images


class TtaInput(NamedTuple):
    """The input of one TTA pass.

    Attributes:
      images: The augmented images, with `to_scan` adjusted to match.
      to_original: [2, 3] affine transform from their pixels to the pixels of the images before augmentation.
    """

    images: Images
    to_original: Array


def resize_bilinear(pixels: Array, size_hw: tuple[int, int], *, antialias: bool) -> Array:
    """Resizes a batch of grayscale images by bilinear interpolation.

    Args:
      pixels: [B, H, W].
      size_hw: Output height and width.
      antialias: True matches Pillow, which resizes the scans. False matches the resampling of training crops.

    Returns:
      [B, *size_hw] float32.
    """
    x = pixels.astype(jnp.float32)
    for axis, output_size in enumerate(size_hw, start=1):
        tap_indices, tap_weights = _compute_bilinear_taps(x.shape[axis], output_size, antialias)
        if axis == 1:
            tap_weights = tap_weights[..., None]
        first_term, *other_terms = (
            jnp.take(x, indices, axis=axis, mode="clip") * weights
            for indices, weights in zip(tap_indices, tap_weights, strict=True)
        )
        x = sum(other_terms, start=first_term)
    return x


def _compute_bilinear_taps(input_size: int, output_size: int, antialias: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the input indices and the weights of each output pixel along one axis. Both are [taps, output_size]."""
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    radius = max(1, input_size / output_size) if antialias else 1
    tap_offsets = np.arange(1, math.ceil(2 * radius) + 1, dtype=np.int32)[:, None]
    indices = np.floor(centers - radius).astype(np.int32) + tap_offsets
    in_bounds = (indices >= 0) & (indices < input_size)
    weights = (1 - np.abs(centers - indices) / radius).clip(0) * in_bounds
    return indices.clip(0, input_size - 1), (weights / weights.sum(axis=0)).astype(np.float32)


def _apply_resampling_blur(pixels: Array) -> Array:
    """Blurs [B, H, W] as much as bilinear resampling does on average.

    Training images are always resampled, and speckle that is sharper than in training causes false alarms.
    """
    x = jnp.pad(pixels.astype(jnp.float32), ((0, 0), (1, 1), (1, 1)))
    x = (x[:, :-2] + 10 * x[:, 1:-1] + x[:, 2:]) / 12
    return (x[:, :, :-2] + 10 * x[:, :, 1:-1] + x[:, :, 2:]) / 12


def augment_images(images: Images, *, scale: float, flip: bool) -> TtaInput:
    """Resizes and optionally flips a batch for one TTA pass.

    Args:
      images: Pixels [B, H, W] and their `to_scan` transforms [B, 2, 3].
      scale: Resize factor. At 1 the images are blurred instead, as resampling would blur them.
      flip: Whether to flip horizontally.

    Returns:
      The augmented float32 images, and the transform back to the pixels of `images`.
    """
    height, width = images.pixels.shape[1:]
    new_height = max(1, round(height * scale))
    new_width = max(1, round(width * scale))
    to_original = np.diag([width / new_width, height / new_height, 1]).astype(np.float32)
    if scale == 1:
        pixels = _apply_resampling_blur(images.pixels)
    else:
        pixels = resize_bilinear(images.pixels, (new_height, new_width), antialias=False)
    if flip:
        pixels = jnp.flip(pixels, axis=2)
        to_original[0] = (-to_original[0, 0], 0, width)
    to_scan = jnp.matmul(images.to_scan, to_original, precision="highest")
    return TtaInput(images=Images(pixels=pixels, to_scan=to_scan), to_original=jnp.asarray(to_original[:2]))
