"""Generates seeded synthetic scans: a body with speckle noise, and objects of four classes."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from tfds_thz.annotations.formats import voc
from tfds_thz.classes import PERSON_NAME
from tfds_thz.names import VIEWS
from tfds_thz.records import Box
from tfds_thz.scans.images import encode_png

SYNTHETIC_CLASSES = ("GA", "KK", "SS", "CP")
SIZE_HW = (192, 96)

# A stroke is (x1, y1, x2, y2, thickness), as fractions of the scan for the body and of the box for an object.
_HALF_BODY_STROKES = (
    (0.42, 0.30, 0.43, 0.60, 0.20),
    (0.36, 0.30, 0.12, 0.19, 0.08),
    (0.12, 0.19, 0.28, 0.05, 0.07),
    (0.41, 0.58, 0.33, 0.80, 0.15),
    (0.33, 0.80, 0.30, 0.99, 0.11),
    (0.47, 0.17, 0.47, 0.27, 0.10),
)
_OBJECT_TEMPLATES = {  # class name: ((width, height) in pixels, strokes)
    "GA": ((24, 22), ((0, 0.17, 1, 0.17, 0.3), (0.16, 0, 0.16, 1, 0.3))),
    "KK": ((11, 36), ((0.5, 0, 0.5, 0.6, 1.0), (0.5, 0.6, 0.5, 1, 0.4))),
    "SS": ((20, 26), ((0.05, 0, 0.95, 1, 0.18), (0.95, 0, 0.05, 1, 0.18))),
    "CP": ((16, 22), ((0.1, 0, 0.1, 1, 0.2), (0.9, 0, 0.9, 1, 0.2), (0, 0.07, 1, 0.07, 0.2), (0, 0.93, 1, 0.93, 0.2))),
}
_BODY_REGION_CENTRES_XY = {"C": (0.5, 0.37), "W": (0.5, 0.58), "LT": (0.33, 0.8), "RT": (0.67, 0.8), "LA": (0.19, 0.17)}
_BACKGROUND_LEVEL = 6
_OBJECT_FILL_LEVEL = 45
_OBJECT_STROKE_LEVEL = 225
_SPECKLE_GAMMA_SHAPE = 14
_SPLIT_CYCLE = ("train", "train", "train", "val", "test")


def draw_scan(rng: np.random.Generator, items: Sequence[tuple[str, str]]) -> tuple[np.ndarray, list[tuple[str, Box]]]:
    """Renders one scan.

    Args:
      rng: the source of all randomness.
      items: (class name, body region) of each object to draw. The regions are C, W, LT, RT and LA.

    Returns:
      uint8 pixels of shape `SIZE_HW`, and (class name, box_xyxy) of the person followed by each item.
    """
    height, width = SIZE_HW
    image = Image.new("L", (width, height), _BACKGROUND_LEVEL)
    draw = ImageDraw.Draw(image)
    shift_x = rng.uniform(-0.04, 0.04)
    for x1, y1, x2, y2, thickness in _HALF_BODY_STROKES:
        for start_x, end_x in ((x1, x2), (1 - x1, 1 - x2)):
            endpoints = ((start_x + shift_x) * width, y1 * height, (end_x + shift_x) * width, y2 * height)
            draw.line(endpoints, fill=int(rng.integers(80, 120)), width=round(thickness * width))

    boxes: list[tuple[str, Box]] = [(PERSON_NAME, (4, 8, width - 4, height))]
    for class_name, body_region in items:
        size_wh, strokes = _OBJECT_TEMPLATES[class_name]
        box_width, box_height = np.rint(np.multiply(size_wh, rng.uniform(0.85, 1.15))).tolist()
        centre_xy = np.multiply(_BODY_REGION_CENTRES_XY[body_region], (width, height)) + rng.uniform(-4, 4, 2)
        left, top = np.rint(centre_xy - (box_width / 2, box_height / 2)).tolist()
        box_xyxy = (left, top, left + box_width, top + box_height)
        draw.rectangle(box_xyxy, fill=_OBJECT_FILL_LEVEL)
        for x1, y1, x2, y2, thickness in strokes:
            endpoints = (left + x1 * box_width, top + y1 * box_height, left + x2 * box_width, top + y2 * box_height)
            draw.line(endpoints, fill=_OBJECT_STROKE_LEVEL, width=round(thickness * box_width))
        boxes.append((class_name, box_xyxy))

    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(0.8)))
    speckle = rng.gamma(_SPECKLE_GAMMA_SHAPE, 1 / _SPECKLE_GAMMA_SHAPE, SIZE_HW)
    return (blurred * speckle).clip(0, 255).astype(np.uint8), boxes


def build_annotation_xml(boxes: Sequence[tuple[str, Box]]) -> bytes:
    """Returns a Pascal VOC file for (class name, box_xyxy) pairs in 0-based pixel coordinates."""
    return voc.serialize_xml([voc.build_object_element(class_name, box_xyxy) for class_name, box_xyxy in boxes])


@functools.cache
def generate_voc_files(session_count: int = 200, seed: int = 0) -> dict[str, bytes]:
    """Returns a Pascal VOC dataset as a mapping from relative path to content. The result is cached; do not modify it.

    Args:
      session_count: the number of screenings. Each has a front and a back view.
      seed: the random seed.
    """
    files = {}
    split_lists = {"train": "", "val": "", "test": ""}
    for session in range(session_count):
        rng = np.random.default_rng([seed, session])
        body_regions = rng.choice(list(_BODY_REGION_CENTRES_XY), rng.integers(1, 4), replace=False)
        items = [(str(rng.choice(SYNTHETIC_CLASSES)), str(body_region)) for body_region in body_regions]
        item_views = rng.choice(VIEWS, len(items))
        item_tokens = "_".join(f"{class_name}_F_{body_region}" for class_name, body_region in items)
        subject = f"{'MF'[session % 2]}{1 + session // 2 % 3}"
        split = _SPLIT_CYCLE[session % len(_SPLIT_CYCLE)]
        for view in VIEWS:
            visible_items = [item for item, item_view in zip(items, item_views, strict=True) if item_view == view]
            pixels, boxes = draw_scan(rng, visible_items)
            stem = f"S_P_{subject}_{item_tokens}_{view}_{session:010d}"
            files[f"JPEGImages/{stem}.png"] = encode_png(pixels)
            files[f"Annotations/{stem}.xml"] = build_annotation_xml(boxes)
            split_lists[split] += f"{stem}\n"
    return files | {f"ImageSets/Main/{split}.txt": text.encode() for split, text in split_lists.items()}
