"""Converts raw annotations to validated objects, with labels and with boxes in the pixels of the decoded scan."""

import shlex
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tfds_thz.annotations.raw import ImageAnnotations, RawAnnotation
from tfds_thz.classes import build_label_map, normalize_name
from tfds_thz.errors import ErrorCollector
from tfds_thz.limits import MAX_OBJECTS
from tfds_thz.options import ResizedLabels
from tfds_thz.records import AnnotatedObject

_TRANSPOSING_ORIENTATIONS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
"""Maps each EXIF orientation that swaps x and y to whether it then flips x and y."""
_RELATIVE_COORDINATE_TOLERANCE = 1e-6
"""Annotation tools write relative coordinates with six decimals."""


class AnnotationNormalizer:
    """Normalizes annotations one image at a time. Call `report_aggregate_errors` after the last image.

    Args:
      classes: the class names in label order.
      has_explicit_classes: whether the user gave `classes`. Only then are class indices without names accepted.
      resized_labels: how to handle boxes that were annotated at another image size.
      errors: receives the errors and notes.
    """

    def __init__(
        self, classes: Sequence[str], has_explicit_classes: bool, resized_labels: ResizedLabels, errors: ErrorCollector
    ) -> None:
        self._classes = classes
        self._has_explicit_classes = has_explicit_classes
        self._resized_labels = resized_labels
        self._errors = errors
        self._label_map = build_label_map(classes)
        self._annotations_by_class_key: dict[str | int, list[RawAnnotation]] = defaultdict(list)
        self._images_by_size_mismatch: dict[str, list[ImageAnnotations]] = defaultdict(list)
        self._images_with_ambiguous_orientation: list[ImageAnnotations] = []
        self._subpixel_box_count = 0
        self._valid_box_count = 0

    def normalize_annotations(
        self, annotations: ImageAnnotations, size_hw: tuple[int, int] | None, orientation: int
    ) -> list[AnnotatedObject]:
        """Returns the valid objects of one image, including person boxes.

        Args:
          annotations: the image's raw annotations.
          size_hw: the size of the decoded image. None if it is unreadable; then only the class names are checked.
          orientation: the EXIF orientation that decoding applied.
        """
        for annotation in annotations.objects:
            class_key = _get_class_key(annotation)
            if class_key == "":
                self._errors.add_error(f"{annotation.location} has no class name")
            else:
                self._annotations_by_class_key[class_key].append(annotation)
        if len(annotations.objects) > MAX_OBJECTS:
            self._errors.add_error(
                f"{annotations.annotation_path}: {len(annotations.objects)} objects is over the limit of {MAX_OBJECTS}"
            )
            return []
        if not annotations.objects or size_hw is None:
            return []
        all_corners = self._transform_corners(annotations, size_hw, orientation)
        if all_corners is None:
            return []
        objects = [
            self._build_object(annotation, corners, size_hw)
            for annotation, corners in zip(annotations.objects, all_corners, strict=True)
        ]
        return [annotated_object for annotated_object in objects if annotated_object is not None]

    def _transform_corners(
        self, annotations: ImageAnnotations, size_hw: tuple[int, int], orientation: int
    ) -> np.ndarray | None:
        """Returns box corners [N, 2, 2] as (x, y) in the decoded image, or None if a size mismatch is rejected."""
        corners = np.array([annotation.box_xyxy for annotation in annotations.objects], float).reshape(-1, 2, 2)
        height, width = size_hw
        size_xy = np.array([width, height])
        annotated_height, annotated_width = annotations.size_hw or size_hw
        is_transposed = orientation in _TRANSPOSING_ORIENTATIONS

        if (annotated_height, annotated_width) == (height, width):
            size_confirms_orientation = is_transposed and annotations.size_hw is not None and height != width
            if orientation != 1 and not size_confirms_orientation:
                self._images_with_ambiguous_orientation.append(annotations)
            return _convert_relative_corners(corners, size_xy) if annotations.has_relative_coordinates else corners
        if (annotated_height, annotated_width) == (width, height) and is_transposed:
            # The boxes were drawn on the stored image, without its EXIF orientation.
            swapped_corners = corners[..., ::-1]
            return np.where(_TRANSPOSING_ORIENTATIONS[orientation], size_xy - swapped_corners, swapped_corners)
        if self._resized_labels == "refuse":
            mismatch = f"annotated at {annotated_width:g} × {annotated_height:g}, but the image is {width} × {height}"
            self._images_by_size_mismatch[mismatch].append(annotations)
            return None
        if self._resized_labels == "scale":
            return corners * size_xy / (annotated_width, annotated_height)
        return corners

    def _build_object(
        self, annotation: RawAnnotation, corners: np.ndarray, size_hw: tuple[int, int]
    ) -> AnnotatedObject | None:
        """Sorts and clips `corners`, [2, 2]. Returns None if the box is degenerate or the class is unknown."""
        size_xy = np.array(size_hw[::-1])
        min_xy = corners.min(axis=0)
        max_xy = corners.max(axis=0)
        if (max_xy - min_xy < 1).all():
            if (max_xy > min_xy).all():
                self._subpixel_box_count += 1
            self._errors.notes.append(f"{annotation.location} is smaller than a pixel and is ignored")
            return None

        # A box of zero width or height is widened to one pixel. Tools with inclusive pixel coordinates give a line
        # equal endpoints, and tools that write 0-based VOC files put a border pixel just outside the image.
        is_near_image = (min_xy >= -1) & (max_xy <= size_xy + 1)
        min_xy, max_xy = np.clip([min_xy, max_xy], 0, size_xy)
        is_line = is_near_image & (min_xy == max_xy)
        min_xy = np.where(is_line, np.minimum(min_xy, size_xy - 1), min_xy)
        max_xy = np.where(is_line, min_xy + 1, max_xy)
        x1, y1, x2, y2 = np.ravel([min_xy, max_xy]).tolist()
        if x1 == x2 or y1 == y2:
            self._errors.add_error(f"{annotation.location} has a box with no area inside the image")
            return None

        self._valid_box_count += 1
        label = self._get_label(_get_class_key(annotation))
        if label is None:
            return None
        return AnnotatedObject(label, (x1, y1, x2, y2), annotation.difficult)

    def _get_label(self, class_key: str | int) -> int | None:
        if isinstance(class_key, str):
            return self._label_map.get(class_key)
        if self._has_explicit_classes and class_key < len(self._classes):
            return class_key
        return None

    def report_aggregate_errors(self) -> None:
        """Reports the problems that affect many images, with one line for each problem."""
        self._report_unknown_classes()
        for mismatch, images in self._images_by_size_mismatch.items():
            self._errors.add_error(
                f"{_describe_images(images)}: {mismatch}. If the image was resized, pass --resized-labels=scale; if "
                "only the recorded size is wrong, pass --resized-labels=keep (in a config, data.resized_labels)."
            )
        if self._subpixel_box_count > self._valid_box_count:
            self._errors.add_error("most boxes are smaller than a pixel; VOC and COCO need pixels, not fractions")
        if self._images_with_ambiguous_orientation:
            self._errors.notes.append(
                f"{_describe_images(self._images_with_ambiguous_orientation)}: the image has an EXIF orientation; "
                "the boxes are assumed to refer to the image after it is applied"
            )

    def _report_unknown_classes(self) -> None:
        unknown_classes = {
            class_key: annotations
            for class_key, annotations in self._annotations_by_class_key.items()
            if self._get_label(class_key) is None
        }
        for class_key, annotations in unknown_classes.items():
            first = annotations[0]
            kind = "class" if isinstance(class_key, str) else "class index"
            count = "1 object" if len(annotations) == 1 else f"{len(annotations)} objects"
            first_file = first.location.split(": ")[0]
            self._errors.add_error(f"unknown {kind} {first.class_name!r}: {count}, the first in {first_file}")

        if any(isinstance(class_key, int) for class_key in unknown_classes):
            self._errors.add_error(
                "list the name of every class index, in order, in a classes.txt next to the annotations, "
                "or pass --classes=A,B (in a config, data.classes)"
            )
        elif unknown_classes:
            used_labels = {self._get_label(class_key) for class_key in self._annotations_by_class_key}
            suggested_classes = [
                name for label, name in enumerate(self._classes) if self._has_explicit_classes or label in used_labels
            ]
            suggested_classes += [str(annotations[0].class_name) for annotations in unknown_classes.values()]
            self._errors.add_error(
                f"the known classes are {', '.join(self._classes)}. Fix the annotations, "
                f"or pass --classes={shlex.quote(','.join(suggested_classes))} (in a config, data.classes)."
            )


def _convert_relative_corners(relative_corners: np.ndarray, size_xy: np.ndarray) -> np.ndarray:
    """Converts to pixels, and snaps to two decimals where the difference is within the file's rounding error."""
    corners = relative_corners * size_xy
    rounded_corners = corners.round(2)
    is_rounding_error = abs(corners - rounded_corners) <= _RELATIVE_COORDINATE_TOLERANCE * size_xy
    return np.where(is_rounding_error, rounded_corners, corners)


def _get_class_key(annotation: RawAnnotation) -> str | int:
    """Returns the annotation's normalized class name, or its class index."""
    if isinstance(annotation.class_name, str):
        return normalize_name(annotation.class_name)
    return annotation.class_name


def _describe_images(images: Sequence[ImageAnnotations]) -> str:
    """Names the first of `images` and counts the others, for a message."""
    first = images[0]
    if first.annotation_path.stem == first.image_path.name:
        description = str(first.annotation_path)
    else:
        description = f"{first.image_path} in {first.annotation_path}"
    return f"{description} and {len(images) - 1} more" if len(images) > 1 else description
