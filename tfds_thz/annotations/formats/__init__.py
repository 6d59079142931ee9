"""The annotation formats. Each module implements the `AnnotationFormat` protocol."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Protocol

from tfds_thz.annotations.formats import coco, voc, yolo
from tfds_thz.annotations.image_index import ImageIndex
from tfds_thz.annotations.raw import ExportedScan, SourceAnnotations
from tfds_thz.errors import ErrorCollector
from tfds_thz.files.sources import SourceFile
from tfds_thz.records import ScanRecord


class AnnotationFormat(Protocol):
    """A reader and writer of one format. `files` are the non-image files of a source, and `images` its images."""

    NAME: str

    def find_annotation_files(self, files: Sequence[SourceFile], images: ImageIndex) -> list[SourceFile]:
        """Returns the files that contain annotations in this format."""

    def read_class_names(self, files: Sequence[SourceFile], images: ImageIndex) -> list[str]:
        """Returns the class list that the files declare, in order. Empty if they declare none."""

    def read_annotations(
        self, files: Sequence[SourceFile], images: ImageIndex, errors: ErrorCollector
    ) -> SourceAnnotations:
        """Parses all annotation files. Invalid entries are added to `errors`."""

    def get_image_path(self, scan: ExportedScan) -> PurePosixPath:
        """Returns the path of the scan's image, relative to the root of the files from `serialize_annotations`."""

    def serialize_annotations(self, scans: Sequence[ExportedScan], classes: Sequence[str]) -> dict[str, bytes]:
        """Returns the annotation files of `scans`, as a mapping from relative path to content."""


FORMATS: Mapping[str, AnnotationFormat] = {"voc": voc, "coco": coco, "yolo": yolo}


def serialize_annotations(
    format_name: str, records: Sequence[ScanRecord], classes: Sequence[str], image_names: Mapping[str, str]
) -> dict[str, bytes]:
    """Returns annotation files without images or splits, as a mapping from relative path to content.

    Args:
      format_name: a key of `FORMATS`.
      records: the scans to write.
      classes: the class names in label order.
      image_names: the relative image path of each record's id.
    """
    scans = [ExportedScan(record, PurePosixPath(image_names[record.id])) for record in records]
    return FORMATS[format_name].serialize_annotations(scans, classes)
