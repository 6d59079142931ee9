"""Draws boxes on a scan, or on a generic body outline that reveals nothing about the person."""

import functools
import io
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from tfds_thz.classes import get_display_names

if TYPE_CHECKING:
    from thz_jax.inference.result import ScanResult

ALARM_COLOUR = "#e5372b"
GROUND_TRUTH_COLOUR = "#2fbf5b"
OUTLINE_WH = (335, 880)
_BODY_COLOUR = "#c9d2de"
# The bounding box of the body within the outline image.
_BODY_CORNER_XY = (18, 28)
_BODY_WH = (299, 842)
# The left half of the body, as polylines of (x, y, thickness) joints in pixels of the outline image.
_LEFT_HALF_POLYLINES = (
    ((142, 318, 64), (146, 430, 60), (134, 520, 74), (112, 690, 54), (102, 852, 36)),  # side and leg
    ((124, 300, 40), (36, 190, 34), (92, 70, 28), (98, 48, 38)),  # arm
    ((167, 182, 78), (167, 212, 70)),  # head
    ((167, 230, 38), (167, 500, 40)),  # neck and spine
)
_CAPTION_FONT_SIZE = 15


def draw_boxes(image: Image.Image, boxes_xyxy: np.ndarray, colour: str, captions: Sequence[str] = ()) -> Image.Image:
    """Returns an RGB copy of `image` with `boxes_xyxy` [N, 4] drawn on it, and `captions` above the boxes."""
    image = image.convert("RGB")
    draw = ImageDraw.Draw(image)
    for box_xyxy in boxes_xyxy.tolist():
        draw.rectangle(box_xyxy, outline=colour, width=2)
    for (left, top, _, _), caption in zip(boxes_xyxy.tolist(), captions, strict=False):
        text_x = max(0, min(left, image.width - draw.textlength(caption, font_size=_CAPTION_FONT_SIZE)))
        text_y = max(0, top - _CAPTION_FONT_SIZE - 4)
        draw.text((text_x, text_y), caption, fill=colour, font_size=_CAPTION_FONT_SIZE)
    return image


def estimate_person_box(pixels: np.ndarray) -> np.ndarray:
    """Returns an approximate xyxy box around the bright region of a scan [H, W], in fractions of the scan's size."""
    thumbnail_wh = (32, 64)
    thumbnail = np.asarray(Image.fromarray(pixels).resize(thumbnail_wh, Image.Resampling.BOX))
    rows, columns = np.nonzero(thumbnail >= 0.3 * thumbnail.max())
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / np.tile(thumbnail_wh, 2)


def generate_body_circles() -> Iterator[tuple[float, float, float]]:
    """Yields the (x, y, radius) of the overlapping circles that form the generic body."""
    for polyline in _LEFT_HALF_POLYLINES:
        for start_joint, end_joint in itertools.pairwise(polyline):
            for x, y, thickness in np.linspace(start_joint, end_joint, 40).tolist():
                yield x, y, thickness / 2
                yield OUTLINE_WH[0] - x, y, thickness / 2


@functools.cache
def _get_blank_outline() -> Image.Image:
    image = Image.new("RGB", OUTLINE_WH, "white")
    draw = ImageDraw.Draw(image)
    for x, y, radius in generate_body_circles():
        draw.circle((x, y), radius, fill=_BODY_COLOUR)
    return image


def map_alarms_to_outline(result: "ScanResult", pixels: np.ndarray) -> np.ndarray:
    """Maps the alarm boxes from the person in `pixels` [H, W] to the generic body. Returns xyxy boxes [N, 4]."""
    left, top, right, bottom = result.window_xyxy
    window_relative_xyxy = (result.alarms.boxes_xyxy - np.tile((left, top), 2)) / np.tile(
        (right - left, bottom - top), 2
    )
    person_xyxy = estimate_person_box(pixels[top:bottom, left:right])
    person_wh = person_xyxy[2:] - person_xyxy[:2]
    person_relative_xyxy = (window_relative_xyxy - np.tile(person_xyxy[:2], 2)) / np.tile(person_wh, 2)
    outline_xyxy = np.tile(_BODY_CORNER_XY, 2) + person_relative_xyxy * np.tile(_BODY_WH, 2)
    width, height = OUTLINE_WH
    return outline_xyxy.clip((0, 0, 8, 8), (width - 9, height - 9, width - 1, height - 1))  # keeps every box visible


def draw_result(result: "ScanResult", pixels: np.ndarray, on_scan: bool) -> Image.Image:
    """Draws the alarms of `result` on its scan `pixels` [H, W] if `on_scan`, and otherwise on the generic body."""
    alarms = result.alarms
    display_names = get_display_names(result.classes)
    captions = [display_names[label] for label in alarms.labels]
    if on_scan:
        image = draw_boxes(Image.fromarray(pixels), alarms.boxes_xyxy, ALARM_COLOUR, captions)
    else:
        image = draw_boxes(_get_blank_outline(), map_alarms_to_outline(result, pixels), ALARM_COLOUR, captions)
    if result.verdict == "UNSUITABLE":  # an image without boxes or text would be mistaken for a clear result
        ImageDraw.Draw(image).text((4, 2), result.verdict, fill=ALARM_COLOUR, font_size=max(8, image.width // 14))
    return image


@functools.cache
def get_blank_outline_png() -> bytes:
    """Returns the generic body without boxes, as a PNG."""
    return encode_image(_get_blank_outline(), "PNG")


def encode_image(image: Image.Image, file_format: str) -> bytes:
    """Encodes `image` in a Pillow format, such as "PNG" or "JPEG"."""
    buffer = io.BytesIO()
    # For PNG, run-length encoding is two to three times as fast as zlib's default strategy.
    image.save(buffer, file_format, compress_type=zlib.Z_RLE)
    return buffer.getvalue()
