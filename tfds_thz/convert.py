"""Converts an annotated source to another annotation format."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from tfds_thz.annotations.formats import AnnotationFormat
from tfds_thz.annotations.image_index import get_identifying_directories
from tfds_thz.annotations.raw import ExportedScan
from tfds_thz.limits import MAX_IMAGE_BYTES
from tfds_thz.records import ScanRecord
from tfds_thz.scans.arrays import ARRAY_SUFFIXES
from tfds_thz.scans.images import encode_png
from tfds_thz.source import Catalog, read_pixels
from tfds_thz.splits.people import PEOPLE_FILE, format_people_table


def generate_converted_files(catalog: Catalog, target_format: AnnotationFormat) -> Iterator[tuple[str, bytes | str]]:
    """Yields the relative path and content of each file of the converted dataset.

    Image files are copied unchanged. Array files are converted to PNG, since annotation tools cannot open them.
    """
    scans = []
    for record in catalog.records:
        file = catalog.image_files[record.id]
        if _is_view_from_directory(record):  # keep the directories that identify the view or the screening
            stem = str(PurePosixPath(*get_identifying_directories(file.path), file.stem))
        else:
            stem = record.id
        if file.suffix in ARRAY_SUFFIXES:
            image_path = PurePosixPath(f"{stem}.png")
            content = encode_png(read_pixels(file))
        else:
            image_path = PurePosixPath(f"{stem}{file.path.suffix}")
            content = file.read(MAX_IMAGE_BYTES)
        scan = ExportedScan(record, image_path, catalog.split_by_id.get(record.id))
        scans.append(scan)
        yield str(target_format.get_image_path(scan)), content

    people_rows = [
        (str(scan.image_path), scan.record) for scan in scans if scan.record.explicit_name and scan.record.name.subject
    ]
    if people_rows:
        yield PEOPLE_FILE, format_people_table(people_rows)
    yield from target_format.serialize_annotations(scans, catalog.classes).items()


def _is_view_from_directory(record: ScanRecord) -> bool:
    """Returns True if the record's view or screening was derived from its directories, not from its id or a table."""
    return bool(record.explicit_name and record.name.view and not record.name.subject)
