"""Calibrates a finished model on a source that the user names. `calibrate` and `combine` share this."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.data.dataset import Dataset
from thz_jax.data.prefetch import prefetch_map
from thz_jax.detectors.interface import Variables
from thz_jax.devices.precision import Precision
from thz_jax.evaluation.calibration import calibrate_model_card, evaluate_modes
from thz_jax.evaluation.calibration_checks import check_unsuitable_fraction, compute_drift_statistics
from thz_jax.evaluation.eval_dataset import get_default_split, load_eval_dataset
from thz_jax.evaluation.predictions import Predictions
from thz_jax.inference.model_file import ModelCard
from thz_jax.inference.preprocessing import Preprocessor
from thz_jax.metrics.image_level import compute_outcomes
from thz_jax.metrics.operating_point import Calibration


@dataclass(frozen=True)
class SourceCalibration:
    """The result of `calibrate_on_source`."""

    card: ModelCard
    dataset: Dataset
    predictions: Predictions
    """Of the accurate mode, on the scans that set the threshold."""
    statistics_note: str
    """Whether the training-set statistics were recomputed, as a sentence."""

    def get_negative_scores(self) -> dict[str, float]:
        """Returns the top score of each negative scan by its id, or -inf if it has no box."""
        records = self.predictions.records
        outcomes = compute_outcomes(records, self.predictions.detections).restrict_to_empty_scans(records)
        return {
            record.id: score
            for record, score, is_negative in zip(
                records, outcomes.max_false_score.tolist(), outcomes.is_clean, strict=True
            )
            if is_negative
        }

    def measure_drift(self, preprocessor: Preprocessor) -> dict[str, np.ndarray]:
        """Returns `compute_drift_statistics` of each evaluated scan by its id. `preprocessor` crops blank borders."""

        def measure_scan(record: ScanRecord) -> np.ndarray:
            pixels = self.dataset.reader.read_pixels(record)
            window_xyxy = preprocessor.preprocess_image(pixels).window_xyxy
            return compute_drift_statistics(self.card, pixels, window_xyxy.astype(int).tolist())

        records = self.predictions.records
        return dict(zip((record.id for record in records), prefetch_map(measure_scan, records), strict=True))


def calibrate_on_source(
    name: str,
    card: ModelCard,
    variables: Variables,
    data_overrides: Mapping[str, Any],
    precision: Precision,
    scan_size_hw: tuple[int, int] | None,
) -> SourceCalibration:
    """Measures the calibration of each mode on the source's val split, or on all of a new source without splits.

    The training-set statistics and the expected views are recomputed only if the source's train split contains every
    scan of `card.trained_on`, and then from those scans alone. A subset could lack a view, for example.

    Args:
      name: the model's name in reports.
      card: the card to update.
      variables: the model's weights.
      data_overrides: fields of the config's `data` group, including `source`.
      precision: of the forward pass.
      scan_size_hw: as in `thz_jax.load`.

    Raises:
      InputError: if the source is invalid, or too many of the evaluated scans are unsuitable for the model.
    """
    dataset = load_eval_dataset([card], data_overrides).with_intensity_rule(card.intensity_rule)
    split = get_default_split(dataset, [card], "val")  # the test split is reserved for evaluation
    training_fingerprints = set(card.trained_on)
    training_records = [record for record in dataset.splits["train"] if record.fingerprint in training_fingerprints]
    present_count = len({record.fingerprint for record in training_records})

    if training_records and present_count == len(training_fingerprints):
        training_dataset = replace(dataset, splits=dataset.splits | {"train": training_records})
        card, predictions = calibrate_model_card(
            name, card, variables, training_dataset, precision, split, scan_size_hw
        )
        note = "The source contains the whole training set, so the training-set statistics were recomputed."
    else:
        card, predictions = evaluate_modes(split, name, card, variables, dataset, precision, scan_size_hw)
        calibrations = {mode: _mark_unseen_as_unknown(calibration) for mode, calibration in card.calibration.items()}
        card = card.model_copy(update={"calibration": calibrations})
        note = (
            f"The source's train split has {present_count} of the {len(training_fingerprints)} training scans, "
            "so the training-set statistics and the expected views were not recomputed."
        )
    check_unsuitable_fraction(predictions.unsuitable_scan_count or 0, len(predictions.records), "annotated scans")
    return SourceCalibration(card=card, dataset=dataset, predictions=predictions, statistics_note=note)


def _mark_unseen_as_unknown(calibration: Calibration) -> Calibration:
    """Withdraws the claim that the subjects are unseen: they may be in the training scans that the source lacks."""
    if calibration.threat_subject_overlap != "none":
        return calibration
    return calibration.model_copy(update={"threat_subject_overlap": "unknown", "negative_subject_overlap": "unknown"})
