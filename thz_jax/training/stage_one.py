"""Trains stage one once for runs that differ only in mining. Each run starts as a copy of the shared directory."""

import json
import shutil
from pathlib import Path

import filelock

from tfds_thz.files.sources import compute_digest
from tfds_thz.logs import suppress_library_logs
from thz_jax.data.dataset import Dataset
from thz_jax.devices.sharding import wrap_out_of_memory_errors
from thz_jax.migrations.detector_settings import get_unhashed_detector_fields
from thz_jax.training.loop_state import StepSchedule
from thz_jax.training.monitor import get_primary_logger
from thz_jax.training.run_directory import RunDirectory, get_training_fields
from thz_jax.training.settings import Settings, read_settings, write_settings
from thz_jax.training.trainer import Trainer

logger = get_primary_logger(__name__)


def get_fields_without_hem(settings: Settings) -> dict[str, object]:
    """Returns the config values outside the `hem` group that affect training, by dotted field name."""
    fields = get_training_fields(settings)
    return {field: value for field, value in fields.items() if not field.startswith("hem.")}


def compute_stage_one_hash(settings: Settings, dataset: Dataset) -> str:
    """Returns a hash that is equal for runs that can share stage one. It names a directory, so it must stay stable.

    A cosine schedule also spans the mining rounds, so the total step count affects the learning rate in stage one and
    is part of the hash. The few steps that hard scans add are ignored.
    """
    schedule = StepSchedule(settings.with_overrides(hem={"ratio": 0}), len(dataset.get_split("train")))
    decay_steps = schedule.total_steps if settings.train.schedule == "cosine" else None
    fields = get_fields_without_hem(settings) | {"span": decay_steps}
    for name in get_unhashed_detector_fields(settings.model.model_dump()):
        del fields[f"model.{name}"]
    if not settings.train.compares_with_start:  # as in format 5, which lacks the field
        del fields["train.fine_tuning_rule"]
    return compute_digest(json.dumps(fields, sort_keys=True), dataset.fingerprint)[:8]


def initialize_from_stage_one(
    run_path: Path, settings: Settings, shared_path: Path, shared_settings: Settings, dataset: Dataset
) -> None:
    """Trains the shared stage one if necessary, and copies it to `run_path`. Does nothing if that is not empty.

    Args:
      run_path: the run directory to create.
      settings: the run's settings.
      shared_path: the directory of the shared stage one, a run that stops before its first mining round.
      shared_settings: the settings with which `shared_path` is trained. They must enable mining.
      dataset: the dataset of both runs.
    """
    if any(run_path.glob("*")):
        return
    shared_path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(shared_path.with_name(f".{shared_path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        logger.info(f"Waiting for the process that trains {shared_path}.")
        lock.acquire()
    try:
        _train_stage_one(RunDirectory(shared_path), shared_settings, dataset)
        if not any(run_path.glob("*")):  # the process that held the lock may have created the run
            _copy_run_atomically(shared_path, run_path, settings)
    finally:
        lock.release()


def _train_stage_one(run_directory: RunDirectory, settings: Settings, dataset: Dataset) -> None:
    if run_directory.latest.has_checkpoint:  # a run with different `hem` settings may have started it
        settings = settings.model_copy(update={"hem": read_settings(run_directory.config_file).hem})
    with suppress_library_logs(), run_directory.open_locked(settings, dataset), wrap_out_of_memory_errors():
        Trainer(settings, dataset, run_directory).run_until("mine")


def _copy_run_atomically(source_path: Path, target_path: Path, settings: Settings) -> None:
    temporary_path = target_path.with_name(f".{target_path.name}.partial")
    shutil.rmtree(temporary_path, ignore_errors=True)
    shutil.copytree(source_path, temporary_path)
    write_settings(temporary_path / "config.json", settings)
    temporary_path.replace(target_path)
