"""Ranks likely annotation errors, and estimates how much of a detector's error they account for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfds_thz.errors import InputError
from tfds_thz.files.output import list_results
from tfds_thz.logs import get_logger
from tfds_thz.records import ScanRecord
from tfds_thz.splits.assignment import ALL_SPLITS
from thz_jax.data.dataset import Dataset
from thz_jax.data.prefetch import prefetch_map
from thz_jax.evaluation.id_mapping import IdSchemes, read_detections
from thz_jax.evaluation.predictions import convert_to_dataset_classes, track_scan_progress
from thz_jax.metrics.aggregate import compute_metrics
from thz_jax.metrics.detections import Detections
from thz_jax.metrics.label_errors import LabelIssue, apply_corrections, find_duplicate_scans, find_label_issues
from thz_jax.metrics.metadata_consistency import Agreement, ClassAgreementCounts, MetadataChecker

if TYPE_CHECKING:
    from thz_jax.inference.model import Model

logger = get_logger(__name__)

ISSUE_SCORE_THRESHOLDS = (0.5, 0.33)
"""For each of these, the metrics are recomputed with all issues of at least that score corrected."""


class CorrectionGain(NamedTuple):
    """One metric on one split, before and after correcting the issues with a score of at least `min_issue_score`."""

    split: str
    min_issue_score: float
    issue_count: int
    metric: str
    before: float
    after: float

    @property
    def error_fraction(self) -> float:
        """The fraction of the error, `1 - before`, that the corrections remove. NaN if there is no error."""
        return (self.after - self.before) / (1 - self.before) if self.before < 1 else np.nan


@dataclass(frozen=True)
class AuditResult:
    """The annotation issues of a dataset, with the detections that they were derived from."""

    name: str
    """The detector's name in reports."""
    dataset: Dataset
    records: list[ScanRecord]
    """The audited scans."""
    detections: list[Detections]
    """One entry for each record."""
    train_fingerprints: frozenset[str] | None
    """Of the detector's training scans. None for a detections file, unless it has out-of-fold predictions."""
    issues: list[LabelIssue]
    """By descending score."""
    split_by_id: dict[str, str]
    """The split of each scan of the dataset."""
    unsuitable_scan_count: int = 0

    def was_trained_on(self, record: ScanRecord) -> bool | None:
        """Returns whether the detector was trained on `record`, or None if that is unknown."""
        return None if self.train_fingerprints is None else record.fingerprint in self.train_fingerprints

    def count_class_agreement(self) -> dict[Agreement, ClassAgreementCounts]:
        """Returns `MetadataChecker.count_class_agreement`, ignoring the detections on known training scans."""
        no_detections = Detections.from_unsorted([], [], [])
        unbiased_detections = [
            no_detections if self.was_trained_on(record) else detections
            for record, detections in zip(self.records, self.detections, strict=True)
        ]
        return MetadataChecker(self.records, unbiased_detections, self.dataset.classes).count_class_agreement()

    def compute_gains(self) -> list[CorrectionGain]:
        """Returns the effect of the corrections on mAP and single-class AP, excluding known training scans."""
        return [gain for split in self.dataset.splits for gain in self._compute_split_gains(split)]

    def _compute_split_gains(self, split: str) -> list[CorrectionGain]:
        indices = [
            index
            for index, record in enumerate(self.records)
            if self.split_by_id[record.id] == split and not self.was_trained_on(record)
        ]
        records = [self.records[index] for index in indices]
        detections = [self.detections[index] for index in indices]
        if not any(len(record.labels) for record in records):
            return []

        def compute_statistics(ground_truth: Sequence[ScanRecord]) -> dict[str, np.ndarray]:
            metrics = compute_metrics(ground_truth, detections, self.dataset.classes)
            return metrics.compute_statistics(np.ones((1, len(records)), int))

        scan_ids = {record.id for record in records}
        split_issues = [issue for issue in self.issues if issue.record.id in scan_ids and not issue.duplicate_of]
        original_statistics = compute_statistics(records)
        gains = []
        for min_issue_score in ISSUE_SCORE_THRESHOLDS:
            issues = [issue for issue in split_issues if issue.issue_score >= min_issue_score]
            corrected_statistics = compute_statistics(apply_corrections(records, issues))
            for metric in ("map", "single_class_ap"):
                gain = CorrectionGain(
                    split=split,
                    min_issue_score=min_issue_score,
                    issue_count=len(issues),
                    metric=metric,
                    before=original_statistics[metric].item(),
                    after=corrected_statistics[metric].item(),
                )
                gains.append(gain)
        return gains


def audit_with_model(model: "Model", dataset: Dataset, split: str | None = None) -> AuditResult:
    """Audits the annotations of `split`, or of all splits if it is None, against the predictions of `model`."""
    records = _select_records(dataset, split)
    predictions = model.predict_with_candidates(prefetch_map(dataset.reader.read_pixels, records))
    detections = []
    unsuitable_scan_count = 0
    for prediction in track_scan_progress(predictions, len(records)):
        detections.append(convert_to_dataset_classes(prediction.detections, model, dataset))
        if not prediction.is_suitable:
            unsuitable_scan_count += 1
    train_fingerprints = frozenset(model.card.trained_on)
    return _build_result(model.name, dataset, records, detections, train_fingerprints, unsuitable_scan_count)


def audit_with_file(
    path: Path, dataset: Dataset, split: str | None = None, id_schemes: IdSchemes | None = None
) -> AuditResult:
    """Audits the annotations of `split`, or of all splits if it is None, against a detections file.

    A split or a subject without any box in the file is assumed not to have been processed, and is skipped.

    Raises:
      InputError: if the file is invalid, or covers none of the selected scans.
    """
    detections_by_id, notes = read_detections(path, dataset, split or ALL_SPLITS, id_schemes)
    for note in notes:
        logger.info("Note: %s", note)

    split_by_id = _get_split_by_id(dataset)
    detected_records = [record for record in _select_records(dataset, None) if record.id in detections_by_id]
    covered_splits = {split_by_id[record.id] for record in detected_records}
    covered_subjects = {record.name.subject for record in detected_records} | {""}  # "" is an unknown subject
    records = [
        record
        for record in _select_records(dataset, split)
        if split_by_id[record.id] in covered_splits and record.name.subject in covered_subjects
    ]
    if not records:
        raise InputError(
            f"{path} has no box on any {split or 'train, val or test'} scan. Pass a file with detections on them."
        )
    detections = [detections_by_id.get(record.id, Detections.from_unsorted([], [], [])) for record in records]
    is_out_of_fold = list_results(path.parent).get(path.name) == "crossval"
    return _build_result(path.name, dataset, records, detections, frozenset() if is_out_of_fold else None)


def _select_records(dataset: Dataset, split: str | None) -> list[ScanRecord]:
    if split:
        return dataset.get_split(split)
    return [record for records in dataset.splits.values() for record in records]


def _get_split_by_id(dataset: Dataset) -> dict[str, str]:
    return {record.id: split for split, records in dataset.splits.items() for record in records}


def _build_result(
    name: str,
    dataset: Dataset,
    records: list[ScanRecord],
    detections: list[Detections],
    train_fingerprints: frozenset[str] | None,
    unsuitable_scan_count: int = 0,
) -> AuditResult:
    detector_issues = find_label_issues(records, detections)
    annotation_issues = MetadataChecker(records, detections, dataset.classes).merge_issues(detector_issues)
    issues = [*find_duplicate_scans(dataset.splits), *annotation_issues]
    return AuditResult(
        name=name,
        dataset=dataset,
        records=records,
        detections=detections,
        train_fingerprints=train_fingerprints,
        issues=sorted(issues, key=lambda issue: -issue.issue_score),
        split_by_id=_get_split_by_id(dataset),
        unsuitable_scan_count=unsuitable_scan_count,
    )
