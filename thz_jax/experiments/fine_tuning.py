"""Selects the result of fine-tuning: the starting model under the run's class names, or the tuned weights.

The starting model is the default, because it finds exactly what it found before. A few dozen scans can teach class
names, but training on them can make the network worse at finding objects.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tfds_thz.files.remote import as_path
from thz_jax.data.dataset import Dataset
from thz_jax.detectors.interface import Variables
from thz_jax.devices import distributed
from thz_jax.devices.precision import Precision
from thz_jax.evaluation.evaluator import EvaluationResult
from thz_jax.evaluation.predictions import predict_split
from thz_jax.experiments.start_survey import Survey
from thz_jax.inference.model import Model
from thz_jax.inference.model_file import SHIPPED_MODELS, Mode, ModelCard, get_model_name, round_trip_weights
from thz_jax.metrics.aggregate import Metrics
from thz_jax.metrics.operating_point import Calibration
from thz_jax.report.fine_tuning import StartComparison
from thz_jax.training.initialization import InitialWeights, interpolate_weights, load_initial_weights
from thz_jax.training.settings import Settings
from thz_jax.training.starting_model import StartingModel
from thz_jax.training.trainer import Trainer

_MIN_VAL_OBJECTS = 10
"""With fewer objects, a bootstrap interval is too narrow, and a model could win by chance."""
_LARGE_VAL_OBJECTS = 100
"""From this many objects on, a higher AP on val suffices without a significance test."""


@dataclass(frozen=True)
class Selection:
    """The model that a fine-tuning run returns.

    Attributes:
      card: its uncalibrated card.
      variables: its weights, quantized as in the model file.
      interpolation: the weight of the tuned network, or 0 for the starting model.
      calibration: the starting model's calibration of each mode if that sets the threshold, and otherwise empty.
      note: what was selected and why, in sentences.
      survey: of the starting model.
    """

    card: ModelCard
    variables: Variables
    interpolation: float
    calibration: dict[Mode, Calibration]
    note: str
    survey: Survey


def is_better_on_val(tuned: Metrics, start: Metrics) -> bool:
    """Returns True if val shows a gain in single-class AP or in mAP, and no loss in single-class AP."""
    single_class_gain, map_gain = (tuned.estimates[name] - start.estimates[name] for name in ("single_class_ap", "map"))
    if start.object_count < _MIN_VAL_OBJECTS or single_class_gain.value < 0:
        return False
    is_val_large = start.object_count >= _LARGE_VAL_OBJECTS
    return any((gain.value if is_val_large else gain.interval[0]) > 0 for gain in (single_class_gain, map_gain))


def choose_interpolation(tuned_metrics: Mapping[float, Metrics], start: Metrics, deficiency: str) -> tuple[float, str]:
    """Returns the selected interpolation weight, which is 0 for the starting model, and the reason as a clause.

    Args:
      tuned_metrics: the metrics on val of each tuned candidate, by its interpolation weight.
      start: the starting model's metrics on val.
      deficiency: from `Survey.describe_deficiency`. If set, a candidate only has to be not significantly worse.
    """
    better_weights = [weight for weight, metrics in tuned_metrics.items() if is_better_on_val(metrics, start)]
    if better_weights:
        return _get_best_weight(tuned_metrics, better_weights), "val shows that they are better"
    if not deficiency:
        return 0.0, f"the {start.object_count} objects in val do not show that the tuned weights are better"
    start_ap = start.estimates["single_class_ap"]
    admissible_weights = [
        weight
        for weight, metrics in tuned_metrics.items()
        if (metrics.estimates["single_class_ap"] - start_ap).interval[1] >= 0
    ]
    if admissible_weights:
        return _get_best_weight(tuned_metrics, admissible_weights), f"the starting model is unfit: {deficiency}"
    return 0.0, f"the tuned weights are worse on val, although {deficiency}"


def _get_best_weight(tuned_metrics: Mapping[float, Metrics], weights: Sequence[float]) -> float:
    """Returns the one of `weights` with the highest sum of single-class AP and mAP, and of equals the largest."""

    def get_rank(weight: float) -> tuple[float, float]:
        estimates = tuned_metrics[weight].estimates
        return estimates["single_class_ap"].value + estimates["map"].value, weight

    return max(weights, key=get_rank)


def evaluate_on_val(card: ModelCard, variables: Variables, dataset: Dataset, precision: Precision) -> Metrics:
    """Returns the metrics of a model on val, without TTA."""
    model = Model(card, variables, fast=True, precision=precision)
    return predict_split(model.name, model, dataset, "val").compute_metrics(dataset.classes)


def select_model(
    survey: Survey,
    initial_weights: InitialWeights,
    card: ModelCard,
    tuned_variables: Variables,
    dataset: Dataset,
    settings: Settings,
) -> Selection:
    """Selects among the weights in `train.interpolation`. In a distributed job, every process must call this.

    Args:
      survey: of the starting model.
      initial_weights: the run's weights at step 0.
      card: the card from `Trainer.run`.
      tuned_variables: the variables from `Trainer.run`.
      dataset: the run's dataset.
      settings: the run's settings.
    """
    weights = settings.train.interpolation
    candidates = {
        weight: round_trip_weights(card, interpolate_weights(initial_weights, tuned_variables, weight))
        for weight in weights
        if weight
    }
    reason = f"train.interpolation={','.join(f'{weight:g}' for weight in weights)}"
    if len(weights) == 1:
        (selected_weight,) = weights
    else:
        tuned_metrics = {
            weight: evaluate_on_val(card, variables, dataset, settings.train.precision)
            for weight, variables in candidates.items()
        }
        if 0 not in weights:
            selected_weight = _get_best_weight(tuned_metrics, weights)
        else:
            deficiency = survey.describe_deficiency()
            if settings.data.input_size not in ((), survey.model.card.input_hw):
                deficiency = f"its input size is not data.input_size={settings.data.input_size}"
            selected_weight, reason = choose_interpolation(tuned_metrics, survey.val_metrics, deficiency)

    name = survey.model.name
    if selected_weight:
        averaging = f", interpolated with its own at {selected_weight:g}" if selected_weight < 1 else ""
        note = f"The run returns the weights tuned from {name}{averaging}, because {reason}."
        return Selection(card, candidates[selected_weight], selected_weight, calibration={}, note=note, survey=survey)

    calibration = survey.get_inherited_calibration(card.max_pfa)
    renaming = ", with its classes mapped to the run's" if survey.model.classes != survey.classes else ""
    sentences = [f"The run keeps the weights of the starting model, {name}{renaming}, because {reason}."]
    if calibration:
        sentences.append("It keeps its threshold too, because val has too few empty scans to set one.")
    if len(weights) > 1:
        sentences.append("For the tuned weights, run the same command with --config.train.interpolation=1.")
    card, variables = survey.build_relabelled_model(card)
    return Selection(card, variables, 0.0, calibration=calibration, note=" ".join(sentences), survey=survey)


def select_run_model(trainer: Trainer, start: StartingModel, card: ModelCard, tuned_variables: Variables) -> Selection:
    """Calls `select_model` for a finished `trainer`, whose `run` returned `card` and `tuned_variables`."""
    settings = trainer.settings
    init_from = settings.train.init_from
    name = init_from if init_from in SHIPPED_MODELS else get_model_name(as_path(init_from))
    model = Model(start.card, start.variables, fast=True, precision=settings.train.precision, name=name)
    survey = Survey.from_model(model, trainer.dataset)
    copy_settings = settings.with_overrides(train={"init_from": str(trainer.run_directory.starting_model_file)})
    initial_weights = distributed.run_on_primary(lambda: load_initial_weights(trainer.detector, copy_settings))
    return select_model(survey, initial_weights, card, tuned_variables, trainer.dataset, settings)


def compare_with_start(selection: Selection, result: EvaluationResult, dataset: Dataset) -> StartComparison:
    """Evaluates the starting model on the scans of `result`. In a distributed job, every process must call this."""
    survey = selection.survey
    start = Model(survey.model.card, survey.model.variables, precision=survey.model.precision)
    start_metrics = result.metrics  # if the starting model was kept, these are its detections
    if selection.interpolation:
        detections = survey.relabel_predictions(predict_split(start.name, start, dataset, result.predictions.split))
        start_metrics = replace(result.predictions, detections=detections).compute_metrics(dataset.classes)
    return StartComparison(
        result=result,
        start_name=survey.model.name,
        start_metrics=start_metrics,
        start_threshold=start.operating_point.threshold,
        interpolation=selection.interpolation,
        selection_note=selection.note,
    )
