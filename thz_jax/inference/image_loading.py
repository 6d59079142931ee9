"""Loads a scan from any of the input types that the API accepts."""

import io
import os
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from PIL import Image

from tfds_thz.errors import InputError
from tfds_thz.files.sources import SourceFile
from tfds_thz.limits import MAX_IMAGE_BYTES
from tfds_thz.scans.images import DecodedImage, convert_array, convert_pil_image, decode_image_bytes
from tfds_thz.scans.intensity import IntensityRule

UNNAMED_SOURCE = "the bytes"
"""Replaces the file name at the start of an error message if the input has none."""
_BYTES_TYPES = bytes | bytearray | memoryview
_READ_CHUNK_BYTES = 2**24


class SupportsArray(Protocol):
    """An array of NumPy, of JAX, or of another library that NumPy can convert."""

    def __array__(self) -> np.ndarray: ...


type EncodedImage = bytes | bytearray | memoryview | BinaryIO
type ScanInput = str | os.PathLike[str] | EncodedImage | Image.Image | SupportsArray


def is_single_scan(value: Any) -> bool:
    """Returns False for a directory, an iterable or a stacked array of scans, and True for anything else."""
    if isinstance(value, str | os.PathLike):
        return not Path(value).is_dir()
    if isinstance(value, _BYTES_TYPES):
        return True
    if hasattr(value, "shape"):
        return len(value.shape) < 3 or (len(value.shape) == 3 and value.shape[2] <= 4)
    return isinstance(value, Image.Image) or hasattr(value, "read") or not hasattr(value, "__iter__")


def read_scan(scan: object, rule: IntensityRule) -> DecodedImage:
    """Decodes a scan to uint8 [H, W]. Every input type is validated in the same way as a file.

    Args:
      scan: a path, the bytes of an image file, a binary file object, a Pillow image or an array.
      rule: the model's rule for normalizing intensities.

    Raises:
      InputError: if `scan` has another type or cannot be decoded.
    """
    if isinstance(scan, str | os.PathLike):
        path = Path(scan)
        return decode_image_bytes(read_file(path), str(path), rule)
    if isinstance(scan, _BYTES_TYPES) or hasattr(scan, "read"):
        content = bytes(scan) if isinstance(scan, _BYTES_TYPES) else _read_file_object(scan)
        if len(content) > MAX_IMAGE_BYTES:
            raise InputError(f"{UNNAMED_SOURCE}: over the limit of {MAX_IMAGE_BYTES:,} bytes")
        return decode_image_bytes(content, UNNAMED_SOURCE, rule)
    if isinstance(scan, Image.Image):
        return convert_pil_image(scan, "the image", rule)
    if not (hasattr(scan, "shape") or hasattr(scan, "__array_interface__") or isinstance(scan, list)):
        raise InputError(f"a scan must be a path, bytes, a Pillow image or an array, got {type(scan).__name__}")
    if np.ma.is_masked(scan):
        raise InputError("the array has masked pixels, which may hide an object; repeat the scan")
    try:
        array = np.asarray(scan)
    except (ValueError, TypeError) as error:
        raise InputError(f"the scan is not a numeric array: {error}") from None
    return convert_array(array, rule)


def read_file(path: Path) -> bytes:
    """Returns the content of a regular file. Raises `InputError` if it is unreadable or exceeds `MAX_IMAGE_BYTES`."""
    if path.exists() and not path.is_file():  # reading a pipe could block indefinitely
        raise InputError(f"{path}: not a file")
    return SourceFile.from_path(path, path).read(MAX_IMAGE_BYTES)


def _read_file_object(file: Any) -> bytes:
    """Reads until the end of `file`, or until the content exceeds `MAX_IMAGE_BYTES`."""
    if isinstance(file, io.TextIOBase):
        raise InputError('the file is open in text mode; open it with "rb"')
    content = b""
    try:
        while len(content) <= MAX_IMAGE_BYTES and (chunk := file.read(_READ_CHUNK_BYTES)):
            content += chunk
    except (OSError, ValueError) as error:
        raise InputError(f"the file object cannot be read: {error}") from None
    return content
