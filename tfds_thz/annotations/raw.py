"""The format-independent structures that annotation readers produce and annotation writers consume."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np

from tfds_thz.classes import PERSON_NAME
from tfds_thz.records import AnnotatedObject, Box, ScanRecord


@dataclass(frozen=True)
class RawAnnotation:
    """One box as its file gives it, before validation."""

    class_name: str | int
    """A class index if the source has no class names."""
    box_xyxy: Box
    """0-based. The corners may be swapped or outside the image."""
    location: str
    """The file and the position in it, for error messages."""
    difficult: bool = False


@dataclass(frozen=True)
class ImageAnnotations:
    """The raw annotations that one file gives for one image."""

    annotation_path: PurePosixPath
    image_path: PurePosixPath
    """The image's path as referenced by the annotations. It may be partial, and may have no suffix."""
    objects: Sequence[RawAnnotation]
    size_hw: tuple[float, float] | None = None
    """The size of the image that was annotated, if the file records it."""
    has_relative_coordinates: bool = False
    """Whether the boxes are in fractions of the image's width and height, instead of pixels."""
    split: str | None = None


@dataclass(frozen=True)
class SourceAnnotations:
    """All annotations of a source in one format."""

    images: Sequence[ImageAnnotations] = ()
    split_paths: Mapping[str, Sequence[PurePosixPath]] = field(default_factory=dict)
    """The directories and list files that a YAML file assigns to each split."""
    omits_clean_images: bool = False
    """Whether the format has no annotation file for an image without objects."""


@dataclass(frozen=True)
class ExportedScan:
    """A scan to be written in an annotation format."""

    record: ScanRecord
    image_path: PurePosixPath
    """Relative to the format's image directory."""
    split: str | None = None

    def list_objects(self, person_label: int) -> list[AnnotatedObject]:
        """Returns the objects, followed by the person box under `person_label`, with boxes rounded to 4 decimals."""
        objects = self.record.objects
        if self.record.person_xyxy is not None:
            objects.append(AnnotatedObject(person_label, tuple(self.record.person_xyxy.tolist()), difficult=False))
        return [
            annotation._replace(box_xyxy=tuple(np.round(annotation.box_xyxy, 4).tolist())) for annotation in objects
        ]


def list_exported_class_names(scans: Sequence[ExportedScan], classes: Sequence[str]) -> list[str]:
    """Returns `classes`, followed by `PERSON_NAME` if any scan has a person box."""
    if any(scan.record.person_xyxy is not None for scan in scans):
        return [*classes, PERSON_NAME]
    return list(classes)


def compute_polygon_bounds(points_xy: Sequence[float]) -> Box:
    """Returns the bounding box of the polygon x1, y1, x2, y2, ..."""
    x_values = points_xy[0::2]
    y_values = points_xy[1::2]
    return min(x_values), min(y_values), max(x_values), max(y_values)


def compute_rotated_box_bounds(box_xyxy: Box, angle_degrees: float) -> Box:
    """Returns the axis-aligned bounding box of `box_xyxy` after a rotation about its centre."""
    if not angle_degrees:
        return box_xyxy
    cos = abs(math.cos(math.radians(angle_degrees)))
    sin = abs(math.sin(math.radians(angle_degrees)))
    corners = np.reshape(box_xyxy, (2, 2))
    centre = corners.mean(axis=0)
    half_size = [[cos, sin], [sin, cos]] @ abs(corners[1] - corners[0]) / 2
    x1, y1, x2, y2 = np.round([*(centre - half_size), *(centre + half_size)], 6).tolist()
    return x1, y1, x2, y2
