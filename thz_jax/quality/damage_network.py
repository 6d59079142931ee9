"""A small convolutional network that locates local damage in a scan, such as a blurred patch or dropped lines.

It runs on the device, in the same program as the detector.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from tfds_thz.errors import InputError
from thz_jax.ops.conv import conv2d, materialize
from thz_jax.ops.patches import extract_patches3x3
from thz_jax.quality.damage_limit import NETWORK_VERSION, DamagePeak
from thz_jax.structures.batch import Array

SHIPPED_WEIGHTS_PATH = Path(__file__).parents[1] / "shipped" / "damage_network.safetensors"

CELL_SIZE_PX = 8
RECEPTIVE_FIELD_PX = 46
PATCH_CHANNELS = 72

# Chosen on val and on two unseen subjects, whose highest scores lie about 2 above the training scans' 99th percentile.
_THRESHOLD_QUANTILE = 0.99
_THRESHOLD_MARGIN = 2.2
_MAX_MEDIAN_EXCESS = 3.0

Parameters = Mapping[str, Array]


class ConvLayer(NamedTuple):
    """An unpadded convolution with a ReLU. Its kernel is a matrix [kernel_size² * in_channels, out_channels]."""

    name: str
    kernel_size: int
    stride: int
    out_channels: int
    is_residual: bool = False


CONV_LAYERS = (
    ConvLayer("stem", kernel_size=1, stride=1, out_channels=40),
    ConvLayer("bottleneck", kernel_size=1, stride=1, out_channels=24),
    ConvLayer("downsample", kernel_size=3, stride=2, out_channels=32),
    ConvLayer("context1", kernel_size=3, stride=1, out_channels=32, is_residual=True),
    ConvLayer("context2", kernel_size=3, stride=1, out_channels=32, is_residual=True),
)


def encode_patches(pixels: Array, optimized: bool = True) -> Array:
    """Returns the 6 × 6 patches of `pixels` [B, H, W] at a stride of 4, as [B, H', W', `PATCH_CHANNELS`].

    Each patch is given under two tone curves. The second saturates early, and shows where a black patch cuts the
    background's faint speckle.
    """
    batch_size, height, width = pixels.shape
    levels = materialize(pixels.astype(jnp.float32), optimized=optimized)
    curves = jnp.stack([jnp.sqrt(levels * (1 / 64) + 1 / 16) - 0.25, levels / (levels + 4)], axis=1)
    blocks = materialize(curves, optimized=optimized).reshape(batch_size, 2, height // 2, 2, width // 2, 2)
    blocks = blocks.transpose(0, 2, 4, 1, 3, 5).reshape(batch_size, height // 2, width // 2, -1)
    return extract_patches3x3(blocks, stride=2)


def apply_network(parameters: Parameters, pixels: Array, optimized: bool = True) -> Array:
    """Returns a logit [B, H', W'] for each window of `RECEPTIVE_FIELD_PX`, at a stride of `CELL_SIZE_PX`.

    Args:
      parameters: "NAME.kernel" and "NAME.bias" for each of `CONV_LAYERS` and for "head".
      pixels: [B, H, W] in 0..255, with even H and W.
      optimized: as in `ops.conv.conv2d`.
    """
    features = encode_patches(pixels, optimized)
    with jax.default_matmul_precision("highest"):  # so that a threshold holds on every device
        for name, kernel_size, stride, out_channels, is_residual in CONV_LAYERS:
            kernel = parameters[f"{name}.kernel"].reshape(kernel_size, kernel_size, -1, out_channels)
            # The optimized 3 × 3 convolutions are slower for so few channels.
            outputs = conv2d(features, kernel, stride=stride, padded=False, optimized=optimized and kernel_size == 1)
            outputs = jnp.maximum(outputs + parameters[f"{name}.bias"], 0)
            features = outputs + features[:, 1:-1, 1:-1] if is_residual else outputs
        return features @ parameters["head.kernel"] + parameters["head.bias"]


def _extract_mirrored_region(pixels: Array, region_xyxy: Array, axis: int) -> Array:
    """Returns the lines of `pixels` [B, H, W] along `axis` that the cells read, mirrored at the edges of the region.

    Zero padding would cut the legs at the bottom edge, as a black patch does.
    """
    start, end = region_xyxy[:, 2 - axis, None], region_xyxy[:, 4 - axis, None]
    side_px = pixels.shape[axis]
    margin_px = (RECEPTIVE_FIELD_PX - CELL_SIZE_PX) // 2
    period = 2 * (end - start)
    offsets = np.arange(-margin_px, side_px + -side_px % CELL_SIZE_PX + margin_px, dtype=np.int32) % period
    indices = start + jnp.minimum(offsets, period - 1 - offsets)
    take_lines = functools.partial(jnp.take, axis=axis - 1, mode="clip")
    if len(pixels) == 1:  # XLA on a CPU copies whole rows only without a batch axis
        return take_lines(pixels[0], indices[0])[None]
    return jax.vmap(take_lines)(pixels, indices)


@dataclass(frozen=True, eq=False)
class DamageNetwork:
    """Trained weights, with the score level of the valid scans that they were trained on.

    A scan's score is its highest logit.

    Attributes:
      parameters: float32 arrays, as in `apply_network`.
      reference_score: the median score of the valid training scans.
    """

    parameters: Parameters
    reference_score: float

    def compute_logits(self, pixels: Array, region_xyxy: Array, optimized: bool = True) -> Array:
        """Returns float32 logits [B, ceil(H / 8), ceil(W / 8)]. High means damaged.

        Args:
          pixels: [B, H, W] in 0..255.
          region_xyxy: int32 [B, 4], the part of each image that shows the scan. The grid of cells starts at its top
            left corner, and the cells beyond it have the logit -inf.
          optimized: as in `ops.conv.conv2d`.
        """
        for axis in (1, 2):
            pixels = _extract_mirrored_region(pixels, region_xyxy, axis)
        logits = apply_network(self.parameters, pixels, optimized)
        cell_y, cell_x = (CELL_SIZE_PX * np.arange(cell_count, dtype=np.int32) for cell_count in logits.shape[1:])
        region_wh = (region_xyxy[:, 2:] - region_xyxy[:, :2])[:, None, None]
        return jnp.where((cell_x < region_wh[..., 0]) & (cell_y[:, None] < region_wh[..., 1]), logits, -np.inf)

    def find_peaks(self, pixels: Array, region_xyxy: Array, optimized: bool = True) -> DamagePeak:
        """Returns the highest of each image's `compute_logits` [B], and the centre [B, 2] of its cell."""
        logits = self.compute_logits(pixels, region_xyxy, optimized)
        column_maxima, row_maxima = logits.max(axis=1), logits.max(axis=2)
        cell_xy = jnp.stack([column_maxima.argmax(axis=1), row_maxima.argmax(axis=1)], axis=1)
        centre_xy = region_xyxy[:, :2] + CELL_SIZE_PX * cell_xy + CELL_SIZE_PX // 2
        return DamagePeak(score=row_maxima.max(axis=1), position_xy=jnp.minimum(centre_xy, region_xyxy[:, 2:]))

    def find_peak(self, pixels: Array, region_xyxy: Array) -> DamagePeak:
        """Returns `find_peaks` of one image [H, W], as NumPy values. Each image size is compiled once."""
        peaks = jax.device_get(_find_peaks(self.parameters, pixels[None], region_xyxy[None]))
        return DamagePeak(score=peaks.score[0], position_xy=peaks.position_xy[0])

    def compute_score(self, pixels: np.ndarray, canvas_hw: tuple[int, int]) -> float:
        """Returns the score of a scan, uint8 [H, W], that fits in `canvas_hw`. Each `canvas_hw` is compiled once."""
        height, width = pixels.shape
        canvas = np.pad(pixels, [(0, canvas_hw[0] - height), (0, canvas_hw[1] - width)])
        return float(self.find_peak(canvas, np.array([0, 0, width, height], np.int32)).score)

    def fit_threshold(self, valid_scores: Sequence[float]) -> float | None:
        """Returns the score above which a scan is damaged, given the scores of a model's valid scans.

        Returns None if `valid_scores` is empty or far above `reference_score`: the network does not suit that scanner.
        """
        if len(valid_scores) == 0 or np.median(valid_scores) > self.reference_score + _MAX_MEDIAN_EXCESS:
            return None
        margin = _THRESHOLD_MARGIN * (1 + 3 / math.sqrt(len(valid_scores)))  # few scans underestimate the quantile
        return round(float(np.quantile(valid_scores, _THRESHOLD_QUANTILE)) + margin, 3)

    def serialize(self) -> bytes:
        """Returns the content of a safetensors file for `load_damage_network`."""
        metadata = {"format_version": str(NETWORK_VERSION), "reference_score": str(self.reference_score)}
        arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in self.parameters.items()}
        return safetensors.numpy.save(arrays, metadata)


@jax.jit
def _find_peaks(parameters: Parameters, pixels: Array, region_xyxy: Array) -> DamagePeak:
    return DamageNetwork(parameters, reference_score=0).find_peaks(pixels, region_xyxy)


@functools.cache
def load_damage_network(path: Path = SHIPPED_WEIGHTS_PATH) -> DamageNetwork:
    """Reads the weights at `path`, once per process. Raises `InputError` if they have another format version."""
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
        version = metadata.get("format_version")
        if version != str(NETWORK_VERSION):
            raise InputError(f"{path} has damage network format_version {version}, expected {NETWORK_VERSION}")
        parameters = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
    return DamageNetwork(parameters, reference_score=float(metadata["reference_score"]))
