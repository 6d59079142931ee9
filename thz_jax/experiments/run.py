"""Executes one run: trains a model, calibrates its operating points, and evaluates it."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from tfds_thz.errors import InputError
from tfds_thz.files.remote import AnyPath, as_path, is_remote_path
from tfds_thz.logs import RESULT, suppress_library_logs
from thz_jax.data.dataset import Dataset, open_dataset
from thz_jax.devices import distributed
from thz_jax.devices.sharding import wrap_out_of_memory_errors
from thz_jax.evaluation.calibration import calibrate_model_card
from thz_jax.evaluation.evaluator import EvaluationResult, evaluate_predictions
from thz_jax.evaluation.predictions import predict_split
from thz_jax.experiments.fine_tuning import compare_with_start, select_run_model
from thz_jax.inference.model import Model
from thz_jax.inference.model_file import save_model
from thz_jax.report.fine_tuning import StartComparison
from thz_jax.report.results import write_results
from thz_jax.training.monitor import HistoryCallback, get_primary_logger
from thz_jax.training.remote_sync import open_remote_sync
from thz_jax.training.run_directory import RunDirectory, get_result_affecting_fields
from thz_jax.training.settings import Settings
from thz_jax.training.trainer import Trainer

logger = get_primary_logger(__name__)


def run_experiment(
    settings: Settings,
    workdir: AnyPath,
    gallery: bool = False,
    *,
    log_report: bool = True,
    callbacks: Sequence[HistoryCallback] = (),
) -> None:
    """Trains or resumes the run in `workdir`, saves the calibrated model, and evaluates it on `eval.splits`.

    Every process of a distributed job must call this function with the same settings.

    Args:
      settings: the resolved config.
      workdir: the run directory, local or in remote storage.
      gallery: also write `gallery.html` for each split.
      log_report: log each split's summary of metrics. The result files are written in either case.
      callbacks: process 0 calls each with every new history row.
    """
    _check_same_on_all_processes("config", get_result_affecting_fields(settings))
    with suppress_library_logs():
        if is_remote_path(workdir):
            with open_remote_sync(as_path(workdir)) as remote_sync:
                _train_and_evaluate(
                    settings, RunDirectory(remote_sync.local, remote_sync), gallery, log_report, callbacks
                )
        else:
            _train_and_evaluate(settings, RunDirectory(as_path(workdir)), gallery, log_report, callbacks)


def _check_same_on_all_processes(description: str, value: object) -> None:
    if any(other_value != value for other_value in distributed.all_gather_object(value)):
        raise InputError(f"the processes of this job differ in their {description}; it must be identical on all")


def _train_and_evaluate(
    settings: Settings,
    run_directory: RunDirectory,
    gallery: bool,
    log_report: bool,
    callbacks: Sequence[HistoryCallback],
) -> None:
    settings = run_directory.inherit_settings(settings)
    # Check the settings first, because preparing the dataset is slow.
    distributed.run_on_primary(lambda: run_directory.check_settings(settings))
    dataset = open_dataset(settings.data)
    _check_same_on_all_processes("data", dataset.fingerprint)
    with run_directory.open_locked(settings, dataset), wrap_out_of_memory_errors():
        trainer = Trainer(settings, dataset, run_directory)
        card, variables = trainer.run(callbacks)
        selection = None
        if trainer.starting_model:
            selection = select_run_model(trainer, trainer.starting_model, card, variables)
            card, variables = selection.card, selection.variables
            logger.info(selection.note)
        del trainer  # frees the optimizer's state on the device

        run_name = run_directory.path.resolve().name
        precision = settings.train.precision
        dataset = dataset.with_intensity_rule(card.intensity_rule)  # a starting model keeps its own
        card, val_predictions = calibrate_model_card(run_name, card, variables, dataset, precision)
        if selection and selection.calibration:
            card = card.model_copy(update={"calibration": selection.calibration})
            val_predictions = replace(val_predictions, calibration=card.calibration["accurate"], operating_point=None)
        distributed.run_on_primary(lambda: save_model(run_directory.model_file, card, variables))

        model = Model(card, variables, precision=precision)
        for split in settings.eval.splits:
            predictions = val_predictions if split == "val" else predict_split(run_name, model, dataset, split)
            result = evaluate_predictions(predictions, dataset.classes, dataset.split_kind)
            comparison = compare_with_start(selection, result, dataset) if selection else None
            distributed.run_on_primary(
                functools.partial(_write_evaluation, result, comparison, dataset, run_directory, gallery, log_report)
            )


def _write_evaluation(
    result: EvaluationResult,
    comparison: StartComparison | None,
    dataset: Dataset,
    run_directory: RunDirectory,
    gallery: bool,
    log_report: bool,
) -> None:
    """Writes `result` to `eval/<split>/`."""
    split = result.predictions.split
    output_directory = run_directory.path / "eval" / split
    summary = write_results(result, dataset, output_directory, run_directory.path, gallery, comparison)
    if log_report:
        logger.info(run_directory.replace_local_paths(summary), extra=RESULT)
    if comparison and comparison.is_significantly_worse:
        logger.warning(
            f"On {split}, the fine-tuned model is significantly worse at finding objects than its starting model. To "
            "keep the starting model's weights, run the same command with --config.train.interpolation=0."
        )
