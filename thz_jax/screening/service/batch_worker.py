"""The worker thread that runs the model on queued screenings in batches, and logs each result before returning it."""

import itertools
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from tfds_thz.errors import InputError
from tfds_thz.logs import get_logger
from tfds_thz.scans.images import read_scan_size
from thz_jax.inference.result import ScanResult
from thz_jax.screening.log import IdempotencyConflictError, ScreeningLog
from thz_jax.screening.records import ScreeningRecord, ViewRecord, compute_scans_digest
from thz_jax.screening.repeats import hash_result
from thz_jax.screening.service.body_regions import flip_outline_boxes
from thz_jax.screening.service.metrics import ServiceMetrics
from thz_jax.screening.service.model_manager import LoadedModel, ModelManager

logger = get_logger(__name__)


class ScanTooLargeError(InputError):
    """Raised when a scan's header states more than `LoadedModel.max_scan_pixels`."""


class ScreeningResult(NamedTuple):
    screening: ScreeningRecord
    is_new: bool
    """False if the request is a retry of a screening that was already in the log."""


class _Job(NamedTuple):
    """One person's scans in the queue."""

    files: dict[str, bytes]
    screening_id: str | None
    digest: str
    future: Future[ScreeningResult]


class _ProcessedScan(NamedTuple):
    result: ScanResult
    view: ViewRecord
    speckle_hash: bytes


class BatchWorker:
    """Starts a thread that processes submitted screenings until `close`.

    Args:
      model_manager: provides the current model.
      log: receives each screening.
      metrics: receives the verdict counts and batch sizes.
      mirrored_views: the names of the views that the scanner writes flipped horizontally.
      timeout_s: the duration of a batch after which the worker counts as stalled.
    """

    def __init__(
        self,
        model_manager: ModelManager,
        log: ScreeningLog,
        metrics: ServiceMetrics,
        mirrored_views: Sequence[str],
        timeout_s: float,
    ) -> None:
        self.model_manager = model_manager
        self.log = log
        self.metrics = metrics
        self._mirrored_views = mirrored_views
        self._timeout_s = timeout_s
        self._queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()  # None stops the thread
        self._batch_start_s: float | None = None
        self._failure_warning = ""
        self._thread = threading.Thread(target=self._run_loop, name="batch_worker", daemon=True)
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        """Whether a model is compiled and the worker is not stalled."""
        return self.model_manager.current is not None and not self._is_stalled()

    def get_warnings(self) -> dict[str, str]:
        """Returns the active warnings for the operator. The keys are the `kind` values of the metric `thz_warning`."""
        warnings = {}
        if self._is_stalled():
            warnings["stuck"] = f"The model has not answered for {self._timeout_s:g} seconds. Restart the service."
        if failure_warning := self._failure_warning:
            warnings["failure"] = failure_warning
        return warnings | self.model_manager.get_warnings()

    def submit(self, files: dict[str, bytes], screening_id: str | None) -> Future[ScreeningResult]:
        """Enqueues one person's scans. Requires `is_ready`.

        Args:
          files: the file content of each view, by view name.
          screening_id: the idempotency key, or None for a random id.

        Returns:
          A future that can be cancelled until its batch starts. A cancelled screening is never logged.
        """
        job = _Job(files=files, screening_id=screening_id, digest=compute_scans_digest(files), future=Future())
        self._queue.put(job)
        return job.future

    def close(self) -> None:
        """Stops the thread after the queued jobs, waiting for up to `timeout_s` unless it is stalled."""
        self._queue.put(None)
        self._thread.join(0 if self._is_stalled() else self._timeout_s)

    def _is_stalled(self) -> bool:
        start_s = self._batch_start_s  # read once, since the worker thread resets it
        return start_s is not None and time.monotonic() - start_s > self._timeout_s

    def _run_loop(self) -> None:
        while first_job := self._queue.get():
            loaded_model = self.model_manager.current  # read once, since a reload can replace it at any time
            assert loaded_model, "submit() requires is_ready"
            # There is no batching delay: a batch contains the jobs that were enqueued while the previous one ran.
            dequeued: list[_Job | None] = [first_job]
            while len(dequeued) < loaded_model.max_people_per_batch and not self._queue.empty():
                dequeued.append(self._queue.get())
            self._batch_start_s = time.monotonic()
            jobs = [job for job in dequeued if job and job.future.set_running_or_notify_cancel()]
            self._process_batch(jobs, loaded_model)
            self._batch_start_s = None
            if None in dequeued:
                return

    def _process_batch(self, jobs: list[_Job], loaded_model: LoadedModel) -> None:
        """Sets a result or an exception on the future of each job."""
        try:
            if new_jobs := [job for job in jobs if not self._resolve_without_model(job, loaded_model)]:
                self._predict_and_log(new_jobs, loaded_model)
        except Exception as error:
            pending_jobs = [job for job in jobs if not job.future.done()]
            if len(pending_jobs) > 1:  # retry individually, so that one person's scans cannot fail the other jobs
                for job in pending_jobs:
                    self._process_batch([job], loaded_model)
                return
            logger.exception("A screening failed.")
            self._failure_warning = f"The last screening failed: {error}"
            for job in pending_jobs:
                job.future.set_exception(error)

    def _resolve_without_model(self, job: _Job, loaded_model: LoadedModel) -> bool:
        """Resolves the job's future if its id is already in the log, or a scan is too large. Returns whether it did."""
        try:
            if job.screening_id is not None and (duplicate := self.log.find_duplicate(job.screening_id, job.digest)):
                job.future.set_result(ScreeningResult(duplicate, is_new=False))
            else:
                _check_scan_sizes(job.files, loaded_model.max_scan_pixels)
        except (IdempotencyConflictError, ScanTooLargeError) as error:
            job.future.set_exception(error)
        return job.future.done()

    def _predict_and_log(self, jobs: list[_Job], loaded_model: LoadedModel) -> None:
        """Runs the model on all scans of `jobs`, logs the screenings in one transaction, and resolves the futures.

        If two jobs use one id for different scans, the transaction fails and `_process_batch` retries them separately.
        """
        files = [file for job in jobs for file in job.files.values()]
        view_names = [name for job in jobs for name in job.files]
        # Each result is processed as it arrives, while the device computes the next one.
        scans = (
            self._process_result(name, result)
            for name, result in zip(view_names, loaded_model.model.judge(files), strict=True)
        )
        remaining_scans = iter(list(scans))
        scans_by_job = [list(itertools.islice(remaining_scans, len(job.files))) for job in jobs]
        screening_results = []
        with self.log.transaction():
            for job, job_scans in zip(jobs, scans_by_job, strict=True):
                screening, is_new = self.log.add_screening(
                    [scan.view for scan in job_scans],
                    self.model_manager.view_names,
                    loaded_model.info,
                    id=job.screening_id,
                    digest=job.digest,
                    speckle_hashes=[scan.speckle_hash for scan in job_scans],
                )
                screening_results.append(ScreeningResult(screening, is_new))
        self._failure_warning = ""
        self.metrics.batch_size.observe(len(jobs))
        for job, screening_result in zip(jobs, screening_results, strict=True):
            self.metrics.screenings.labels(screening_result.screening.verdict).inc(screening_result.is_new)
            job.future.set_result(screening_result)

        # Drift monitoring runs after the futures are resolved, so that it adds no latency.
        for job_scans, (screening, is_new) in zip(scans_by_job, screening_results, strict=True):
            if not is_new:
                continue
            for scan, logged_view in zip(job_scans, screening.views, strict=True):
                is_repeat = logged_view.cause != scan.view.cause  # a frozen scanner would fill the window with one scan
                if not is_repeat:
                    for warning in loaded_model.drift_monitor.add_result(scan.result):
                        logger.warning(warning)

    def _process_result(self, view_name: str, result: ScanResult) -> _ProcessedScan:
        view = ViewRecord.from_result(view_name, result)
        if view_name in self._mirrored_views:
            view = flip_outline_boxes(view)
        return _ProcessedScan(result=result, view=view, speckle_hash=hash_result(result))


def _check_scan_sizes(files: dict[str, bytes], max_pixels: int) -> None:
    """Raises `ScanTooLargeError` if the header of a file states more than `max_pixels`."""
    for view_name, content in files.items():
        try:
            height, width = read_scan_size(content, view_name)
        except InputError:
            continue  # the decoder fails on the same header, which gives the verdict UNREADABLE
        if height * width > max_pixels:
            raise ScanTooLargeError(
                f"{view_name} has {width} × {height} pixels, which is over this model's limit of {max_pixels:,}"
            )
