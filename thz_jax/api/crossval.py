"""The entry point of a cross-validation."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from tfds_thz.errors import InputError
from tfds_thz.files.sources import list_source_paths
from tfds_thz.logs import RESULT, get_logger
from thz_jax.experiments.crossval import CrossValidationResult, FoldResult, plan_folds
from thz_jax.experiments.crossval_report import save_crossval_report
from thz_jax.experiments.planning import PlannedRun, load_settings, resolve_seeds
from thz_jax.report.results import open_results_directory

logger = get_logger(__name__)


def cross_validate(
    config: str | os.PathLike[str] | ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    folds: int = 5,
    seeds: Sequence[int] = (),
    overrides: Mapping[str, Any] | None = None,
    only_fold: int | None = None,
    gallery: bool = False,
) -> dict[str, Any]:
    """Measures a config on unseen subjects, by k-fold cross-validation grouped by subject.

    For each fold and seed, it trains a model without the fold's subjects and evaluates it on their scans. Finished runs
    in `workdir` are reused, so calling it again resumes.

    If the dataset identifies fewer than two subjects, the folds consist of screenings. The same people are then trained
    and evaluated on, so the metrics are optimistically biased for unseen subjects.

    Example:
      result = thz_jax.cross_validate("compact_short", "runs/folds", folds=5, overrides={"data.source": "my_scans"})
      print(result["pooled"]["map"], result["pooled"]["map_ci95"])

    Args:
      config: the name of a bundled config, the path of a config file, or a config.
      workdir: the directory for the runs, report.html, metrics.json and the out-of-fold detections.json.
      folds: the number of folds, from 2 to the number of subjects or screenings.
      seeds: the seeds with which each fold is trained. The default is the config's seed.
      overrides: config fields for all runs, such as {"data.source": "my_scans"}.
      only_fold: train only the fold with this 1-based number and pool nothing. That writes only the fold's own run
        directories, so other processes can train the remaining folds in parallel.
      gallery: also write each run's gallery.html, which shows scans.

    Returns:
      The content of metrics.json, or an empty dict if `only_fold` is given. "pooled" has the metrics over all folds as
      fractions, with their 95% confidence intervals. "mean_of_folds", "seeds", "folds", "by_person" and "carriers"
      break them down. "grouped_by" is "subject" or "screening".

    Raises:
      InputError: an argument is invalid, there are fewer subjects or screenings than `folds`, or `workdir` contains a
        run with a different config or dataset. All folds are validated before the first one trains.
    """
    workdir = Path(workdir).expanduser()
    settings = load_settings(config, overrides or {})
    seeds = resolve_seeds(seeds, default_seed=settings.seed)
    if only_fold is not None:
        if not 1 <= only_fold <= folds:
            raise InputError(f"only_fold must be from 1 to {folds}, got {only_fold}")
        _finish_runs(plan_folds(settings, workdir, folds, seeds, only_fold), gallery)
        return {}

    input_paths = [*list_source_paths(settings.data.source), settings.data.people]
    with open_results_directory(workdir, input_paths, command="crossval") as output:
        runs = plan_folds(settings, workdir, folds, seeds)
        _finish_runs(runs, gallery)
        folds_by_seed = {
            seed: [FoldResult.from_run(run) for run in runs if run.settings.seed == seed] for seed in seeds
        }
        result = CrossValidationResult(folds_by_seed, runs[0].dataset.classes)
        summary = save_crossval_report(output, result)
    logger.info(summary, extra=RESULT)
    return result.to_json()


def _finish_runs(runs: Sequence[PlannedRun], gallery: bool) -> None:
    for run in runs:
        if not run.is_finished:
            run.finish(gallery)
