"""Finds annotations that contradict the metadata on what each person carried.

No detector is needed to find them. Its boxes only raise an issue's score and suggest a correction.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tfds_thz.classes import normalize_name
from tfds_thz.records import ScanRecord
from thz_jax.metrics.detections import Detections, pairwise_iou
from thz_jax.metrics.label_errors import LabelIssue, SuggestedAnnotation
from thz_jax.metrics.voc import MATCH_IOU

Agreement = Literal["an item that was carried", "an item that was not carried", "no item that anybody carried"]
"""What an annotation's class names, according to the metadata. The values are cells of the audit's tables."""


class ClassAgreementCounts(NamedTuple):
    """How often the detector predicts the annotated class, in a group of annotations."""

    annotation_count: int
    detected_count: int
    """The annotations that any box matches."""
    same_class_count: int
    """The annotations whose highest-scoring matching box has their class."""


class MetadataChecker:
    """Checks annotations against the items that each scan's metadata lists.

    Args:
      records: the scans with their annotations.
      detections: one entry for each record.
      classes: the class names in label order.
    """

    def __init__(self, records: Sequence[ScanRecord], detections: Sequence[Detections], classes: Sequence[str]) -> None:
        self._scans = list(zip(records, detections, strict=True))
        self._label_by_name = {normalize_name(name): label for label, name in enumerate(classes)}
        self._labels_carried_by_anyone = {label for record in records for label in self._get_carried_labels(record)}

    def get_agreement(self, record: ScanRecord, annotation_index: int) -> Agreement | None:
        """Compares an annotation's class with the carried items. Returns None if the metadata lists none.

        A class that nobody carries, such as "unknown", may denote any item, so it is a category of its own.
        """
        label = record.labels[annotation_index]
        if record.name.carries is False:
            return "an item that was not carried"
        if not record.carried_items:
            return None
        if label in self._get_carried_labels(record):
            return "an item that was carried"
        if label in self._labels_carried_by_anyone:
            return "an item that was not carried"
        return "no item that anybody carried"

    def count_class_agreement(self) -> dict[Agreement, ClassAgreementCounts]:
        """Counts how often the detector predicts the annotated class. It does so less often for wrong annotations."""
        counts: dict[Agreement, np.ndarray] = defaultdict(lambda: np.zeros(len(ClassAgreementCounts._fields), int))
        for record, detections in self._scans:
            for index, label in enumerate(record.labels):
                if agreement := self.get_agreement(record, index):
                    matches = _select_matching_detections(record, index, detections)
                    is_detected = len(matches) > 0
                    has_same_class = is_detected and matches.labels[0] == label
                    counts[agreement] += (1, is_detected, has_same_class)
        return {agreement: ClassAgreementCounts(*counts[agreement].tolist()) for agreement in sorted(counts)}

    def merge_issues(self, detector_issues: Sequence[LabelIssue]) -> list[LabelIssue]:
        """Returns the metadata issues, followed by the remaining `detector_issues`.

        A metadata issue has a score of 0.5. If the detector flags the same annotation or screening with a score s,
        the two are merged into one issue with a score of (1 + s) / 2.
        """
        remaining_by_id = defaultdict(list)
        for issue in detector_issues:
            remaining_by_id[issue.record.id].append(issue)

        metadata_issues = []
        for issue, records in [*self._find_classes_not_carried(), *self._find_unannotated_carriers()]:
            overlapping_issues = [
                (candidate, index)
                for record in records
                for index, candidate in enumerate(remaining_by_id[record.id])
                if candidate.annotation_index == issue.annotation_index
            ]
            detector_score = 0.0
            if overlapping_issues:
                detector_issue, index = max(overlapping_issues, key=lambda pair: pair[0].issue_score)
                del remaining_by_id[detector_issue.record.id][index]
                detector_score = detector_issue.issue_score
                # Keep the detector's correction if it adds a missing box, or removes a box on which it detects nothing.
                if issue.annotation_index is None or detector_issue.issue_type == "label on nothing":
                    issue = detector_issue._replace(issue_type=issue.issue_type)
            metadata_issues.append(issue._replace(issue_score=(1 + detector_score) / 2))
        return [*metadata_issues, *(issue for issues in remaining_by_id.values() for issue in issues)]

    def _get_carried_labels(self, record: ScanRecord) -> list[int]:
        names = [normalize_name(item.name) for item in record.carried_items]
        return [self._label_by_name[name] for name in names if name in self._label_by_name]

    def _find_classes_not_carried(self) -> Iterator[tuple[LabelIssue, list[ScanRecord]]]:
        """Yields each issue with its scan. The suggestion is the same box with the highest-scoring carried class."""
        for record, detections in self._scans:
            for index in np.flatnonzero(~record.difficult).tolist():
                if self.get_agreement(record, index) != "an item that was not carried":
                    continue
                matches = _select_matching_detections(record, index, detections)
                candidates = [
                    SuggestedAnnotation(
                        box_xyxy=record.boxes_xyxy[index],
                        label=label,
                        score=matches.scores[matches.labels == label].max(initial=0),
                    )
                    for label in self._get_carried_labels(record)
                ]
                suggestion = max(candidates, key=lambda candidate: candidate.score, default=None)
                issue = LabelIssue(0, "class not carried", record, annotation_index=index, suggestion=suggestion)
                yield issue, [record]

    def _find_unannotated_carriers(self) -> Iterator[tuple[LabelIssue, list[ScanRecord]]]:
        """Yields one issue, with all its views, for each carrier's screening that has no annotation."""
        views_by_screening = defaultdict(list)
        for record, _ in self._scans:
            if record.carries and not (len(record.labels) or record.session_has_box):
                views_by_screening[record.name.session or record.id].append(record)
        for views in views_by_screening.values():
            yield LabelIssue(0, "carrier without a box", views[0]), views


def _select_matching_detections(record: ScanRecord, annotation_index: int, detections: Detections) -> Detections:
    ious = pairwise_iou(record.boxes_xyxy[annotation_index, None], detections.boxes_xyxy)[0]
    return detections.take(ious >= MATCH_IOU)
