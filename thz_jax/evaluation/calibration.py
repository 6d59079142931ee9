"""Computes the parts of a model card that are measured after training, and can be recomputed without retraining."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tfds_thz.logs import get_logger
from tfds_thz.names import ScanName
from tfds_thz.records import ScanRecord, sample_records
from thz_jax.data.dataset import Dataset
from thz_jax.data.letterbox import resize_to_fit
from thz_jax.data.prefetch import prefetch_map
from thz_jax.detectors.interface import Variables
from thz_jax.devices.precision import Precision
from thz_jax.evaluation.predictions import Predictions, predict_split, track_scan_progress
from thz_jax.inference.model import Model
from thz_jax.inference.model_file import ModelCard
from thz_jax.quality.drift_baseline import DriftBaseline
from thz_jax.quality.input_validation import InputValidator

logger = get_logger(__name__)

_MAX_VALIDATOR_SCANS = 5000  # more would barely change the validator's limits
_MAX_DRIFT_BASELINE_SCANS = 600
_MIN_VIEW_FREQUENCY = 0.1


def calibrate_model_card(
    name: str,
    card: ModelCard,
    variables: Variables,
    dataset: Dataset,
    precision: Precision = "auto",
    split: str = "val",
    scan_size_hw: tuple[int, int] | None = None,
) -> tuple[ModelCard, Predictions]:
    """Fits the expected views, the input validator and the drift baseline on train, then runs `evaluate_modes`.

    In a distributed job, every process must call this.

    Args:
      name: the model's name in reports.
      card: the card to update.
      variables: the model's weights.
      dataset: the model's training data.
      precision: of the forward pass.
      split: the split that is used as val.
      scan_size_hw: as in `thz_jax.load`. It is not stored.

    Returns:
      The updated card, and the predictions of the accurate mode on `split`.
    """
    train_records = dataset.get_split("train")
    views = infer_expected_views([record.name for record in train_records]) or card.views
    stride = math.ceil(len(train_records) / _MAX_VALIDATOR_SCANS)
    sampled_records = train_records[::stride]
    scans = track_scan_progress(
        prefetch_map(dataset.reader.read_pixels, sampled_records), len(sampled_records), "computing train statistics"
    )
    input_validator = InputValidator.from_scans(scans, card.input_hw, dataset.reader.source_in_colour())
    if input_validator.damage and input_validator.damage.threshold is None:
        logger.info(input_validator.warning_message)
    drift_baseline = fit_drift_baseline(sampled_records, dataset, card.input_hw)
    card = card.model_copy(update={"views": views, "suitability": input_validator, "scanner": drift_baseline})
    return evaluate_modes(split, name, card, variables, dataset, precision, scan_size_hw)


def evaluate_modes(
    split: str,
    name: str,
    card: ModelCard,
    variables: Variables,
    dataset: Dataset,
    precision: Precision,
    scan_size_hw: tuple[int, int] | None = None,
) -> tuple[ModelCard, Predictions]:
    """Runs each mode of a model on `split`, and stores the resulting calibrations in a copy of `card`.

    The arguments and the return value are as for `calibrate_model_card`.
    """
    fast_values = (False, True) if card.model.has_fast_mode else (False,)
    predictions_by_mode = {}
    for fast in fast_values:
        model = Model(card, variables, fast=fast, precision=precision, scan_size_hw=scan_size_hw)
        predictions_by_mode[model.mode] = predict_split(name, model, dataset, split)
    calibrations = {mode: predictions.compute_calibration() for mode, predictions in predictions_by_mode.items()}
    accurate_predictions = replace(predictions_by_mode["accurate"], calibration=calibrations["accurate"])
    return card.model_copy(update={"calibration": calibrations}), accurate_predictions


def fit_drift_baseline(
    train_records: Sequence[ScanRecord], dataset: Dataset, input_hw: tuple[int, int]
) -> DriftBaseline | None:
    """Returns `DriftBaseline.from_scans` of a sample of `train_records`, resized to fit `input_hw`."""
    scans = prefetch_map(dataset.reader.read_pixels, sample_records(train_records, _MAX_DRIFT_BASELINE_SCANS))
    return DriftBaseline.from_scans(resize_to_fit(pixels, input_hw) for pixels in scans)


def infer_expected_views(names: Sequence[ScanName]) -> tuple[str, ...] | int:
    """Returns the view names of a complete screening; if views have no names, their number; if that is unknown, 0.

    A split may separate a person's views, so a view or a count that occurs in 10% of the screenings is expected of all.
    """
    view_count_by_session = Counter(name.session for name in names if name.session)
    screening_count = len(view_count_by_session) + sum(not name.session for name in names)
    min_occurrences = _MIN_VIEW_FREQUENCY * screening_count

    occurrences_by_view = Counter(name.view.lower() for name in names if name.view)
    views = [view for view, occurrences in occurrences_by_view.items() if occurrences >= min_occurrences]
    if views:
        return tuple(sorted(views, key=lambda view: (view != "front", view)))

    occurrences_by_count = Counter(view_count_by_session.values())
    view_counts = [count for count, occurrences in occurrences_by_count.items() if occurrences >= min_occurrences]
    return max(view_counts, default=0)
