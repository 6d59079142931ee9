"""Photometric augmentations, which change intensities and leave the boxes unchanged."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.data.transforms.interface import Example, Transform
from thz_jax.ops.intensity import apply_gamma

_SHADE_GRID_SPACING_PX = 48
_MAX_LINE_WIDTH_PX = 6
"""The narrowest object in the public dataset is 10 px wide, so a line never hides an annotated object."""
_MAX_LINE_NOISE = 16
_MAX_LINE_LOG_GAIN = 0.7


class Tones(Transform):
    """Random gamma correction and gain, drawn log-uniformly from exp(±`gamma`) and exp(±`gain`)."""

    kind: Literal["tones"] = "tones"
    gamma: float = 0.0
    gain: float = 0.0

    def __call__(self, example: Example, key: Array) -> Example:
        gamma, gain = jnp.exp(jax.random.uniform(key, (2,), minval=-1) * jnp.array([self.gamma, self.gain]))
        return example._replace(pixels=255 * gain * apply_gamma(example.pixels / 255, gamma))


class Shade(Transform):
    """A smooth random gain field within exp(±`strength`). It simulates skin that is angled away from the scanner."""

    kind: Literal["shade"] = "shade"
    strength: float

    def __call__(self, example: Example, key: Array) -> Example:
        size_hw = example.pixels.shape
        grid_hw = [side // _SHADE_GRID_SPACING_PX + 2 for side in size_hw]
        noise_field = jax.image.resize(jax.random.uniform(key, grid_hw, minval=-1), size_hw, "linear")
        return example._replace(pixels=example.pixels * jnp.exp(self.strength * noise_field))


class Sharpen(Transform):
    """An unsharp mask with a weight in ±`strength`, which blurs when the weight is negative.

    Resampling in `Warp` always blurs, so without this an unaugmented scan would be sharper than any training image.
    """

    kind: Literal["sharpen"] = "sharpen"
    strength: float

    def __call__(self, example: Example, key: Array) -> Example:
        # A separable 3 × 3 binomial filter.
        padded = jnp.pad(example.pixels, 1, "edge")
        vertical_sum = padded[:-2] + 2 * padded[1:-1] + padded[2:]
        blurred = (vertical_sum[:, :-2] + 2 * vertical_sum[:, 1:-1] + vertical_sum[:, 2:]) / 16
        weight = self.strength * jax.random.uniform(key, minval=-1)
        return example._replace(pixels=example.pixels + weight * (example.pixels - blurred))


class FaultyLines(Transform):
    """Simulates a scanner's line artifact, with the probability `chance`.

    A band of adjacent rows or columns is dead, stuck at one intensity, faint noise, scaled by a gain, or copies of its
    first line.
    """

    kind: Literal["faulty_lines"] = "faulty_lines"
    chance: float

    def __call__(self, example: Example, key: Array) -> Example:
        draws_key, noise_key = jax.random.split(key)
        apply_draw, axis_draw, position_draw, width_draw, type_draw, magnitude = jax.random.uniform(draws_key, (6,))
        width_px = 1 + jnp.floor(_MAX_LINE_WIDTH_PX * width_draw**2)  # squared, so that most bands are thin
        pixels = example.pixels
        for axis, length in enumerate(pixels.shape):
            start = jnp.floor(position_draw * length).astype(int)
            line_indices = jnp.expand_dims(jnp.arange(length), 1 - axis)
            first_line = jax.lax.dynamic_slice_in_dim(pixels, start, 1, axis)
            # One line of noise is scaled differently for each line, because sampling every pixel would slow the step.
            noise = jax.random.uniform(noise_key, first_line.shape) * _MAX_LINE_NOISE * (1 + jnp.cos(line_indices)) / 2
            artifacts = (
                0.0,  # dead
                255 * magnitude,  # stuck
                noise,
                pixels * jnp.exp(_MAX_LINE_LOG_GAIN * (2 * magnitude - 1)),
                first_line,
            )
            artifact_index = (type_draw * len(artifacts)).astype(int)
            corrupted = jax.lax.select_n(
                artifact_index, *(jnp.broadcast_to(artifact, pixels.shape) for artifact in artifacts)
            )
            is_applied = (apply_draw < self.chance) & (jnp.floor(2 * axis_draw) == axis)
            is_in_band = (start <= line_indices) & (line_indices < start + width_px)
            pixels = jnp.where(is_applied & is_in_band, corrupted, pixels)
        return example._replace(pixels=pixels)
