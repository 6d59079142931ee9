"""Compares models and detections files on the same scans, for `thz_jax.compare_models` and `thz compare`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfds_thz.errors import InputError
from tfds_thz.files.output import OutputDirectory, open_output_directory
from tfds_thz.files.remote import AnyPath
from tfds_thz.files.sources import SourcePaths, list_source_paths
from thz_jax.devices.precision import Precision
from thz_jax.evaluation.eval_dataset import get_default_split, load_eval_dataset
from thz_jax.evaluation.evaluator import replace_nan_with_none
from thz_jax.evaluation.id_mapping import CategoryIdScheme, IdSchemes, ImageIdScheme
from thz_jax.evaluation.predictions import Predictions, load_predictions, predict_split
from thz_jax.experiments.comparison import Comparison
from thz_jax.experiments.comparison_report import COMPARISON_FILES, save_comparison_report
from thz_jax.inference.model import Model, load
from thz_jax.metrics.aggregate import HEADLINE_METRICS
from thz_jax.metrics.bootstrap import average_estimates

ModelOrPath = Model | AnyPath
"""A loaded model, anything that `thz_jax.load` accepts, or a detections file, whose name ends in .json."""

_DEPLOYED_RATES = ("pd", "pfa", "caught", "stopped")


@dataclass(frozen=True)
class ComparisonResult:
    """The result of `compare_models`."""

    baseline: str
    """The name of the first entry."""
    split: str
    """The split that was evaluated."""
    metrics: dict[str, dict[str, float | None]]
    """By entry name, then by metric, averaged over the entry's runs. None where the scans do not define a metric.

    "pd", "pfa", "caught" and "stopped" are at each run's own threshold. "map", "single_class_ap", "pd_at_2pct_empty"
    and "caught_at_2pct" do not depend on it.
    """
    regressions: list[str]
    """The entries that must not replace the baseline: significantly worse (p < 0.05), or unable to clear any scan."""
    summary: str = field(repr=False)
    """The text that `thz compare` prints. Empty if `out` was not given."""


def compare_models(
    models: Sequence[ModelOrPath] | Mapping[str, ModelOrPath | Sequence[ModelOrPath]],
    source: SourcePaths = "",
    split: str | None = None,
    *,
    out: AnyPath | None = None,
    must_not_lose: bool = False,
    fast: bool = False,
    precision: Precision = "auto",
    scan_size_hw: tuple[int, int] | None = None,
    image_ids: ImageIdScheme | None = None,
    category_ids: CategoryIdScheme | None = None,
    **data: Any,
) -> ComparisonResult:
    """Evaluates detectors on the same scans, each at its own threshold, and tests each against the first.

    Example:
      result = thz_jax.compare_models({"old": "runs/v1", "new": "runs/v2"}, "my_scans", out="comparison")
      print(result.metrics["new"]["pd"] - result.metrics["old"]["pd"])
      if "new" in result.regressions:
          print("keep the old model")

    Args:
      models: the entries, as a list or by name. Each is a run directory, a model file, "shipped", "shipped_fast", a
        loaded `Model`, or a detections file ending in .json. A named entry may be a list of them, such as several
        seeds, which are averaged. The first entry is the baseline.
      source: a directory or zip file of annotated scans, or a list of them. By default the public dataset.
      split: "train", "val", "test" or "all". The default is "test", or "all" if every entry is a model, and the source
        defines no split and contains none of their training scans.
      out: a directory for comparison.html, lost.csv and the tables. None writes nothing.
      must_not_lose: check that an empty `regressions` is meaningful, which takes two entries and at least 6 threats or
        carriers. Set it if a release depends on the result.
      fast: run without test-time augmentation. It does not affect a loaded `Model`.
      precision: as for `thz_jax.load`. It does not affect a loaded `Model`.
      scan_size_hw: as for `thz_jax.load`. It does not affect a loaded `Model`.
      image_ids: how the image ids of detections files map to scans, as `--image-ids`. By default it is inferred.
      category_ids: how their category ids map to classes, as `--category-ids`. By default it is inferred.
      **data: further fields of the config's `data` group. The classes and the held-out subjects default to the first
        model's. With `single_class=True`, the entries and the source may all have different classes.

    Returns:
      Each entry's metrics, and the names of the entries that are significantly worse than the baseline.

    Raises:
      InputError: if an argument or an input file is invalid, the classes differ without `single_class`, a model was
        trained on the evaluated scans, or a check of `must_not_lose` fails.
    """
    entries = _normalize_entries(models)
    if must_not_lose and len(entries) < 2:
        raise InputError(f"must_not_lose=True requires a baseline and at least one other entry, got {list(entries)}")
    runs = list(dict.fromkeys(run for entry_runs in entries.values() for run in entry_runs))
    input_paths = [
        *list_source_paths(source),
        data.get("people"),
        *(run.path if isinstance(run, Model) else run for run in runs),
    ]

    with contextlib.ExitStack() as stack:
        output: OutputDirectory | None = None
        if out is not None:
            directory = Path(out).expanduser()
            output = stack.enter_context(open_output_directory(directory, "compare", input_paths, COMPARISON_FILES))

        model_by_run: dict[Model | str, Model] = {}
        for run in runs:
            if isinstance(run, Model):
                model_by_run[run] = run
            elif not run.lower().endswith(".json"):
                model_by_run[run] = load(run, fast=fast, precision=precision, scan_size_hw=scan_size_hw)
        cards = [model.card for model in model_by_run.values()]
        dataset = load_eval_dataset(cards, {"source": source, **data})
        has_only_models = len(model_by_run) == len(runs)
        eval_split = split or (get_default_split(dataset, cards) if has_only_models else "test")

        def get_predictions(run: Model | str) -> Predictions:
            if isinstance(run, Model):
                return predict_split(run.name, run, dataset, eval_split)
            if run in model_by_run:
                return predict_split(run, model_by_run[run], dataset, eval_split)
            id_schemes = IdSchemes(image_ids, category_ids)
            return load_predictions(Path(run).expanduser(), dataset, eval_split, id_schemes=id_schemes)

        predictions_by_run = {run: get_predictions(run) for run in runs}
        comparison = Comparison(
            {name: [predictions_by_run[run] for run in entry_runs] for name, entry_runs in entries.items()},
            dataset.classes,
        )
        if must_not_lose and not comparison.can_detect_regression:
            raise InputError(
                f"the {eval_split} scans contain fewer than 6 threats or carriers, so --must-not-lose would pass even "
                "a model that misses them all. Use a source with more annotated scans."
            )
        return ComparisonResult(
            baseline=comparison.baseline,
            split=eval_split,
            metrics={name: _compute_entry_metrics(comparison, name) for name in entries},
            regressions=comparison.find_regressions(),
            summary=save_comparison_report(output, comparison, dataset.split_kind) if output else "",
        )


def get_entry_name(path: str, all_paths: Sequence[str]) -> str:
    """Returns the default name of the entry at `path`.

    The report may be shared, so a path outside the working directory is shortened to the shortest suffix that
    distinguishes it from the rest of `all_paths`.
    """
    if not Path(path).anchor and ".." not in Path(path).parts:
        return path
    parts = Path(os.path.abspath(path)).parts
    other_paths = [Path(os.path.abspath(other_path)).parts for other_path in all_paths if other_path != path]
    for length in range(1, len(parts)):
        if all(parts[-length:] != other_parts[-length:] for other_parts in other_paths):
            return "/".join(parts[-length:])
    return "/".join(parts[-1:])


def _normalize_entries(
    models: Sequence[ModelOrPath] | Mapping[str, ModelOrPath | Sequence[ModelOrPath]],
) -> dict[str, list[Model | str]]:
    """Returns the runs of each entry by its name, with paths as strings."""

    def normalize_run(run: ModelOrPath) -> Model | str:
        return run if isinstance(run, Model) else os.fspath(run)

    if isinstance(models, Model | str | os.PathLike) or not models:
        raise InputError(f"models must be a non-empty list or dict of models, got {models!r}")

    entries: dict[str, list[Model | str]] = {}
    if isinstance(models, Mapping):
        for name, entry in models.items():
            entry_runs = [entry] if isinstance(entry, Model | str | os.PathLike) else entry
            if not entry_runs:
                raise InputError(f"models[{name!r}] is empty; an entry requires at least one model")
            entries[name] = [normalize_run(run) for run in entry_runs]
        return entries

    runs = [normalize_run(run) for run in models]
    paths = [run for run in runs if isinstance(run, str)]
    for run in runs:
        name = run.name if isinstance(run, Model) else get_entry_name(run, paths)
        if name in entries:
            raise InputError(f"two entries of models are named {name!r}; pass a dict to give each its own name")
        entries[name] = [run]
    return entries


def _compute_entry_metrics(comparison: Comparison, name: str) -> dict[str, float | None]:
    rates = comparison.compute_deployed_rates(name)
    metrics = {key: rates[key].value for key in _DEPLOYED_RATES}
    for key in HEADLINE_METRICS:
        metrics[key] = average_estimates([run.metrics.estimates[key] for run in comparison.entries[name]]).value
    return replace_nan_with_none(metrics)
