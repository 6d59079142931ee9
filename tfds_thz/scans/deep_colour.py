"""Decodes images with several channels of more than 8 bits, which Pillow opens but reduces to 8 bits."""

import numpy as np
from PIL import ImageFile

from tfds_thz.errors import InputError

DEEP_COLOUR_FORMATS = ("PNG", "JPEG2000", "PPM", "SGI")
_PNG_BIT_DEPTH_OFFSET = 24
_JPEG2000_SIZ_MARKER = b"\xff\x4f\xff\x51"
_JPEG2000_BIT_DEPTH_OFFSET = 42
"""Relative to `_JPEG2000_SIZ_MARKER`. The low 7 bits of this byte are the first component's bit depth minus 1."""
_SGI_BYTES_PER_SAMPLE_OFFSET = 3


def read_deep_colour(image: ImageFile.ImageFile, content: bytes) -> np.ndarray | None:
    """Returns the samples of an image at their full bit depth, or None if Pillow decodes it without loss.

    Args:
      image: the opened file, which must not be loaded yet.
      content: the bytes of that file.

    Returns:
      [H, W] or [H, W, 3] integers, without alpha and before EXIF orientation.

    Raises:
      InputError: if no decoder preserves the bit depth.
    """
    if image.format == "SGI" and content[_SGI_BYTES_PER_SAMPLE_OFFSET] > 1:
        raise InputError("16-bit SGI would lose its low byte; save it as PNG or TIFF")
    if image.mode not in ("LA", "RGB", "RGBA"):
        return None
    if image.format == "PPM":
        return _read_16_bit_ppm(image, content)
    if image.format == "PNG" and content[_PNG_BIT_DEPTH_OFFSET] > 8:
        from imagecodecs import png_decode as decode
    elif image.format == "JPEG2000" and _read_jpeg2000_bit_depth(content) > 8:
        from imagecodecs import jpeg2k_decode as decode  # type: ignore[assignment]
    else:
        return None
    samples = np.asarray(decode(content))
    return samples[..., 0] if samples.shape[-1] == 2 else samples[..., :3]


def _read_jpeg2000_bit_depth(content: bytes) -> int:
    return (content[content.index(_JPEG2000_SIZ_MARKER) + _JPEG2000_BIT_DEPTH_OFFSET] & 0x7F) + 1


def _read_16_bit_ppm(image: ImageFile.ImageFile, content: bytes) -> np.ndarray | None:
    codec_name, _, data_offset, codec_args = image.tile[0]
    if not (isinstance(codec_args, tuple) and codec_args[-1] > 255):  # the last argument is the maximum value
        return None
    sample_count = image.height * image.width * 3
    if codec_name == "ppm_plain":
        samples = np.array(content[data_offset:].split(maxsplit=sample_count)[:sample_count], np.uint16)
    else:
        samples = np.frombuffer(content, ">u2", sample_count, data_offset)
    return samples.reshape(image.height, image.width, 3)
