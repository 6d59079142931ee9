"""Reports a run's progress: log messages, the progress bar, TensorBoard events and the profiler trace."""

import contextlib
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm

from tfds_thz.logs import get_logger
from thz_jax.data.dataset import Dataset
from thz_jax.detectors.interface import Detector, DetectorSettings, Variables, compute_eval_losses, make_dummy_batch
from thz_jax.detectors.retinanet import RetinaNetSettings
from thz_jax.devices import distributed
from thz_jax.nets.resnet import ResNetSettings
from thz_jax.training.loop_state import HistoryRow
from thz_jax.training.settings import Settings

HistoryCallback = Callable[[dict[str, float]], object]
"""Is called with `HistoryRow.to_columns` of each row of the history."""

_FLOPS_PER_CORE = 100e9
_LONG_RUN_HOURS = 8
_MIN_MEASURED_S = 10
"""The measured duration after which the step rate is reliable enough to warn about a long run."""
_UNTIMED_STEPS = 2
"""The first steps include compilation, so they are excluded from timing and profiling."""
_MIN_TRAIN_OBJECTS_PER_CLASS = 10
_MIN_VAL_OBJECTS_PER_CLASS = 5
"""With fewer objects, a single one changes the class's AP by more than 20 points."""


def get_primary_logger(module_name: str) -> logging.Logger:
    """Returns a module's logger, filtered so that only process 0 of a distributed job emits records."""
    module_logger = get_logger(module_name)
    module_logger.addFilter(lambda _: distributed.is_primary())
    return module_logger


logger = get_primary_logger(__name__)


def warn_about_rare_classes(dataset: Dataset, known_classes: Sequence[str]) -> None:
    """Logs a warning for the classes that have too few objects in train or val.

    Args:
      dataset: the run's dataset.
      known_classes: the classes that the initial model was trained on. They are exempt from the minimum in train.
    """
    for split, min_count, purpose, exempt_classes in (
        ("train", _MIN_TRAIN_OBJECTS_PER_CLASS, "learn", known_classes),
        ("val", _MIN_VAL_OBJECTS_PER_CLASS, "evaluate", ()),
    ):
        counts = Counter(
            dataset.classes[label] for record in dataset.get_split(split) for label in record.labels[~record.difficult]
        )
        rare_classes = [name for name in dataset.classes if counts[name] < min_count and name not in exempt_classes]
        if rare_classes:
            listing = ", ".join(f"{name} ({counts[name]})" for name in rare_classes)
            logger.warning(
                f"Too few objects in {split} to {purpose} these classes reliably (fewer than {min_count}): {listing}."
            )


class TrainingMonitor:
    """Owns the progress bar, the TensorBoard writer and the profiler. Only process 0 produces output.

    The progress bar is shown only if the logger is enabled for level INFO.

    Args:
      run_path: the run directory. Events are written to its `tensorboard` subdirectory.
      initial_step: the number of steps already completed.
      total_steps: the planned number of steps.
      settings: the run's settings.
      callbacks: the functions that `call_callbacks` calls.
    """

    def __init__(
        self,
        run_path: Path,
        initial_step: int,
        total_steps: int,
        settings: Settings,
        callbacks: Sequence[HistoryCallback] = (),
    ) -> None:
        self._is_primary = distributed.is_primary()
        self._callbacks = callbacks if self._is_primary else ()
        self._log_directory = run_path / "tensorboard"
        self._batch_size = settings.train.batch_size
        self._model_settings = settings.model
        self._profile_steps = settings.train.profile_steps if self._is_primary else 0
        self._profiler = contextlib.ExitStack()
        self._event_writer: EventsWriter | None = None
        if self._is_primary:
            self._log_directory.mkdir(exist_ok=True)
            # SummaryWriter writes from a thread. If that thread dies on a full disk, the run hangs.
            self._event_writer = EventsWriter(str(self._log_directory / "events"))
        # This event makes TensorBoard discard what a killed run logged after its last checkpoint.
        self._write_event(Event(step=initial_step + 1, session_log=SessionLog(status=SessionLog.START)))
        self._progress_bar = tqdm(
            initial=initial_step,
            total=total_steps,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {n}/{total}{postfix}",
            mininterval=0.2 if sys.stderr.isatty() else 30,
            miniters=1,
            dynamic_ncols=True,
            disable=not (self._is_primary and logger.isEnabledFor(logging.INFO)),
        )
        self._step = initial_step  # a disabled progress bar does not count
        self._timed_step_count = -_UNTIMED_STEPS
        self._step_time_s = 0.0
        self._input_wait_s = 0.0
        self._step_start_s = time.monotonic()
        self._has_warned_of_duration = False

    def start_steps(self, phase_name: str, total_steps: int) -> None:
        """Updates the progress bar and restarts the step timer, to exclude the time of validation and mining."""
        self._progress_bar.total = total_steps
        self._progress_bar.set_description_str(phase_name, refresh=False)
        self._step_start_s = time.monotonic()

    def measure_input_wait[T](self, batches: Iterable[T]) -> Iterator[T]:
        """Yields `batches`, and accumulates the time spent waiting for them."""
        request_time_s = time.monotonic()
        for batch in batches:
            if self._timed_step_count >= 0:
                self._input_wait_s += time.monotonic() - request_time_s
            yield batch
            request_time_s = time.monotonic()

    def record_step(self, loss: float) -> None:
        """Records one completed step: updates the timing and the progress bar, and starts or stops the profiler."""
        self._step += 1
        self._timed_step_count += 1
        if self._timed_step_count > 0:
            self._step_time_s += time.monotonic() - self._step_start_s
        if self._timed_step_count == self._profile_steps:
            self._profiler.close()
        elif self._timed_step_count == 0:
            self._profiler.enter_context(jax.profiler.trace(self._log_directory, create_perfetto_trace=True))
        self._step_start_s = time.monotonic()

        status = f"loss {loss:.3f}"
        if self._timed_step_count > 0 and self._step_time_s > 0:
            steps_per_s = self._timed_step_count / self._step_time_s
            remaining_s = (self._progress_bar.total - self._step) / steps_per_s
            status += (
                f", {steps_per_s * self._batch_size:.2f} scans/s"
                f", input wait {self._input_wait_s / self._step_time_s:.1%}"
                f", {tqdm.format_interval(remaining_s)} left"
            )
            if self._step_time_s > _MIN_MEASURED_S:
                self.warn_if_long(remaining_s)
        self._progress_bar.set_postfix_str(status, refresh=False)
        self._progress_bar.update()

    def warn_if_long(self, remaining_s: float) -> None:
        """Logs a warning, at most once, if `remaining_s` exceeds `_LONG_RUN_HOURS`."""
        remaining_hours = remaining_s / 3600
        if remaining_hours > _LONG_RUN_HOURS and not self._has_warned_of_duration:
            self._has_warned_of_duration = True
            logger.warning(format_long_run_warning(remaining_hours, self._model_settings))

    def write_history_row(self, row: HistoryRow) -> None:
        """Writes the losses and the learning rate of `row` to TensorBoard."""
        self.write_scalar("train/loss", row.loss, row.step)
        for name, value in row.loss_terms.items():
            self.write_scalar(f"train/loss_{name}", value, row.step)
        self.write_scalar("train/learning_rate", row.learning_rate, row.step)

    def call_callbacks(self, row: HistoryRow) -> None:
        """Passes `row`, which must be complete, to each callback as a new dict."""
        for callback in self._callbacks:
            callback(row.to_columns())

    def write_scalar(self, tag: str, value: float, step: int) -> None:
        """Writes one scalar to TensorBoard."""
        self._write_event(Event(wall_time=time.time(), step=step, summary=summary.scalar(tag, value)))

    def _write_event(self, event: Event) -> None:
        if self._event_writer is not None:
            self._event_writer.write_event(event)
            self._event_writer.flush()

    def close(self) -> None:
        self._progress_bar.close()
        self._profiler.close()
        if self._event_writer is not None:
            self._event_writer.close()


def format_long_run_warning(remaining_hours: float, model: DetectorSettings) -> str:
    """Returns the warning for a long run, which names the configs that are designed for a CPU."""
    advice = "configs/compact.py is designed for a laptop CPU."
    is_papers_retinanet = isinstance(model, RetinaNetSettings) and isinstance(model.backbone, ResNetSettings)
    if is_papers_retinanet and jax.default_backend() == "cpu":
        advice = (
            "The papers' RetinaNet needs an accelerator: on a CPU, --config=hem_reduced runs their protocol with a "
            f"small network, and {advice}"
        )
    return (
        f"This run may take about {remaining_hours:.0f} hours on this machine. {advice} "
        "For a short trial, pass --config.train.max_steps=20 --config.data.max_scans=32."
    )


def estimate_cpu_seconds_per_image(detector: Detector, variables: Variables, size_hw: Sequence[int]) -> float:
    """Estimates the training time per image on a CPU from the FLOPs of a forward pass.

    Returns 0 on an accelerator, where measured step times are available within seconds.
    """
    if jax.default_backend() != "cpu":
        return 0.0
    variable_shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), variables)
    reference_forward = partial(compute_eval_losses, detector.clone(fast_paths=()))
    forward_cost: Any = jax.jit(reference_forward).lower(variable_shapes, make_dummy_batch(size_hw)).cost_analysis()
    training_flops = 3 * forward_cost["flops"]  # the backward pass costs about two forward passes
    return training_flops / (_FLOPS_PER_CORE * (os.cpu_count() or 1))
