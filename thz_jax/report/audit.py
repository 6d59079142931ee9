"""Writes the results of a label audit: the ranked issues as a CSV file and a page, and optionally a gallery."""

from collections import Counter
from typing import Any

import numpy as np

from tfds_thz.classes import get_display_names
from tfds_thz.files.csv_io import format_csv
from tfds_thz.files.output import OutputDirectory
from thz_jax.evaluation.audit import ISSUE_SCORE_THRESHOLDS, AuditResult
from thz_jax.inference import drawing
from thz_jax.metrics.bootstrap import estimate_rate
from thz_jax.metrics.label_errors import IssueType, LabelIssue
from thz_jax.report.gallery import GALLERY_FILE, PRIVACY_WARNING, crop_around_box, draw_annotations, make_thumbnail
from thz_jax.report.glossary import METRIC_COLUMN, METRIC_TITLES
from thz_jax.report.page import DisplayText, Figure, Page, Section, Table
from thz_jax.report.results import save_detections

_CSV_FILE = "audit.csv"
_PAGE_FILE = "audit.html"
AUDIT_FILES = (_CSV_FILE, _PAGE_FILE)
_MAX_DISPLAYED_ISSUES = 100
_STRONG_ISSUE_SCORE = ISSUE_SCORE_THRESHOLDS[0]
_CSV_COLUMNS = (
    "rank",
    "image_id",
    "split",
    "fault",
    "suspicion",
    "trained_on",
    "class",
    "box_xyxy",
    "proposed_class",
    "proposed_box_xyxy",
    "score",
    "detail",
)
_ISSUE_TYPE_COLUMN = DisplayText("fault", "issue type")
_DETAIL_TEMPLATES: dict[IssueType, str] = {
    "missing label": "the detector predicts {suggestion}, which has no annotation",
    "label on nothing": "no detection matches {annotation}",
    "wrong class": "{annotation} is predicted as {suggestion}",
    "other extent": "the box of {annotation} differs from the predicted {suggestion}",
    "duplicate scan": "the same pixels as {duplicate}",
    "carrier without a box": "the subject carried {carried_items}, but no view has an annotation{suggestion_clause}",
    "class not carried": "the annotation is {annotation}, but the subject carried {carried_items}",
}


def save_audit_report(output: OutputDirectory, audit: AuditResult, gallery: bool = False) -> str:
    """Writes audit.csv, audit.html, detections.json and tables/.

    Args:
      output: a directory opened by `open_results_directory`.
      audit: the audit to write.
      gallery: also write gallery.html, which shows the scans of the top-ranked issues.

    Returns:
      A summary for the terminal.
    """
    save_detections(output, audit.records, audit.detections)
    if gallery:
        output.write(GALLERY_FILE, _build_gallery_page(audit).render_html())
    overview_sections = _build_overview_sections(audit)
    page = Page(
        title=f"Label audit with {audit.name}",
        description=(
            f"The issue score (suspicion in {_CSV_FILE}) ranges from 0 to 1. An issue is strong from "
            f"{_STRONG_ISSUE_SCORE}, where the evidence against the annotation equals the evidence for a median "
            "annotation. This page shows no scans, but it contains their file names."
        ),
        sections=[*overview_sections, _build_top_issues_section(audit)],
        summary=_build_summary(audit),
    )
    page_path = page.save(output, _PAGE_FILE)
    rows = [_build_csv_row(audit, rank, issue) for rank, issue in enumerate(audit.issues, start=1)]
    csv_path = output.write(_CSV_FILE, format_csv(_CSV_COLUMNS, rows))
    blocks = [
        "\n".join(page.summary),
        *("\n".join([*section.paragraphs, section.tables[0].to_text()]) for section in overview_sections),
        f"All issues, by descending score: {csv_path}\nReport: {page_path}",
    ]
    return "\n\n".join(blocks)


def _format_box(box_xyxy: np.ndarray) -> str:
    return str(np.rint(box_xyxy).astype(int).tolist())


def _format_trained_on(audit: AuditResult, issue: LabelIssue) -> str:
    return {True: "yes", False: "no", None: "unknown"}[audit.was_trained_on(issue.record)]


def _describe_issue(audit: AuditResult, issue: LabelIssue) -> str:
    class_names = get_display_names(audit.dataset.classes)
    record = issue.record
    annotation = suggestion = duplicate = ""
    if (index := issue.annotation_index) is not None:
        annotation = f"{class_names[record.labels[index]]} at {_format_box(record.boxes_xyxy[index])}"
    if issue.suggestion:
        suggestion = f"{class_names[issue.suggestion.label]} at {_format_box(issue.suggestion.box_xyxy)}"
    if issue.duplicate_of:
        duplicate = f"{issue.duplicate_of.id} in {audit.split_by_id[issue.duplicate_of.id]}"
    carried_items = ", ".join(get_display_names([item.name for item in record.carried_items]))
    return _DETAIL_TEMPLATES[issue.issue_type].format(
        annotation=annotation,
        suggestion=suggestion,
        suggestion_clause=f"; the detector predicts {suggestion}" if suggestion else "",
        duplicate=duplicate,
        carried_items=carried_items or ("an unspecified item" if record.name.carries else "nothing"),
    )


def _build_csv_row(audit: AuditResult, rank: int, issue: LabelIssue) -> list[Any]:
    """Returns the values of `_CSV_COLUMNS`."""
    classes = audit.dataset.classes
    record = issue.record
    cells: dict[str, Any] = {
        "rank": rank,
        "image_id": record.id,
        "split": audit.split_by_id[record.id],
        "fault": issue.issue_type,
        "suspicion": round(float(issue.issue_score), 3),
        "trained_on": _format_trained_on(audit, issue),
        "detail": _describe_issue(audit, issue),
    }
    if issue.annotation_index is not None:
        cells["class"] = classes[record.labels[issue.annotation_index]]
        cells["box_xyxy"] = _format_box(record.boxes_xyxy[issue.annotation_index])
    if issue.suggestion:
        cells["proposed_class"] = classes[issue.suggestion.label]
        cells["proposed_box_xyxy"] = _format_box(issue.suggestion.box_xyxy)
        cells["score"] = round(float(issue.suggestion.score), 3)
    return [cells.get(column, "") for column in _CSV_COLUMNS]


def _build_summary(audit: AuditResult) -> list[str]:
    strong_count = sum(issue.issue_score >= _STRONG_ISSUE_SCORE for issue in audit.issues)
    paragraphs = [
        f"Scans audited: {len(audit.records)} of {len(audit.split_by_id)}. Suspected label issues: "
        f"{len(audit.issues)}, of which {strong_count} are strong. Inspect the scan before you change an annotation, "
        "because the detector also makes errors."
    ]
    if audit.unsuitable_scan_count:
        paragraphs.append(
            f"Scans that fail this model's input checks: {audit.unsuitable_scan_count}. If that is a large fraction, "
            "train a model on similar scans and audit with that model."
        )
    paragraphs.append(_describe_train_overlap(audit))
    return paragraphs


def _describe_train_overlap(audit: AuditResult) -> str:
    if audit.train_fingerprints is None:
        return "A detections file does not record which scans its detector was trained on."
    seen_counts = Counter(audit.split_by_id[record.id] for record in audit.records if audit.was_trained_on(record))
    if not seen_counts:
        return "The detector was trained on none of these scans."
    counts_by_split = ", ".join(f"{count} in {split}" for split, count in seen_counts.items())
    return (
        f"The detector was trained on {seen_counts.total()} of these scans ({counts_by_split}), and may have memorized "
        "their label errors. To audit them with out-of-fold predictions, pass the detections.json of thz crossval as "
        "--detections."
    )


def _build_overview_sections(audit: AuditResult) -> list[Section]:
    """Returns the sections that are also printed. Each has one table."""
    sections = [_build_counts_section(audit), _build_metadata_section(audit), _build_gains_section(audit)]
    return [section for section in sections if section.tables[0].rows]


def _build_counts_section(audit: AuditResult) -> Section:
    rows = []
    for issue_type in _DETAIL_TEMPLATES:
        scores = [issue.issue_score for issue in audit.issues if issue.issue_type == issue_type]
        rows.append([issue_type, sum(score >= _STRONG_ISSUE_SCORE for score in scores), len(scores)])
    return Section("Issues by type", tables=[Table("suspects", (_ISSUE_TYPE_COLUMN, "strong", "all"), rows)])


def _build_metadata_section(audit: AuditResult) -> Section:
    text = (
        "The metadata lists the items that each subject carried, which checks an annotation's class independently of "
        "the detector. The last column is the fraction of the detected annotations whose highest-scoring detection has "
        "the same class. It excludes scans that the detector is known to have been trained on."
    )
    header = (
        DisplayText("the label names", "annotated class"),
        DisplayText("labels", "annotations"),
        DisplayText("the detector agrees", "detector agreement"),
    )
    rows = [
        [category, counts.annotation_count, estimate_rate(counts.same_class_count, counts.detected_count)]
        for category, counts in audit.count_class_agreement().items()
    ]
    return Section("Annotations compared with the carried items", [text], [Table("carried", header, rows)])


def _build_gains_section(audit: AuditResult) -> Section:
    text = (
        "The metrics, in percent, if the detector's suggestion were applied for every issue at or above a minimum "
        "score. The corrections come from the evaluated detector, so the corrected values are not a valid measure of "
        "it. Nor are they the full cost of label errors: undetected errors are not counted, and a detector learns the "
        "errors of its training annotations, so a correction can lower a metric. Scans that it is known to have been "
        "trained on are excluded."
    )
    header = (
        "split",
        DisplayText("suspicion from", "min. issue score"),
        DisplayText("suspects", "issues"),
        METRIC_COLUMN,
        DisplayText("as labelled", "as annotated"),
        DisplayText("if mended", "if corrected"),
        DisplayText("share of the error", "error explained"),
    )
    rows = [
        [
            gain.split,
            str(gain.min_issue_score),
            gain.issue_count,
            METRIC_TITLES[gain.metric],
            gain.before,
            gain.after,
            gain.error_fraction,
        ]
        for gain in audit.compute_gains()
    ]
    return Section("Effect of label issues on the metrics", [text], [Table("gains", header, rows)])


def _build_top_issues_section(audit: AuditResult) -> Section:
    header = (
        "rank",
        "scan",
        "split",
        _ISSUE_TYPE_COLUMN,
        DisplayText("suspicion", "issue score"),
        "trained on",
        "detail",
    )
    rows = [
        [
            rank,
            issue.record.id,
            audit.split_by_id[issue.record.id],
            issue.issue_type,
            f"{issue.issue_score:.2f}",
            _format_trained_on(audit, issue),
            _describe_issue(audit, issue),
        ]
        for rank, issue in enumerate(audit.issues[:_MAX_DISPLAYED_ISSUES], start=1)
    ]
    text = f"{_CSV_FILE} lists all issues. Boxes are [left, top, right, bottom] in 0-based pixel coordinates."
    return Section(f"Top {len(rows)} issues", [text], [Table("worst", header, rows, is_prose=True)])


def _draw_issue(audit: AuditResult, rank: int, issue: LabelIssue) -> Figure:
    """Returns a thumbnail of the annotation and the suggestion, or of the entire scan if the issue has neither."""
    image = draw_annotations(audit.dataset, issue.record)
    boxes_xyxy = []
    if issue.annotation_index is not None:
        boxes_xyxy.append(issue.record.boxes_xyxy[issue.annotation_index])
    if issue.suggestion:
        image = drawing.draw_boxes(image, issue.suggestion.box_xyxy[None], drawing.ALARM_COLOUR)
        boxes_xyxy.append(issue.suggestion.box_xyxy)
    if boxes_xyxy:
        enclosing_box_xyxy = np.concatenate([np.min(boxes_xyxy, axis=0)[:2], np.max(boxes_xyxy, axis=0)[2:]])
        image = crop_around_box(image, enclosing_box_xyxy)
    return make_thumbnail(image, f"{rank}. {issue.record.id}: {_describe_issue(audit, issue)}")


def _build_gallery_page(audit: AuditResult) -> Page:
    issues = audit.issues[:_MAX_DISPLAYED_ISSUES]
    figures = [_draw_issue(audit, rank, issue) for rank, issue in enumerate(issues, start=1)]
    return Page(
        title=f"Gallery of the label audit with {audit.name}",
        description="Green boxes are annotations. A red box is the detector's suggestion.",
        sections=[Section(f"Top {len(figures)} issues", figures=figures)],
        warning=PRIVACY_WARNING,
        has_thumbnails=True,
    )
