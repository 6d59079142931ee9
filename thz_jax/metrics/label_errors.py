"""Finds likely annotation errors by comparing the annotations with a detector's boxes.

The *support* of an annotation is the top score of any box that matches it. The *evidence* against an annotation is the
margin by which the detector prefers an alternative. The issue score normalizes the evidence by the median support.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tfds_thz.records import ScanRecord
from thz_jax.metrics.detections import Detections, pairwise_iou
from thz_jax.metrics.error_analysis import BACKGROUND_IOU
from thz_jax.metrics.voc import MATCH_IOU

IssueType = Literal[
    "missing label",
    "label on nothing",
    "wrong class",
    "other extent",
    "duplicate scan",
    "carrier without a box",
    "class not carried",
]
"""The values of `fault` in audit.csv. "label on nothing": a spurious box; "other extent": a misplaced one."""
MIN_ISSUE_SCORE = 0.1
_MIN_ANNOTATIONS_PER_CLASS = 8
_EXPECTED_SUPPORT_QUANTILE = 0.33


class SuggestedAnnotation(NamedTuple):
    """The detection that would replace an annotation, or be added as one."""

    box_xyxy: np.ndarray
    label: int
    score: float


class LabelIssue(NamedTuple):
    """A likely error in one scan's annotations."""

    issue_score: float
    """In [0, 1]. At 0.5 the evidence against the annotation equals the median support."""
    issue_type: IssueType
    record: ScanRecord
    annotation_index: int | None = None
    """Into the boxes of `record`. None if the issue concerns no existing annotation."""
    suggestion: SuggestedAnnotation | None = None
    duplicate_of: ScanRecord | None = None


def find_label_issues(records: Sequence[ScanRecord], detections: Sequence[Detections]) -> list[LabelIssue]:
    """Finds the annotations that the detections contradict, and the detections that have no annotation.

    Args:
      records: the scans with their annotations.
      detections: one entry for each record, after per-class NMS.

    Returns:
      The issues with a score of at least `MIN_ISSUE_SCORE`: at most one per annotation and per unmatched detection.
    """
    scans = list(zip(records, detections, strict=True))
    per_scan_support = [_compute_support(record, scan_detections) for record, scan_detections in scans]
    support = np.concatenate(per_scan_support)
    labels = np.concatenate([record.labels for record in records])
    median_support = float(np.median(support[support > 0])) if (support > 0).any() else 0.5

    # Low support is weak evidence for a class that the detector often misses, so the baseline is per class.
    expected_support = {}
    for label in set(labels.tolist()):
        class_support = support[labels == label]
        sample = class_support if len(class_support) >= _MIN_ANNOTATIONS_PER_CLASS else support
        expected_support[label] = float(np.quantile(sample, _EXPECTED_SUPPORT_QUANTILE))

    # The score that background reaches in a typical scan. The cap is for data in which most scans miss an annotation.
    background_scores = [_get_max_background_score(record, scan_detections) for record, scan_detections in scans]
    noise_floor = min(float(np.median(background_scores)), median_support / 2)

    issues = []
    for (record, scan_detections), scan_support in zip(scans, per_scan_support, strict=True):
        for issue in _find_scan_issues(record, scan_detections, scan_support, expected_support, noise_floor):
            evidence = issue.issue_score
            if evidence > 0 and (issue_score := evidence / (evidence + median_support)) >= MIN_ISSUE_SCORE:
                issues.append(issue._replace(issue_score=issue_score))
    return issues


def find_duplicate_scans(splits: Mapping[str, Sequence[ScanRecord]]) -> list[LabelIssue]:
    """Returns an issue for each scan whose pixels also occur in an earlier entry of `splits`."""
    first_occurrences: dict[str, tuple[str, ScanRecord]] = {}
    issues = []
    for split, records in splits.items():
        for record in records:
            first_split, first_record = first_occurrences.setdefault(record.fingerprint, (split, record))
            if first_split != split:
                issues.append(LabelIssue(1.0, "duplicate scan", record, duplicate_of=first_record))
    return issues


def apply_corrections(records: Sequence[ScanRecord], issues: Sequence[LabelIssue]) -> list[ScanRecord]:
    """Returns copies of `records` without the annotations that `issues` flag, and with their suggestions added."""
    issues_by_id = defaultdict(list)
    for issue in issues:
        issues_by_id[issue.record.id].append(issue)

    def correct_record(record: ScanRecord) -> ScanRecord:
        scan_issues = issues_by_id[record.id]
        removed_indices = [issue.annotation_index for issue in scan_issues if issue.annotation_index is not None]
        keep_mask = ~np.isin(np.arange(len(record.labels)), removed_indices)
        suggestions = [issue.suggestion for issue in scan_issues if issue.suggestion]
        return dataclasses.replace(
            record,
            boxes_xyxy=np.vstack([record.boxes_xyxy[keep_mask], *(suggestion.box_xyxy for suggestion in suggestions)]),
            labels=np.append(record.labels[keep_mask], [suggestion.label for suggestion in suggestions]).astype(int),
            difficult=np.append(record.difficult[keep_mask], np.zeros(len(suggestions), bool)),
        )

    return [correct_record(record) for record in records]


def _compute_support(record: ScanRecord, detections: Detections) -> np.ndarray:
    """Returns the support [annotations] of each annotation, which is 0 if no box matches it."""
    is_match = pairwise_iou(record.boxes_xyxy, detections.boxes_xyxy) >= MATCH_IOU
    return (is_match * detections.scores).max(axis=1, initial=0)


def _get_max_background_score(record: ScanRecord, detections: Detections) -> float:
    max_ious = pairwise_iou(record.boxes_xyxy, detections.boxes_xyxy).max(axis=0, initial=0)
    return float(detections.scores[max_ious < BACKGROUND_IOU].max(initial=0))


def _get_top_suggestion(detections: Detections, mask: np.ndarray) -> SuggestedAnnotation | None:
    """Returns the highest-scoring detection that `mask` selects, or None if it selects none."""
    if not mask.any():
        return None
    index = mask.argmax()
    return SuggestedAnnotation(detections.boxes_xyxy[index], detections.labels[index], detections.scores[index])


def _find_scan_issues(
    record: ScanRecord,
    detections: Detections,
    support: np.ndarray,
    expected_support: Mapping[int, float],
    noise_floor: float,
) -> Iterator[LabelIssue]:
    """Yields one scan's candidate issues. Their `issue_score` is the unnormalized evidence, which may be negative."""
    is_match = pairwise_iou(record.boxes_xyxy, detections.boxes_xyxy) >= MATCH_IOU
    merged = detections.class_agnostic_nms()
    merged_ious = pairwise_iou(record.boxes_xyxy, merged.boxes_xyxy)
    max_ious = merged_ious.max(axis=0, initial=0)
    is_unmatched = max_ious < MATCH_IOU
    is_on_background = max_ious < BACKGROUND_IOU

    for index in np.flatnonzero(~record.difficult).tolist():
        label = record.labels[index]
        # A misplaced annotation leaves an unmatched box that overlaps it, or one of its class with a much higher score.
        is_stronger_same_class = (merged.labels == label) & (merged.scores > 2 * support[index])
        is_replacement = is_unmatched & ((merged_ious[index] >= BACKGROUND_IOU) | is_stronger_same_class)
        replacement = _get_top_suggestion(merged, is_replacement)
        if replacement and replacement.score > max(expected_support[label] / 2, support[index]):
            evidence = max(replacement.score, expected_support[label]) - support[index]
            issue = LabelIssue(evidence, "other extent", record, annotation_index=index, suggestion=replacement)
        else:
            evidence = expected_support[label] - support[index]
            issue = LabelIssue(evidence, "label on nothing", record, annotation_index=index)

        if other_class := _get_top_suggestion(detections, is_match[index] & (detections.labels != label)):
            same_class_score = detections.scores[is_match[index] & (detections.labels == label)].max(initial=0)
            evidence = other_class.score - same_class_score
            if evidence > issue.issue_score:
                issue = LabelIssue(evidence, "wrong class", record, annotation_index=index, suggestion=other_class)

        if issue.issue_type == "other extent":
            is_unmatched[is_replacement.argmax()] = False  # so that the box is not also a missing annotation
        yield issue

    for index in np.flatnonzero(is_unmatched & is_on_background).tolist():
        suggestion = SuggestedAnnotation(merged.boxes_xyxy[index], merged.labels[index], merged.scores[index])
        yield LabelIssue(suggestion.score - noise_floor, "missing label", record, suggestion=suggestion)
