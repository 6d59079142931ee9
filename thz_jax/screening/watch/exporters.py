"""Exports the watch log to the result files. The log is the source of truth, so a failed export is retried later."""

import contextlib
import itertools
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from tfds_thz.files.atomic import to_bytes, write_atomic
from tfds_thz.files.csv_io import format_csv_rows
from tfds_thz.files.output import OutputDirectory
from thz_jax.evaluation.detections_file import DETECTIONS_FILE
from thz_jax.inference.result import ScanResult
from thz_jax.screening.options import PEOPLE_FILE, VERDICTS_FILE, PredictOptions
from thz_jax.screening.outputs import iter_json_array, render_result_images, report_notice
from thz_jax.screening.watch.log import PERSON_COLUMNS, VERDICT_COLUMNS, WatchLog

BACKOFF_FACTOR = 10
"""After a rewrite or a failed write, a file is not written for this multiple of the time that the attempt took."""
LONG_BACKOFF_FACTOR = 1000
"""The same for `detections.json`, until the log has grown by `_DETECTIONS_GROWTH_FACTOR`."""
_DETECTIONS_GROWTH_FACTOR = 1.01
_ASSUMED_WRITE_BYTES_PER_S = 2e8


class WarningDeduplicator:
    """Logs a warning when its condition starts, and not again while the condition lasts."""

    def __init__(self) -> None:
        self._active_by_topic: dict[str, set[str]] = {}

    def set_warnings(self, topic: str, *warnings: str) -> None:
        """Replaces the active warnings of `topic`, and logs the new ones. Without `warnings`, it clears the topic."""
        for warning in warnings:
            if warning not in self._active_by_topic.get(topic, ()):
                report_notice(f"warning: {warning}", logging.WARNING)
        self._active_by_topic[topic] = set(warnings)


class ResultExporter:
    """Keeps `verdicts.csv`, `people.csv`, `detections.json` and the result images up to date.

    The inference thread writes the images and appends the verdicts. Each `rebuild_*` method has its own thread, so that
    no scan waits for a rewrite. `force=True` skips a method's backoff.
    """

    def __init__(
        self, options: PredictOptions, output_directory: OutputDirectory, log: WatchLog, warnings: WarningDeduplicator
    ) -> None:
        self._output_directory = output_directory
        self._log = log
        self._warnings = warnings
        self._draw_on_scan = options.draw_on_scan
        self._groups_people = options.people is not None
        self._verdicts_path = output_directory.path / VERDICTS_FILE
        self._verdicts_row_count = 0
        self._verdicts_size_bytes: int | None = None
        self._people_csv_pages: dict[int, str] = {}
        self._exported_scan_counts: dict[str, int] = {}
        self._last_write_interval_s: dict[str, tuple[float, float]] = {}
        self._adopt_current_detections_file()

    def write_images(self, file_name: str, result: ScanResult) -> None:
        """Writes the result images of a scan, each as `file_name` in its subdirectory."""
        with self._warn_on_os_error("result images", "so some rows will have none"):
            for directory_name, content in render_result_images(result, self._draw_on_scan):
                write_atomic(self._output_directory.path / directory_name / file_name, content)

    def append_verdicts(self, force: bool = False) -> None:
        """Appends the log's new rows to `verdicts.csv`."""
        if not (force or self._is_backoff_elapsed(VERDICTS_FILE, BACKOFF_FACTOR)):
            return
        start_s = time.monotonic()
        with self._warn_on_os_error(VERDICTS_FILE):
            self._append_missing_verdicts()
            return
        self._last_write_interval_s[VERDICTS_FILE] = start_s, time.monotonic()  # only a failure starts a backoff

    def rebuild_people(self, force: bool = False) -> None:
        """Rewrites `people.csv` if it is out of date. Only the changed pages are queried."""
        if not self._groups_people:
            return
        scan_count = self._log.count_scans()
        if not self._is_rewrite_due(PEOPLE_FILE, scan_count, 0 if force else BACKOFF_FACTOR):
            return
        for page_index, rows in self._log.iter_changed_people_pages(self._exported_scan_counts.get(PEOPLE_FILE, 0)):
            self._people_csv_pages[page_index] = format_csv_rows(rows)
        pages = (page for _, page in sorted(self._people_csv_pages.items()))
        self._rewrite_file(PEOPLE_FILE, format_csv_rows([PERSON_COLUMNS]) + "".join(pages), scan_count)

    def rebuild_detections(self, force: bool = False) -> None:
        """Rewrites `detections.json` if it is out of date.

        The file can grow to gigabytes. Rewriting it about once per 1% of growth makes the amortized cost constant.
        """
        scan_count = self._log.count_scans()
        if force:
            backoff_factor = 0
        elif scan_count >= _DETECTIONS_GROWTH_FACTOR * self._exported_scan_counts.get(DETECTIONS_FILE, 0):
            backoff_factor = BACKOFF_FACTOR
        else:
            backoff_factor = LONG_BACKOFF_FACTOR
        if self._is_rewrite_due(DETECTIONS_FILE, scan_count, backoff_factor):
            self._rewrite_file(DETECTIONS_FILE, iter_json_array(self._log.iter_detections_json()), scan_count)

    def _adopt_current_detections_file(self) -> None:
        """Avoids a rewrite after a restart if `detections.json` already ends with the log's last detections."""
        path = self._output_directory.path / DETECTIONS_FILE
        last_entries = self._log.get_last_detections_json()
        if last_entries and _file_ends_with(path, to_bytes(f"{last_entries}]\n")):
            now_s = time.monotonic()
            estimated_write_s = path.stat().st_size / _ASSUMED_WRITE_BYTES_PER_S
            self._exported_scan_counts[DETECTIONS_FILE] = self._log.count_scans()
            self._last_write_interval_s[DETECTIONS_FILE] = now_s - estimated_write_s, now_s

    def _is_rewrite_due(self, file_name: str, scan_count: int, backoff_factor: int) -> bool:
        return (
            scan_count != self._exported_scan_counts.get(file_name)
            and self._is_backoff_elapsed(file_name, backoff_factor)
            and self._log.path.exists()  # a write would recreate an output directory that was moved
        )

    def _is_backoff_elapsed(self, file_name: str, backoff_factor: int) -> bool:
        """Returns True once `backoff_factor` times the duration of the last write of `file_name` has elapsed."""
        start_s, end_s = self._last_write_interval_s.get(file_name, (0, 0))
        return time.monotonic() >= end_s + backoff_factor * (end_s - start_s)

    def _rewrite_file(self, file_name: str, content: str | Iterator[str], scan_count: int) -> None:
        start_s = time.monotonic()
        with self._warn_on_os_error(file_name):
            self._output_directory.write(file_name, content)
            self._exported_scan_counts[file_name] = scan_count
        self._last_write_interval_s[file_name] = start_s, time.monotonic()

    def _append_missing_verdicts(self) -> None:
        scan_count = self._log.count_scans()
        if not self._verdicts_path.exists() or self._verdicts_path.stat().st_size != self._verdicts_size_bytes:
            # This is the first call, or another program changed the file.
            header = to_bytes(format_csv_rows([VERDICT_COLUMNS]))
            missing_content = self._reconcile_verdicts_file(header + self._format_verdicts(0, scan_count))
        elif scan_count > self._verdicts_row_count:
            missing_content = self._format_verdicts(self._verdicts_row_count, scan_count)
        else:
            return
        with self._verdicts_path.open("ab") as stream:
            stream.write(missing_content)
            size_bytes = stream.tell()
        self._verdicts_row_count = scan_count
        self._verdicts_size_bytes = size_bytes

    def _format_verdicts(self, start: int, stop: int) -> bytes:
        return to_bytes("".join(map(format_csv_rows, self._log.iter_verdict_pages(start, stop))))

    def _reconcile_verdicts_file(self, expected_content: bytes) -> bytes:
        """Returns the bytes to append to `verdicts.csv`. A file that is not a prefix of the content is renamed."""
        path = self._verdicts_path
        current_content = path.read_bytes() if path.exists() else b""
        if expected_content.startswith(current_content):
            return expected_content[len(current_content) :]
        candidates = (path.with_stem(f"{path.stem}.edited-{number}") for number in itertools.count(1))
        backup_path = next(candidate for candidate in candidates if not candidate.exists())
        path.rename(backup_path)
        report_notice(f"{path} was edited. It is renamed to {backup_path.name} and exported again.", logging.WARNING)
        return expected_content

    @contextlib.contextmanager
    def _warn_on_os_error(self, topic: str, consequence: str = "and will be retried") -> Iterator[None]:
        """Turns an `OSError` into a warning, which stays active until a later block for `topic` succeeds."""
        try:
            yield
            self._warnings.set_warnings(topic)
        except OSError as error:
            self._warnings.set_warnings(topic, f"{topic} cannot be written, {consequence}: {error.strerror or error}")


def _file_ends_with(file: Path, suffix: bytes) -> bool:
    if not file.exists() or file.stat().st_size < len(suffix):
        return False
    with file.open("rb") as stream:
        stream.seek(-len(suffix), os.SEEK_END)
        return stream.read() == suffix
