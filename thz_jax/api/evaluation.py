"""Evaluates a model or a detections file on annotated scans, for `Model.evaluate` and `thz evaluate`.

This module does not import JAX, so that evaluating a detections file does not load it.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tfds_thz.errors import InputError
from tfds_thz.files.output import OutputDirectory
from tfds_thz.files.remote import AnyPath, is_remote_path
from tfds_thz.files.sources import SourcePaths, list_source_paths
from thz_jax.data.dataset import Dataset
from thz_jax.evaluation.eval_dataset import get_default_split, load_eval_dataset
from thz_jax.evaluation.evaluator import evaluate_predictions
from thz_jax.evaluation.id_mapping import IdSchemes
from thz_jax.evaluation.predictions import Predictions, load_predictions, predict_split
from thz_jax.metrics.operating_point import OperatingPoint
from thz_jax.metrics.threshold_grid import DEFAULT_MAX_FAR
from thz_jax.report.results import open_results_directory, save_results

if TYPE_CHECKING:
    from thz_jax.inference.model import Model


@dataclass(frozen=True)
class ModelInput:
    """A model to be evaluated at its own operating point."""

    load: Callable[[], "Model"]
    """Called after the output directory is opened, so that a failure to load leaves no stale results in it."""
    path: AnyPath | None = None
    """The model's file or run directory, which the results must not overwrite."""
    name: str | None = None
    """The name in the report. By default the model's own."""


@dataclass(frozen=True)
class DetectionsInput:
    """A detections file to be evaluated. `load_predictions` describes the first three fields."""

    path: Path
    val_path: Path | None = None
    id_schemes: IdSchemes | None = None
    max_pfa: float | None = None
    """The limit for which the threshold is selected on the val detections. By default 0.02."""
    threshold: float | None = None
    """Overrides the selected threshold."""


class EvaluationOutput(NamedTuple):
    metrics: dict[str, Any]
    """The content of metrics.json."""
    summary: str
    """The text that `thz evaluate` prints. Empty if no output directory was given."""


class _EvaluationSetup(NamedTuple):
    dataset: Dataset
    predictions: Predictions
    operating_point: OperatingPoint
    run_directory: Path | None = None


def evaluate_model(
    model: "Model",
    name: str,
    source: SourcePaths = "",
    split: str | None = None,
    *,
    out: AnyPath | None = None,
    gallery: bool = False,
    **data: Any,
) -> dict[str, Any]:
    """Evaluates a loaded model, and returns the content of metrics.json.

    Args:
      model: it is evaluated at its own operating point.
      name: the model's name in the report.
      source: a directory or zip file of annotated scans, or a list of them. By default the public dataset.
      split: as for `run_evaluation`.
      out: as `output_path` of `run_evaluation`.
      gallery: as for `run_evaluation`.
      **data: further fields of the config's `data` group. `single_class=True` ignores the classes of both the model
        and the source.
    """
    model_input = ModelInput(load=lambda: model, path=model.path, name=name)
    data_overrides = {"source": source, **data}
    return run_evaluation(model_input, data_overrides, split, output_path=out, gallery=gallery).metrics


def run_evaluation(
    detector: ModelInput | DetectionsInput,
    data_overrides: Mapping[str, Any],
    split: str | None = None,
    *,
    output_path: AnyPath | None = None,
    gallery: bool = False,
    max_far: float = DEFAULT_MAX_FAR,
) -> EvaluationOutput:
    """Evaluates a model or a detections file on one split.

    Args:
      detector: what to evaluate.
      data_overrides: fields of the config's `data` group, including `source`. The classes and the held-out subjects
        default to the model's.
      split: "train", "val", "test" or "all". The default is "test", or "all" for a model if the source defines no
        split and contains none of its training scans.
      output_path: a directory for the report, metrics.json and the other result files. None writes nothing.
      gallery: whether to also write gallery.html, which shows the scans. Requires `output_path`.
      max_far: the FAR limit of the paper's rule for selecting thresholds.

    Raises:
      InputError: if an argument or an input file is invalid, or the model was trained on the evaluated scans.
    """
    check_gallery_has_output(gallery, output_path)
    input_paths: list[AnyPath | None] = [
        *list_source_paths(data_overrides.get("source") or ""),
        data_overrides.get("people"),
    ]
    if isinstance(detector, DetectionsInput):
        input_paths.append(detector.val_path)
        detections_path = detector.path
    else:
        input_paths.append(detector.path)
        detections_path = None

    with contextlib.ExitStack() as stack:
        output: OutputDirectory | None = None
        if output_path is not None:
            directory = Path(output_path).expanduser()
            output = stack.enter_context(open_results_directory(directory, input_paths, gallery, detections_path))
        if isinstance(detector, DetectionsInput):
            setup = _load_detections(detector, data_overrides, split)
        else:
            setup = _run_model(detector, data_overrides, split)
        dataset = setup.dataset
        result = evaluate_predictions(
            setup.predictions,
            dataset.classes,
            dataset.split_kind,
            max_far=max_far,
            operating_point=setup.operating_point,
        )
        summary = save_results(output, result, dataset, setup.run_directory, gallery) if output else ""
        return EvaluationOutput(metrics=result.to_json(), summary=summary)


def check_gallery_has_output(gallery: bool, output_path: AnyPath | None) -> None:
    """Raises `InputError` if a gallery is requested without a directory to write it to."""
    if gallery and output_path is None:
        raise InputError("gallery=True requires an output directory: pass out= as well")


def _load_detections(
    detector: DetectionsInput, data_overrides: Mapping[str, Any], split: str | None
) -> _EvaluationSetup:
    dataset = load_eval_dataset([], data_overrides)
    predictions = load_predictions(detector.path, dataset, split or "test", detector.val_path, detector.id_schemes)
    if detector.threshold is not None:
        operating_point = OperatingPoint(threshold=detector.threshold, overridden=True)
    else:
        max_pfa = predictions.max_pfa if detector.max_pfa is None else detector.max_pfa
        operating_point = predictions.calibration.select_operating_point(max_pfa)
    return _EvaluationSetup(dataset, predictions, operating_point)


def _run_model(detector: ModelInput, data_overrides: Mapping[str, Any], split: str | None) -> _EvaluationSetup:
    model = detector.load()
    dataset = load_eval_dataset([model.card], data_overrides)
    split = split or get_default_split(dataset, [model.card])
    predictions = predict_split(detector.name or model.name, model, dataset, split)
    return _EvaluationSetup(dataset, predictions, model.operating_point, _get_run_directory(model))


def _get_run_directory(model: "Model") -> Path | None:
    """Returns the local run directory that `model` was loaded from, whose training history the report shows."""
    from thz_jax.inference.model_file import MODEL_FILE  # imports JAX

    if model.path is None or is_remote_path(model.path) or model.path.name != MODEL_FILE:
        return None
    return model.path.parent
