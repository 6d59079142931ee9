"""What the starting model of a fine-tuning run finds on the run's scans, and whether its threshold applies to them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import stats

from tfds_thz.records import ScanRecord, sample_records
from thz_jax.data.dataset import Dataset
from thz_jax.detectors.interface import Variables
from thz_jax.detectors.relabelled import RelabelledSettings, wrap_source_variables
from thz_jax.evaluation.predictions import Predictions, predict_split
from thz_jax.inference.model import Model
from thz_jax.inference.model_file import Mode, ModelCard
from thz_jax.metrics import binomial
from thz_jax.metrics.aggregate import Metrics, compute_metrics
from thz_jax.metrics.detections import Detections
from thz_jax.metrics.operating_point import Calibration
from thz_jax.training.class_map import compute_class_votes, fit_class_map, relabel_candidates

_MAX_SURVEY_SCANS = 300
_MAX_UNSUITABLE_FRACTION = 0.1
_MIN_USABLE_AP = 0.5
_MIN_NAMED_FRACTION = 0.5
_SCORE_SHIFT_P_VALUE = 0.01
_INHERITED_CALIBRATION_NOTE = "These rates were measured for the model from which this one was fine-tuned."


@dataclass(frozen=True)
class Survey:
    """The starting model's predictions on a run's scans. They are valid evidence also on train, which it has not seen.

    Attributes:
      model: the starting model, without TTA.
      classes: the run's class names.
      train: the predictions on a sample of the train split.
      val: the predictions on the val split.
    """

    model: Model
    classes: tuple[str, ...]
    train: Predictions
    val: Predictions

    @classmethod
    def from_model(cls, model: Model, dataset: Dataset) -> "Survey":
        """Runs `model` on val and on at most 300 train scans. In a distributed job, every process must call this."""
        train_records = sample_records(dataset.get_split("train"), _MAX_SURVEY_SCANS)
        sample = replace(dataset, splits=dataset.splits | {"train": train_records})
        train, val = (predict_split(model.name, model, sample, split) for split in ("train", "val"))
        return cls(model=model, classes=dataset.classes, train=train, val=val)

    @cached_property
    def _votes_and_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """The `compute_class_votes` and the labels of the train objects that are not difficult."""
        records = self.train.records
        votes = [
            compute_class_votes(record, candidates, len(self.model.classes))
            for record, candidates in zip(records, self.train.candidates or [], strict=True)
        ]
        is_counted = ~np.concatenate([record.difficult for record in records])
        return np.concatenate(votes)[is_counted], np.concatenate([record.labels for record in records])[is_counted]

    @cached_property
    def class_map(self) -> np.ndarray:
        """[the starting model's classes, the run's classes], as in `RelabelledSettings`."""
        return fit_class_map(*self._votes_and_labels, self.model.classes, self.classes)

    def relabel_predictions(self, predictions: Predictions) -> list[Detections]:
        """Returns the detections of each scan under the run's class names, given the starting model's `predictions`."""
        return [
            relabel_candidates(candidates, self.class_map, self.model.card.model)
            for candidates in predictions.candidates or []
        ]

    @cached_property
    def _val_detections(self) -> list[Detections]:
        return self.relabel_predictions(self.val)

    @cached_property
    def val_metrics(self) -> Metrics:
        return compute_metrics(self.val.records, self._val_detections, self.classes)

    @cached_property
    def _unseen_metrics(self) -> Metrics:
        """The metrics on val and on those train scans that the starting model was not trained on."""
        records: list[ScanRecord] = list(self.val.records)
        detections = list(self._val_detections)
        for record, scan_detections in zip(self.train.records, self.relabel_predictions(self.train), strict=True):
            if record.fingerprint not in self.train.train_fingerprints:
                records.append(record)
                detections.append(scan_detections)
        return compute_metrics(records, detections, self.classes)

    @property
    def is_other_scanner(self) -> bool:
        """Whether over 10% of the scans fail the starting model's input validation."""
        unsuitable_count = (self.train.unsuitable_scan_count or 0) + (self.val.unsuitable_scan_count or 0)
        return unsuitable_count > _MAX_UNSUITABLE_FRACTION * (len(self.train.records) + len(self.val.records))

    def describe_deficiency(self) -> str:
        """Returns a clause that says why the starting model cannot serve for these scans, or "" if it can."""
        single_class_ap = self._unseen_metrics.estimates["single_class_ap"]
        if single_class_ap.interval[1] < _MIN_USABLE_AP:
            return f"its single-class AP on the new scans is only {100 * single_class_ap.value:.1f}"
        votes, labels = self._votes_and_labels
        is_named = votes.any(axis=1) & (self.class_map[votes.argmax(axis=1)].argmax(axis=1) == labels)
        unnamed_classes = []
        for label, name in enumerate(self.classes):
            is_class = labels == label
            _, upper_bound = binomial.compute_interval(int(is_named[is_class].sum()), int(is_class.sum()))
            if name not in self.model.classes and upper_bound < _MIN_NAMED_FRACTION:
                unnamed_classes.append(name)
        if unnamed_classes:
            return f"it misses or misclassifies most objects of {', '.join(unnamed_classes)}"
        return ""

    def have_scores_moved(self, calibration: Calibration, max_pfa: float) -> bool:
        """Returns True if the starting model makes significantly more errors here than in its stored `calibration`.

        Misses and false alarms at the threshold for `max_pfa` each get a one-sided Fisher's exact test.
        """
        threshold = calibration.select_operating_point(max_pfa).threshold
        stored = calibration.measure_rates(threshold)
        current = Calibration.from_outcomes(self._unseen_metrics.empty_scan_outcomes).measure_rates(threshold)
        if stored is None or current is None:
            return True
        for rates in ((current.misses, stored.misses), (current.false_alarms, stored.false_alarms)):
            table = [[rate.errors, rate.scans - rate.errors] for rate in rates if rate]
            if len(table) == 2 and stats.fisher_exact(table, alternative="greater").pvalue < _SCORE_SHIFT_P_VALUE:
                return True
        return False

    def get_inherited_calibration(self, max_pfa: float) -> dict[Mode, Calibration]:
        """Returns the starting model's calibration of each mode if it should set the threshold, and otherwise {}.

        It should if it applies to these scans, and val has fewer negative scans than it and too few for `max_pfa`.
        """
        stored = self.model.card.calibration.get(self.model.mode)
        if stored is None or self.is_other_scanner or self.have_scores_moved(stored, max_pfa):
            return {}
        negative_count = self.val_metrics.empty_scan_outcomes.trial_counts["pfa"]
        is_val_sufficient = negative_count and not binomial.format_sample_size_warning(negative_count, max_pfa)
        if is_val_sufficient or negative_count >= stored.clean_scans:
            return {}
        return {mode: _mark_as_inherited(calibration) for mode, calibration in self.model.card.calibration.items()}

    def build_relabelled_model(self, run_card: ModelCard) -> tuple[ModelCard, Variables]:
        """Returns the starting model under the class names of `run_card`, uncalibrated."""
        card, variables = self.model.card, self.model.variables
        model = card.model
        if self.model.classes != self.classes:
            model = RelabelledSettings(
                source=model,
                source_classes=self.model.classes,
                class_map=self.class_map.tolist(),
                **model.model_dump(include={"nms_iou", "min_score", "max_detections"}),
            )
            variables = wrap_source_variables(variables)
        network_fields = card.model_dump(include={"input_hw", "intensity_rule", "stored_kernels", "step"})
        return run_card.model_copy(update={"model": model, **network_fields}), variables


def _mark_as_inherited(calibration: Calibration) -> Calibration:
    if _INHERITED_CALIBRATION_NOTE in calibration.note:
        return calibration
    return calibration.model_copy(update={"note": f"{_INHERITED_CALIBRATION_NOTE} {calibration.note}".rstrip()})
