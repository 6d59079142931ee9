"""A detector's predictions on one split, computed by a model or loaded from a detections file."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from tfds_thz.errors import InputError
from tfds_thz.logs import get_logger
from tfds_thz.records import ScanRecord
from tfds_thz.splits.assignment import ALL_SPLITS
from thz_jax.data.dataset import Dataset
from thz_jax.data.leakage import check_train_overlap
from thz_jax.data.prefetch import prefetch_map
from thz_jax.evaluation.id_mapping import IdSchemes, MappedDetections, diagnose_id_mismatch, read_detections
from thz_jax.metrics import person_level
from thz_jax.metrics.aggregate import Metrics, compute_metrics
from thz_jax.metrics.detections import Detections
from thz_jax.metrics.image_level import compute_outcomes, get_pfa_scan_kind
from thz_jax.metrics.operating_point import DEFAULT_MAX_PFA, Calibration, OperatingPoint, SubjectOverlap
from thz_jax.metrics.threshold_grid import ThresholdGrid, compute_threshold_grid
from thz_jax.metrics.voc import compute_mean_ap

if TYPE_CHECKING:
    from thz_jax.inference.model import ImagePredictions, Model

logger = get_logger(__name__)

_SCORE_TOLERANCE = 0.03
"""The largest expected difference between a score in bfloat16 and in float32."""


@dataclass(frozen=True)
class Predictions:
    """A detector's boxes on one split, with the ground truth and what is known of the detector."""

    name: str
    """The detector's name in reports."""
    split: str
    records: list[ScanRecord]
    detections: list[Detections]
    """One entry for each record, after per-class NMS."""
    candidates: list[Detections] | None
    """The same before NMS. None for a detections file."""
    calibration: Calibration
    max_pfa: float
    """The detector's own Pfa limit."""
    train_fingerprints: frozenset[str]
    """Of the detector's training scans. For a detections file, these are assumed to be the train split."""
    seen_scan_count: int | None
    """How many of `records` the detector was trained on. None for a detections file."""
    unsuitable_scan_count: int | None = None
    """How many of `records` fail the model's input validation. They are evaluated anyway. None for a file."""
    precision: str | None = None
    screenings: person_level.Screenings = ()
    """The complete screenings among `records`."""
    seen_subject_count: int | None = None
    """How many evaluated subjects have other scans in the training set. None if the data names no training subject."""
    notes: tuple[str, ...] = ()
    """How a file's ids were mapped, and any sign of a wrong format. They are shown with the metrics."""
    operating_point: OperatingPoint | None = None
    """The one that the model was loaded with. None for a detections file."""

    def compute_metrics(self, classes: Sequence[str]) -> Metrics:
        """Returns the metrics, given the class names in label order."""
        return compute_metrics(self.records, self.detections, classes, self.screenings)

    def compute_threshold_grid(self) -> ThresholdGrid:
        """Returns DR and FAR over the grid of thresholds. The NMS threshold varies only if there are `candidates`."""
        before_nms = self.candidates is not None
        return compute_threshold_grid(self.records, self.candidates or self.detections, before_nms=before_nms)

    def compute_calibration(self) -> Calibration:
        """Returns the calibration that results if these scans are used as val."""
        merged_detections = self._merge_detections()
        return Calibration.from_outcomes(
            compute_outcomes(self.records, merged_detections).restrict_to_empty_scans(self.records),
            threshold_grid=self.compute_threshold_grid(),
            single_class_ap=compute_mean_ap(self.records, merged_detections, num_classes=None),
            negative_scan_kind="empty val" if get_pfa_scan_kind(self.records) == "empty" else "clean val",
            subject_overlap=self.subject_overlap,
        )

    @property
    def subject_overlap(self) -> SubjectOverlap:
        """Whether the detector was trained on scans of the people in `records`."""
        subjects = {record.name.subject for record in self.records}  # includes "" if a scan names no subject
        if self.seen_subject_count:
            return "all" if self.seen_subject_count == len(subjects) else "some"
        return "unknown" if self.seen_subject_count is None or "" in subjects else "none"

    @property
    def has_failed_validation(self) -> bool:
        """Whether the detector is a model with negligible recall on val, which therefore clears no scan."""
        is_model = self.unsuitable_scan_count is not None
        return is_model and self.calibration.has_negligible_recall(self.max_pfa)

    @property
    def is_calibration_set(self) -> bool:
        """Whether the threshold was chosen on these same scans.

        A calibration stores no scan ids, so this compares its scan counts and its top hit score.
        """
        calibration = self.calibration
        if calibration.counted == "new empty":
            return False
        outcomes = compute_outcomes(self.records, self._merge_detections())
        if calibration.counted == "empty val":
            outcomes = outcomes.restrict_to_empty_scans(self.records)
        score_difference = max(0, outcomes.max_hit_score.max()) - max(calibration.hit_scores, default=0)
        return (
            outcomes.trial_counts["pd"] == calibration.threat_scans
            and outcomes.trial_counts["pfa"] == calibration.clean_scans
            and abs(score_difference) <= _SCORE_TOLERANCE
        )

    def _merge_detections(self) -> list[Detections]:
        return [scan_detections.class_agnostic_nms() for scan_detections in self.detections]


def find_complete_screenings_in_dataset(
    records: Sequence[ScanRecord], dataset: Dataset, train_fingerprints: Collection[str] = ()
) -> list[list[int]]:
    """Returns `person_level.find_complete_screenings` for `records`, which are a subset of `dataset`."""
    return person_level.find_complete_screenings(records, _list_all_records(dataset), train_fingerprints)


def track_scan_progress[T](items: Iterable[T], scan_count: int, description: str | None = None) -> Iterable[T]:
    """Wraps `items` in a progress bar, which is shown only on a terminal and if the log level includes INFO."""
    disable = None if logger.isEnabledFor(logging.INFO) else True
    return tqdm(items, desc=description, total=scan_count, unit="scan", leave=False, disable=disable)


def convert_to_dataset_classes(detections: Detections, model: "Model", dataset: Dataset) -> Detections:
    """Returns a model's `detections`, with their classes merged if only `dataset` is single-class."""
    return detections.merge_classes() if dataset.settings.single_class and not model.card.single_class else detections


def predict_split(name: str, model: "Model", dataset: Dataset, split: str) -> Predictions:
    """Runs a model on one split. In a distributed job, every process must call this.

    Args:
      name: the detector's name in reports.
      model: the model to run.
      dataset: it is reopened with the model's intensity rule if that differs. If it is single-class, the model's
        classes are merged.
      split: "train", "val", "test" or "all".

    Raises:
      InputError: if `split` is not "train", and the model was trained on more than 1% of its scans.
    """
    from thz_jax.devices import distributed  # imports JAX, which evaluating a detections file must not

    dataset = dataset.with_intensity_rule(model.card.intensity_rule)
    records = dataset.get_split(split)
    train_fingerprints = frozenset(model.card.trained_on)
    seen_scan_count = check_train_overlap(train_fingerprints, records, split)

    def predict_shard(indices: Sequence[int]) -> Iterable["ImagePredictions"]:
        scans = prefetch_map(dataset.reader.read_pixels, (records[index] for index in indices))
        return track_scan_progress(model.predict_with_candidates(scans), len(indices), f"evaluating {split}")

    per_scan_predictions = list(distributed.map_across_processes(predict_shard, len(records)))
    return Predictions(
        name=f"{name} (without TTA)" if model.fast else name,
        split=split,
        records=records,
        detections=[
            convert_to_dataset_classes(prediction.detections, model, dataset) for prediction in per_scan_predictions
        ],
        candidates=[prediction.candidates for prediction in per_scan_predictions],
        calibration=model.card.calibration.get(model.mode, Calibration()),
        max_pfa=model.card.max_pfa,
        train_fingerprints=train_fingerprints,
        seen_scan_count=seen_scan_count,
        unsuitable_scan_count=sum(not prediction.is_suitable for prediction in per_scan_predictions),
        precision=model.precision,
        screenings=find_complete_screenings_in_dataset(records, dataset, train_fingerprints),
        seen_subject_count=_count_seen_subjects(records, dataset, train_fingerprints),
        operating_point=model.operating_point,
    )


def load_predictions(
    path: Path, dataset: Dataset, split: str, val_path: Path | None = None, id_schemes: IdSchemes | None = None
) -> Predictions:
    """Loads the predictions on one split from a detections file.

    Args:
      path: a COCO result list.
      dataset: the scans that the file refers to.
      split: "train", "val", "test" or "all".
      val_path: the same detector's detections on val, from which the calibration is computed. By default, the val
        detections in `path` are used. If there are none, the calibration is empty.
      id_schemes: how the ids in both files are mapped. By default this is inferred.

    Raises:
      InputError: if a file is invalid, or has detections only on other splits.
    """
    mapped = read_detections(path, dataset, split, id_schemes)
    predictions = _build_file_predictions(path, mapped, dataset, split)
    notes = list(predictions.notes)
    if val_path:
        val_mapped = read_detections(val_path, dataset, "val", id_schemes)
        val_predictions = _build_file_predictions(val_path, val_mapped, dataset, "val")
        for note in val_predictions.notes:
            if note not in predictions.notes:
                notes.append(f"On val, where the threshold is chosen: {note}")
    elif any(record.id in mapped.by_id for record in dataset.splits["val"]):
        val_predictions = _build_file_predictions(path, mapped, dataset, "val")
    else:
        return predictions
    if split == ALL_SPLITS:
        notes.append("The alarm threshold was chosen on val, which is among these scans.")
    return replace(predictions, calibration=val_predictions.compute_calibration(), notes=tuple(notes))


def _build_file_predictions(path: Path, mapped: MappedDetections, dataset: Dataset, split: str) -> Predictions:
    """Returns the part of `mapped` that is on `split`, with an empty calibration."""
    records = dataset.get_split(split)
    if mapped.by_id and not any(record.id in mapped.by_id for record in records):
        message = f"{path} has detections, but none on a {split} scan. Pass the --split that they were computed on."
        raise InputError(" ".join([message, *mapped.notes]))
    detections = [mapped.by_id.get(record.id, Detections.from_unsorted([], [], [])) for record in records]
    # Evaluating a file on all splits implies that its detector was trained on none of the scans.
    train_records = [] if split == ALL_SPLITS else dataset.splits["train"]
    train_fingerprints = frozenset(record.fingerprint for record in train_records)
    mismatch_warning = diagnose_id_mismatch(records, detections)
    return Predictions(
        name=path.name,
        split=split,
        records=records,
        detections=detections,
        candidates=None,
        calibration=Calibration(),
        max_pfa=DEFAULT_MAX_PFA,
        train_fingerprints=train_fingerprints,
        seen_scan_count=None,
        screenings=find_complete_screenings_in_dataset(records, dataset, train_fingerprints),
        notes=tuple(note for note in (mismatch_warning, *mapped.notes) if note),
    )


def _list_all_records(dataset: Dataset) -> list[ScanRecord]:
    """Returns all prepared scans, including those that `holdout_subjects` or `max_scans` excludes from every split."""
    return [record for records in dataset.reader.records.values() for record in records]


def _count_seen_subjects(
    records: Sequence[ScanRecord], dataset: Dataset, train_fingerprints: Collection[str]
) -> int | None:
    train_subjects = {
        record.name.subject
        for record in _list_all_records(dataset)
        if record.name.subject and record.fingerprint in train_fingerprints
    }
    if not train_subjects:
        return None
    return len(train_subjects & {record.name.subject for record in records})
