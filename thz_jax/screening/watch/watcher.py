"""The main loop of `predict --watch`: runs inference on each new file, and resumes from the log after a restart.

One thread reads files, the main thread runs inference and writes the log, and two threads rebuild the result files.
So no stage blocks on a later one.
"""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from tfds_thz.files.output import OutputDirectory
from thz_jax.devices.shutdown import PENDING_WRITES
from thz_jax.inference.input_files import LOG_FILE, OUTLINES_DIRECTORY, WATCH_OUTPUT_NAMES, find_result_files
from thz_jax.inference.model import Model
from thz_jax.inference.result import INCONCLUSIVE_VERDICTS, ScanResult
from thz_jax.quality.drift_monitor import DriftMonitor
from thz_jax.screening import outputs, repeats
from thz_jax.screening.log import format_timestamp
from thz_jax.screening.options import PredictOptions
from thz_jax.screening.people import PersonGrouper
from thz_jax.screening.records import ViewRecord
from thz_jax.screening.watch import pairing
from thz_jax.screening.watch.directory_poller import DirectoryPoller, get_file_stat
from thz_jax.screening.watch.exporters import ResultExporter, WarningDeduplicator
from thz_jax.screening.watch.file_tracker import FileTracker, ReadyFile
from thz_jax.screening.watch.log import PersonAssignment, ScanEntry, WatchLog, make_absolute
from thz_jax.screening.watch.pairing import LoggedScreening, PairingContext, WatchedScan
from thz_jax.screening.watch.repeat_lookup import describe_repeated_view
from thz_jax.screening.watch.state_import import import_watch_state

_POLL_INTERVAL_S = 0.05
_IDLE_SLEEP_S = 0.02
_MISSING_LOG_TIMEOUT_S = 60
_IDENTITY_CACHE_SIZE = 4096


def run_watch(options: PredictOptions, model: Model, output_directory: OutputDirectory) -> int:
    """Processes the files that appear in the directories `options.inputs`, until a `KeyboardInterrupt`.

    Returns:
      The number of scans with an inconclusive verdict, plus the number of incomplete people, in this invocation.
    """
    with WatchLog(output_directory.path / LOG_FILE) as log, contextlib.ExitStack() as cleanup:
        watcher = Watcher(options, model, output_directory, log)
        tasks = [watcher.poll_files, watcher.exporter.rebuild_people, watcher.exporter.rebuild_detections]
        with contextlib.suppress(KeyboardInterrupt), _run_periodically(tasks) as futures:
            model.predict_one(np.zeros(model.card.input_hw, np.uint8))  # compiles before the first scan arrives
            PENDING_WRITES.add(watcher)
            cleanup.callback(PENDING_WRITES.discard, watcher)
            outputs.report_notice(f"Watching {', '.join(map(str, options.inputs))}. Stop with Ctrl-C.")
            while True:
                if not watcher.run_step():
                    time.sleep(_IDLE_SLEEP_S)
                for future in filter(Future.done, futures):
                    future.result()  # re-raises the exception that ended the task
        return watcher.shut_down()


@contextlib.contextmanager
def _run_periodically(tasks: list[Callable[[], None]]) -> Iterator[list[Future[None]]]:
    """Calls each task in a loop in its own thread until the block exits. Yields a future for each loop."""
    stop_event = threading.Event()

    def run_loop(task: Callable[[], None]) -> None:
        while not stop_event.wait(_POLL_INTERVAL_S):
            task()

    with ThreadPoolExecutor(len(tasks), "watch") as executor:
        try:
            yield [executor.submit(run_loop, task) for task in tasks]
        finally:
            stop_event.set()


class Watcher:
    """The state of a watch, without its threads.

    Attributes:
      tracker: provides the files that are ready for inference.
      exporter: writes the result files.
    """

    def __init__(self, options: PredictOptions, model: Model, output_directory: OutputDirectory, log: WatchLog) -> None:
        self._options = options
        self._model = model
        self._log = log
        expected_views = options.views or model.card.views
        import_watch_state(options, expected_views, log)
        self._grouper = PersonGrouper(options.people, expected_views, options.inputs) if options.people else None
        self._identify_file = functools.lru_cache(_IDENTITY_CACHE_SIZE)(self._identify_uncached_file)
        self._model_info = outputs.report_model_info(model, output_directory)
        self._warnings = WarningDeduplicator()
        self._drift_monitor = DriftMonitor(model.card, model.mode)
        self.exporter = ResultExporter(options, output_directory, log, self._warnings)
        self.exporter.append_verdicts()

        result_paths = {output_directory.path / name for name in WATCH_OUTPUT_NAMES}
        result_paths.update(*map(find_result_files, options.inputs))
        ignored_real_paths = {os.path.realpath(path) for path in result_paths}
        poller = DirectoryPoller(options.inputs, is_ignored=ignored_real_paths.__contains__)
        self.tracker = FileTracker(poller, log.get_last_processed)
        self._initial_scan_count = log.count_scans()
        self._resumed_screening_number = log.count_screenings()
        self._inconclusive_count = 0
        self._log_last_seen_s = time.monotonic()

    def poll_files(self) -> None:
        """Checks the watched directories once. Called from the reader thread."""
        self.tracker.poll(time.monotonic())

    def run_step(self) -> bool:
        """Processes the next ready file and returns True, or returns False if there is none to process now."""
        listing_errors = self.tracker.poller.listing_errors.copy()
        self._warnings.set_warnings(
            "directories", *(f"cannot list the directory {path}: {error}" for path, error in listing_errors.items())
        )
        if not self._check_log_exists():
            return False
        self.exporter.append_verdicts()
        if not self.tracker.ready:
            return False
        self._process_next_file()
        return True

    def shut_down(self) -> int:
        """Processes the scans that exist only in memory and flushes the exports. Returns the count of `run_watch`."""
        self.tracker.flush_deleted_files()
        while self.tracker.ready:
            self._process_next_file()
        self.exporter.append_verdicts(force=True)
        self.exporter.rebuild_people(force=True)
        self.exporter.rebuild_detections(force=True)
        return self._inconclusive_count + self._log.count_incomplete_people(self._initial_scan_count)

    def _check_log_exists(self) -> bool:
        """Returns whether the log file exists. Raises `OSError` once it has been missing for the timeout.

        While it is missing, scans are only buffered, because a write would recreate the output directory.
        """
        if self._log.path.exists():
            self._log_last_seen_s = time.monotonic()
            self._warnings.set_warnings("log")
            return True
        if time.monotonic() - self._log_last_seen_s > _MISSING_LOG_TIMEOUT_S:
            raise OSError(f"the log {self._log.path} has been missing for {_MISSING_LOG_TIMEOUT_S} s")
        self._warnings.set_warnings("log", f"the log {self._log.path} is missing; scans are buffered until it returns")
        return False

    def _process_next_file(self) -> None:
        file = self.tracker.ready[0]  # it stays queued until it is logged, so that Ctrl-C cannot lose it
        if not file.version.is_same_scan(self._log.get_last_processed(file.path)):
            self._process_new_version(file)
        self.tracker.ready.popleft()

    def _process_new_version(self, file: ReadyFile) -> None:
        if self._is_unchanged_rewrite(file):
            with self._log.transaction():
                self._log.add_processed_file(file.path, file.version)
            outputs.report_notice(f"{file.path} was written again with the same content, and keeps its verdict")
            return
        result = self._model.predict_one(file.content)  # unbatched, because another batch size would compile
        self._record_result(file, replace(result, path=file.path, cause=file.cause or result.cause))

    def _is_unchanged_rewrite(self, file: ReadyFile) -> bool:
        """Returns whether a scan was delivered again under its own name. Under a reused name, that is a repeat."""
        if not (file.content and self._log.has_only_digest(file.path, file.version.digest)):
            return False
        recent_screenings = self._log.list_last_screenings(repeats.RECENT_SCREENING_COUNT)
        return pairing.count_unique_names(recent_screenings, ()) >= pairing.UNIQUE_NAME_COUNT

    def _record_result(self, file: ReadyFile, result: ScanResult) -> None:
        """Commits a result to the log, and only then exports and reports it."""
        root = next(directory for directory in self._options.inputs if file.path.is_relative_to(directory))
        relative_path = file.path.relative_to(root)
        _, view_name = self._identify_file(file.path)
        watched_scan = WatchedScan(
            path=make_absolute(file.path),
            view_name=view_name,
            seen_s=file.seen_s,
            modified_s=file.version.stat.modified_ns / 1e9,
            speckle_hash=repeats.hash_result(result),
        )
        # One more, because the last screening may be the scan's own.
        recent_screenings = self._log.list_last_screenings(repeats.RECENT_SCREENING_COUNT + 1)
        assignment = self._assign_person(file, relative_path, watched_scan, recent_screenings)
        repeated_view = describe_repeated_view(
            watched_scan,
            recent_screenings,
            own_screening=assignment.screening if assignment else None,
            is_moved_from=functools.partial(self._is_moved_from, file),
        )
        if repeated_view:
            result = repeats.mark_repeated_result(result, repeated_view)

        image_id = self._log.generate_image_id(relative_path)
        timestamp = format_timestamp(file.seen_s)
        # Every image name has a time prefix, so that no image can be mistaken for a later scan of the same name.
        time_prefix = timestamp[:19].replace(":", "").replace("-", "")
        image_name = f"{time_prefix}Z-{outputs.make_image_file_name(image_id)}"
        scan = ScanEntry(
            path=file.path,
            seen_s=file.seen_s,
            modified_s=watched_scan.modified_s,
            view=ViewRecord.from_result(view_name, result),
            row=outputs.VerdictRow.from_result(image_id, result),
            detections_json=outputs.serialize_detections(image_id, result),
            timestamp=timestamp,
            image_path="" if result.pixels is None else f"{OUTLINES_DIRECTORY}/{image_name}",
            speckle_hash=watched_scan.speckle_hash,
        )
        with self._log.transaction():
            self._log.add_processed_file(file.path, file.version)
            person_row = self._log.add_scan(scan, self._model_info, assignment)
        if result.verdict in INCONCLUSIVE_VERDICTS:
            self._inconclusive_count += 1
        self.exporter.write_images(image_name, result)
        self.exporter.append_verdicts()
        outputs.report_result(result)
        if person_row:
            outputs.report_line(person_row)
        if not repeated_view:
            for warning in self._drift_monitor.add_result(result):
                outputs.report_notice(f"warning: {warning}", logging.WARNING)

    def _identify_uncached_file(self, path: Path) -> tuple[str, str]:
        """Returns (person, view name), which are both empty without `--people`."""
        return self._grouper.identify_file(path) if self._grouper else ("", "")

    def _assign_person(
        self, file: ReadyFile, relative_path: Path, scan: WatchedScan, recent_screenings: list[LoggedScreening]
    ) -> PersonAssignment | None:
        """Chooses the screening of `scan`, and reports a pairing that is in doubt. Returns None without `--people`."""
        if self._grouper is None:
            return None
        person, _ = self._identify_file(file.path)
        person_by_buffered_path = {path: self._identify_file(path)[0] for path in self.tracker.list_buffered_paths()}
        history = self._log.list_person_history(person, pairing.HISTORY_LENGTH)
        screening = pairing.get_open_screening(scan.path, history)
        context = PairingContext(
            expected_views=self._grouper.expected_views,
            max_gap_s=self._options.views_within_s,
            is_anonymous=relative_path.with_suffix("").as_posix().lower() == scan.view_name,
            is_backlog=file.is_backlog,
            name_count=pairing.count_unique_names(recent_screenings, person_by_buffered_path.values()),
            resumed_screening_number=self._resumed_screening_number,
        )
        if screening and (doubt := pairing.find_pairing_doubt(scan, history, context)):
            outputs.report_notice(f"warning: {file.path} starts a new screening, because {doubt}", logging.WARNING)
            screening = None
        buffered_paths = [path for path, name in person_by_buffered_path.items() if name == person]
        return PersonAssignment(person, self._grouper.expected_views, screening, buffered_paths)

    def _is_moved_from(self, file: ReadyFile, old_path: Path) -> bool:
        """Returns whether `file` is the one that was last processed at `old_path`, and is no longer there."""
        old_version = self._log.get_last_processed(old_path)
        if old_version is None or not file.version.is_same_scan(old_version):
            return False
        current_stat = get_file_stat(old_path)
        inode = file.version.stat.inode
        return old_version.stat.inode == inode and not (current_stat and current_stat.inode == inode)
