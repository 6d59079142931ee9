"""The options of one `thz predict` call, and the names of its result files. This module does not import JAX."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from pathlib import Path
from typing import Literal, NamedTuple

from tfds_thz.errors import InputError
from tfds_thz.files.output import OutputDirectory, open_output_directory
from thz_jax.evaluation.detections_file import DETECTIONS_FILE
from thz_jax.inference.input_files import LOG_FILE, ON_SCANS_DIRECTORY, OUTLINES_DIRECTORY

VERDICTS_FILE = "verdicts.csv"
PEOPLE_FILE = "people.csv"
MODEL_INFO_FILE = "model.json"
TO_LABEL_FILE = "to_label.csv"
LABELS_DIRECTORY = "labels"
LEGACY_WATCH_STATE_FILE = "watch.json"
"""The state file that `--watch` wrote before the SQLite log replaced it."""
DEFAULT_VIEWS_WITHIN_S = 15.0

Grouping = Literal["one", "folders", "names"]
AnnotationFormat = Literal["voc", "coco", "yolo"]


class PredictOptions(NamedTuple):
    """The arguments of `thz_jax.api.prediction.predict_files`, whose docstring describes each field."""

    inputs: Sequence[Path]
    output_directory: Path
    model: str | None = None
    people: Grouping | None = None
    draw_on_scan: bool = False
    annotation_format: AnnotationFormat | None = None
    watch: bool = False
    views: tuple[str, ...] | int | None = None
    views_within_s: float = DEFAULT_VIEWS_WITHIN_S
    select_count: int | None = None

    def open_output_directory(self) -> AbstractContextManager[OutputDirectory]:
        """Validates the options and returns a context manager for the output directory.

        Entering it removes the results of an earlier call, unless `watch` resumes from a log in the directory.

        Raises:
          InputError: if the options conflict with each other or with the content of the directory.
        """
        if self.select_count is not None:
            self._check_select_options()
        has_watch_log = any((self.output_directory / name).exists() for name in (LOG_FILE, LEGACY_WATCH_STATE_FILE))
        if self.watch:
            self._check_watch_options()
        elif has_watch_log:
            raise InputError(
                f"{self.output_directory} contains the log of a --watch run. "
                "Add --watch to resume it, or choose another --out."
            )
        file_names = [DETECTIONS_FILE, MODEL_INFO_FILE]
        if self.people:
            file_names.append(PEOPLE_FILE)
        if self.annotation_format:
            file_names.append(TO_LABEL_FILE)
        if not has_watch_log:
            file_names.append(VERDICTS_FILE)
        input_paths = [*self.inputs, self.model]
        return open_output_directory(
            self.output_directory, "predict", input_paths, file_names, long_running=self.watch, resume=has_watch_log
        )

    def _check_select_options(self) -> None:
        if not isinstance(self.select_count, Integral) or self.select_count < 1:
            raise InputError(f"--select must be a positive number of scans, such as 40, got {self.select_count!r}")
        if not self.annotation_format:
            raise InputError("--select requires --labels=voc, coco or yolo, the format in which the scans are written")

    def _check_watch_options(self) -> None:
        if self.annotation_format:
            raise InputError("--labels and --watch are mutually exclusive; run predict again without --watch")
        for path in self.inputs:
            if not path.is_dir():
                raise InputError(f"--watch requires directories, but {path} is not one")
        image_directories = [
            os.path.realpath(self.output_directory / name) for name in (OUTLINES_DIRECTORY, ON_SCANS_DIRECTORY)
        ]
        for path in self.inputs:
            if os.path.realpath(path) in image_directories:
                raise InputError(f"{path} is both an input and a result directory. Choose another --out.")
