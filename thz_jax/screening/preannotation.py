"""Exports a model's alarms as pre-annotations, and ranks the scans for review by uncertainty."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from tfds_thz.annotations.formats import serialize_annotations
from tfds_thz.errors import InputError
from tfds_thz.files.csv_io import escape_control_characters, format_csv
from tfds_thz.files.output import OutputDirectory
from tfds_thz.files.sources import normalize_scan_id
from tfds_thz.records import ScanRecord
from tfds_thz.scans.images import compute_fingerprint
from thz_jax.inference.input_files import get_common_directory
from thz_jax.inference.result import INCONCLUSIVE_VERDICTS, UNSUITABLE, ScanResult
from thz_jax.screening.options import LABELS_DIRECTORY, TO_LABEL_FILE
from thz_jax.screening.uncertainty import Uncertainty, compute_uncertainty

RANKING_COLUMNS = ("image", "doubt", "reason")


def build_preannotation_record(scan_id: str, result: ScanResult) -> ScanRecord:
    """Returns a record whose annotations are the alarms of `result`, which must be that of a readable scan."""
    assert result.size_hw is not None
    alarms = result.alarms
    return ScanRecord(
        id=scan_id,
        size_hw=result.size_hw,
        fingerprint="",
        boxes_xyxy=alarms.boxes_xyxy.astype(np.float32),
        labels=alarms.labels,
        difficult=np.zeros(len(alarms), bool),
    )


class PreAnnotator:
    """Collects scan results, and writes them as annotation files with a ranking in `to_label.csv`.

    Args:
      annotation_format: "voc", "coco" or "yolo".
      inputs: the input files and directories. Annotations refer to images relative to their common directory.
      files: all scan files whose results will be added.

    Raises:
      InputError: if two of `files` differ only in their suffix, and so would have the same annotation file.
    """

    def __init__(self, annotation_format: str, inputs: Sequence[Path], files: Iterable[Path]) -> None:
        self._annotation_format = annotation_format
        self._records: list[ScanRecord] = []
        self._scan_id_by_file: dict[Path, str] = {}
        self._image_path_by_scan_id: dict[str, str] = {}
        self._uncertainty_by_image_path: dict[str, Uncertainty] = {}
        self._unranked_reason_by_image_path: dict[str, str] = {}
        self._first_image_path_by_fingerprint: dict[str, str] = {}
        root = get_common_directory(inputs)
        for file in files:
            image_path = PurePosixPath(Path(os.path.relpath(file, root)).as_posix())
            scan_id = normalize_scan_id(str(image_path.with_suffix("")))
            self._scan_id_by_file[file] = scan_id
            first_image_path = self._image_path_by_scan_id.setdefault(scan_id, str(image_path))
            if first_image_path != str(image_path):
                message = f"{first_image_path} and {image_path} would have the same annotation file; rename one of them"
                raise InputError(escape_control_characters(message))

    def add_result(self, result: ScanResult) -> None:
        """Adds the alarms of one scan. An inconclusive scan gets no annotations: empty ones would mark it as clean."""
        if result.path is None or result.pixels is None:
            return
        scan_id = self._scan_id_by_file[result.path]
        image_path = self._image_path_by_scan_id[scan_id]
        if result.verdict == UNSUITABLE:
            self._unranked_reason_by_image_path[image_path] = f"it has no labels: {result.cause}"
        else:
            fingerprint = compute_fingerprint(result.pixels)
            first_image_path = self._first_image_path_by_fingerprint.setdefault(fingerprint, image_path)
            if first_image_path == image_path:
                self._uncertainty_by_image_path[image_path] = compute_uncertainty(result)
            else:
                self._unranked_reason_by_image_path[image_path] = f"a copy of {first_image_path}"
        if result.verdict not in INCONCLUSIVE_VERDICTS:
            self._records.append(build_preannotation_record(scan_id, result))

    def save(self, output: OutputDirectory, classes: Sequence[str]) -> None:
        """Writes the annotation files to `labels/`, and `to_label.csv` with the most uncertain scans first."""
        files = serialize_annotations(self._annotation_format, self._records, classes, self._image_path_by_scan_id)
        for file_name, content in files.items():
            output.write(f"{LABELS_DIRECTORY}/{file_name}", content)
        ranking = sorted(self._uncertainty_by_image_path.items(), key=lambda item: -item[1].value)
        rows = [(image_path, f"{uncertainty.value:.3f}", uncertainty.reason) for image_path, uncertainty in ranking]
        rows += [(image_path, "", reason) for image_path, reason in self._unranked_reason_by_image_path.items()]
        escaped_rows = [[escape_control_characters(cell) for cell in row] for row in rows]
        output.write(TO_LABEL_FILE, format_csv(RANKING_COLUMNS, escaped_rows))
