"""The scan decoder that both the dataset and inference use.

Array files, TIFF and deep colour each have a module. Pillow decodes all other images.
"""

import contextlib
import functools
import hashlib
import io
from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from tfds_thz.errors import InputError
from tfds_thz.limits import MAX_PIXELS
from tfds_thz.migrations.intensity_rules import DTYPE_RANGE_RULE, select_legacy_tiff_values
from tfds_thz.scans.arrays import ARRAY_SUFFIXES, NotAScanError, is_array_file, open_array
from tfds_thz.scans.deep_colour import DEEP_COLOUR_FORMATS, read_deep_colour
from tfds_thz.scans.intensity import LATEST_INTENSITY_RULE, IntensityRule, normalize_intensity

if TYPE_CHECKING:
    from tfds_thz.scans.tiff import TiffScan

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff")
"""The common suffixes. `is_image` accepts all supported ones."""
_EXCLUDED_FORMATS = {"EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
"""Pillow runs Ghostscript for EPS, which IPTC may wrap. It identifies the other formats but cannot decode them."""
_SINGLE_IMAGE_FORMATS = {"MPO", "PSD"}
"""Formats whose additional frames are previews or layers, not pages."""
_MIN_CHANNEL_DIFFERENCE = 8 / 255
"""As a fraction of the white level. Lossy compression of a greyscale image causes smaller differences."""
_MIN_COLOUR_PIXEL_FRACTION = 0.001
_COLOUR_SAMPLING_STRIDE_PX = 5
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_WHITE_IS_ZERO = 0


class DecodedImage(NamedTuple):
    """A decoded scan, and properties of the image that it came from."""

    pixels: np.ndarray
    """uint8 [H, W], after EXIF orientation and intensity normalization."""
    orientation: int = 1
    """The EXIF orientation that was applied, from 1 to 8."""
    is_plain_png: bool = False
    """Whether the file is a greyscale PNG of exactly `pixels`, without metadata."""
    in_colour: bool = False
    """Whether the image was in colour before its conversion to greyscale."""


@functools.cache
def _list_supported_formats() -> tuple[str, ...]:
    Image.preinit()  # registers the common formats first, so that they are tried first
    Image.init()
    return tuple(name for name in Image.ID if name not in _EXCLUDED_FORMATS)


@functools.cache
def _list_supported_suffixes() -> frozenset[str]:
    formats = _list_supported_formats()
    image_suffixes = [suffix for suffix, name in Image.registered_extensions().items() if name in formats]
    return frozenset([*ARRAY_SUFFIXES, *image_suffixes])


def is_image(path: PurePath) -> bool:
    """Returns True if the suffix of `path` belongs to a format that `decode_scan` supports."""
    return path.suffix.lower() in _list_supported_suffixes()


def read_scan_size(content: bytes, name: str) -> tuple[int, int]:
    """Returns the stored (height, width) of a scan, before EXIF orientation, without decoding its pixels.

    Args:
      content: the bytes of the file.
      name: identifies the file in error messages.

    Raises:
      InputError: if the header shows that `decode_scan` would reject the file.
    """
    with _wrap_decoder_errors(name):
        if is_array_file(content):
            with open_array(content) as array:
                return _validate_shape(array.shape)
        if content.startswith(_TIFF_SIGNATURES):
            with _open_tiff(content) as tiff_scan:
                return _validate_shape(tiff_scan.size_hw)
        return _validate_pil_image(_open_image(content))


def decode_scan(content: bytes, name: str, rule: IntensityRule = LATEST_INTENSITY_RULE) -> np.ndarray:
    """Decodes an image or array file. The format is detected from the content.

    Args:
      content: the bytes of the file.
      name: identifies the file in error messages.
      rule: the intensity rule.

    Returns:
      uint8 [H, W] greyscale pixels.

    Raises:
      InputError: if the file is corrupt, too large or not a valid scan.
    """
    return decode_image_bytes(content, name, rule).pixels


def decode_image_bytes(content: bytes, name: str, rule: IntensityRule) -> DecodedImage:
    """Decodes a file as `decode_scan` does, and also returns the properties of the image."""
    decoded, _ = decode_with_raw_values(content, name, rule)
    return decoded


def decode_with_raw_values(content: bytes, name: str, rule: IntensityRule) -> tuple[DecodedImage, np.ndarray]:
    """Decodes a file as `decode_image_bytes` does, and also returns its values before intensity normalization.

    The raw values, [H, W] or [H, W, 3|4], are those that intensity rule 1 takes, and do not depend on `rule`. Passing
    them to `normalize_intensity` gives the pixels of that rule without decoding the file again.
    """
    with _wrap_decoder_errors(name):
        if is_array_file(content):
            return _decode_array_file(content, rule)
        if content.startswith(_TIFF_SIGNATURES):
            return _decode_tiff(content, rule)
        image = _open_image(content)
        _validate_pil_image(image)
        deep_values = None if rule == DTYPE_RANGE_RULE else read_deep_colour(image, content)
        return _decode_pil_image(image, rule, deep_values)


def convert_pil_image(image: Image.Image, name: str, rule: IntensityRule) -> DecodedImage:
    """Returns what `decode_image_bytes` returns for the file of `image`, or for its pixels if they are loaded."""
    with _wrap_decoder_errors(name):
        content = _read_unloaded_file(image)
        if content is None:
            _validate_pil_image(image)
            decoded, _ = _decode_pil_image(image, rule)
            return decoded
    return decode_image_bytes(content, name, rule)


def _read_unloaded_file(image: Image.Image) -> bytes | None:
    """Returns the file of an image that is not loaded yet, if Pillow may not be the decoder of its format."""
    if isinstance(image, ImageFile.ImageFile) and image.format in ("TIFF", *DEEP_COLOUR_FORMATS) and image.tile:
        if image.fp is None:
            raise InputError("the image is closed")
        image.fp.seek(0)
        return image.fp.read()
    return None


def convert_array(array: np.ndarray, rule: IntensityRule) -> DecodedImage:
    """Converts an array of shape [H, W] or [H, W, 1|3|4] to a scan, under the intensity rule `rule`."""
    _validate_shape(array.shape)
    array = _squeeze_channel_axis(array)
    pixels = normalize_intensity(array, rule)
    in_colour = array.ndim == 3 and _has_colour(array[::_COLOUR_SAMPLING_STRIDE_PX, ::_COLOUR_SAMPLING_STRIDE_PX])
    return DecodedImage(pixels, in_colour=in_colour)


def _validate_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the (height, width) of `shape`. Raises `InputError` if it is not that of a scan, or is too large."""
    if 0 in shape or not (len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))):
        raise NotAScanError(f"a scan must have the shape [H, W] or [H, W, 1|3|4], not {list(shape)}")
    height, width = shape[:2]
    check_image_size(height, width)
    return height, width


def _squeeze_channel_axis(array: np.ndarray) -> np.ndarray:
    return array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array


@contextlib.contextmanager
def _wrap_decoder_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise InputError(
            f"{name}: not a PNG, JPEG, TIFF or other image that Pillow reads, nor .npy, .mat or HDF5"
        ) from None
    except Exception as error:  # the decoders of about forty formats raise exceptions of every type on corrupt files
        error_type = NotAScanError if isinstance(error, NotAScanError) else InputError
        raise error_type(f"{name}: cannot be read as an image: {error}") from None


def _decode_array_file(content: bytes, rule: IntensityRule) -> tuple[DecodedImage, np.ndarray]:
    with open_array(content) as array:
        _validate_shape(array.shape)
        raw_values = _squeeze_channel_axis(array.read())
    return convert_array(raw_values, rule), raw_values


def _open_tiff(content: bytes) -> contextlib.AbstractContextManager["TiffScan"]:
    from tfds_thz.scans.tiff import open_tiff  # tifffile is slow to import

    return open_tiff(content)


def _decode_tiff(content: bytes, rule: IntensityRule) -> tuple[DecodedImage, np.ndarray]:
    with _open_tiff(content) as tiff_scan:
        _validate_shape(tiff_scan.size_hw)
        if tiff_scan.needs_rendering:
            return _decode_pil_image(tiff_scan.open_in_pillow(), rule)
        orientation = _validate_orientation(tiff_scan.orientation)
        samples = _apply_orientation(tiff_scan.read_samples(), orientation)
    values = _invert_values(samples, tiff_scan.bit_depth) if tiff_scan.is_white_zero else samples
    raw_values = select_legacy_tiff_values(samples, values)
    decoded = convert_array(raw_values if rule == DTYPE_RANGE_RULE else values, rule)
    return decoded._replace(orientation=orientation), raw_values


def _open_image(content: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(content), formats=_list_supported_formats())


def _validate_pil_image(image: Image.Image) -> tuple[int, int]:
    """Returns the (height, width) of `image` without loading it. Raises if it is too large or not a single image."""
    if image.format in _EXCLUDED_FORMATS:
        raise UnidentifiedImageError
    check_image_size(image.height, image.width)
    if image.format not in _SINGLE_IMAGE_FORMATS and getattr(image, "is_animated", False):
        raise InputError("the file contains several pages; save each page as a separate file")
    tiff_tags = getattr(image, "tag_v2", {})
    if tiff_tags.get(ExifTags.Base.NewSubfileType, 0) & 1 and ExifTags.Base.SubIFDs in tiff_tags:
        raise InputError("Pillow has loaded only the preview of this TIFF file; pass its path or bytes")
    return image.height, image.width


def _decode_pil_image(
    image: Image.Image, rule: IntensityRule, deep_values: np.ndarray | None = None
) -> tuple[DecodedImage, np.ndarray]:
    """Returns the decoded scan and its raw values. `deep_values`, from `read_deep_colour`, replace Pillow's pixels."""
    # Loading a TIFF discards its orientation, so that is read first.
    orientation = _validate_orientation(image.getexif().get(ExifTags.Base.Orientation))
    upright = ImageOps.exif_transpose(image)
    is_high_bit_depth = upright.mode[0] in "IF"
    raw_values = np.asarray(upright if is_high_bit_depth or upright.mode == "L" else upright.convert("L"))

    is_white_zero = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO
    if deep_values is not None:
        values = _apply_orientation(deep_values, orientation)
    elif is_white_zero and is_high_bit_depth and rule != DTYPE_RANGE_RULE:
        values = _invert_values(raw_values, 8 * raw_values.itemsize)  # a TIFF that the caller has loaded
    else:
        values = raw_values

    decoded = convert_array(values, rule)
    in_colour = decoded.in_colour
    if deep_values is None and image.mode[0] not in "1LIF":  # Pillow converted it to greyscale, which is faster
        thumbnail_size = [-(-size // _COLOUR_SAMPLING_STRIDE_PX) for size in image.size]
        thumbnail = image.resize(thumbnail_size, Image.Resampling.NEAREST)
        in_colour = _has_colour(np.asarray(thumbnail.convert("RGBA")))
    is_plain_png = image.format == "PNG" and image.mode == "L" and not image.info and decoded.pixels is values
    decoded = DecodedImage(decoded.pixels, orientation=orientation, is_plain_png=is_plain_png, in_colour=in_colour)
    return decoded, raw_values


def _validate_orientation(tag_value: object) -> int:
    """Returns an EXIF orientation from 1 to 8. A missing or invalid value means 1, which is upright."""
    return int(tag_value) if isinstance(tag_value, int) and 1 <= tag_value <= 8 else 1


def _apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    """Returns `values`, [H, W] or [H, W, C], as they are displayed under the EXIF `orientation`."""
    if orientation >= 5:
        values = values.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(values[::row_step, ::column_step])


def _invert_values(values: np.ndarray, bit_depth: int) -> np.ndarray:
    if values.dtype.kind in "ui":
        return min(2**bit_depth - 1, np.iinfo(values.dtype).max) - values
    return max(1, values.max()) - values


def _has_colour(values: np.ndarray) -> bool:
    """Returns True if the channels of `values`, [H, W, 3|4], differ by more than compression noise."""
    red, green, blue = np.moveaxis(values[..., :3], -1, 0).astype(np.float32)
    white_level = 255 if values.dtype == np.uint8 else green.max()
    channel_difference = np.maximum(abs(red - green), abs(blue - green))
    return bool(np.mean(channel_difference > _MIN_CHANNEL_DIFFERENCE * white_level) > _MIN_COLOUR_PIXEL_FRACTION)


def check_image_size(height: int, width: int) -> None:
    """Raises `InputError` if an image of this size has more than `MAX_PIXELS` pixels."""
    if height * width > MAX_PIXELS:
        raise InputError(f"{width} × {height} pixels is over the limit of {MAX_PIXELS:,}")


def encode_png(pixels: np.ndarray) -> bytes:
    """Encodes [H, W] or [H, W, 3|4] pixels as a PNG, with fast compression."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def compute_fingerprint(pixels: np.ndarray) -> str:
    """Returns a hash of uint8 [H, W] pixels, which identifies a scan regardless of its file name and format."""
    return hashlib.sha256(f"{pixels.shape[0]}x{pixels.shape[1]}".encode() + pixels.tobytes()).hexdigest()[:16]
