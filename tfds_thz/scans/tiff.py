"""Finds the scan among the pages of a TIFF file, and decodes its samples with tifffile."""

import contextlib
import io
import itertools
import logging
import math
import struct
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tifffile
from PIL import Image, UnidentifiedImageError
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC
from tifffile.tifffile import jpeg_shape

from tfds_thz.errors import InputError
from tfds_thz.limits import MAX_PIXELS

_MAX_SAMPLES_PER_PIXEL = 6
_INCOMPLETE_FILE_MESSAGE = "the TIFF file is truncated or corrupt"


class TiffScan:
    """The page of a TIFF file that contains the scan. The constructor decodes no pixels.

    Attributes:
      size_hw: the stored size, before `orientation` is applied.
      orientation: the value of the Orientation tag, which is also EXIF's.
      is_white_zero: whether the page states that 0 is white.
      bit_depth: the bits per sample.
    """

    def __init__(self, page: tifffile.TiffPage, content: bytes) -> None:
        self._page = page
        self._content = content
        self.size_hw = (page.imagelength, page.imagewidth)
        self.orientation = page.tags.valueof("Orientation", 1)
        self.is_white_zero = page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE
        self.bit_depth = page.bitspersample
        self._is_greyscale = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)

        max_sample_count = 2 if self._is_greyscale else _MAX_SAMPLES_PER_PIXEL  # the second one is alpha
        if page.imagedepth > 1 or page.samplesperpixel > max_sample_count:
            raise InputError(f"the file contains a stack of shape {list(page.shape)}; save each image separately")
        if page.tiledepth * page.tilelength * page.tilewidth > MAX_PIXELS:
            raise InputError(f"a tile is over the limit of {MAX_PIXELS:,} pixels")

    @property
    def needs_rendering(self) -> bool:
        """Whether the page is a display format, whose samples are not grey or RGB levels of at least 8 bits.

        These are palettes, other colour spaces, bilevel images, premultiplied alpha and baseline JPEG.
        """
        page = self._page
        if not (self._is_greyscale or page.photometric == PHOTOMETRIC.RGB) or self.bit_depth in (1, 2, 4):
            return True
        is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
        return self.bit_depth == 8 and (is_jpeg or EXTRASAMPLE.ASSOCALPHA in page.extrasamples)

    def open_in_pillow(self) -> Image.Image:
        """Returns the page as a lazily loaded Pillow image, by making it the first page of a copy of the file."""
        pointer = struct.pack(self._page.parent.tiff.offsetformat, self._page.offset)
        pointer_offset = len(pointer)  # 4 in a classic TIFF, and 8 in a BigTIFF
        content = self._content[:pointer_offset] + pointer + self._content[pointer_offset + len(pointer) :]
        return Image.open(io.BytesIO(content), formats=["TIFF"])

    def read_samples(self) -> np.ndarray:
        """Returns the stored samples without alpha, as [H, W] or [H, W, 3], unless the page `needs_rendering`."""
        page = self._page
        if page.compression != COMPRESSION.NONE:
            self._check_compressed_segments()
        samples = page.asarray(maxworkers=1, fillvalue=0)
        # tifffile pads a missing or short segment, which could hide an object. Padding differs with the fill value.
        if not page.is_contiguous and samples.tobytes() != page.asarray(maxworkers=1, fillvalue=1).tobytes():
            raise InputError(_INCOMPLETE_FILE_MESSAGE)
        if "S" not in page.axes:
            return samples
        samples = np.moveaxis(samples, page.axes.index("S"), -1)
        return samples[..., 0] if self._is_greyscale else samples[..., :3]

    def _check_compressed_segments(self) -> None:
        """Raises `InputError` if a strip or tile is truncated, or is an embedded image larger than the page states."""
        page = self._page
        for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=False):
            if offset + byte_count > len(self._content):
                raise InputError(_INCOMPLETE_FILE_MESSAGE)
            # An image codec allocates the size in the segment's own header, which the size limit has not covered.
            if page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
                segment = self._content[offset : offset + byte_count]
                if _count_embedded_pixels(segment, page.compression) > math.prod(page.chunks):
                    raise InputError(_INCOMPLETE_FILE_MESSAGE)


def _count_embedded_pixels(segment: bytes, compression: int) -> int:
    """Returns the pixel count in the header of a strip or tile that is an image file of its own."""
    if compression == COMPRESSION.JPEG:  # of more than 8 bits, which Pillow cannot open
        _, height, width, _ = jpeg_shape(segment)
        return height * width
    try:
        return math.prod(Image.open(io.BytesIO(segment), formats=["PNG", "JPEG2000", "WEBP"]).size)
    except UnidentifiedImageError:
        raise InputError(
            f"its {COMPRESSION(compression).name} data is unsupported or corrupt; "
            "save it uncompressed, or with Deflate or LZW"
        ) from None


@contextlib.contextmanager
def open_tiff(content: bytes) -> Iterator[TiffScan]:
    """Yields the only full-resolution page of a TIFF file. It can be decoded until the block exits.

    Raises:
      InputError: if the file is incomplete, or contains several images that are not marked as previews or masks.
    """
    with _suppress_tifffile_logs(), tifffile.TiffFile(io.BytesIO(content)) as file:
        yield TiffScan(_select_page(file, content), content)


@contextlib.contextmanager
def _suppress_tifffile_logs() -> Iterator[None]:
    """Drops this thread's records. tifffile logs the errors that this module raises, without the file's name."""
    thread_id = threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    tifffile.logger().addFilter(is_from_other_thread)
    try:
        yield
    finally:
        tifffile.logger().removeFilter(is_from_other_thread)


def _select_page(file: tifffile.TiffFile, content: bytes) -> tifffile.TiffPage:
    pages = _find_full_resolution_pages(file.pages)
    if len(pages) < 2:
        # tifffile ends the chain of pages at an offset beyond the file. A complete chain ends with the offset 0.
        end_offset = file.pages.next_page_offset
        if end_offset is None or content[end_offset : end_offset + file.tiff.offsetsize] != bytes(file.tiff.offsetsize):
            raise InputError(_INCOMPLETE_FILE_MESSAGE)
    if not pages:  # TIFF/EP and DNG store the image in a SubIFD of its preview
        pages = _find_full_resolution_pages(child for page in file.pages for child in page.aspage().pages or ())
    if not pages and len(file.pages) == 1 and "SubIFDs" not in file.pages.first.tags:
        pages = [file.pages.first]  # marked as reduced, but the file has no other image
    if not pages:
        raise InputError("the file contains only previews or masks, or is truncated")
    if len(pages) > 1:
        raise InputError("the file contains several pages; save each page as a separate file")
    return pages[0]


def _find_full_resolution_pages(pages: Iterable[Any]) -> list[tifffile.TiffPage]:
    """Returns up to two of `pages` that NewSubfileType marks as neither a preview nor a transparency mask."""
    parsed_pages = (page.aspage() for page in pages)
    return list(itertools.islice((page for page in parsed_pages if not (page.is_reduced or page.is_mask)), 2))
