"""Plans the runs of a sweep or a cross-validation: validates each against its directory, and completes it on demand."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from tfds_thz.errors import InputError
from tfds_thz.files.atomic import parse_json
from tfds_thz.logs import RESULT, get_logger
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.dataset import Dataset, open_dataset
from thz_jax.evaluation.detections_file import DETECTIONS_FILE
from thz_jax.evaluation.evaluator import evaluate_predictions
from thz_jax.evaluation.predictions import predict_split
from thz_jax.experiments.run import run_experiment
from thz_jax.inference.model import load
from thz_jax.inference.model_file import MODEL_FILE
from thz_jax.report.results import METRICS_FILE, REPORT_FILE, write_results
from thz_jax.training.run_directory import RunDirectory, get_result_affecting_fields
from thz_jax.training.settings import Settings, read_settings

logger = get_logger(__name__)

type ConfigSource = str | os.PathLike[str] | ConfigDict
"""The name of a bundled config, the path of a config file, or a config."""

_MAX_SEED = 2**31 - 1


def load_settings(config: ConfigSource, overrides: Mapping[str, Any]) -> Settings:
    """Loads `config`, applies `overrides` (values by dotted field name), and validates the result."""
    if not isinstance(config, ConfigDict):
        config = load_config(os.fspath(config))
    return resolve_settings(config, overrides)


def resolve_seeds(seeds: Sequence[int], default_seed: int) -> list[int]:
    """Returns `seeds` without duplicates, or `[default_seed]` if it is empty."""
    unique_seeds = list(dict.fromkeys(seeds or [default_seed]))
    if not all(isinstance(seed, int) and 0 <= seed <= _MAX_SEED for seed in unique_seeds):
        raise InputError(f"seeds must be integers from 0 to {_MAX_SEED}, got {unique_seeds}")
    return unique_seeds


@dataclass(frozen=True, eq=False)
class PlannedRun:
    """A training run whose directory may be missing, partly written or complete."""

    title: str
    settings: Settings
    dataset: Dataset
    path: Path
    extra_eval_sets: Mapping[str, Dataset] = dataclasses.field(default_factory=dict)
    """Datasets whose test splits are evaluated in addition to `eval.splits`, by their directory name under eval/."""

    @property
    def is_finished(self) -> bool:
        return not self._find_missing_evaluations()

    def get_detections_path(self, eval_name: str) -> Path:
        """Returns the path of the detections on a split, or on one of `extra_eval_sets`."""
        return self.path / "eval" / eval_name / DETECTIONS_FILE

    def _find_missing_evaluations(self) -> list[str]:
        file_names = [DETECTIONS_FILE]
        if (self.path / MODEL_FILE).exists():  # a run that was copied without its model needs only its detections
            file_names += [REPORT_FILE, METRICS_FILE]
        return [
            eval_name
            for eval_name in (*self.settings.eval.splits, *self.extra_eval_sets)
            if not all((self.path / "eval" / eval_name / file_name).exists() for file_name in file_names)
        ]

    def finish(self, gallery: bool = False, log_report: bool = True) -> None:
        """Trains the model unless it is final, and writes the evaluations that are missing.

        Args:
          gallery: also write gallery.html for each evaluation.
          log_report: log the summary of each evaluation.
        """
        logger.info(f"\n{self.title}: {self.path}", extra=RESULT)
        if _is_trained(self.path):
            eval_names = self._find_missing_evaluations()
        else:
            run_experiment(self.settings, self.path, gallery, log_report=log_report)
            eval_names = list(self.extra_eval_sets)
        if eval_names:
            self._evaluate_model(eval_names, gallery, log_report)
        jax.clear_caches()

    def _evaluate_model(self, eval_names: Sequence[str], gallery: bool, log_report: bool) -> None:
        model = load(self.path, precision=self.settings.train.precision)
        for eval_name in eval_names:
            dataset = self.extra_eval_sets.get(eval_name, self.dataset)
            split = "test" if eval_name in self.extra_eval_sets else eval_name
            predictions = dataclasses.replace(predict_split(model.name, model, dataset, split), split=eval_name)
            result = evaluate_predictions(predictions, dataset.classes, dataset.split_kind)
            summary = write_results(result, dataset, self.path / "eval" / eval_name, self.path, gallery)
            if log_report:
                logger.info(summary, extra=RESULT)


class RunPlanner:
    """Creates `PlannedRun`s, and opens each dataset once for all runs that use it."""

    def __init__(self) -> None:
        self.open_dataset = functools.cache(open_dataset)

    def plan_run(self, title: str, settings: Settings, path: Path) -> PlannedRun:
        """Returns the run of `settings` in the directory `path`, without training or writing anything.

        Raises:
          InputError: `path` contains a run with a different config or dataset.
        """
        run_directory = RunDirectory(path)
        is_trained = _is_trained(path)
        settings = run_directory.inherit_settings(settings, is_finished=is_trained)
        if is_trained:
            _check_stored_config(path, settings)
            _check_stored_fingerprint(path, self.open_dataset(settings.data))
        else:
            run_directory.check_settings(settings)
        return PlannedRun(title=title, settings=settings, dataset=self.open_dataset(settings.data), path=path)


def _is_trained(run_path: Path) -> bool:
    """Returns True if the run's model is final.

    Val is evaluated first, and only with the final model. Checkpoints are no evidence, as they may have been deleted.
    """
    return (run_path / "eval" / "val" / DETECTIONS_FILE).exists()


def _check_stored_config(run_path: Path, settings: Settings) -> None:
    stored = get_result_affecting_fields(read_settings(run_path / "config.json"))
    current = get_result_affecting_fields(settings)
    changes = [
        f"{field} (stored {stored.get(field)!r}, now {current.get(field)!r})"
        for field in stored | current
        if stored.get(field) != current.get(field)
    ]
    if changes:
        raise InputError(
            f"{run_path} was trained with a different {', '.join(changes)}. "
            "Pass the config and overrides of that run, or a new --workdir."
        )


def _check_stored_fingerprint(run_path: Path, dataset: Dataset) -> None:
    if parse_json((run_path / "run.json").read_bytes())["data_fingerprint"] != dataset.fingerprint:
        raise InputError(
            f"{run_path} was trained on different data than data.source={dataset.settings.source} contains now. "
            "Pass a new --workdir."
        )
