"""Finds the scan files under the input paths of a prediction, and assigns their image ids. It does not import JAX."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tfds_thz.errors import InputError
from tfds_thz.files.csv_io import escape_control_characters
from tfds_thz.files.output import list_results
from tfds_thz.files.sources import is_sidecar_file, normalize_scan_id, walk_files
from tfds_thz.scans.images import IMAGE_SUFFIXES

# An output directory may lie inside an input directory, and its files must not be mistaken for scans.
OUTLINES_DIRECTORY = "outlines"
ON_SCANS_DIRECTORY = "on_scans"
LOG_FILE = "log.sqlite"
WATCH_OUTPUT_NAMES = (
    OUTLINES_DIRECTORY,
    ON_SCANS_DIRECTORY,
    LOG_FILE,
    f"{LOG_FILE}-wal",
    f"{LOG_FILE}-shm",
    f"{LOG_FILE}-journal",
)
"""The entries that `predict --watch` writes to its output directory without listing them in the manifest."""
_OUTPUT_MARKER_FILES = {"verdicts.csv", "metrics.json", "comparison.html", LOG_FILE}


def find_result_files(directory: Path) -> set[Path]:
    """Returns the files that earlier commands wrote under `directory`, and the directories that a watch writes to."""
    output_directories = {file.parent for file in walk_files(directory) if file.name in _OUTPUT_MARKER_FILES}
    result_paths: set[Path] = set()
    for output_directory in output_directories:
        result_paths.update(output_directory / name for name in list_results(output_directory))
        if (output_directory / LOG_FILE).exists():
            result_paths.update(output_directory / name for name in WATCH_OUTPUT_NAMES)
    return result_paths


def get_common_directory(inputs: Sequence[Path]) -> Path:
    """Returns the absolute path of the deepest directory that contains or equals every path in `inputs`."""
    return Path(os.path.commonpath([os.path.abspath(path if path.is_dir() else path.parent) for path in inputs]))


def find_scan_files(inputs: Sequence[Path]) -> list[Path]:
    """Returns the files in `inputs` and the candidate scans under its directories, without duplicates.

    Raises:
      InputError: if a directory contains no candidate scan.
    """
    files = []
    for path in inputs:
        candidates = _list_candidate_scans(path) if path.is_dir() else [path]
        if not candidates:
            raise InputError(
                f"{escape_control_characters(str(path))} contains no image (such as {', '.join(IMAGE_SUFFIXES)})"
            )
        files += candidates
    return list({os.path.abspath(file): file for file in files}.values())


def _list_candidate_scans(directory: Path) -> list[Path]:
    """Lists all files under `directory` except sidecar files and results.

    It does not filter by suffix, so that a file that is not a scan is reported and never silently skipped.
    """
    result_paths = find_result_files(directory)
    return [
        file
        for file in walk_files(directory)
        if not (is_sidecar_file(file) or file in result_paths or file.parent in result_paths)
    ]


def assign_image_ids(files: Sequence[Path]) -> dict[Path, str]:
    """Maps each file to its stem, or, where stems collide, to its path relative to their common directory."""
    image_ids = {file: normalize_scan_id(file.stem) for file in files}
    id_counts = Counter(image_id.casefold() for image_id in image_ids.values())
    colliding_files = [file for file, image_id in image_ids.items() if id_counts[image_id.casefold()] > 1]
    if colliding_files:
        common_directory = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in colliding_files])
        for file in colliding_files:
            image_ids[file] = "./" + Path(os.path.relpath(file, common_directory)).as_posix()
    return image_ids
