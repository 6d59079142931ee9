"""Converts a scan to the network's input and validates it. Worker processes run this, so it does not import JAX.

The same code runs on NumPy arrays for prediction and on JAX tracers inside an export. An exported graph has static
shapes, no branches and no strings. `_crop_and_resize` and `_select_input` therefore have an implementation for each
case, and only the NumPy path produces a cause. An export takes scans of one stated size, so it has no size check.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tfds_thz.errors import InputError
from tfds_thz.scans.intensity import IntensityRule
from thz_jax.data.letterbox import compute_resized_hw, make_to_scan_matrix
from thz_jax.inference.image_loading import UNNAMED_SOURCE, ScanInput, read_scan
from thz_jax.quality.checks import format_damage_cause, format_failure_cause, format_size_cause
from thz_jax.quality.damage_limit import DamagePeak
from thz_jax.quality.input_validation import InputValidator
from thz_jax.structures.batch import Array, Images


class DeviceInput(NamedTuple):
    """The arrays that the detector and the damage network take. They are fields of `NetworkInput`."""

    images: Images
    region_xyxy: Array


class NetworkInput(NamedTuple):
    """A letterboxed image and the result of its validation.

    Attributes:
      images: one image, without a batch axis.
      window_xyxy: [4] the region of the source image that it shows: all of it, unless a blank border was cropped.
      region_xyxy: int32 [4] the part of `images` that the damage network reads: without padding or a blank border.
      is_suitable: a boolean scalar; whether the image passed all checks so far. See `apply_damage_limit`.
      cause: why it did not, or "".
    """

    images: Images
    window_xyxy: Array
    region_xyxy: Array
    is_suitable: Array
    cause: str = ""

    @property
    def device_input(self) -> DeviceInput:
        return DeviceInput(self.images, self.region_xyxy)

    @property
    def resized_hw(self) -> tuple[int, int]:
        """The size of the window within `images`. Requires NumPy arrays."""
        return round(1 / float(self.images.to_scan[1, 1])), round(1 / float(self.images.to_scan[0, 0]))


class PreprocessedImage(NamedTuple):
    """The result of loading and preprocessing one scan.

    Attributes:
      path: the source file, if any.
      pixels: uint8 [H, W], or None if the scan is unreadable.
      error: why the scan is unreadable, or "".
      network_input: None if the scan is unreadable.
    """

    path: Path | None
    pixels: np.ndarray | None
    error: str = ""
    network_input: NetworkInput | None = None


class Preprocessor(NamedTuple):
    """The host-side preprocessing of one model. It is picklable, so that worker processes can run it."""

    intensity_rule: IntensityRule
    input_validator: InputValidator
    canvas_hw: tuple[int, int]
    scan_size_hw: tuple[int, int] | None = None

    def load_and_preprocess(self, scan: ScanInput) -> PreprocessedImage:
        """Decodes and preprocesses `scan`. A read error is returned in the result and not raised."""
        path = expand_scan_path(scan) if isinstance(scan, str | os.PathLike) else None
        try:
            image = read_scan(path or scan, self.intensity_rule)
        except InputError as error:
            return PreprocessedImage(path, pixels=None, error=str(error).removeprefix(f"{path or UNNAMED_SOURCE}: "))
        network_input = self.preprocess_image(image.pixels, image.in_colour)
        return PreprocessedImage(path, pixels=image.pixels, network_input=network_input)

    def preprocess_image(self, pixels: np.ndarray, in_colour: bool = False) -> NetworkInput:
        """Letterboxes and validates a decoded scan, uint8 [H, W]."""
        return preprocess_image(pixels, self.input_validator, self.canvas_hw, in_colour, self.scan_size_hw)


def apply_damage_limit(network_input: NetworkInput, peak: DamagePeak | None, threshold: float | None) -> NetworkInput:
    """Completes the validation of `network_input` with the damage network's `peak`, which the device computes."""
    if peak is None or threshold is None or not network_input.is_suitable or peak.score <= threshold:
        return network_input
    position_yx = (peak.position_xy[::-1] / network_input.resized_hw).tolist()
    return _mark_unsuitable(network_input, format_damage_cause(position_yx, network_input.window_xyxy.tolist()))


def expand_scan_path(path: str | os.PathLike[str]) -> Path:
    """Expands a leading `~`, unless `path` exists as it is, like a file named "~root" from a directory listing."""
    return Path(path if os.path.lexists(path) else os.path.expanduser(path))


def preprocess_image(
    pixels: np.ndarray,
    input_validator: InputValidator,
    canvas_hw: tuple[int, int],
    in_colour: bool = False,
    scan_size_hw: tuple[int, int] | None = None,
) -> NetworkInput:
    """Letterboxes an image, and validates its colour, its size and its content.

    Args:
      pixels: uint8 [H, W].
      input_validator: the model's input limits.
      canvas_hw: the model's input size.
      in_colour: whether `pixels` was converted from a colour image.
      scan_size_hw: the scan size that the user states, if any.
    """
    if colour_cause := input_validator.get_colour_failure_cause(in_colour):
        return _mark_unsuitable(_build_full_input(pixels, input_validator, canvas_hw), colour_cause)
    accepted_sizes_hw = input_validator.list_accepted_sizes(scan_size_hw)
    if not accepted_sizes_hw or pixels.shape in accepted_sizes_hw:
        return preprocess_without_size_check(pixels, input_validator, canvas_hw)

    geometry = input_validator.framing
    invalid_crop = None
    for size_hw in accepted_sizes_hw:
        if geometry and (corner_yx := geometry.find_exact_window(pixels, size_hw)) is not None:
            cropped = _crop_and_resize(pixels, corner_yx, np.array(size_hw), compute_resized_hw(size_hw, canvas_hw))
            crop_hw = np.array(size_hw, np.float32)
            cropped_input = _build_input(cropped, corner_yx, crop_hw, input_validator, canvas_hw, may_have_border=True)
            if cropped_input.is_suitable:
                return cropped_input
            invalid_crop = invalid_crop or cropped_input

    # The image cannot be clear, but it can still raise an alarm, for which the detector needs its best crop.
    any_size_input = preprocess_without_size_check(pixels, input_validator, canvas_hw)
    if invalid_crop and not any_size_input.is_suitable:  # stating the size would not help
        return invalid_crop
    size_cause = format_size_cause(pixels.shape, accepted_sizes_hw)
    return _mark_unsuitable(any_size_input, size_cause, (invalid_crop or any_size_input).cause)


def preprocess_without_size_check(
    pixels: Array, input_validator: InputValidator, canvas_hw: tuple[int, int]
) -> NetworkInput:
    """Letterboxes an image and validates its content. A blank border is cropped only if that makes it valid.

    Args:
      pixels: [H, W] in 0..255; uint8 for NumPy and float32 for JAX.
      input_validator: the model's input limits.
      canvas_hw: the model's input size.
    """
    full_input = _build_full_input(pixels, input_validator, canvas_hw)
    geometry = input_validator.framing
    if geometry is None or pixels.shape == geometry.size_hw:
        return full_input

    xp = pixels.__array_namespace__()
    corner_yx, crop_hw = geometry.find_crop_window(pixels)
    # The damage network would take the edge of a border that is too thin to fail a check for that of a patch.
    scale_yx = np.divide(compute_resized_hw(pixels.shape, canvas_hw), pixels.shape, dtype=np.float32)
    start_yx, end_yx = xp.round(corner_yx * scale_yx), xp.round((corner_yx + crop_hw) * scale_yx)
    region_xyxy = xp.concat([xp.flip(start_yx), xp.flip(xp.maximum(end_yx, start_yx + 1))]).astype(np.int32)
    full_input = full_input._replace(region_xyxy=region_xyxy)

    def try_border_crop() -> NetworkInput:
        cropped = _crop_and_resize(pixels, corner_yx, crop_hw, compute_resized_hw(geometry.size_hw, canvas_hw))
        cropped_input = _build_input(cropped, corner_yx, crop_hw, input_validator, canvas_hw, may_have_border=True)
        return _select_input(cropped_input.is_suitable, cropped_input, lambda: full_input)

    # Without a border, a second attempt would only resample the image, which hides damage.
    has_no_border = (crop_hw >= np.array(pixels.shape, np.float32)).all()
    return _select_input(full_input.is_suitable | has_no_border, full_input, try_border_crop)


def _build_full_input(pixels: Array, input_validator: InputValidator, canvas_hw: tuple[int, int]) -> NetworkInput:
    """Letterboxes all of `pixels` [H, W] and validates its content."""
    xp = pixels.__array_namespace__()
    origin_yx = xp.zeros(2, np.float32)
    source_hw = xp.array(pixels.shape, np.float32)
    resized_hw = compute_resized_hw(pixels.shape, canvas_hw)
    resized = pixels if resized_hw == pixels.shape else _crop_and_resize(pixels, origin_yx, source_hw, resized_hw)
    return _build_input(resized, origin_yx, source_hw, input_validator, canvas_hw, may_have_border=False)


def _build_input(
    resized: Array,
    corner_yx: Array,
    window_hw: Array,
    input_validator: InputValidator,
    canvas_hw: tuple[int, int],
    may_have_border: bool,
) -> NetworkInput:
    """Pads and validates `resized`, which shows the window of size `window_hw` at `corner_yx` in the source image."""
    xp = resized.__array_namespace__()
    check_results = input_validator.run_checks(resized, window_hw, may_have_border)
    padding = [(0, canvas_px - used_px) for canvas_px, used_px in zip(canvas_hw, resized.shape, strict=True)]
    window_xyxy = xp.concat([xp.flip(corner_yx), xp.flip(corner_yx + window_hw)])
    return NetworkInput(
        images=Images(xp.pad(resized, padding), make_to_scan_matrix(resized.shape)),
        window_xyxy=window_xyxy,
        region_xyxy=xp.array([0, 0, *resized.shape[::-1]], np.int32),
        is_suitable=~xp.stack(list(check_results.failed.values())).any(),
        cause=format_failure_cause(check_results, resized.shape, window_xyxy.tolist()) if xp is np else "",
    )


def _mark_unsuitable(network_input: NetworkInput, *causes: str) -> NetworkInput:
    """Returns `network_input` as invalid, with the non-empty `causes` in place of its own."""
    return network_input._replace(is_suitable=np.False_, cause="; ".join(filter(None, causes)))


def _select_input(condition: Array, preferred: NetworkInput, get_fallback: Callable[[], NetworkInput]) -> NetworkInput:
    """Returns `preferred` if `condition` holds, and otherwise the fallback. Only NumPy evaluates that lazily."""
    xp = condition.__array_namespace__()
    if xp is np:
        return preferred if condition else get_fallback()
    fallback = get_fallback()
    return NetworkInput(
        images=Images(*(xp.where(condition, *pair) for pair in zip(preferred.images, fallback.images, strict=True))),
        window_xyxy=xp.where(condition, preferred.window_xyxy, fallback.window_xyxy),
        region_xyxy=xp.where(condition, preferred.region_xyxy, fallback.region_xyxy),
        # ONNX Runtime does not implement `where` for booleans.
        is_suitable=(condition & preferred.is_suitable) | (~condition & fallback.is_suitable),
    )


def _crop_and_resize(pixels: Array, corner_yx: Array, crop_hw: Array, output_hw: tuple[int, int]) -> Array:
    """Crops `pixels` [H, W] and resizes the crop to `output_hw`, with the interpolation of `resize_to_fit`."""
    xp = pixels.__array_namespace__()
    if xp is np:
        top, left = corner_yx.astype(int)
        bottom, right = (corner_yx + crop_hw).astype(int)
        crop = Image.fromarray(pixels[top:bottom, left:right])
        return np.asarray(crop.resize(output_hw[::-1], Image.Resampling.BILINEAR))

    def compute_weights(axis: int) -> Array:
        """Returns Pillow's bilinear interpolation weights along `axis`, as [output size, input size]."""
        start = corner_yx[axis]
        length = crop_hw[axis]
        input_positions = np.arange(pixels.shape[axis], dtype=np.float32)
        scale = length / output_hw[axis]
        centres = start + (np.arange(output_hw[axis], dtype=np.float32) + 0.5) * scale - 0.5
        weights = xp.maximum(1 - xp.abs(centres[:, None] - input_positions) / xp.maximum(scale, 1), 0)
        weights = xp.where((start <= input_positions) & (start + length > input_positions), weights, 0)
        return weights / weights.sum(axis=1, keepdims=True)

    resized = xp.matmul(compute_weights(0), pixels, precision="highest")
    resized = xp.matmul(resized, compute_weights(1).T, precision="highest")
    # Rounds half up, as Pillow does. Resizing yields many halves, and rounding error must not make equal rows differ.
    return xp.floor(resized + 0.501)
