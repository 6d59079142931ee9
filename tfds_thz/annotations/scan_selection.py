"""Decides which of a source's image and array files are scans."""

from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from tfds_thz.errors import InputError
from tfds_thz.files.sources import SourceFile, prefer_directory
from tfds_thz.limits import MAX_IMAGE_BYTES
from tfds_thz.scans.arrays import ARRAY_SUFFIXES, HDF5_SUFFIXES, NotAScanError
from tfds_thz.scans.images import is_image, read_scan_size

_MASK_DIRECTORIES = {"masks", "segmentationclass", "segmentationobject"}


def select_scan_candidates(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Returns the image and array files that may be scans, by their paths alone.

    Segmentation masks are excluded. So is an array next to an image with the same stem, which is a cache or the
    image's raw data, and likewise an HDF5 file next to another array file.
    """
    candidates = [
        file
        for file in files
        if is_image(file.path) and _MASK_DIRECTORIES.isdisjoint(map(str.lower, file.path.parent.parts))
    ]
    max_priorities: dict[PurePosixPath, int] = {}
    for file in candidates:
        stem_path = file.path.with_suffix("")
        max_priorities[stem_path] = max(_get_priority(file), max_priorities.get(stem_path, 0))
    scan_files = [file for file in candidates if _get_priority(file) == max_priorities[file.path.with_suffix("")]]
    return prefer_directory(scan_files, "jpegimages")


def _get_priority(file: SourceFile) -> int:
    if file.suffix in HDF5_SUFFIXES:
        return 0
    return 1 if file.suffix in ARRAY_SUFFIXES else 2


def find_auxiliary_files(candidates: Sequence[SourceFile], annotated_files: Collection[SourceFile]) -> list[SourceFile]:
    """Returns the array files that are not scans, such as a labelling tool's `gTruth.mat` or a model's weights.

    These have no annotation, and either contain no single matrix, or are HDF5 files among annotated scans of other
    formats. An annotated or corrupt file stays a scan, so that its error is reported.

    Args:
      candidates: from `select_scan_candidates`.
      annotated_files: the candidates that an annotation refers to.
    """
    annotated_suffixes = {file.suffix for file in annotated_files}
    ignores_hdf5 = bool(annotated_suffixes) and annotated_suffixes.isdisjoint(HDF5_SUFFIXES)
    return [
        file
        for file in candidates
        if file.suffix in ARRAY_SUFFIXES
        and file not in annotated_files
        and ((ignores_hdf5 and file.suffix in HDF5_SUFFIXES) or _contains_other_data(file))
    ]


def _contains_other_data(file: SourceFile) -> bool:
    """Returns True if `file` is intact, but its header shows that it is not a scan."""
    try:
        read_scan_size(file.read(MAX_IMAGE_BYTES), str(file.path))
    except InputError as error:
        return isinstance(error, NotAScanError)
    return False
